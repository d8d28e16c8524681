"""A run's train loaders, and the care of every loader's workers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_extras._compat import fit_loop
from lightning_extras._compat.patching import intercept
from lightning_extras._compat.workers import around_worker_start
from lightning_extras.resume.loader import ResumableLoader
from lightning_extras.resume.random_state import derive
from lightning_extras.resume.workers import protected_from_sigterm


class ResumableLoaders:
    """Feeds the training loop from resumable stand-ins for its loaders."""

    def __init__(self, trainer: Trainer, seed: int) -> None:
        self._trainer, self.seed = trainer, seed
        self._loaders: list[ResumableLoader] = []
        self._generators: dict[torch.Generator, tuple[int, torch.Tensor]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for the loaders that Lightning builds from now on, and leave the user's generators as they were."""
        try:
            with fit_loop.train_loaders_replaced(self._trainer, self._replace):
                yield
        finally:
            self._replace([])
            for generator, (_, state) in self._generators.items():
                generator.set_state(state)

    def _replace(self, loaders: list[Any]) -> list[ResumableLoader]:
        for old in self._loaders:
            old.close()
        # Not the global rank: the ranks of one tensor-parallel group must be given the same batches.
        rank = (self._trainer.distributed_sampler_kwargs or {}).get("rank", 0)
        self._loaders = [
            ResumableLoader(loader, seed=derive(self.seed, index), rank=rank, generators=self._generators)
            for index, loader in enumerate(loaders)
        ]
        return self._loaders

    def open(self, places: list[dict[str, Any]] | None) -> None:
        """Start fetching at the loop's current batch, from the places that `places()` returned there."""
        trainer = self._trainer
        for index, loader in enumerate(self._loaders):
            loader.open(
                trainer.current_epoch,
                fit_loop.batches_done(trainer),
                places[index] if places else None,
                fetches_ahead=math.isinf(trainer.num_training_batches),  # Lightning does, to notice the last batch
            )
        fit_loop.start_fetching(trainer)

    def pause(self) -> None:
        """Fetch nothing until the next `open`."""
        for loader in self._loaders:
            loader.pause()

    def places(self, consumed: int) -> list[dict[str, Any]]:
        """Return each loader's place after `consumed` batches of this epoch."""
        return [loader.place(consumed) for loader in self._loaders]


@contextlib.contextmanager
def workers_shielded(trainer: Trainer, *, exact: bool) -> Iterator[None]:
    """Let the workers of each loader that Lightning prepares outlive a SIGTERM to the process group."""

    def start_workers(loader: DataLoader[Any], isolate: bool, start: Callable[[], Any]) -> Any:
        # Persistent workers draw a seed once in each process, which would shift a resumed run's random numbers.
        with protected_from_sigterm(loader), torch.random.fork_rng(devices=[], enabled=isolate):
            return start()

    def prepare(process: Callable[[Any], Any], given: Any) -> Any:
        loader, undo = process(given), shields[trainer.training]
        if epochs.get(trainer.training) != trainer.current_epoch:  # let go of the loaders that a reload replaces
            epochs[trainer.training] = trainer.current_epoch
            undo.close()
        if isinstance(loader, DataLoader) and loader.num_workers and loader not in intercepted:
            intercepted.add(loader)
            undo.callback(intercepted.remove, loader)
            isolate = exact and loader.persistent_workers and not trainer.training
            undo.enter_context(around_worker_start(loader, partial(start_workers, loader, isolate)))
        return loader

    epochs: dict[bool, int] = {}
    intercepted: set[DataLoader[Any]] = set()
    with contextlib.ExitStack() as for_training, contextlib.ExitStack() as for_validation:
        shields = {True: for_training, False: for_validation}
        with intercept(trainer.strategy, "process_dataloader", prepare):
            yield
