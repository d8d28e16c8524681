"""Let one live job at a time use a run's folder.

Object stores and many cluster file systems have no locks. So each job writes a small file of its own into the folder,
and rewrites it every few seconds. A file whose process is gone, or that has stopped changing, is a dead job's.

A job writes its file first and looks for others then, so of two jobs at least one sees the other. It gives way to a job
that holds the folder. If both are still asking, the file with the lower name wins.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from lightning_extras._utils.messages import redact
from lightning_extras.checkpoints import background, storage
from lightning_extras.checkpoints.filesystems import is_object_store, without_caches
from lightning_extras.checkpoints.storage import SaveRefusedError

HEARTBEAT = 5.0  # seconds between two writes of the file
LEASE = 15.0  # seconds without a change, after which its job counts as dead

_NAME = re.compile(r"\.lightning_extras_job\.(?P<machine>[0-9a-f]+)\.(?P<pid>[0-9]+)\.[0-9a-f]+")
_log = logging.getLogger(__name__)
_in_this_process: set[str] = set()  # the names of the claims that are not released yet


class FolderClaim:
    """One job's claim on a folder. Used as a context manager, it raises if another live job has the folder."""

    def __init__(self, folder: str) -> None:
        self._folder = without_caches(folder)
        self._name = f".lightning_extras_job.{_machine()}.{os.getpid()}.{uuid.uuid4().hex[:12]}"
        self.path = storage.join(self._folder, self._name)
        self._job = _describe_this_job()
        self._holds = self._is_lost = self.is_written = False
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="folder claim", daemon=True)

    def __enter__(self) -> "FolderClaim":
        _in_this_process.add(self._name)
        try:
            self._write()
            background.watch_forks()
            self._heart.start()
            self._outlast_others()
            self._holds = True
            self._write()
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Leave the folder to the next job, if this one has it."""
        if self._name not in _in_this_process:
            return
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        _in_this_process.discard(self._name)
        with contextlib.suppress(Exception):  # the next job clears it
            storage.remove(self.path)

    def require(self) -> None:
        """Raise if another job has taken the folder over, as it may when this one was suspended or cut off."""
        if self._holds and self.is_written and not self._is_lost and not storage.exists(self.path):
            self._is_lost = any((_read(storage.join(self._folder, name)) or {}).get("holds") for name in self._others())
        if self._is_lost:
            raise SaveRefusedError(
                f"AutoResume: another job has taken over {self._folder!r}, while this one showed no sign of life for "
                f"{LEASE:g} seconds. This one stops, so that the other can go on."
            )

    def _write(self) -> None:
        """Write the file. A full or read-only folder is no reason to stop: the first save reports that."""
        content = {"job": self._job, "folder": redact(self._folder), "holds": self._holds, "time": time.time()}
        try:
            storage.write_bytes(self.path, json.dumps(content).encode())
            self.is_written = True
        except OSError as error:
            if isinstance(error, FileNotFoundError) and is_object_store(self._folder):
                raise FileNotFoundError(
                    f"AutoResume: the bucket of dirpath {self._folder!r} doesn't exist. Check its name, or create it."
                ) from error

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with background.forks_held_back(), contextlib.suppress(Exception):  # the saves report trouble
                self.require()
                self._write()

    def _others(self) -> list[str]:
        return [name for name in storage.list_names(self._folder) if _NAME.fullmatch(name) and name != self._name]

    def _outlast_others(self) -> None:
        """Wait until each other claim is withdrawn or has proved dead. Raise if one is alive and goes first."""
        others = {name: _OtherClaim(self._folder, name) for name in self._others()}
        while others:
            for name, other in list(others.items()):
                is_alive = other.is_alive()
                if is_alive is False:
                    with contextlib.suppress(OSError):
                        storage.remove(others.pop(name).path)
                elif is_alive and (other.content["holds"] or name < self._name):
                    raise SaveRefusedError(
                        f"AutoResume: {self._folder!r} is in use by {other.content['job']}. "
                        "Stop that job first, or give this one another dirpath."
                    )
            if others:
                time.sleep(HEARTBEAT / 20)


class _OtherClaim:
    """Watches the file of another job."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self.path = folder, storage.join(folder, name)
        machine, pid = name.split(".")[2:4]
        self._pid = int(pid) if machine == _machine() else None
        self.content: dict[str, Any] = {}
        self._has_changed = self._is_announced = False
        self._deadline = time.monotonic() + LEASE

    def is_alive(self) -> bool | None:
        """Return whether the job is alive, or None if it is too early to tell. No two machines' clocks are compared."""
        content = _read(self.path)
        if content is None:
            return False
        if content and content != self.content:
            self._has_changed, self.content = bool(self.content), content
            self._deadline = time.monotonic() + LEASE
        if (by_process := self._ask_this_machine()) is not None:
            return by_process
        if time.monotonic() > self._deadline:
            return False
        if self._has_changed:
            return True
        if self.content and not self._is_announced:
            self._is_announced = True
            _log.info(f"AutoResume: waiting up to {LEASE:g} seconds to see whether {self.content['job']} still runs.")
        return None

    def _ask_this_machine(self) -> bool | None:
        """Answer at once for a job on this machine, where its process tells."""
        if self._pid is None:
            return None
        try:
            process = psutil.Process(self._pid)
            status, started = process.status(), process.create_time()
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None
        if status == psutil.STATUS_ZOMBIE:
            return False
        if not self.content:
            return None
        if started > self.content["time"] + 1:  # a later process has got the same id
            return False
        if self._pid == os.getpid() and os.path.basename(self.path) not in _in_this_process:
            return False
        if self.content["folder"] != redact(self._folder):  # a copy of the job's folder, or another path to it
            return None
        return True if status == psutil.STATUS_STOPPED or time.time() - self.content["time"] < LEASE else None


def _read(path: str) -> dict[str, Any] | None:
    """Return a claim's content, nothing if it is being rewritten, or None if it is gone."""
    try:
        return dict(json.loads(storage.read_bytes(path)))
    except FileNotFoundError:
        return None
    except ValueError:
        return {}


def _machine() -> str:
    """Return a digest that two processes share only if each can look up the other's id. Containers can't."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # only Linux has these
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]


def _describe_this_job() -> str:
    slurm = f" (SLURM job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} on {socket.gethostname()}{slurm}, started {time.strftime('%Y-%m-%d %H:%M:%S %Z')}"
