"""Atomic, durable files on a disk or behind an fsspec URL.

fsspec's `rm`, `mv`, `cat` and `open` expand patterns, and its `exists` and `isdir` take any error for a no. So none of
them is used here.
"""

import contextlib
import errno
import os
import pickle
import posixpath
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

import tenacity
from fsspec import AbstractFileSystem

from lightning_extras.checkpoints import checksum
from lightning_extras.checkpoints.background import forks_allowed
from lightning_extras.checkpoints.filesystems import (
    Location,
    absolute,
    has_atomic_uploads,
    is_local,
    is_object_store,
    note_change,
    resolve,
)

_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{12}\.partial")
_NO_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_NO_FOLDER_SYNC = _NO_SYNC | {errno.EACCES, errno.EBADF, errno.EPERM}  # Windows can't even open a folder


def join(folder: Location, name: str) -> str:
    """Return the path or URL of `name` in `folder`."""
    return posixpath.join(absolute(folder), name)


def list_names(folder: Location) -> list[str]:
    """Return the names in a folder, from one fresh listing. A missing folder is empty; an unreadable one raises."""
    filesystem, inner = resolve(folder)
    try:
        entries: list[str] = filesystem.ls(inner, detail=False)
    except FileNotFoundError:
        return []
    if entries == [inner]:
        raise NotADirectoryError(f"{os.fspath(folder)!r} is a file. Name the folder that holds the checkpoints.")
    return [posixpath.basename(entry.rstrip("/")) for entry in entries]


def size_of(path: Location) -> int:
    """Return a file's size, or 0 if it is missing."""
    return 0 if (info := _info_of(path)) is None else int(info["size"])


def _info_of(path: Location) -> dict[str, Any] | None:
    filesystem, inner = resolve(path)
    try:
        return dict(filesystem.info(inner))
    except FileNotFoundError:
        return None
    except PermissionError:  # S3's answer for a missing object, if the right to list is limited to a prefix
        folder, name = posixpath.split(absolute(path))
        if not is_object_store(path) or name in list_names(folder):
            raise
        return None


def exists(path: Location) -> bool:
    """Return whether there is a file or folder at `path`. A failure to find out raises."""
    return _info_of(path) is not None


def is_folder(path: Location) -> bool:
    """Return whether there is a folder at `path`. A failure to find out raises."""
    return (info := _info_of(path)) is not None and info["type"] == "directory"


def open_to_read(path: Location) -> IO[bytes]:
    """Open a file for reading."""
    filesystem, inner = resolve(path)
    file: IO[bytes] = filesystem.open(inner, "rb")
    return file


def read_bytes(path: Location) -> bytes:
    """Return a small file's content."""
    filesystem, inner = resolve(path)
    return bytes(filesystem.cat_file(inner))


def write_bytes(path: Location, data: bytes) -> None:
    """Write a small file in place."""
    filesystem, inner = resolve(path)
    filesystem.pipe_file(inner, data)
    note_change(path)


def append_bytes(path: Location, data: bytes) -> None:
    """Add to a small file. At a URL it is written anew, since GCS and others take an append for an overwrite."""
    make_folder(posixpath.dirname(absolute(path)))
    if is_local(path):
        with open(absolute(path), "ab") as file:
            file.write(data)
    else:
        write_bytes(path, read_bytes(path) + data if exists(path) else data)


def cut_off(path: Location, size: int, rest: Location) -> None:
    """Shorten a file to `size` bytes, after writing the others to the file `rest`. A hard link to it keeps them all."""
    filesystem, inner = resolve(path)
    write_bytes(rest, filesystem.cat_file(inner, start=size))
    with replacing(path) as file:
        file.write(filesystem.cat_file(inner, end=size) if size else b"")


def make_folder(folder: Location) -> None:
    """Create a folder and its parents. An object store needs none, and fsspec would create a misspelt bucket."""
    if not is_object_store(folder):
        filesystem, inner = resolve(folder)
        filesystem.makedirs(inner, exist_ok=True)


def remove(path: Location) -> None:
    """Delete a file or folder, if it is there. Of a link, only the link goes."""
    filesystem, inner = resolve(path)
    with contextlib.suppress(FileNotFoundError):
        if not is_folder(path) or (is_local(path) and os.path.islink(inner)):
            filesystem.rm_file(inner)
        elif is_local(path):
            shutil.rmtree(inner)
        else:
            for name in list_names(path):
                remove(join(path, name))
            if not is_object_store(path):
                filesystem.rmdir(inner)
    note_change(path)


def temporary_path(path: Location) -> str:
    """Return a new, hidden name beside `path`."""
    folder, name = posixpath.split(absolute(path))
    return posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:12]}.partial")


def clear_leftovers(folder: Location, names: list[str], is_target: Callable[[str], object]) -> None:
    """Delete those of `names` that an interrupted save left behind, if `is_target` accepts the intended name."""
    for name in names:
        if (match := _TEMPORARY.fullmatch(name)) and is_target(match[1]):
            remove(join(folder, name))


