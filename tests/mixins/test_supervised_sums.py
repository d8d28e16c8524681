"""Only steps add to an epoch's sums, and setting the losses or metrics again keeps them."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.classification import METRICS, Net, data, expected, loader, logged
from tests.support.ranks import ddp, rank
from tests.support.resuming import Crash

HOOKS = [
    *(f"on_{stage}_{part}" for stage in ("train", "validation", "test") for part in ("start", "end")),
    *(f"on_{stage}_{unit}_start" for stage in ("train", "validation", "test") for unit in ("epoch", "batch")),
    *(f"on_{stage}_{unit}_end" for stage in ("train", "validation", "test") for unit in ("epoch", "batch")),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
]


def probe(module):
    outputs, targets = torch.tensor([[100.0, 0, 0]]), torch.tensor([1])
    assert module.compute_loss(outputs, targets) == 100
    module.update_metrics(outputs, targets)
    module.validation_step((torch.full((1, 4), 100.0), targets))
    module._log_mean("probe", torch.ones(()), 1)


def test_calls_from_any_hook_of_a_callback_or_the_module_count_for_nothing():
    model = type("Probing", (Net,), dict.fromkeys(HOOKS, lambda self, *_: probe(self)))()
    callback = type("Probe", (L.Callback,), dict.fromkeys(HOOKS, lambda self, trainer, module, *_: probe(module)))()
    train, val = data(33), data(17, seed=1)
    trainer = make_trainer(max_epochs=2, callbacks=[callback], val_check_interval=2, num_sanity_val_steps=1)
    trainer.fit(model, loader(*train), loader(*val))
    assert logged(trainer) == expected(model, *train, "train") | expected(model, *val, "val")
    last_batch = F.cross_entropy(model(train[0][-1:]), train[1][-1:])
    torch.testing.assert_close(trainer.callback_metrics["train_loss_step"], last_batch)
    assert trainer.test(model, loader(*val), verbose=False) == [expected(model, *val, "test")]


def test_the_strategy_is_left_as_it_was_after_a_run_and_after_an_error():
    class Fail(L.Callback):
        def on_before_backward(self, *_):
            raise InterruptedError

    trainer = make_trainer(max_epochs=1)
    trainer.fit(Net(), loader(*data(8)))
    failing = make_trainer(max_epochs=1, callbacks=[Fail()])
    with pytest.raises(InterruptedError):
        failing.fit(Net(), loader(*data(8)))
    assert "training_step" not in vars(trainer.strategy) | vars(failing.strategy)


def test_a_copy_of_the_module_that_a_step_calls_counts_for_nothing():
    class Student(Net):
        def on_train_start(self):
            self.teachers = [copy.deepcopy(self)]

        def extra_losses(self, outputs, batch):
            for teacher in getattr(self, "teachers", []):
                probe(teacher)
            return {}

    model, trainer = Student(), make_trainer(max_epochs=1)
    trainer.fit(model, loader(*data(20)))
    assert logged(trainer) == expected(model, *data(20), "train")


class Annealed(Net):
    """Sets everything again before each batch, with the loss weighted by the batch's number."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

    def on_train_batch_start(self, batch, batch_idx):
        self.set_loss("cross_entropy", weights=batch_idx + 1)
        self.set_metrics(METRICS)

    on_validation_batch_start = on_test_batch_start = on_train_batch_start


def padded(size, seed=0):
    x, y = data(size, seed)
    return x, y.masked_fill(x[:, 0] > 0.8, -100)


