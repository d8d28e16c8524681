"""The checked arguments of `AutoResume`, for one fit."""

import hashlib
from dataclasses import dataclass

from lightning_extras.timing.durations import Duration


@dataclass(frozen=True)
class ResumeSettings:
    """`folder` is absolute. `versioned_logs` are the folders of `CSVLogger`s that choose a new one in each run."""

    folder: str
    every: Duration
    keep: int | None
    keep_every: Duration | None
    exact: bool
    background: bool
    applies_changes: bool
    save_frozen: bool
    check_finite: bool
    rate_was_tuned: bool
    versioned_logs: tuple[str, ...]

    @property
    def folder_id(self) -> str:
        """A digest of the folder's path, by which a resume tells its own run's file from one that was copied in."""
        return hashlib.sha256(self.folder.encode(errors="surrogateescape")).hexdigest()[:16]
