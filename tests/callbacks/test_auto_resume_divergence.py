"""AutoResume when weights or optimizer states turn NaN or infinite."""

import functools
import threading

import lightning as L
import pytest
import torch

import lightning_extras as lx
from lightning_extras.checkpoints.nonfinite import FiniteCheck
from tests.support.ranks import rank
from tests.support.resuming import Plain, assert_same, fit, fit_from_yaml, shuffled, steps, weights

EVERY_4 = {"every": 4, "keep": 1}


class Spoil(L.Callback):
    """Writes `value` into the tensor that `pick` chooses, after step 10."""

    def __init__(self, pick=lambda module: module.net[0].weight, value=torch.nan):
        self.pick, self.value = pick, value

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 10:
            self.pick(module).data.view(-1)[0] = self.value


def second_moment(module):
    return module.trainer.optimizers[0].state[module.net[0].weight]["exp_avg_sq"]


FAULTS = {
    "weight": (lambda module: module.net[0].weight, torch.nan, "net.0.weight holds nan"),
    "buffer": (lambda module: module.net[1].running_var, torch.inf, "net.1.running_var holds inf"),
    "moment": (second_moment, torch.inf, "optimizer_states.0.state.0.exp_avg_sq holds inf"),
}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_diverged_run_stops_and_keeps_its_last_good_file(name, background):
    pick, value, fault = FAULTS[name]
    with pytest.raises(FloatingPointError, match=f"(?s)by step 12.*{fault}.*last good checkpoint is .*step_8_epoch_1"):
        fit("run", callbacks=lambda: [Spoil(pick, value)], resume=EVERY_4 | {"background": background})
    assert steps("run") == [8]


def test_the_end_of_a_diverged_run_is_not_saved_either():
    with pytest.raises(FloatingPointError, match="by step 11"):
        fit("run", callbacks=lambda: [Spoil()], resume=EVERY_4, max_steps=11)
    assert steps("run") == [8]


def test_a_resume_goes_back_past_files_from_after_a_divergence():
    unchecked = {"every": 4, "check_finite": False}
    fit("run", callbacks=lambda: [Spoil()], resume=unchecked, crash=17)
    assert steps("run") == [8, 12, 16]
    with pytest.raises(FloatingPointError, match="step_12_epoch_2.*diverged by step 12"):
        fit("other", ckpt_path="run/step_12_epoch_2.pt")
    with pytest.warns(UserWarning, match="passing over .*step_16.*step_12.*last good checkpoint, .*step_8_epoch_1"):
        resumed = fit("run", resume={"every": 4})
    assert_same(weights(resumed), weights(fit("straight", resume={"every": 1000})))


def test_a_folder_without_a_finite_file_raises():
    fit("run", callbacks=lambda: [Spoil()], resume=EVERY_4 | {"check_finite": False}, crash=13)
    with pytest.raises(FloatingPointError, match="can't go on from .*step_12"):
        fit("run")


class Masked(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        self.register_buffer("best", torch.tensor([torch.inf, torch.nan]))
        self.register_buffer("filled_later", torch.zeros(3))
        self.register_buffer("huge", torch.full((4,), 3e38))  # its sum overflows

    def on_train_batch_start(self, *_):
        self.filled_later[0] = -torch.inf


def test_values_that_were_always_infinite_are_no_fault():
    straight = fit("straight", model=Masked)
    fit("run", model=Masked, crash=8)
    assert_same(list(fit("run", model=Masked).model.parameters()), list(straight.model.parameters()))


def test_a_mask_that_gains_a_nan_is_a_fault():
    with pytest.raises(FloatingPointError, match="mask holds nan"):
        fit("run", model=Masked, callbacks=lambda: [Spoil(lambda module: module.mask)])


def test_a_background_save_checks_its_copy_in_the_writers_thread(monkeypatch):
    threads, faults = set(), FiniteCheck.faults
    monkeypatch.setattr(FiniteCheck, "faults", lambda *all_: threads.add(threading.current_thread()) or faults(*all_))
    fit("run", resume=EVERY_4)
    assert {thread.name for thread in threads} == {"checkpoint writer"}


def test_steps_that_a_scaler_drops_are_no_fault():
    def scaled():
        return L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**24))

    trainer = fit("run", plugins=[scaled()], max_epochs=2)
    assert trainer.precision_plugin.scaler.get_scale() < 2**24 and lx.find_latest_step("run") == 12


@pytest.mark.usefixtures("no_arguments")
@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_the_check_can_be_turned_off_in_yaml():
    class Diverged(Plain):
        train_dataloader = staticmethod(shuffled)

        def __init__(self):
            super().__init__(lr=torch.inf)

    fit_diverged = functools.partial(fit_from_yaml, Diverged)
    limits = ["--trainer.max_steps=2", "--trainer.limit_val_batches=0"]
    with pytest.raises(FloatingPointError, match="There is no checkpoint yet"):
        fit_diverged("{dirpath: run}", *limits)
    fit_diverged("{dirpath: run, check_finite: false}", *limits)
    assert steps("run") == [2]


@pytest.mark.two_ranks
def test_both_ranks_stop():
    options = {"strategy": "ddp", "devices": 2, "train": lambda: shuffled(46), "resume": EVERY_4}
    with pytest.raises(RuntimeError if rank() else FloatingPointError, match="diverged by step 12"):
        fit("run", callbacks=lambda: [Spoil()], **options)
    assert lx.find_latest_step("run") == 8


@pytest.mark.gpu
@pytest.mark.parametrize("background", [False, True])
def test_a_divergence_on_a_gpu(background):
    options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed"}
    with pytest.raises(FloatingPointError, match="by step 12"):
        fit("run", callbacks=lambda: [Spoil()], resume=EVERY_4 | {"background": background}, **options)
    assert steps("run") == [8]