def abort_uploads(folder: Location, is_target: Callable[[str], object]) -> None:
    """Drop the parts of interrupted uploads to a folder on S3, which no listing shows and which never expire."""
    filesystem, inner = resolve(folder)
    if not hasattr(filesystem, "list_multipart_uploads"):
        return
    bucket = inner.partition("/")[0]
    with contextlib.suppress(PermissionError):  # both calls need rights of their own
        for upload in filesystem.list_multipart_uploads(bucket):
            parent, name = posixpath.split(f"{bucket}/{upload['Key']}")
            if parent == inner and is_target(name):
                filesystem.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )


def write(checkpoint: dict[str, Any], path: Location, milestone: bool = False) -> None:
    """Save a checkpoint with its checksum. Whatever happens, `path` holds the whole old file or the whole new one."""
    with replacing(path) as file:
        checksum.dump(checkpoint, file, milestone)


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[IO[bytes]]:
    """Open a new file, which takes the place of any at `path` once this block has succeeded."""
    make_folder(posixpath.dirname(absolute(path)))
    with _uploading(path) if has_atomic_uploads(path) else _writing_beside(path) as file:
        yield file
    note_change(path)


@contextlib.contextmanager
def _uploading(path: Location) -> Iterator[IO[bytes]]:
    filesystem, inner = resolve(path)
    file = filesystem.open(inner, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        with contextlib.suppress(Exception):  # the first failure is the one to report
            file.discard()
        file.closed = True  # or freeing the object would close it, which publishes the part that was written
        raise


@contextlib.contextmanager
def _writing_beside(path: Location) -> Iterator[IO[bytes]]:
    temporary = temporary_path(path)
    filesystem, inner = resolve(temporary)
    with removed_on_failure(temporary):
        with filesystem.open(inner, "wb") as file:
            yield file
        publish(temporary, path)


@contextlib.contextmanager
def removed_on_failure(temporary: str) -> Iterator[None]:
    """Delete a temporary file or folder if this block raises."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # the first failure is the one to report
            remove(temporary)
        raise


def publish(temporary: str, path: Location) -> None:
    """Sync a finished file, or a folder of synced files, and give it its name."""
    (filesystem, source), (_, target) = resolve(temporary), resolve(path)
    if is_local(path):
        old = temporary_path(target) if os.path.isdir(source) and os.path.lexists(target) else None
        if old is not None:
            os.replace(target, old)  # a folder can't be replaced in one step
        sync(source)
        os.replace(source, target)
        sync(os.path.dirname(target))
        if old is not None:
            shutil.rmtree(old, ignore_errors=True)
    elif hasattr(filesystem, "mv_file"):  # GCS's rename
        filesystem.mv_file(source, target)
    elif type(filesystem).mv is AbstractFileSystem.mv:  # it has no rename of its own, and this one expands patterns
        filesystem.cp_file(source, target)
        filesystem.rm_file(source)
    else:
        filesystem.mv(source, target)


def sync(path: str) -> None:
    """Flush a local file or folder to its disk, unless the file system can't, as some network and FUSE ones can't."""
    is_file = not os.path.isdir(path)
    try:
        descriptor = os.open(path, os.O_RDWR if is_file else os.O_RDONLY)
        try:
            with forks_allowed():
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (_NO_SYNC if is_file else _NO_FOLDER_SYNC):
            raise


FIRST_WAIT = 0.5  # seconds; each further wait is twice as long
TRIES = 4  # over 3.5 seconds
PATIENT_TRIES = 7  # over 31.5 seconds


class SaveRefusedError(RuntimeError):
    """A save can't be made, for a reason that waiting won't change."""


def is_retryable(error: BaseException) -> bool:
    """Return whether another try could succeed. Each back end has errors of its own, so this lists the others."""
    lasting = (SaveRefusedError, FloatingPointError, pickle.PicklingError, TypeError, AttributeError)
    return isinstance(error, Exception) and not isinstance(error, lasting)


def retry(
    work: Callable[[], None], *, patient: bool = False, has_time: Callable[[float], bool] = lambda _: True
) -> list[BaseException]:
    """Call `work` until it succeeds, and return the errors on the way. If no try succeeds, raise the last error.

    `has_time` says whether a wait of so many seconds is still possible.
    """
    errors: list[BaseException] = []

    def note(state: tenacity.RetryCallState) -> None:
        if state.outcome is not None and (error := state.outcome.exception()) is not None:
            errors.append(error)

    def should_stop(state: tenacity.RetryCallState) -> bool:
        tries = state.attempt_number
        return tries >= (PATIENT_TRIES if patient else TRIES) or not has_time(FIRST_WAIT * 2 ** (tries - 1))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=should_stop,
        wait=tenacity.wait_exponential(FIRST_WAIT),
        before_sleep=note,
        sleep=_sleep,
        reraise=True,
    )
    retrying(work)
    return errors


def _sleep(seconds: float) -> None:
    with forks_allowed():
        time.sleep(seconds)
