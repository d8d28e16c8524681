"""Summarize the outputs of some modules, through hooks that are on only for the steps that are due."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from lightning_extras._compat import loop
from lightning_extras._compat.loop import Point
from lightning_extras._compat.torch_internals import PassiveHook, is_compiled
from lightning_extras._utils import random_state
from lightning_extras._utils.devices import float32_by_default, without_autocast
from lightning_extras._utils.messages import warn
from lightning_extras._utils.nests import tensors_in
from lightning_extras._utils.ranks import is_sharded
from lightning_extras._utils.rollback import Undo
from lightning_extras.config.errors import list_some
from lightning_extras.monitoring.summaries import Summary, merge, summarize
from lightning_extras.monitoring.tracing import RecordedBatch, can_replay, replay
from lightning_extras.optim.combined import AlternatingOptimizer
from lightning_extras.outputs.heads import WATCHED
from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import Trigger

_MAX_UNMERGED = 32


class ActivationProbe(PassiveHook):
    """Collects the first float tensor of each module's output, over all its calls. It keeps no tensor."""

    def __init__(self, tags: Mapping[nn.Module, str], max_samples: int | None) -> None:
        self.tags, self._max_samples = tags, max_samples
        self._found: dict[str, tuple[Summary, ...]] = {}
        self._passes = ModuleTracker()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Have the hooks on inside this block."""
        with contextlib.ExitStack() as stack:
            stack.callback(WATCHED.reset, WATCHED.set(self.tags.keys()))
            for module in self.tags:
                stack.enter_context(module.register_forward_hook(self))
            yield

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        # Activation checkpointing calls a module again in the backward pass.
        if torch.compiler.is_compiling() or not WATCHED.get() or self._passes.is_bw:
            return
        tensor = next((one for one in tensors_in(output) if one.is_floating_point() or one.is_complex()), None)
        if tensor is None or not tensor.numel() or module not in self.tags:  # a copy of a module has its hooks too
            return
        tensor = torch.cat([one.ravel() for one in tensor.detach().unbind()]) if tensor.is_nested else tensor
        with without_autocast(tensor.device), float32_by_default():
            found = (*self._found.get(self.tags[module], ()), *summarize([tensor], self._max_samples))
        self._found[self.tags[module]] = found if len(found) < _MAX_UNMERGED else (merge(found),)

    def mark(self) -> Undo:
        """Return a function that takes back the calls from now on."""
        found = dict(self._found)

        def undo() -> None:
            self._found = dict(found)

        return undo

    def take(self) -> dict[str, Summary]:
        """Return the summaries by tag, and forget them."""
        found, self._found = self._found, {}
        return {tag: merge(summaries) for tag, summaries in found.items()}


class Activations:
    """Has a probe watch the batches of each step that is due. `parts_of` cuts a batch as its step is given it.

    A hook would change a compiled graph, or not be called. So there it watches a forward pass of its own.
    """

    def __init__(
        self,
        trainer: Trainer,
        tags: Mapping[nn.Module, str],
        every: Duration,
        max_samples: int | None,
        parts_of: Callable[[Any], list[Any]],
    ) -> None:
        self._trainer, self._parts_of, self.probe = trainer, parts_of, ActivationProbe(tags, max_samples)
        module = trainer.lightning_module
        self._is_compiled = any(one in tags for root in filter(is_compiled, module.modules()) for one in root.modules())
        if self._is_compiled and (not can_replay(module) or isinstance(trainer.optimizers[0], AlternatingOptimizer)):
            raise ValueError(
                "Histograms: activations names a compiled layer, whose output takes a second run of the step. This "
                "step makes its own backward passes, and can't be repeated. Name layers that are not compiled."
            )
        on_all_ranks = self._is_compiled or any(map(is_sharded, module.parameters()))
        self._trigger: Trigger | None = None  # None on a rank that has nothing to do
        if on_all_ranks or trainer.is_global_zero:
            self._trigger = Trigger(every, trainer, "Histograms: every", on_all_ranks=on_all_ranks)
        self._is_due = self._has_reported = False
        self._step = trainer.global_step  # at the start of the batch
        self._steps_in_batch = 1 if module.automatic_optimization else len(trainer.optimizers)
        self._in_batch = contextlib.ExitStack()

    def start_batch(self, batch_idx: int) -> None:
        """Find out whether this batch belongs to a step that is due."""
        self.close()
        trainer = self._trainer
        self._step, length = trainer.global_step, trainer.accumulate_grad_batches
        if self._trigger is not None and not self._is_due:
            ends_epoch = trainer.is_last_batch or (batch_idx // length + 1) * length >= trainer.num_training_batches
            self._is_due = self._trigger.fires_within(trainer, self._steps_in_batch, ends_epoch=ends_epoch)
        if self._is_due:
            self._in_batch.enter_context(loop.around(trainer, Point.TRAINING_STEP, self._watch))

    def _watch(self, step: Callable[..., Any], *arguments: Any) -> Any:
        with self.probe.watching():
            if not self._is_compiled:
                return step(*arguments)
            trainer = self._trainer
            random = random_state.capture(trainer.lightning_module.device, torch_only=True)
            replay(trainer, [RecordedBatch(arguments[0], trainer.fit_loop.batch_idx, random)], self._parts_of)
        return step(*arguments)

    def end_batch(self) -> dict[str, Summary]:
        """Return the summaries by tag, if the batch has completed a step that is due."""
        self.close()
        steps = self._trainer.global_step - self._step
        self._steps_in_batch = steps or self._steps_in_batch
        if not self._is_due or not (steps or self._trainer.is_last_batch):
            return {}
        found, self._is_due = self.probe.take(), False
        if not found and not self._has_reported and self._trainer.is_global_zero:
            warn(
                f"Histograms: no float output was seen for {list_some(list(self.probe.tags.values()))}. Name modules "
                "that the step calls, and not a ModuleList, or one inside a compiled function."
            )
        self._has_reported = True
        return found

    def close(self) -> None:
        """Stop watching the batch's step."""
        self._in_batch.close()
