"""A bad value raises in whichever batch it comes, before anything that it has spoilt is logged or saved."""

import math
import random
import re
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.ranks import rank
from tests.support.resuming import Records

BATCHES, ROWS = 6, 4
TARGETS = {
    "yes/no": lambda: (torch.arange(ROWS) % 2).float(),
    "labels": lambda: torch.arange(ROWS) % 3,
    "float labels": lambda: (torch.arange(ROWS) % 3).float(),
    "rows": lambda: torch.eye(3)[torch.arange(ROWS) % 3],
    "multi-label": lambda: 1 - torch.eye(3)[torch.arange(ROWS) % 3],
}


@dataclass(frozen=True)
class Fault:
    loss: object
    metric: object
    targets: str
    value: float
    is_output: bool = False  # the outputs are probabilities, and the value is one of them

    def loader(self, place):
        batches = []
        for index in range(BATCHES):
            outputs = torch.randn(ROWS) if self.targets == "yes/no" else torch.randn(ROWS, 3)
            if self.is_output:
                outputs = outputs.sigmoid() if self.targets == "yes/no" else outputs.softmax(1)
            batches.append((outputs, TARGETS[self.targets]()))
            if index == place:
                batches[-1][not self.is_output].view(-1)[1] = self.value
        return DataLoader(batches, None)


def faults():
    def each(losses, metrics, targets, values, **options):
        users = [(loss, None) for loss in losses] + [(None, metric) for metric in metrics]
        return [Fault(*user, targets, value, **options) for user in users for value in values]

    logits = [{"name": name, "from_logits": True} for name in ("accuracy", "auc", "iou", "balanced_accuracy")]
    macro = {"name": "f1_score", "average": "macro", "from_logits": True}
    dice = {"name": "dice", "from_logits": True}
    binary = ["bce_with_logits", "ce", "focal", dice, nn.BCEWithLogitsLoss()]
    return [
        *each(binary, logits, "yes/no", [-100, 255, 1.7, math.nan]),
        *each(binary[:1], [{"name": "binary_accuracy", "from_logits": True}], "multi-label", [-100, 2]),
        *each(["ce", "focal", dice], [*logits, macro, "perplexity", "top_k_accuracy"], "labels", [255, 3, -1]),
        *each(["ce", "focal"], logits, "float labels", [1.7, math.nan]),
        *each(["ce", "focal"], logits[:2], "rows", [1, -1, math.nan]),
        *each(["bce", "dice"], ["auc", "recall"], "yes/no", [1.5, -0.5], is_output=True),
        *each(["kld", "dice"], ["auc"], "labels", [1.5], is_output=True),
    ]


FAULTS = faults()
ON_TARGETS = r"^(loss|metrics).*(ignore_index|[Mm]ask|from_logits|one-hot|whole numbers)"


class Echo(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))
        self.set_optimizer("sgd")
        self.set_loss(fault.loss or {"name": lambda outputs, targets: outputs.mean(), "whole": True})
        self.set_metrics(fault.metric)

    def forward(self, x):
        return x + 0 * self.unused


def check(fault, place, make=make_trainer, prepare=lambda model: model, **options):
    try:
        make(max_epochs=1, **options).fit(prepare(Echo(fault)), fault.loader(place))
    except ValueError as error:
        assert re.search(ON_TARGETS, str(error)), (fault, error)
    else:
        pytest.fail(f"{fault} passed in batch {place}")


@pytest.mark.filterwarnings("ignore:.*top_k_accuracy")
@pytest.mark.parametrize("seed", range(2))
def test_each_bad_value_raises_in_a_random_batch(seed):
    draw = random.Random(seed)
    for fault in FAULTS[seed::2]:
        check(fault, draw.randrange(BATCHES))


@pytest.mark.filterwarnings("ignore:.*top_k_accuracy")
def test_the_same_runs_pass_without_their_bad_value():
    for fault in {(str(one.loss), str(one.metric), one.targets, one.is_output): one for one in FAULTS}.values():
        (trainer := make_trainer(max_epochs=1)).fit(Echo(fault), fault.loader(None))
        assert all(value.isfinite() for value in trainer.callback_metrics.values()), fault


@pytest.mark.in_child
@pytest.mark.filterwarnings("ignore:.*top_k_accuracy")
def test_on_an_accelerator_each_raises_without_a_wait_in_its_step():
    install()
    draw = random.Random(0)
    for fault in FAULTS[::2]:
        check(fault, draw.randrange(1, BATCHES), make_device_trainer)


BINARY = Fault("bce_with_logits", "accuracy", "yes/no", -100)


@pytest.mark.in_child
def test_on_an_accelerator_nothing_spoilt_is_logged_or_saved():
    install()
    every_step = range(BATCHES)
    check(BINARY, 3, make_device_trainer, logger=(logger := Records()), log_every_n_steps=1, busy=every_step)
    assert [step for step, key in logger.rows if key == "train_loss_step"] == [0, 1, 2]

    check(BINARY, 3, make_device_trainer, callbacks=[lx.AutoResume("run", every=1, keep=9)], busy=every_step)
    assert max(torch.load(path)["global_step"] for path in Path("run").glob("*.pt")) == 3

    saver = ModelCheckpoint("all", every_n_train_steps=1, save_top_k=-1, save_on_exception=True)
    check(BINARY, 3, make_device_trainer, callbacks=[saver], enable_checkpointing=True, busy=every_step)
    assert max(torch.load(path)["global_step"] for path in Path("all").iterdir()) == 3

    with pytest.raises(ValueError, match=ON_TARGETS):
        make_device_trainer().validate(Echo(BINARY), BINARY.loader(3), verbose=False)
    assert make_device_trainer().validate(Echo(BINARY), BINARY.loader(None), verbose=False)[0]["val_loss"] > 0


@pytest.mark.two_ranks
def test_one_ranks_bad_value_stops_the_save_on_all_ranks():
    install()
    options = {"ranks": 2, "use_distributed_sampler": False, "busy": range(BATCHES)}
    check(BINARY, 3 if rank() else None, make_device_trainer, callbacks=[lx.AutoResume("run", every=2)], **options)
    assert max(torch.load(path)["global_step"] for path in Path("run").glob("*.pt")) == 2


@pytest.mark.in_child
def test_in_a_plain_loop_on_an_accelerator_it_raises_at_compute():
    device = install()
    for container in (lx.LossesContainer("bce_with_logits"), lx.MetricsContainer("accuracy", from_logits=True)):
        for outputs, targets in BINARY.loader(3):
            getattr(container, "update", container)(outputs.to(device), targets.to(device))
        with pytest.raises(ValueError, match=ON_TARGETS):
            container.compute()


@pytest.mark.slow
def test_a_compiled_loss_is_checked_too():
    try:
        for fault in (Fault("bce_with_logits", None, "yes/no", -100), Fault("ce", None, "labels", 255)):
            check(fault, 4, prepare=lambda model: torch.compile(model, backend="eager"))
    finally:
        torch.compiler.reset()
