"""Modules and callbacks that keep state of their own, as real projects do."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import random
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.resuming import At, Augmented, expect_crash, seed_generators


class Ema:
    """Updates through `.data`, which torch's version counter doesn't see."""

    def __init__(self, model):
        self.model, self.updates = model, 0
        self.shadow = {name: param.detach().clone() for name, param in model.named_parameters()}

    def update(self):
        self.updates += 1
        for name, param in self.model.named_parameters():
            self.shadow[name].data.lerp_(param.data.to(self.shadow[name]), 1 / (1 + self.updates))

    def state_dict(self):
        return {"shadow": self.shadow}  # as often, it forgets the count

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class Sealed:
    """Shows its state only through `state_dict`."""

    def __init__(self):
        cell = [0]
        self.state_dict, self.add = lambda: {"total": cell[0]}, lambda number: cell.append(cell.pop() + number)
        self.load_state_dict = lambda state: cell.append(state["total"] + 0 * cell.pop())


class Slotted:
    __slots__ = ("__total", "count")

    def __init__(self, start=0.0):
        self.__total, self.count = start, 0

    def add(self, number):
        self.__total, self.count = self.__total + number, self.count + 1
        return self.__total / self.count


@dataclasses.dataclass(frozen=True)
class Plan:
    weights: tuple
    folder: Path


class Mode(enum.Enum):
    LOW, HIGH = 1, 2


Pair = collections.namedtuple("Pair", "first second")


def halve(number):
    return number / 2


def push(items, item, keep=5):
    items.append(item)
    del items[:-keep]


def rebind(make):
    return lambda owner, name, number: setattr(owner, name, make(getattr(owner, name), number))


def in_place(change):
    return lambda owner, name, number: change(getattr(owner, name), number)


def weighted_sum(values):
    return sum(float(value) / (place + 1) for place, value in enumerate(values))


# Each kind of attribute: its first value for a module, how a hook changes it given a number, and a number from it.
KINDS = {
    "counter": (lambda _: 0, rebind(lambda old, _: old + 1), float),
    "coefficient": (lambda _: 1.0, rebind(lambda old, number: old * 0.9 + number), float),
    "switch": (lambda _: 1, rebind(lambda old, _: True if old is False else not old), lambda on: len(repr(on))),
    "text": (lambda _: "", rebind(lambda old, number: f"{old[-9:]}{number:.2f}"), lambda text: sum(text.encode())),
    "none at first": (
        lambda _: None,
        rebind(lambda _, number: torch.full((40,), number)),
        lambda x: 0 if x is None else x[3],
    ),
    "tensor": (lambda _: torch.zeros(50), in_place(lambda x, number: x.data[7:9].add_(number)), torch.sum),
    "rolled": (lambda _: torch.arange(9000.0), in_place(lambda x, _: x.copy_(x.roll(2))), lambda x: x[0]),
    "resized": (
        lambda _: torch.ones(1),
        in_place(lambda x, n: setattr(x, "data", torch.cat([x, x[:1] * n]))),
        torch.sum,
    ),
    "bfloat16": (lambda _: torch.ones(2), rebind(lambda x, n: (x + n).bfloat16()), lambda x: (x / 3).sum()),
    "array": (lambda _: np.zeros(70, np.uint32), in_place(lambda x, n: np.add(x, int(9 * abs(n)), out=x)), np.sum),
    "numpy number": (lambda _: np.float32(1), rebind(lambda x, n: x / np.float32(3) + np.float32(n)), float),
    "list": (lambda _: [], in_place(lambda items, number: push(items, torch.tensor(number))), weighted_sum),
    "long list": (lambda _: list(range(99)), in_place(lambda items, n: random.shuffle(items)), weighted_sum),
    "queue": (lambda _: collections.deque(maxlen=3), in_place(collections.deque.append), weighted_sum),
    "new queue": (lambda _: (), rebind(lambda old, n: collections.deque([*old, n], 2)), weighted_sum),
    "set": (
        lambda _: set(),
        in_place(lambda items, number: items.add(round(number, 1))),
        lambda x: weighted_sum(sorted(x)),
    ),
    "dict": (
        lambda _: collections.OrderedDict(a=0, b=1, c=2),
        in_place(lambda items, n: (items.move_to_end(next(iter(items))), items.pop("c", 0), items.update(d=n))),
        lambda items: weighted_sum(items.values()),
    ),
    "defaultdict": (
        lambda _: None,
        rebind(lambda old, n: collections.defaultdict(list, {(1, 2): [n], **({Mode.LOW: old[1, 2]} if old else {})})),
        lambda items: 0 if items is None else sum(items[Mode.LOW] + items[1, 2]),
    ),
    "count": (lambda _: itertools.count(3), in_place(lambda count, _: next(count)), next),
    "swapped": (
        lambda _: {"old": torch.zeros(40), "new": torch.ones(40)},
        in_place(lambda two, n: two.update(old=two["new"], new=two["old"].add_(n))),
        lambda two: two["old"][0] - 2 * two["new"][0],
    ),
    "shared": (
        lambda _: [[0.0], [0.0]],
        lambda owner, name, n: push(getattr(owner, name)[0], n) if n > 0 else setattr(owner, name, [[n]] * 2),
        lambda lists: weighted_sum(lists[1]),
    ),
    "torch generator": (lambda _: torch.Generator().manual_seed(1), None, lambda one: torch.rand((), generator=one)),
    "numpy generator": (lambda _: np.random.default_rng(1), None, np.random.Generator.random),
    "RandomState": (lambda _: np.random.RandomState(1), None, np.random.RandomState.randn),
    "Random": (lambda _: random.Random(1), None, lambda one: one.gauss(0, 1)),
    "new generator": (
        lambda _: random.Random(0),
        rebind(lambda _, n: np.random.Generator(np.random.Philox(int(99 * abs(n))))),
        lambda one: one.random(),
    ),
    "average": (
        lambda module: Ema(module.net),
        in_place(lambda ema, _: ema.update()),
        lambda ema: ema.shadow["0.bias"][0],
    ),
    "new average": (
        lambda _: None,
        lambda owner, name, _: (
            getattr(owner, name) or setattr(owner, name, Ema(owner.model())) or getattr(owner, name)
        ).update(),
        lambda ema: 0 if ema is None else ema.shadow["0.bias"][0] - ema.model[0].bias[0].detach(),
    ),
    "sealed": (
        lambda _: Sealed(),
        in_place(lambda one, number: one.add(number)),
        lambda one: one.state_dict()["total"],
    ),
    "slots": (lambda _: Slotted(), rebind(lambda old, number: Slotted(old.add(number))), lambda one: one.add(0.5)),
    "values": (
        lambda _: Plan((0.0,), Path()),
        rebind(lambda old, n: Plan(Pair(n, Mode.HIGH if n > 0 else Mode.LOW), old.folder / "x")),
        lambda plan: plan.weights[0] + len(repr(plan)),
    ),
    "function": (
        lambda _: abs,
        rebind(
            lambda old, n: [torch.tanh, halve, functools.partial(torch.add, other=n), Slotted(n).add][int(99 * n) % 4]
        ),
        lambda function: function(torch.tensor(0.3)),
    ),
    "copy of the model": (
        lambda _: None,
        lambda owner, name, _: setattr(owner, name, copy.deepcopy(owner.model()).requires_grad_(False).eval()),
        lambda model: 0 if model is None else model(model[0].weight.new_ones(2, 4)).sum(),
    ),
}
HOOKS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_validation_end",
)


class Keeper:
    """Has an attribute of each kind in `plan`, which changes in the hook that goes with it."""

    def keep(self, module, plan):
        self.plan, self.model = plan, lambda: module.net
        for index, (kind, _) in enumerate(plan):
            setattr(self, f"{'_' * (index % 2)}kept{index}", KINDS[kind][0](module))

    def each(self):
        return ((f"{'_' * (index % 2)}kept{index}", KINDS[kind], hook) for index, (kind, hook) in enumerate(self.plan))

    def change(self, hook):
        for name, (_, change, _), own_hook in self.each():
            if change is not None and own_hook == hook:
                change(self, name, random.uniform(-1, 1))

    def numbers(self):
        return [float(read(getattr(self, name))) for name, (_, _, read), _ in self.each()]


class KeepingLayer(Keeper, nn.Module):
    pass


class KeepingCallback(Keeper, L.Callback):
    pass


class KeepingData(Keeper, L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Augmented(12), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Augmented(4), 4)


class Keeping(Keeper, L.LightningModule):
    """Every step depends on all that it, its layer, its callback and its data module keep, and `seen` has that."""

    def __init__(self, plans):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.2))
        self.layer, self.others, self.seen = KeepingLayer(), (KeepingCallback(), KeepingData()), []
        for keeper, plan in zip(self.keepers(), plans, strict=True):
            keeper.keep(self, plan)

    def keepers(self):
        return [self, self.layer, *self.others]

    def training_step(self, batch):
        self.seen.append([number for keeper in self.keepers() for number in keeper.numbers()])
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1]) * (2 + np.sin(sum(self.seen[-1])))

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.05)


for hook in HOOKS:
    setattr(Keeping, hook, lambda self, *_, hook=hook: [keeper.change(hook) for keeper in self.keepers()] and None)


def fit_keeping(folder, plans, crash=None, every=1, trainer=make_trainer, **options):
    """Run one process of a job, and return its module."""
    seed_generators(0)
    module = Keeping(plans)
    callback, data = module.others
    callbacks = [callback, lx.AutoResume(folder, every), *([At(crash)] if crash else [])]
    with expect_crash(bool(crash)):
        trainer(callbacks=callbacks, **{"max_epochs": 3, "limit_val_batches": 1, **options}).fit(module, data)
    return module


def assert_keeps(plans, crashes, **options):
    straight = fit_keeping("straight", plans, **options | {"every": 1000})
    for crash in [*crashes, None]:
        resumed = fit_keeping("resumed", plans, crash, **options)
    assert resumed.trainer.ckpt_path
    assert resumed.seen == straight.seen
    assert all(one.equal(other) for one, other in zip(resumed.parameters(), straight.parameters(), strict=True))
    return resumed
