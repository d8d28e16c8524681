"""A tagger on padded sentences that runs out of memory on demand, and the means to compare its runs."""

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import Observer, make_trainer
from tests.support.resuming import Records

WORDS = 16
LENGTHS = [1, 6, 3, 5, 2, 6, 4, 1, 6, 2, 5]
OUT_OF_MEMORY = "ignore:Batching. out of memory"


def sentences(count=22, seed=1):
    """Inputs, and tags with -100 after each row's end."""
    x, y = torch.randint(WORDS, (2, count, 6), generator=torch.Generator().manual_seed(seed))
    lengths = torch.tensor([LENGTHS[(row * seed) % len(LENGTHS)] for row in range(count)])
    return TensorDataset(x, y.masked_fill(torch.arange(6) >= lengths[:, None], -100))


class Tagger(Observer, lx.SupervisedMixin, L.LightningModule):
    """Runs out of memory with more than `room` samples at once, `where` being "forward" or "backward"."""

    notes = ("sizes", "room")

    def __init__(self, room=99, where="forward", loss="cross_entropy", lazy=False, layers=list, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(WORDS, 6), *layers(), nn.Tanh())
        self.head = nn.Linear(6, WORDS)
        self.room, self.where, self.lazy, self.sizes = room, where, lazy, []
        self.set_optimizer({"name": "sgd", "lr": 0.5, "momentum": 0.5, "weight_decay": 0.01})
        self.set_loss({"name": loss, "class_dim": -1} if isinstance(loss, str) else loss, **options)
        self.set_metrics(["accuracy", "perplexity"], on_step=True)

    def forward(self, x):
        self.sizes.append(len(x))
        self.hidden_square = (hidden := self.body(x)).float().square().mean((1, 2))
        head = (lambda rows: self.lazy(self.head(rows))) if callable(self.lazy) else self.head
        logits = lx.LazyLogits(hidden, head) if self.lazy else self.head(hidden)
        if self.where == "forward":
            self.claim(len(x))
        elif hidden.requires_grad:
            hidden.register_hook(lambda _: self.claim(len(x)))  # by then the head has its gradient
        return logits

    def claim(self, samples):
        if samples > self.room:
            raise torch.OutOfMemoryError(f"no room for {samples} samples")

    def extra_losses(self, outputs, batch):
        return self.terms(vars(self).pop("hidden_square"), batch[0])

    def terms(self, squares, x):
        return {}


class Penalized(Tagger):
    """Adds a mean over samples to the mean over tokens."""

    def terms(self, squares, x):
        return {"size": squares.mean()}


class Counted(Tagger):
    """Adds a mean over some samples, which a part may lack, and a mean over all."""

    def terms(self, squares, x):
        chosen = x[:, 0] < 5
        return {
            "some": (squares.where(chosen, 0).sum() / chosen.sum().clamp(min=1), chosen.sum()),
            "all": squares.mean(),
        }


def sharded(kind):
    def configure_model(self):
        for layer in (self.body, self.head):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    return type(kind.__name__, (kind,), {"configure_model": configure_model})


def fit(model, *callbacks, data=None, size=8, make=make_trainer, validates=True, **options):
    """Train for two epochs, and return the Trainer."""
    loader = data if isinstance(data, DataLoader) else DataLoader(sentences() if data is None else data, size)
    options = {"max_epochs": 2, "logger": Records(), "log_every_n_steps": 1, **options}
    trainer = make(callbacks=list(callbacks), **options)
    trainer.fit(model, loader, loader if validates else None)
    return trainer


def results(trainer):
    state = trainer.lightning_module.state_dict()
    weights = {name: one.full_tensor() if hasattr(one, "full_tensor") else one for name, one in state.items()}
    return {name: one.cpu() for name, one in weights.items()} | {
        str(key): row for key, row in trainer.logger.rows.items()
    }


def assert_same_run(trainer, expected, tolerance=1e-5):
    """Compare the weights, and every value that was logged at any step."""
    torch.testing.assert_close(results(trainer), results(expected), rtol=tolerance, atol=tolerance)
