"""Take each batch of a step in parts, and take it again in smaller ones if memory runs out."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.memory import is_oom_error
from torch import Tensor, nn

from lightning_extras._compat.patching import intercept, is_instance_of
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import gather_from, is_sharded
from lightning_extras._utils.rollback import Mark, Rollback, mark_callbacks
from lightning_extras.optim.inspection import children_of, parameters_of
from lightning_extras.outputs.counting import SOURCE
from lightning_extras.outputs.cutting import Cuttable, Cutter, joined, rows_of_even_parts, rows_of_parts
from lightning_extras.outputs.structure import flatten
from lightning_extras.scoring.part_gradients import PartGradients
from lightning_extras.scoring.parted_step import SMALLER_BATCHES, PartedStep, UnevenTerms
from lightning_extras.scoring.settings import normalization_of, running_stage
from lightning_extras.scoring.stage import StageMetrics, run_step

Step = Callable[[Any], Any]
STEP_NAMES = {"train": "training_step", "val": "validation_step", "test": "test_step"}


@dataclass
class Findings:
    """What one rank has found out about its batches. Its fields are its saved state."""

    training_size: int | None = None  # of a part, once memory has run out
    evaluation_size: int | None = None
    has_several_terms: bool = False
    has_uneven_terms: bool = False  # whether their counts have been out of proportion among a batch's parts


class MicroBatches:
    """Runs one Trainer's steps in parts of `size` samples, or with None, in the largest that have fitted."""

    def __init__(self, trainer: Trainer, size: int | None, findings: Findings) -> None:
        self._trainer, self._size, self._findings = trainer, size, findings
        module = self._module = trainer.lightning_module
        self._rollback = Rollback(module)
        self._cutters = defaultdict[tuple[str, int], Cutter](Cutter)  # by stage and loader
        self._is_flat = is_instance_of(trainer.strategy, "FSDPStrategy")
        is_cut_up = self._is_flat or any(is_instance_of(layer, "FSDPModule") for layer in module.modules())
        is_cut_up = is_cut_up or any(map(is_sharded, module.parameters()))
        syncs_norms = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
        self._in_step_with_ranks = trainer.world_size > 1 and (is_cut_up or syncs_norms)
        self._has_batch_norm = any(is_instance_of(layer, "_BatchNorm") for layer in module.modules())
        # A sharded module holds other tensors at times. The optimizers have the ones that get the gradients.
        self._params: list[Tensor] = [] if is_cut_up else list(module.parameters())
        self._optimized: list[Tensor] = []
        hooks = [owner.on_before_zero_grad for owner in (module, *trainer.callbacks)]  # type: ignore[attr-defined]
        packages = {
            getattr(hook, "__module__", "").split(".")[0] for hook in (*hooks, module.optimizer_zero_grad) if hook
        }
        self._may_clear_early = packages <= {"lightning", "pytorch_lightning"}  # no hook reads the used gradients
        if size is None and (self._in_step_with_ranks or self._is_flat):
            cause = "FSDP and tensor parallelism" if is_cut_up else "SyncBatchNorm"
            raise ValueError(
                f"Batching: micro_batch is 'auto', but with {cause} the other ranks would wait for ever for one that "
                "runs out of memory. Give a number of samples."
            )
        if getattr(trainer.model, "static_graph", False) is True:
            raise ValueError(
                "Batching: micro_batch runs several backward passes in a step, which DDP's static_graph=True doesn't "
                f"allow. Turn that off, or use {SMALLER_BATCHES}."
            )

    def run_step(self, stage: StageMetrics | None, step: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
        """Stand in for `scoring.stage.run_step`. `step` is the strategy's, and `arguments` are the batch's indices."""
        name = running_stage(self._module)
        stage = stage or StageMetrics(self._module, name)  # for a batch that counts nowhere
        if name == "train":
            self._before_training(stage, arguments[0])

        def in_parts(own_step: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
            def whole(part: Any) -> Any:
                return run_step(stage, own_step, part, *arguments)

            attempt = partial(self._attempt, stage, whole)
            return self._take(name, arguments, batch, whole, attempt, stage)

        if self._is_flat:  # the older FSDP needs a forward pass of its own for each backward pass
            return in_parts(step, batch, *arguments)
        with intercept(self._module, STEP_NAMES[name], in_parts):  # inside DDP's, so its ranks need not agree
            return step(batch, *arguments)

    def predict(self, step: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
        """Return the outputs of the strategy's `predict_step` for the whole batch."""

        def whole(part: Any) -> Any:
            return step(part, *arguments)

        def attempt(cuttable: Cuttable, rows: list[slice], _: bool) -> Any:
            outputs = [(whole(part), size) for part, size in _parts(cuttable, rows)]
            return joined(*zip(*(pair for pair in outputs if pair[1]), strict=True))

        return self._take("predict", arguments, batch, whole, attempt, None)

    def parts_of(self, batch: Any) -> list[Any]:
        """Return the parts in which a training batch is taken now. Every rank must call it."""
        cuttable = self._cutters["train", 0].read(batch)
        return [part for part, _ in _parts(cuttable, self._rows("train", cuttable.samples))]

    def _take(
        self,
        name: str,
        arguments: tuple[Any, ...],
        batch: Any,
        whole: Step,
        attempt: Callable[[Cuttable, list[slice], bool], Any],
        stage: StageMetrics | None,
    ) -> Any:
        """Make attempts at a batch until one succeeds. Only that one leaves anything behind."""
        cutter = self._cutters[name, arguments[1] if len(arguments) > 1 else 0]
        cuttable, findings = cutter.read(batch), self._findings
        rows = self._rows(name, cuttable.samples)
        if len(rows) == 1 and self._size is not None:
            return whole(batch)
        may_share = name == "train" and findings.has_several_terms and not findings.has_uneven_terms
        if self._size is not None and (self._in_step_with_ranks or not may_share):  # nothing calls for a second attempt
            return attempt(cuttable, rows, False)
        mark = self._mark(stage, batch)
        while True:
            try:
                return attempt(cuttable, rows, True)
            except UnevenTerms:
                findings.has_uneven_terms = True
            except (RuntimeError, ValueError, MemoryError) as error:
                if self._size is not None or rows[0].stop == 1 or not is_out_of_memory(error):
                    raise
                self._halve(name, rows[0].stop)
            # Only here is the error gone, and with it the frames that held the attempt's tensors.
            gc.collect()
            if self._module.device.type in ("cuda", "mps"):
                torch.get_device_module(self._module.device).empty_cache()
            mark.restore()
            rows = self._rows(name, cuttable.samples)

    def _mark(self, stage: StageMetrics | None, batch: Any) -> Mark:
        """The batch is kept too, since a step may write into it."""
        sums = mark_callbacks(self._trainer.callbacks)  # type: ignore[attr-defined]
        leaves: list[Any] = []
        flatten(batch, leaves)
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        return self._rollback.mark(sums if stage is None else [stage.mark(), *sums], tensors)

    def _halve(self, name: str, failed: int) -> None:
        size, trainer = math.ceil(failed / 2), self._trainer
        setattr(self._findings, "training_size" if name == "train" else "evaluation_size", size)
        rank = f" on rank {trainer.global_rank}" if trainer.world_size > 1 else ""
        warn(
            f"Batching: out of memory{rank} at step {trainer.global_step}, with {failed} samples at once. From now on, "
            f"{'training' if name == 'train' else 'evaluation'} takes each batch in parts of {size}."
        )

    def _rows(self, name: str, samples: int) -> list[slice]:
        found = self._findings.training_size if name == "train" else self._findings.evaluation_size
        size = self._size or found or samples
        count = own = math.ceil(samples / size)
        if self._in_step_with_ranks:
            count = max(gather_from(self._trainer, own))
        leaves_one_alone = self._has_batch_norm and samples % size == 1  # which batch norm can't train on
        is_even = self._size is None or count != own or leaves_one_alone
        return rows_of_even_parts(samples, count) if is_even else rows_of_parts(samples, size)

    def _before_training(self, stage: StageMetrics, batch_idx: int) -> None:
        if self._in_step_with_ranks and normalization_of(self._module) == "batch":
            raise ValueError(
                "Batching: micro_batch can't weigh the ranks alike, as normalize='batch' asks, where FSDP or "
                "SyncBatchNorm mixes their gradients part by part. Use set_loss(..., normalize='update')."
            )
        if stage.updates is not None:
            stage.updates.follows_terms = True
        self._optimized = parameters_of(*children_of(*self._trainer.optimizers))
        if self._may_clear_early and batch_idx % self._trainer.accumulate_grad_batches == 0:
            for param in self._optimized:  # Lightning would do so after the step, which needs their memory
                param.grad = None

    def _attempt(
        self, stage: StageMetrics, step: Step, batch: Cuttable, rows: list[slice], can_retry: bool
    ) -> Tensor | None:
        parted, findings = PartedStep(stage, step, partial(self._mark, stage, None)), self._findings
        if stage.stage != "train":
            return parted.evaluate(_parts(batch, rows))
        params = list(dict.fromkeys([*self._params, *self._optimized]))
        gradients = PartGradients(self._trainer, params, len(rows), in_step_with_ranks=self._in_step_with_ranks)
        may_share = can_retry and not findings.has_uneven_terms
        loss = parted.train(_parts(batch, rows), batch.samples, gradients, may_share=may_share)
        findings.has_several_terms |= len(gradients.keys) > 1
        return loss


def _parts(batch: Cuttable, rows: list[slice]) -> Iterator[tuple[Any, int]]:
    """Yield each part with its number of samples. In place of an empty one, the first sample comes again, as 0."""
    source = SOURCE.get()
    for own in rows:
        size = own.stop - own.start
        SOURCE.set(source._replace(samples=size or 1))
        yield batch.part(own if size else slice(1)), size
    SOURCE.set(source)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error, or the one that it explains, is that of a device or of the host without memory."""
    if error is None:
        return False
    is_said = isinstance(error, RuntimeError) and any(text in str(error) for text in ("out of memory", "ALLOC_FAILED"))
    is_known = isinstance(error, torch.OutOfMemoryError | MemoryError) or is_oom_error(error)
    return is_said or is_known or is_out_of_memory(error.__cause__)
