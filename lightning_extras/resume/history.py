"""Which files a run has provably written.

A run is trained by one job after another. Each job draws a token, and stamps it into every checkpoint, with the tokens
of the jobs before it. Until its first save, it also leaves a small marker in the run's folder, so that the next job
knows of it.
"""

import hashlib
import json
import os
import uuid
from dataclasses import dataclass, field
from typing import Any

from lightning_extras._utils.messages import redact
from lightning_extras.checkpoints import reading, storage
from lightning_extras.checkpoints.filesystems import absolute, is_local
from lightning_extras.checkpoints.reading import Stamp

MARKER = ".lightning_extras_started."

Mark = dict[str, Any]  # a place in a log file; see `logs.py`


def folder_id(folder: str) -> str:
    """Return a digest of a folder's path, which tells the folder from its copies."""
    return hashlib.sha256(redact(folder).encode(errors="surrogateescape")).hexdigest()[:16]


@dataclass
class History:
    """What this job knows of its run's earlier jobs and files.

    Attributes:
        start: What this job goes on from: a checkpoint's fingerprint, or a digest of the config for a new run.
        jobs: The earlier jobs' tokens, each with the number of its last stamp that is part of this history.
        origin: The fingerprint of the `ckpt_path` that the run was last given.
        spared: The names of the run's checkpoints that are never pruned, though they are no milestones.
        saved_logs: Where the logs stood when that checkpoint was saved.
        later_logs: Where they stood when each job began that has gone on from there and saved nothing.
    """

    folder: str
    start: str | None
    jobs: dict[str, int] = field(default_factory=dict)
    origin: str | None = None
    spared: list[str] = field(default_factory=list)
    saved_logs: list[Mark] = field(default_factory=list)
    later_logs: list[Mark] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.token = f"{folder_id(self.folder)}.{uuid.uuid4().hex[:12]}"
        self._number = 0
        self._markers: list[str] = []

    @classmethod
    def read(cls, folder: str, path: str | None, config_digest: str | None, *, is_branch: bool = False) -> "History":
        """Return the history behind the checkpoint at `path`. A new run, or a branch, has none of that file's.

        Without a checkpoint, it is that of the jobs with the same `config_digest`, or of any job for None.
        """
        history = cls(folder, config_digest if path is None else reading.fingerprint(path))
        if path is not None and not is_branch and (stamp := reading.read_stamp(path)) is not None:
            history.jobs = {**stamp["jobs"], stamp["job"]: stamp["number"]}
            history.origin, history.spared, history.saved_logs = stamp["origin"], stamp["spared"], stamp["logs"]
        history._markers = [name for name in storage.list_names(folder) if name.startswith(MARKER)]
        for name in history._markers:
            try:
                marker = json.loads(storage.read_bytes(storage.join(folder, name)))
            except (OSError, ValueError):  # without it, that job's files only stay
                continue
            if history.start in (None, marker["start"]):
                history.jobs[name.removeprefix(MARKER)] = 0
                history.later_logs += marker["logs"]
        return history

    def has_written(self, job: str, path: str) -> bool:
        """Return whether the file that `job` wrote at `path` is this run's.

        Jobs from before the folder was copied or moved are the original's too, so only the files inside it count.
        """
        if job != self.token and job not in self.jobs:
            return False
        return job.startswith(folder_id(self.folder)) or _real(path).startswith(f"{_real(self.folder).rstrip('/')}/")

    def owns(self, path: str) -> bool:
        """Return whether this run has written the checkpoint at `path`."""
        return (stamp := reading.read_stamp(path)) is not None and self.has_written(stamp["job"], path)

    def may_prune(self, path: str) -> bool:
        """Return whether a checkpoint in the run's folder is the run's, and is not spared."""
        return os.path.basename(path) not in self.spared and self.owns(path)

    def undone(self, path: str) -> Stamp | None:
        """Return a checkpoint's stamp if an earlier job wrote it in steps that this one repeats, or else None."""
        stamp = reading.read_stamp(path)
        if stamp is None or stamp["job"] == self.token or not self.has_written(stamp["job"], path):
            return None
        return stamp if stamp["number"] > self.jobs[stamp["job"]] else None

    def next_stamp(self, logs: list[Mark], file: dict[str, Any] | None) -> str:
        """Return the stamp for a checkpoint that is built now."""
        self._number += 1
        stamp = Stamp(
            job=self.token,
            number=self._number,
            logs=logs,
            file=file,
            jobs=self.jobs,
            origin=self.origin,
            spared=self.spared,
        )
        return reading.stamp_as_text(stamp)

    def leave_marker(self, logs: list[Mark]) -> None:
        """Tell the next job of this one, and where the logs stand at its start."""
        self._markers.append(MARKER + self.token)
        marker = {"start": self.start, "logs": logs}
        storage.write_bytes(storage.join(self.folder, self._markers[-1]), json.dumps(marker).encode())

    def remove_markers(self) -> None:
        """Delete the markers, once a checkpoint lists their jobs."""
        while self._markers:
            storage.remove(storage.join(self.folder, self._markers[-1]))
            self._markers.pop()


def _real(path: str) -> str:
    return os.path.realpath(absolute(path)).replace(os.sep, "/") if is_local(path) else path
