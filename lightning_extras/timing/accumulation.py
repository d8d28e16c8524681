"""Work out how many batches make an update of a given number of samples."""

from typing import Any

from lightning.pytorch import Trainer


def data_ranks(trainer: Trainer) -> tuple[int, int]:
    """Return how many ranks get different batches, and which of them this is. Tensor-parallel ranks share theirs."""
    shares = trainer.distributed_sampler_kwargs or {}
    return shares.get("num_replicas", 1), shares.get("rank", 0)


def batch_size_of(loader: Any) -> int | None:
    """Return the number of samples in a loader's batches, or None if it has no fixed one."""
    size = getattr(getattr(loader, "batch_sampler", loader), "batch_size", None)
    return size if type(size) is int else None


def batches_per_update(trainer: Trainer, loaders: list[Any], samples: int) -> int:
    """Return the batches that each rank accumulates for an update of this many samples, or raise."""
    start = f"Batching: samples_per_update is {samples}, but"
    if len(loaders) > 1:
        raise ValueError(
            f"{start} a batch comes from {len(loaders)} train loaders, and either may be meant. "
            "Set the Trainer's accumulate_grad_batches instead."
        )
    if (size := batch_size_of(loaders[0])) is None:
        raise ValueError(
            f"{start} the train loader has no batch_size. Give it one, or set the Trainer's accumulate_grad_batches."
        )
    ranks, _ = data_ranks(trainer)
    batches, rest = divmod(samples, at_once := size * ranks)
    if rest:
        nearest = " or ".join(str(count * at_once) for count in (batches, batches + 1) if count)
        layout = f"{size} on each of {ranks} ranks" if ranks > 1 else size
        raise ValueError(f"{start} batches of {layout} don't add up to that. Use {nearest}, or another batch size.")
    return batches
