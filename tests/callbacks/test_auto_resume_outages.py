"""AutoResume when the storage fails for a while."""

import contextlib
import errno
import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_extras as lx
from lightning_extras.checkpoints import storage
from tests.support.disk_faults import FullDisk, full_disk
from tests.support.ranks import rank
from tests.support.resuming import At, assert_same, caught, fit, names, shuffled, steps, weights

both_modes = pytest.mark.parametrize("background", [False, True])


def fail_with_io_error(*_):
    raise OSError(errno.EIO, "no answer")


@both_modes
def test_training_goes_on_while_the_disk_is_full(background):
    options = {"resume": {"every": 2, "keep": None, "background": background}, "max_epochs": 2}
    with caught() as warnings:
        trainer = fit("run", callbacks=lambda: [FullDisk(3, 7)], **options)
    assert steps("run") == [2, 8, 10, 12]
    assert len(warnings) == 2
    for warning, step in zip(warnings, (4, 6), strict=True):
        assert f"could not save '{os.path.abspath('run')}/step_{step}_" in warning
        assert "step_2_epoch_0.pt'. Training goes on" in warning
    assert_same(weights(trainer), weights(fit("straight", **options)))


@pytest.mark.parametrize(("is_resumed", "tries"), [(False, 4), (True, 7)])
def test_a_save_is_tried_again_after_longer_and_longer_waits(is_resumed, tries, monkeypatch):
    if is_resumed:
        fit("run", crash=2)
    failures, waits, replace = iter([True] * (tries - 1)), [], os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: fail_with_io_error() if next(failures, 0) else replace(*paths))
    monkeypatch.setattr(storage, "_sleep", waits.append)
    monkeypatch.setattr(storage, "FIRST_WAIT", 0.5)
    with pytest.warns(UserWarning, match=f"saved .*step_[23]_epoch_0.pt' at try {tries}, after OSError.*no answer"):
        fit("run", resume={"every": 2}, max_epochs=1)
    assert waits == [0.5, 1, 2, 4, 8, 16][: tries - 1] and lx.find_latest_step("run") == 6


@both_modes
def test_ten_failures_in_a_row_raise(background):
    with caught() as warnings, pytest.raises(OSError, match="(?s)10 saves in a row.*good checkpoint is .*step_1_"):
        fit("run", callbacks=lambda: [FullDisk(2, 100)], resume={"background": background})
    assert len(warnings) == 9 and names("run") == ["step_1_epoch_0.pt"]


def test_a_good_save_starts_the_count_again():
    with caught() as warnings:
        fit("run", callbacks=lambda: [FullDisk(2, 9), FullDisk(10, 17)])
    assert len(warnings) == 14 and lx.find_latest_step("run") == 18


@both_modes
@pytest.mark.parametrize("save", ["first", "last", "sigterm"])
def test_the_saves_that_a_run_depends_on_raise(save, background):
    callbacks = {
        "first": [FullDisk(1, 100)],
        "last": [FullDisk(5, 100)],
        "sigterm": [FullDisk(5, 100), At(5, lambda: signal.raise_signal(signal.SIGTERM))],
    }
    with pytest.raises(OSError) as error:
        fit("run", callbacks=lambda: callbacks[save], resume={"every": 4, "background": background}, max_epochs=1)
    assert error.value.errno == errno.EFBIG
    assert steps("run") == ([] if save == "first" else [4])


def test_a_sigterm_after_a_failed_save_still_saves():
    callbacks = [FullDisk(5, 7), At(7, lambda: signal.raise_signal(signal.SIGTERM))]
    with pytest.warns(UserWarning, match="could not save .*step_6_"), pytest.raises(SystemExit):
        fit("run", callbacks=lambda: callbacks, resume={"every": 3})
    assert steps("run") == [3, 7]


@pytest.mark.parametrize("operation", ["remove", "list_names"])
def test_errors_in_pruning_and_listing_only_warn(operation):
    with pytest.MonkeyPatch.context() as patch, caught() as warnings:
        callbacks = [At(1, lambda: patch.setattr(storage, operation, fail_with_io_error)), At(5, patch.undo)]
        fit("run", callbacks=lambda: callbacks, resume={"keep": 1, "background": False}, max_epochs=1)
    assert any("could not prune" in warning and "no answer" in warning for warning in warnings)
    assert steps("run") == [6]


def test_a_link_to_nothing_is_passed_over():
    fit("run", crash=8)
    for name in ("step_1_epoch_0.pt", "step_9_epoch_1.pt"):
        Path("run", name).symlink_to("gone")
    with pytest.warns(UserWarning, match="step_9_epoch_1.pt .it is a link to nothing"):
        assert fit("run").ckpt_path.endswith("step_7_epoch_1.pt")


def test_the_runs_own_records_do_not_end_it(monkeypatch):
    def callbacks():
        return [
            ModelCheckpoint("best", every_n_train_steps=2),
            At(1, lambda: monkeypatch.setattr(storage, "size_of", fail_with_io_error)),
        ]

    with pytest.warns(UserWarning, match="could not mark the place in a log"):
        fit("run", callbacks=callbacks, logger=TensorBoardLogger("."), enable_checkpointing=True, max_epochs=1)
    assert lx.find_latest_step("run") == 6


def test_run_log_keeps_its_lines_until_it_can_write_them():
    with pytest.warns(UserWarning, match="RunLog: could not write"):
        fit(None, callbacks=lambda: [lx.RunLog("."), FullDisk(5, 8, after=0)])
    lines = Path("log.txt").read_text().splitlines()
    assert [line[20:27] for line in lines[2:]] == ["epoch 0", "epoch 1", "epoch 2", "finishe"]


def test_the_plugin_tries_again_too(monkeypatch, caplog):
    with contextlib.ExitStack() as disk:
        disk.enter_context(full_disk(after=0))
        monkeypatch.setattr(storage, "_sleep", lambda _: disk.close())
        lx.SafeCheckpointIO().save_checkpoint({"step": 1}, "a.ckpt")
    assert lx.SafeCheckpointIO().load_checkpoint("a.ckpt") == {"step": 1} and "at try 2" in caplog.text


@pytest.mark.two_ranks
def test_two_ranks_go_on_together_and_stop_together():
    options = {"strategy": "ddp", "devices": 2, "train": lambda: shuffled(46), "resume": {"every": 2, "keep": None}}
    with caught() as warnings, pytest.raises(RuntimeError if rank() else OSError, match="too large"):
        fit("run", callbacks=lambda: [FullDisk(3, 5), FullDisk(11, 100)], max_epochs=2, **options)
    assert len(warnings) == (rank() == 0) and lx.find_latest_step("run") == 10
