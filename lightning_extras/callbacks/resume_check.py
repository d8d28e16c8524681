"""`check_resume`: find out whether a training function resumes exactly, and what differs first if it doesn't."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_extras._compat.packages import Callback
from lightning_extras._utils.nests import map_leaves
from lightning_extras._utils.ranks import gather, local_shard
from lightning_extras.callbacks.auto_resume import AutoResume
from lightning_extras.config.descriptions import describe_all, tensor_digest
from lightning_extras.config.errors import shown
from lightning_extras.config.values import checked_list, integer
from lightning_extras.resume.attributes.comparison import Unshown, describe_attributes
from lightning_extras.resume.attributes.roots import Roots


def check_resume(fit: Callable[[list[Callback]], object], steps: int | Iterable[int] | None = None) -> None:
    """Raise `AssertionError` unless a run that is interrupted and run again goes on exactly as an undisturbed one.

    The message names the first step that differs, and what does: the batch, a rate, a buffer, a weight, or an
    attribute, also one that can't be stored. Attributes that differ in undisturbed runs, as times do, are left out.
    Each run has a temporary working folder, so give paths to data in full.

    Args:
        fit: A function that seeds, builds the model, the data and a Trainer with the given callbacks added, and fits.
            It is called several times, so keep it to a few short epochs, and leave your own `AutoResume` out.
        steps: The optimizer steps after which to interrupt. The default is a few inside and between epochs, and the
            run's last.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> from lightning.pytorch.demos import BoringModel
        >>> def fit(callbacks):
        ...     L.seed_everything(0)
        ...     quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        ...     L.Trainer(max_steps=4, callbacks=callbacks, **quiet).fit(BoringModel())
        >>> lx.check_resume(fit, steps=[2])
    """
    if not callable(fit):
        raise ValueError(
            f"check_resume: fit is {shown(fit)}. Pass a function that takes a list of callbacks, and trains."
        )
    given = None
    if steps is not None:
        listed = checked_list(steps, "check_resume: steps")
        given = [integer(step, "check_resume: steps", minimum=1) for step in listed]
        if not given:
            raise ValueError("check_resume: steps is empty, which would check nothing. Give a step, or leave it out.")

    undisturbed = _run(fit, None)
    if not undisturbed.batches:
        raise ValueError(
            "check_resume: the callbacks saw no training step. Pass them to the Trainer, as in "
            "Trainer(callbacks=[*callbacks, ...]), and fit in this process."
        )
    if given and max(given) > undisturbed.steps:
        raise ValueError(
            f"check_resume: steps: {max(given)} is past the run's {undisturbed.steps}. Give an earlier one."
        )
    again = _run(fit, None)
    undisturbed.ignore_attributes_that_differ(again)
    _require_same(again, undisturbed, "Two undisturbed runs differ already", " Seed everything in `fit`.")
    for step in given or _default_steps(undisturbed):
        _require_same(_run(fit, step), undisturbed, f"After a resume from step {step}, the run differs", "")


def _default_steps(trace: Trace) -> list[int]:
    """Return the end of the first epoch and the start of the last, a step inside three epochs, and the last step."""
    starts = [*sorted({step for (_, index), step in trace.batches.items() if index == 0}), trace.steps]
    middles = [(first + last) // 2 for first, last in itertools.pairwise(starts)]
    chosen = {starts[1], starts[-2], middles[0], middles[len(middles) // 2], middles[-1], trace.steps}
    return sorted(chosen - {0})


def _require_same(actual: Trace, expected: Trace, what: str, advice: str) -> None:
    """Raise on every rank if the traces differ on any."""
    found = [(rank, one) for rank, one in enumerate(gather(actual.first_difference(expected))) if one is not None]
    if found:
        rank, (_, difference) = min(found, key=lambda item: item[1][0])
        raise AssertionError(f"{what}{f' on rank {rank}' if rank else ''} {difference}.{advice}")


class _Interrupted(BaseException):
    """Ends a run as a kill would. It is no `Exception`, so that the user's function doesn't catch it."""


class _Recorder(Callback):
    """Adds a process's part of a run to a trace, and interrupts it once `last_step` steps are done."""

    def __init__(self, trace: Trace, last_step: int | None) -> None:
        self._trace, self._last_step = trace, last_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._last_step is not None and trainer.global_step >= self._last_step:
            raise _Interrupted
        self._trace.before_batch(trainer, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._trace.after_batch(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trace.after_fit(trainer)


def _run(fit: Callable[[list[Callback]], object], interrupt_after: int | None) -> Trace:
    """Return the trace of a whole run in a new folder."""
    trace, previous = Trace(), os.getcwd()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        try:
            if interrupt_after is not None:
                with contextlib.suppress(_Interrupted):
                    fit([AutoResume("resume", interrupt_after, background=False), _Recorder(trace, interrupt_after)])
            fit([AutoResume("resume", sys.maxsize, background=False), _Recorder(trace, None)])
            gather(None)  # the other ranks read from rank 0's folder
        finally:
            os.chdir(previous)
    return trace


Values = dict[str, Any]  # by the words that a message calls them, in the order in which one causes the next
_ATTRIBUTE = "the attribute"


def _digest(tensor: Tensor) -> Unshown:
    local = local_shard(tensor)
    return Unshown(f"{local.dtype} {tensor_digest(local.to_dense())[:16]}")


def _describe_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _digest(leaf)
    if dataclasses.is_dataclass(leaf):
        return [map_leaves(_describe_leaf, getattr(leaf, field.name)) for field in dataclasses.fields(leaf)]
    return map_leaves(_describe_leaf, list(leaf)) if isinstance(leaf, tuple) else describe_all({"": leaf})


def _digest_batch(batch: Any) -> Unshown:
    return Unshown(hash(repr(map_leaves(_describe_leaf, batch))))


def _group_values(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for index, group in enumerate(groups):
        for key in ("lr", "weight_decay", "momentum", "betas"):
            for value in describe_all({key: group.get(key)}).values():
                yield f"the {'rate (lr)' if key == 'lr' else key} of group {group.get('name', index)!r}", value


def _tensors(trainer: Trainer) -> Values:
    module = trainer.lightning_module
    # DDP overwrites the other ranks' buffers with rank 0's, which alone are saved.
    buffers = module.named_buffers() if trainer.is_global_zero else ()
    values = {f"the buffer {name!r}": _digest(buffer) for name, buffer in buffers}
    return values | {f"the weight {name!r}": _digest(param) for name, param in module.named_parameters()}


def _attributes(trainer: Trainer) -> Values:
    return {f"{_ATTRIBUTE} {name!r}": value for name, value in describe_attributes(Roots(trainer)).items()}


class Trace:
    """The values of a run at each batch, and at its end.

    Attributes:
        batches: The steps done before each batch, by its epoch and its index.
        steps: The steps of the whole run.
        values: The values before and after each batch, with the words for its place in the run.
        final: The values at the run's end.
        ignored: The names of the values that no comparison with this run looks at.
    """

    def __init__(self) -> None:
        self.batches: dict[tuple[int, int], int] = {}
        self.steps = 0
        self.values: list[tuple[str, Values]] = []
        self.final: Values = {}
        self.ignored: set[str] = set()
        self._place = ""

    def before_batch(self, trainer: Trainer, batch: Any, index: int) -> None:
        """Note what goes into a step."""
        epoch, step = trainer.current_epoch, trainer.global_step
        self.batches[epoch, index] = step
        values: Values = {"the position (epoch, batch)": (epoch, index), "the batch": _digest_batch(batch)}
        values |= dict(_group_values(trainer))
        values |= _attributes(trainer)
        self._place = f"at step {step + 1} (epoch {epoch}, batch {index})"
        self.values.append((self._place, values | _tensors(trainer)))

    def after_batch(self, trainer: Trainer) -> None:
        """Note what has come out of the step."""
        self.values.append((self._place, _tensors(trainer)))

    def after_fit(self, trainer: Trainer) -> None:
        """Note the final state. That of a rerun replaces that of the finished run."""
        self.steps = trainer.global_step
        self.final = {"the number of steps": self.steps} | _tensors(trainer) | _attributes(trainer)

    def ignore_attributes_that_differ(self, other: Trace) -> None:
        """Leave out of all comparisons those that depend on more than the seed."""
        pairs = [(mine, theirs) for (_, mine), (_, theirs) in zip(self.values, other.values, strict=False)]
        for mine, theirs in [*pairs, (self.final, other.final)]:
            names = [name for name in mine | theirs if name.startswith(_ATTRIBUTE)]
            self.ignored.update(name for name in names if mine.get(name) != theirs.get(name))

    def first_difference(self, expected: Trace) -> tuple[int, str] | None:
        """Return the first difference from another run: its index in `values`, and in words."""
        pairs = [
            (place, mine, theirs) for (_, mine), (place, theirs) in zip(self.values, expected.values, strict=False)
        ]
        pairs.append(("at its end", self.final, expected.final))
        for count, (place, actual, wanted) in enumerate(pairs):
            for name in wanted | actual:
                if (value := actual.get(name)) != (other := wanted.get(name)) and name not in expected.ignored:
                    is_digest = isinstance(value, Unshown) or isinstance(other, Unshown)
                    return count, f"{place}: {name} " + (
                        "has other values" if is_digest else f"is {value}, not {other}"
                    )
        return None
