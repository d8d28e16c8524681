"""The folder of a sharded checkpoint: write its shards, and list and verify their checksums."""

import contextlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lightning_extras.checkpoints import checksum, storage
from lightning_extras.checkpoints.background import forks_allowed
from lightning_extras.checkpoints.filesystems import Location

STATE = "meta.pt"  # Lightning's name for the file with all but the shards
INDEX = ".metadata"  # torch's index of the shards
CHECKSUMS = "SHA256SUMS"
MILESTONE = "milestone"  # an empty file in a folder that is never pruned

_SHARD = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
_READERS = 8


def rank_of(name: str) -> int:
    """Return the rank that writes a file.

    >>> rank_of("__3_0.distcp"), rank_of("meta.pt")
    (3, 0)
    """
    match = _SHARD.fullmatch(name)
    return int(match[1]) if match else 0


def save(state: dict[str, Any], folder: str, group: Any) -> None:
    """Write this rank's shards of a state that is on the CPU, without a sync. Every rank of `group` must call it."""
    from torch.distributed.checkpoint import default_planner, filesystem, state_dict_saver  # slow to import

    class Planner(default_planner.DefaultSavePlanner):
        def resolve_data(self, write_item: Any) -> Any:
            with forks_allowed():  # a waiting fork goes ahead before each tensor
                pass
            return super().resolve_data(write_item)

    writer = filesystem.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # that would use CUDA
    with plain_errors():
        state_dict_saver.save(state, storage_writer=writer, planner=Planner(), process_group=group)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn torch's report of the ranks that failed, which is no `Exception`, into an `OSError`."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as report:
        rank, (error, _) = min(report.failures.items())
        raise OSError(f"rank {rank} could not write its shard: {error!r}") from report


def digest_of(folder: Location, name: str) -> str:
    """Return the SHA-256 of one of the folder's files."""
    with storage.open_to_read(storage.join(folder, name)) as file:
        return checksum.sha256(file)


def write_checksums(folder: str, digests: dict[str, str]) -> None:
    """Write the list in the format of `sha256sum`."""
    path = storage.join(folder, CHECKSUMS)
    storage.write_bytes(path, "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode())
    storage.sync(path)


def is_finished(folder: Location) -> bool:
    """Return whether a save got as far as the files that it writes last."""
    return {STATE, INDEX} <= set(storage.list_names(folder))


def find_missing(folder: Location) -> str | None:
    """Return what the folder lacks, or `None`. It reads no shard."""
    if not is_finished(folder):
        return "it is an unfinished folder"
    missing = set(_indexed_shards(folder)).difference(storage.list_names(folder))
    return f"it lacks {min(missing)}" if missing else None


def find_damage(folder: Location) -> str | None:
    """Return what is wrong with the folder, or `None` if it is valid."""
    if missing := find_missing(folder):
        return missing
    if not storage.exists(storage.join(folder, CHECKSUMS)):
        return _find_damage_without_checksums(folder)
    listed = storage.read_bytes(storage.join(folder, CHECKSUMS)).splitlines()
    names = [INDEX, STATE, *_indexed_shards(folder)]
    with ThreadPoolExecutor(_READERS) as pool:
        digests = list(pool.map(lambda name: digest_of(folder, name), names))
    wrong = [name for name, digest in zip(names, digests, strict=True) if f"{digest}  {name}".encode() not in listed]
    return f"the checksum of {wrong[0]} does not match" if wrong else None


def _find_damage_without_checksums(folder: Location) -> str | None:
    """Check a folder that has no list of checksums. A shard is a row of zip files, and may be empty."""
    for name in _indexed_shards(folder):
        with storage.open_to_read(storage.join(folder, name)) as file:
            if storage.size_of(storage.join(folder, name)) and not checksum.ends_like_a_zip_file(file):
                return f"{name} is cut short"
    with storage.open_to_read(storage.join(folder, STATE)) as file:
        return checksum.find_damage(file)


def _indexed_shards(folder: Location) -> list[str]:
    """Return the names of the shards that a load reads. The index is a pickle, so it is searched, not loaded."""
    index = storage.read_bytes(storage.join(folder, INDEX)).decode("latin-1")
    return sorted({match[0] for match in _SHARD.finditer(index)})
