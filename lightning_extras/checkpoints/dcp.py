"""Write shards with `torch.distributed.checkpoint`, from any thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save as save_shards

from lightning_extras.checkpoints.forking import forks_allowed


class _Planner(DefaultSavePlanner):
    """Lets a waiting fork go ahead before each tensor."""

    def resolve_data(self, write_item: Any) -> Any:
        with forks_allowed():
            pass
        return super().resolve_data(write_item)


def save(state: dict[str, Any], folder: str, group: Any) -> None:
    """Write this rank's shards of a state that is on the CPU, without a sync. Every rank of `group` must call it."""
    writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)  # copying ahead would use CUDA
    with plain_errors():
        save_shards(state, storage_writer=writer, planner=_Planner(), process_group=group)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn torch's report of the ranks that failed, which is no `Exception`, into an `OSError`."""
    try:
        yield
    except CheckpointException as report:
        rank, (error, _) = min(report.failures.items())
        raise OSError(f"rank {rank} could not write its shard: {error!r}") from report
