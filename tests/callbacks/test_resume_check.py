"""`check_resume` passes a run that resumes exactly, and names the first thing that differs in one that doesn't."""

import os
import threading
import time
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.demos import BoringModel
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import Observer, make_trainer
from tests.support.resuming import Augmented, Plain, shuffled
from tests.support.stateful import Ema


def program(model=Plain, data=lambda: shuffled(16), seeded=True, **options):
    def fit(callbacks):
        if seeded:
            L.seed_everything(0, verbose=False)
        make_trainer(max_epochs=2, limit_val_batches=0, callbacks=callbacks, **options).fit(model(), data())

    return fit


class Counting(Observer, Plain):
    """Keeps a count that no checkpoint has, and lets it change something."""

    notes = ("_count",)

    def __init__(self, change):
        super().__init__()
        self._count, self._change = 0, change

    def on_train_batch_end(self, *_):
        self._count += 1
        self._change(self, self._count)


def set_rate(module, count):
    module.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / count


@pytest.mark.slow
def test_by_default_it_interrupts_inside_and_between_epochs_and_leaves_nothing_behind():
    starts = []

    class Noting(Plain):
        def on_fit_end(self):
            starts.append(self.trainer.ckpt_path and Path(self.trainer.ckpt_path).name)
            Path("output.txt").touch()

    before = os.getcwd()
    assert lx.check_resume(program(Noting)) is None
    assert [*filter(None, starts)] == [f"step_{step}_epoch_{step // 4}.pt" for step in (2, 4, 6, 8)]
    assert os.getcwd() == before and os.listdir() == []


class Drifting(Augmented):
    _loads = 0

    def __getitem__(self, index):
        self._loads += 1
        x, y = super().__getitem__(index)
        return x + self._loads, y


@pytest.mark.parametrize(
    ("fit", "words"),
    [
        (program(data=lambda: DataLoader(Drifting(16), 4)), r"step 3 \(epoch 0, batch 2\): the batch has other values"),
        (program(lambda: Counting(set_rate)), r"step 4 .*: the rate \(lr\) of group 0 is 0.1, not 0.033"),
        (
            program(lambda: Counting(lambda module, count: module.net[3].train(count < 3))),
            "step 4 .*: the attribute 'net.3.training' is True, not False",
        ),
        (
            program(lambda: Counting(lambda module, count: module.net[1].running_var.add_(count))),
            "step 4 .*: the buffer 'net.1.running_var' has other values",
        ),
        (
            program(lambda: Counting(lambda module, count: module.net[4].bias.data.add_(count == 6))),
            r"step 7 \(epoch 1, batch 2\): the weight 'net.4.bias' has other values",
        ),
    ],
    ids=["batch", "rate", "flag", "buffer", "weight"],
)
@pytest.mark.slow
def test_it_names_the_first_step_and_the_first_thing_that_differs(fit, words):
    with pytest.raises(AssertionError, match=f"After a resume from step 2, the run differs at {words}"):
        lx.check_resume(fit, steps=[2, 5])


def test_it_says_so_if_undisturbed_runs_differ():
    with pytest.raises(AssertionError, match=r"Two undisturbed runs differ already at step 1 .*Seed everything"):
        lx.check_resume(program(seeded=False))


def test_a_function_that_catches_errors_does_not_see_the_interruption():
    ends = []

    def fit(callbacks):
        try:
            program(data=lambda: shuffled(4))(callbacks)
        except Exception as error:  # noqa: BLE001
            ends.append(error)
        else:
            ends.append("finished")

    lx.check_resume(fit, steps=1)
    assert ends == ["finished"] * 3


@pytest.mark.parametrize(
    ("fit", "steps", "message"),
    [
        ("train.py", None, "fit is 'train.py'. Pass a function"),
        (program(), [0], "steps: 0 is too small"),
        (program(), [], "steps is empty"),
        (program(), 9, "steps: 9 is past the run's 8"),
        (lambda callbacks: program()([]), None, "saw no training step. Pass them to the Trainer"),
    ],
)
def test_bad_input_is_refused(fit, steps, message):
    with pytest.raises(ValueError, match=f"check_resume: .*{message}"):
        lx.check_resume(fit, steps)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_data_that_the_loader_hook_draws_is_the_same_after_a_resume(sanity_steps):
    def fit(callbacks):
        L.seed_everything(0)
        trainer = make_trainer(
            max_epochs=2, limit_train_batches=3, num_sanity_val_steps=sanity_steps, callbacks=callbacks
        )
        trainer.fit(BoringModel())  # its `train_dataloader` calls torch.randn

    lx.check_resume(fit, steps=[2, 3])


class Hidden(Plain):
    """Has state that no step reads, in a form that can't be stored."""

    def __init__(self, make, change):
        super().__init__()
        self.kept, self.change = make(self), change

    def on_train_batch_end(self, *_):
        self.kept = self.change(self.kept, self)


def counting():
    for number in range(99):
        yield 2 * number


class LockedEma(Ema):
    def __init__(self, model):
        super().__init__(model)
        self.lock = threading.Lock()


LOST = {
    "a helper with a lock": (lambda _: None, lambda ema, self: (ema := ema or LockedEma(self.net), ema.update())[0]),
    "an iterator": (lambda _: iter(range(99)), lambda numbers, _: (next(numbers), numbers)[1]),
    "a generator": (lambda _: counting(), lambda numbers, _: (next(numbers), numbers)[1]),
    "a closure": (lambda _: lambda: 0, lambda old, _: (lambda count: lambda: count)(old() + 1)),
}


@pytest.mark.filterwarnings("ignore:AutoResume.* be stored")
@pytest.mark.parametrize("name", LOST)
def test_it_compares_attributes_that_cannot_be_stored(name):
    with pytest.raises(AssertionError, match=r"from step 2, the run differs at step 3 .*: the attribute 'kept"):
        lx.check_resume(program(lambda: Hidden(*LOST[name]), limit_train_batches=3), steps=2)


def test_it_passes_an_average_and_leaves_out_the_time():
    def change(kept, _):
        kept["ema"].update()
        return kept | {"time": time.time(), "folder": Path.cwd()}

    lx.check_resume(program(lambda: Hidden(lambda self: {"ema": Ema(self.net)}, change)), steps=2)
