"""The modules that `tests/stored/` holds whole pickles of, and what those files' objects compute.

Those files name the classes below, so they must stay here under these names.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx

OPTIMIZERS = {
    "first": {"name": "sgd", "lr": 0.1, "params": "net.weight", "scheduler": {"name": "wsd", "warmup": 2}},
    "rest": {"name": "adamw", "lr": 0.01, "no_decay": True},
}


class Classifier(lx.SupervisedMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)
        self.set_optimizer(OPTIMIZERS)
        self.set_loss({"name": "cross_entropy", "label_smoothing": 0.1}, weights=2)
        self.set_metrics(["accuracy", "auc"])

    def forward(self, x):
        return self.net(x)


class TakingTurns(lx.AlternatingMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 3)
        self.set_optimizer(OPTIMIZERS)
        self.set_phases(["first", "rest"], same_batch=True)

    def phase_loss(self, phase, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


def batch(shift=0):
    scores = torch.sin(torch.arange(36.0) * (7 + shift)).view(12, 3)
    return scores.softmax(1), torch.arange(12) % 3


def results(objects):
    scores, labels = batch(1)
    rows = nn.functional.one_hot(labels).float()

    def targets(name):
        takes_rows = ("mse", "huber", "kld", "hinge", "cosine", "poisson", "smooth", "bce", "function", "r2", "rmse")
        return rows if name.startswith((*takes_rows, "mae", "binary")) else labels

    found = {
        "activations": {name: layer(scores[None] - 0.3).detach() for name, layer in objects["activations"].items()}
    }
    found["losses"] = {
        name: loss((scores * 9).log() if name != "kld" and name not in ("dice", "poisson") else scores, targets(name))
        for name, loss in objects["losses"].items()
    }
    for name, metric in objects["metrics"].items():
        metric.update(scores, targets(name))
        found[f"metric {name}"] = metric.compute()
    objects["loss_containers"]["new"]({"a": scores.log(), "b": scores}, {"a": labels, "b": rows})
    objects["loss_containers"]["used"](scores.log(), labels)
    for container in objects["metric_containers"].values():
        container.update(scores, labels)
    for kind in ("loss_containers", "metric_containers"):
        found[kind] = {name: container.compute() for name, container in objects[kind].items()}
    for name, module in objects["modules"].items():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(accelerator="cpu", max_epochs=2, enable_model_summary=False, **quiet)
        trainer.fit(module, DataLoader(TensorDataset(scores, labels), 4))
        found[name] = {**module.state_dict(), **trainer.callback_metrics}
    return found


def inputs(kind, shift=1):
    scores, labels = batch(shift)
    rows = nn.functional.one_hot(labels).float()
    return {"labels": (scores, labels), "rows": (scores, rows), "column": (scores[:, 0], rows[:, 0])}[kind]


def results_of_every_name(objects):
    """Each loss and metric is stored under the kind of its inputs and its name. The metrics have seen one batch."""
    found = {f"loss {name}": loss(*inputs(kind)) for (kind, name), loss in objects["every_loss"].items()}
    for (kind, name), metric in objects["every_metric"].items():
        metric.update(*inputs(kind))
        found[f"metric {name}"] = metric.compute()
    return found | results(objects)


class Staged(Classifier):
    """Has every field of an optimizer, and losses and metrics that differ by stage."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        optimizer = {"name": "adamw", "lr": 0.05, "layer_decay": 0.5, "clip_norm": 0.5, "no_decay": True}
        optimizer["groups"] = {"biases": {"ndim": 1, "lr_scale": 2}}
        optimizer["schedules"] = {"beta1": {"name": "wsd", "end": 0.5}}
        self.set_optimizer(optimizer | {"scheduler": {"name": "plateau", "monitor": "train_loss", "warmup": 2}})
        self.set_loss({"name": "sum", "terms": {"a": "focal", "b": "ce"}}, stages="train", weights="0.5")
        self.set_metrics(["accuracy"], stages="train", on_step=True)


def whole_loss(outputs, targets):
    return (outputs["a"] - outputs["b"]).square().mean() + targets.float().mean()


def results_of_used_objects(objects):
    """`format_2_used.pt` has a module after a fit, containers after a batch, and the callbacks."""
    scores, labels = batch(1)
    found = {}
    for name, container in objects["losses"].items():
        container({"first": {"a": scores, "b": scores / 2}, "second": scores}, labels)
        found[name] = container.compute()
    maps = scores.view(1, 1, 6, 6).repeat(1, 1, 2, 2)
    objects["images"].update(maps, maps.flip(-1))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=2, callbacks=objects["callbacks"], **quiet)
    trainer.fit(objects["module"], DataLoader(TensorDataset(scores[:4], labels[:4]), 4))
    return found | objects["images"].compute() | objects["module"].state_dict() | dict(trainer.callback_metrics)
