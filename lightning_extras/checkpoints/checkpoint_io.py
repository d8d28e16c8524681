"""The plugin that gives any checkpoint callback atomic, checksummed saves."""

import contextlib
import logging
import pickle
import posixpath
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning_extras._compat.packages import CheckpointIO
from lightning_extras._utils.messages import redact, redacting_errors
from lightning_extras.checkpoints import reading, storage
from lightning_extras.checkpoints.background import SaveQueue, wait_for_saves
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.checkpoints.nonfinite import WEIGHTS, kinds_in, named_tensors
from lightning_extras.config.errors import list_some
from lightning_extras.config.values import flag

_log = logging.getLogger(__name__)


class SafeCheckpointIO(CheckpointIO):
    """Save checkpoints atomically and with a checksum, and refuse to load a damaged one.

    This plugin is for `ModelCheckpoint` and `trainer.save_checkpoint`. Plain `torch.load` still opens the files.

    Args:
        background: Write from a thread, out of one extra copy of the state. A failure is raised by the next save or
            load, or at the end of the run.
        check_finite: Raise in place of replacing or deleting a file for one whose weights or optimizer states have
            turned NaN or infinite.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(plugins=[lx.SafeCheckpointIO(background=True)])
    """

    def __init__(self, background: bool = False, *, check_finite: bool = True) -> None:
        super().__init__()
        self.background = flag(background, "SafeCheckpointIO: background")
        self.check_finite = flag(check_finite, "SafeCheckpointIO: check_finite")
        self._writer = SaveQueue(background)
        self._latest: dict[str, set[str]] = {}  # the non-finite values in each tensor of the latest checkpoint
        self._found: dict[str, dict[str, set[str]]] = {}  # the same for each file that was saved with any
        self._listings: dict[str, list[str]] = {}  # each folder's hidden names, at the first save into it

    @redacting_errors()
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        """Write `checkpoint` atomically. If the storage fails, try again for a few seconds."""
        if storage_options is not None:
            raise TypeError(
                "SafeCheckpointIO: storage_options is not supported, since a load could not repeat it. "
                "Configure the file system through fsspec's own config or its environment variables."
            )
        self._writer.save(checkpoint, partial(self._write, path=absolute(path)))

    @redacting_errors()
    def load_checkpoint(
        self, path: str | Path, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify a checkpoint and load it, onto the CPU unless `map_location` says otherwise."""
        self._writer.wait()
        wait_for_saves()
        reading.require_valid(path)
        return reading.PlainReader().load_checkpoint(path, map_location, weights_only)

    @redacting_errors()
    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete a checkpoint, once the saves before this call have succeeded."""
        self._writer.then(partial(self._remove, absolute(path)))

    def teardown(self) -> None:
        """Wait for the last save."""
        self._writer.close()

    def _write(self, checkpoint: dict[str, Any], path: str) -> None:
        found = _nonfinite_values(checkpoint) if self.check_finite else {}
        self._latest = self._latest if found == self._latest else found  # so that the files share one
        self._require_no_worse_than(path)
        self._clear_leftovers(path)
        if errors := storage.retry(partial(storage.write, checkpoint, path)):
            _log.warning(redact(f"SafeCheckpointIO: saved {path!r} at try {len(errors) + 1}, after {errors[0]!r}."))
        if any(found.values()):
            self._found[path] = self._latest
        else:
            self._found.pop(path, None)

    def _remove(self, path: str) -> None:
        self._require_no_worse_than(path)
        self._found.pop(path, None)
        try:
            storage.remove(path)
        except Exception as error:  # noqa: BLE001  # each back end has errors of its own
            _log.warning(redact(f"SafeCheckpointIO: could not delete {path!r}: {error!r}"))

    def _require_no_worse_than(self, path: str) -> None:
        """Raise if the latest checkpoint has a kind of non-finite value in a tensor where the one at `path` has not."""
        if not any(self._latest.values()):
            return
        old = self._found.get(path) or self._read_values(path)
        new = {name: kinds - old[name] for name, kinds in self._latest.items() if name in old}
        if faults := [f"{name} holds {max(kinds)}" for name, kinds in new.items() if kinds]:
            raise FloatingPointError(
                f"SafeCheckpointIO: the run has diverged, so {path!r} is kept as it is: {list_some(faults)}.\n"
                "Go on from that file with a lower rate. If these values are meant, pass check_finite=False."
            )

    def _read_values(self, path: str) -> dict[str, set[str]]:
        if not storage.exists(path) or reading.find_damage(path):
            return {}
        try:
            return _nonfinite_values(reading.PlainReader().load_checkpoint(path, None, True))
        except pickle.UnpicklingError:  # it can't be looked at, so only NaN counts, and not a mask's infinities
            return {name: {"inf", "-inf"} for name in self._latest}

    def _clear_leftovers(self, path: str) -> None:
        """Delete what a killed save of this file has left."""
        folder, name = posixpath.split(path)
        with contextlib.suppress(OSError):  # a save doesn't depend on this
            if folder not in self._listings:
                self._listings[folder] = [one for one in storage.list_names(folder) if one.startswith(".")]
            storage.clear_leftovers(folder, self._listings[folder], name.__eq__)


def _nonfinite_values(checkpoint: dict[str, Any]) -> dict[str, set[str]]:
    parts = [named_tensors(checkpoint[key], key) for key in (*WEIGHTS, "optimizer_states") if key in checkpoint]
    return {name: kinds_in(tensor) for part in parts for name, tensor in part}
