"""The bytes of a checkpoint: `torch.save`'s zip file, with a SHA-256 of the whole as its comment."""

import contextlib
import errno
import hashlib
import os
import pickle
import zipfile
import zlib
from typing import IO, Any, cast

import torch

from lightning_extras.checkpoints.background import forks_allowed

_MARK = b"lightning_extras sha256 "
_MILESTONE = b"milestone "  # ahead of `_MARK`, in a file that is never pruned
_DIGITS = 64
_COMMENT = len(_MARK) + _DIGITS
_CHUNK = 4 << 20
# A zip file without a comment ends in a record of 22 bytes, whose last two are the comment's length.
_END_SIGNATURE, _END_SIZE = b"PK\x05\x06", 22
_DOS_DIRECTORY = 0x10


class DamagedCheckpointError(RuntimeError):
    """A checkpoint can be read, but is not what was written."""


class _HashingFile:
    """Hashes what is written to it. It holds back the last two bytes, the length of the zip comment."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self._held = b""
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        if len(view) < 2:
            view, self._held = memoryview(self._held + view), b""
        self._write(self._held)
        body = view[:-2]
        for start in range(0, len(body), _CHUNK):  # a remote file would buffer a whole tensor
            self._write(body[start : start + _CHUNK])
        self._held = bytes(view[-2:])
        return len(data)

    def flush(self) -> None:
        """Do nothing, since whoever opened the file flushes it."""

    def write_checksum(self, prefix: bytes) -> None:
        self._write((len(prefix) + _COMMENT).to_bytes(2, "little") + prefix + _MARK)
        self._write(self._hash.hexdigest().encode())

    def _write(self, data: bytes | memoryview) -> None:
        if self.error is None:
            try:
                with forks_allowed():
                    self._hash.update(data)
                self._file.write(data)
            except BaseException as error:  # noqa: BLE001  # `dump` raises it, since torch would hide its cause
                self.error = error


def dump(checkpoint: dict[str, Any], file: IO[bytes], milestone: bool = False) -> None:
    """Write `checkpoint` and its checksum in one pass, without a copy in memory."""
    hashing = _HashingFile(file)
    torch.save(checkpoint, cast(IO[bytes], hashing))
    hashing.write_checksum(_MILESTONE if milestone else b"")
    if hashing.error is not None:
        raise hashing.error


def has_checksum(file: IO[bytes]) -> bool:
    """Return whether `dump` wrote this file, by its last bytes alone."""
    return _tail(file, _COMMENT).startswith(_MARK)


def is_milestone(file: IO[bytes]) -> bool:
    """Return whether `dump` wrote this file as a milestone."""
    return _tail(file, len(_MILESTONE) + _COMMENT).startswith(_MILESTONE + _MARK)


def has_training_state(file: IO[bytes]) -> bool:
    """Return whether a valid file holds more than weights. It looks for Lightning's key, and unpickles nothing."""
    with zipfile.ZipFile(file) as archive:
        return any(b"lr_schedulers" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))


def find_damage(file: IO[bytes]) -> str | None:
    """Return what is wrong with a checkpoint file, or `None` if it is valid."""
    if has_checksum(file):
        return None if sha256(file, leave=_DIGITS).encode() == file.read() else "its checksum does not match"
    if not ends_like_a_zip_file(file):
        return "it is cut short, or its end is damaged"
    try:
        return _find_zip_damage(file)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a seek to a damaged offset; any other failure says nothing about the file
            raise
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError, OverflowError):
        pass
    return "its zip structure is damaged"


def ends_like_a_zip_file(file: IO[bytes]) -> bool:
    """Return whether a file ends as one of `torch.save` does."""
    end = _tail(file, _END_SIZE)
    return end.startswith(_END_SIGNATURE) and end.endswith(b"\0\0")


def sha256(file: IO[bytes], leave: int = 0) -> str:
    """Return the SHA-256 of all but the last `leave` bytes of a file, which are then the next to be read."""
    covered = file.seek(0, os.SEEK_END) - leave
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, covered, _CHUNK):
        chunk = file.read(min(_CHUNK, covered - start))
        with forks_allowed():
            digest.update(chunk)
    return digest.hexdigest()


def _tail(file: IO[bytes], length: int) -> bytes:
    file.seek(max(0, file.seek(0, os.SEEK_END) - length))
    return file.read(length)


def _find_zip_damage(file: IO[bytes]) -> str | None:
    """Check a file that has no checksum as well as its format allows."""
    with zipfile.ZipFile(file) as archive:
        # torch reads nothing from a member that is marked as a directory, and returns whatever was in memory.
        if any(member.external_attr & _DOS_DIRECTORY for member in archive.infolist()) or archive.testzip():
            return "one of its zip members is damaged"
    file.seek(0)
    with contextlib.suppress(pickle.UnpicklingError):  # classes that the safe loader refuses are not damage
        torch.load(file, map_location="cpu", weights_only=True)
    return None