def annealed_values(model, shards, stage):
    """The values over each rank's data, in which each position has the weight of its batch."""
    weights = torch.cat([torch.arange(len(y)) // 8 + 1 for _, y in shards])
    x, y = map(torch.cat, zip(*shards, strict=True))
    x, y, weights = x[y >= 0], y[y >= 0], weights[y >= 0]
    loss = (F.cross_entropy(model(x), y, reduction="none") * weights).mean().item()
    return expected(model, x, y, stage) | {f"{stage}_loss": pytest.approx(loss, rel=1e-5)}


def test_each_batch_counts_with_its_own_weight_in_every_stage():
    model, train, val, trainer = Annealed(), padded(37), padded(21, seed=1), make_trainer(max_epochs=2)
    trainer.fit(model, loader(*train), loader(*val))
    assert logged(trainer) == annealed_values(model, [train], "train") | annealed_values(model, [val], "val")
    assert trainer.test(model, loader(*val), verbose=False) == [annealed_values(model, [val], "test")]


@pytest.mark.two_ranks
def test_annealing_on_two_ranks():
    model, shards, trainer = Annealed(), [padded(37), padded(35, seed=1)], ddp()
    trainer.fit(model, loader(*shards[rank()]))
    assert logged(trainer) == annealed_values(model, shards, "train")


@pytest.mark.in_child
@pytest.mark.parametrize("like", ["cuda", "mps"])
def test_annealing_does_not_wait_for_an_accelerator(like):
    install(like)
    model, train = Annealed(), padded(37)
    values, trainer = annealed_values(model, [train], "train"), make_device_trainer(max_epochs=2)
    trainer.fit(model, loader(*train))
    assert logged(trainer) == values


class Switching(Net):
    """From the third batch on it has another loss, which takes probabilities, and one more metric."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(metrics=["accuracy", "auc"])

    def on_train_batch_start(self, batch, batch_idx):
        self.is_late = batch_idx >= 2
        if self.is_late:
            terms = {"ce": {"name": "ce", "from_logits": False}, "hinge": {"name": "categorical_hinge", "scale": 3}}
            self.set_loss({"name": "sum", "terms": terms})
            self.set_metrics({"accuracy": "accuracy", "auc": "auc", "late": "accuracy"})

    def forward_batch(self, inputs):
        return self(inputs).softmax(1) if self.is_late else self(inputs)


def test_another_loss_counts_for_its_own_batches_and_the_metrics_follow_its_format():
    model, (x, y), trainer = Switching(), data(37), make_trainer(max_epochs=1)
    trainer.fit(model, loader(x, y))
    logits, one_hot = model(x).detach(), F.one_hot(y[16:])
    probs = logits[16:].softmax(1)
    early, late = F.cross_entropy(logits[:16], y[:16]), F.cross_entropy(logits[16:], y[16:])
    hinge = (1 + (probs * (1 - one_hot)).amax(1) - (probs * one_hot).sum(1)).relu().mean()
    values = {
        "loss": (16 * early + 21 * (late + 3 * hinge)) / 37,
        "ce_loss": late,
        "hinge_loss": hinge,
        "accuracy": sk.accuracy_score(y, logits.argmax(1)),
        "auc": sk.roc_auc_score(y, logits.softmax(1), multi_class="ovr"),
        "late": sk.accuracy_score(y[16:], probs.argmax(1)),
    }
    assert logged(trainer) == pytest.approx({f"train_{name}": float(value) for name, value in values.items()}, rel=1e-5)


@pytest.mark.filterwarnings("ignore:metrics. 'late' is not in the checkpoint")  # if it is added at the resumed step
@pytest.mark.parametrize("kind", [Annealed, Switching])
@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.slow
def test_a_resume_between_changes_gives_bit_equal_values(kind, step):
    class Stop(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == step:
                raise Crash

    def fit(folder, *callbacks):
        trainer = make_trainer(max_epochs=1, callbacks=[lx.AutoResume(folder, every=1), *callbacks])
        trainer.fit(kind(), loader(*data(37)))
        return logged(trainer)

    with pytest.raises(Crash):
        fit("crashed", Stop())
    assert fit("crashed") == fit("straight")


def test_a_metric_with_other_options_starts_again_and_says_so():
    class Changing(Net):
        def on_test_batch_start(self, batch, batch_idx):
            self.set_metrics({"top": {"name": "top_k_accuracy", "k": 1 + (batch_idx > 0)}, "same": self.kept[0]})

    model, (x, y) = Changing(), data(30)
    model.kept = [torchmetrics.classification.MulticlassAccuracy(3, average="micro")]
    with pytest.warns(UserWarning, match="'top' was set again with other options") as caught:
        (values,) = make_trainer().test(model, loader(x, y), verbose=False)
    logits = model(x).detach()
    assert sum("set again" in str(warning.message) for warning in caught) == 1
    assert values["test_top"] == pytest.approx(sk.top_k_accuracy_score(y[8:], logits[8:], k=2))
    assert values["test_same"] == pytest.approx(sk.accuracy_score(y, logits.argmax(1)))
    assert not model.kept[0].update_called


def test_submodules_keep_sums_of_their_own():
    class Head(lx.MetricsMixin, L.LightningModule):
        def __init__(self, label):
            super().__init__()
            self.label = label

        def forward(self, outputs, targets):
            self.set_metrics({self.label: "mae"})
            self.update_metrics(outputs, targets)

    class Parent(lx.LossMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.unused = Head("first"), Head("second"), nn.Linear(1, 1)

        def on_test_batch_start(self, batch, batch_idx):
            self.set_loss("mae", weights={"b": batch_idx})
            self.first(batch[0] + 100, batch[0])

        def test_step(self, batch):
            x = batch[0]
            self.first(x, 0 * x), self.second(2 * x, 0 * x)
            self.compute_loss({"a": x, "b": x}, 0 * x)

    (values,) = make_trainer().test(Parent(), loader(torch.tensor([1.0, 2.0, 6.0]), batch_size=2), verbose=False)
    assert values == {"test_loss": 3 + 6 / 3, "test_a_loss": 3, "test_b_loss": 3, "test_first": 3, "test_second": 6}


def test_the_settings_cannot_be_changed_in_place():
    model = Net()
    for settings in (model._lx_losses, model._lx_metrics):
        with pytest.raises(AttributeError):
            settings.output_names = ["a"]
