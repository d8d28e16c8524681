import builtins
import os
from pathlib import Path

import pytest
import torch

import lightning_extras as lx
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from tests.support.disk_faults import flip_a_bit


def put(*names, folder="run"):
    for name in names:
        lx.SafeCheckpointIO().save_checkpoint({"weights": torch.arange(500.0)}, f"{folder}/{name}")


def touch(*names):
    Path("run").mkdir(exist_ok=True)
    for name in names:
        Path("run", name).touch()


@pytest.mark.parametrize("folder", ["missing", Path("missing/deeper"), ".", "memory://missing"])
def test_a_missing_or_empty_folder(folder):
    assert lx.find_latest_step(folder) == 0
    assert lx.find_latest_epoch(folder, 0) == -1
    assert lx.find_latest_epoch_and_step(folder) == (0, -1)
    assert lx.latest_checkpoint(folder) is None


def test_names_are_ordered_as_numbers_and_others_are_ignored():
    touch("step_9_epoch_30.pt", "step_100_epoch_9.pt", "step_100_epoch_10.pt", "step_20_epoch_2.pt")
    touch("step_999_epoch_1.pt.bak", "xstep_999_epoch_1.pt", "step_x_epoch_1.pt", "step_999.pt", "log.txt")
    touch(".step_999_epoch_1.pt.0123456789ab.partial")
    assert lx.find_latest_step("run") == 100
    assert [lx.find_latest_epoch("run", step) for step in (100, 9, 5)] == [10, 30, -1]
    assert lx.find_latest_epoch_and_step(Path("run")) == (100, 10)


def test_the_order_never_depends_on_file_times(tmp_path):
    put("step_10_epoch_1.pt", "step_9_epoch_1.pt")
    os.utime("run/step_10_epoch_1.pt", (0, 0))
    assert lx.latest_checkpoint("run/") == str(tmp_path / "run/step_10_epoch_1.pt")


@pytest.mark.parametrize(
    ("newest", "other"),
    [
        ("epoch=1-step=12.ckpt", "step_9_epoch_1.pt"),
        ("step_12_epoch_1.pt", "epoch=1-step=12.ckpt"),
        ("epoch=1-step=12-v10.ckpt", "epoch=1-step=12-v9.ckpt"),
        ("epoch=1-step=12.ckpt", "last.ckpt"),
    ],
)
def test_lightnings_files_are_found_without_a_checksum(newest, other):
    Path("run").mkdir()
    for name in (newest, other):
        torch.save({}, f"run/{name}")
    assert Path(lx.latest_checkpoint("run")).name == newest


def test_damaged_files_and_half_written_folders_are_passed_over_with_one_warning():
    put("step_1_epoch_0.pt", "step_2_epoch_0.pt", "step_3_epoch_0.pt", "step_5_epoch_0.pt/__0_0.distcp")
    flip_a_bit("run/step_3_epoch_0.pt")
    touch("step_4_epoch_0.pt")
    with pytest.warns(UserWarning, match="unfinished folder.*cut short.*checksum.*Using step_2_epoch_0.pt") as warned:
        assert lx.latest_checkpoint("run").endswith("step_2_epoch_0.pt")
    assert len(warned) == 1


def test_if_all_are_damaged_it_raises_and_names_the_folder():
    touch(*(f"step_{step}_epoch_0.pt" for step in range(50)))
    with pytest.raises(DamagedCheckpointError, match=r"No checkpoint in 'run' is valid.* and 47 more"):
        lx.latest_checkpoint("run")


@pytest.mark.parametrize("find", [lx.latest_checkpoint, lx.find_latest_step])
def test_a_folder_that_cannot_be_read_is_not_an_empty_one(find):
    Path("file").touch()
    Path("loop").symlink_to("loop")  # unreadable for root too
    for folder in ("file", "file/below", "loop"):
        with pytest.raises(OSError):
            find(folder)


def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(monkeypatch):
    put("step_1_epoch_0.pt", "step_2_epoch_0.pt")

    def refuse(path, *_, **__):
        raise PermissionError(path)

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(builtins, "open", refuse)
        lx.latest_checkpoint("run")


def test_among_many_files_it_reads_one_listing_and_one_file(monkeypatch):
    put("step_10000_epoch_0.pt")
    touch(*(f"step_{step}_epoch_0.pt" for step in range(2000)))
    listed, opened, scandir, open_ = [], [], os.scandir, open
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        patch.setattr(builtins, "open", lambda path, *a, **k: opened.append(path) or open_(path, *a, **k))
        found = lx.latest_checkpoint("run")
    assert len(listed) == 1 and opened == [found]
