"""Update the metrics of all outputs with each batch, and compute the epoch's values."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import full_tensor, gather, is_sharded
from lightning_extras.config.specs import is_labelled
from lightning_extras.losses.plan import LossSettings, Term, plan_outputs
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.build import make_metric
from lightning_extras.metrics.naming import is_by_class, numbers, numbers_by_class
from lightning_extras.metrics.settings import MetricSettings, clone_metrics, is_same_spec, labelled_specs
from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.sharing import detached, sharing
from lightning_extras.outputs.structure import Form, Node, OutputBatch, OutputStructure, SplitBatch, flatten, is_spec

_MAX_SCORES = 1 << 13  # in one batch
_MAX_BATCHES = 64


class HeldBatches:
    """Holds small batches back, to count many at once. For a few hundred scores, a call costs more than its work."""

    _is_small = False

    def __init__(self) -> None:
        self._form: tuple[object, ...] | None = None  # of the latest batch, whether it was held or not
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []

    def hold(self, batch: OutputBatch) -> bool:
        """Keep the batch if it is small and like the one before, which has had its checks. Else the caller adds it."""
        outputs, targets, _, mask = batch
        if type(outputs) is not Tensor or type(targets) is not Tensor or outputs.is_nested or targets.is_nested:
            return False
        form = outputs.shape, targets.shape, outputs.dtype, targets.dtype, outputs.device
        if form != self._form:
            self._form = form
            self._is_small = outputs.numel() <= _MAX_SCORES and outputs.ndim > 0 and form[0][:1] == form[1][:1]
            return False
        if not self._is_small or mask is not None or len(self._outputs) == _MAX_BATCHES:
            return False
        self._outputs.append(outputs.detach().clone())
        self._targets.append(targets.clone())
        return True

    def copy(self) -> "HeldBatches":
        twin = copy.copy(self)
        twin._outputs, twin._targets = self._outputs[:], self._targets[:]  # noqa: SLF001
        return twin

    def take(self) -> OutputBatch | None:
        """Return the held batches as one, and forget them."""
        if not self._outputs:
            return None
        batch = OutputBatch(torch.cat(self._outputs), torch.cat(self._targets), None, None)
        self._outputs, self._targets = [], []
        return batch


class Entry(NamedTuple):
    """One metric on one output, with the spec and the format that it was built from. A whole one has a node."""

    output: int | Node
    metric: OutputMetric
    weighted: bool
    spec: Any = None
    format: OutputFormat | None = None
    class_names: tuple[str, ...] | None = None


class _Marks(dict[int, Callable[[], None]]):
    """What takes back each metric that has had a batch since a call of `mark`, by its id."""


class MetricTracker(Pickled):
    """The core of `MetricsContainer` and `MetricsMixin`. It builds the metrics of each output at the first batch.

    After `configure`, the metrics inherit the format of their output's loss or, in a stage without losses, that of its
    loss in training. With `clone`, the user's metric objects are copied and never updated.
    """

    _wholes: Set[Node] = frozenset()  # the nodes that have a whole metric
    _marks: Sequence[weakref.ref[_Marks]] = ()  # one for each result of `mark` that is still held

    def __init__(self, settings: MetricSettings, *, clone: bool = False) -> None:
        self.entries: list[Entry] = []
        self._structure: OutputStructure | None = None
        self._clone, self._held, self._may_hold = clone, HeldBatches(), False
        self.higher_is_better: dict[str, bool | None] = {}  # for each value that `compute` has given
        self.configure(settings, LossSettings(), LossSettings())

    def configure(self, settings: MetricSettings, losses: LossSettings, training_losses: LossSettings) -> None:
        """Use these settings from the next batch on. A metric that keeps its name and spec keeps its state."""
        self._add_held()
        self._held = HeldBatches()
        self.settings, self._losses, self._training_losses, self._is_matched = settings, losses, training_losses, False

    def _match(self, form: Form) -> OutputStructure:
        output_names = self._output_names(form)
        structure = OutputStructure(form, output_names)

        def is_for_node(value: Any, node: Node) -> bool:
            if not is_labelled(value):
                return is_spec(value, node) or not any(isinstance(item, list | tuple) for item in value)
            if node is structure.root and (output_names or not value.keys().isdisjoint(structure.names)):
                return False  # the keys name the outputs, and not the metrics
            return node.is_leaf or (not node.keyed and all(map(self.settings.is_whole, value.values())))

        placed = {key: structure.per_node(config, key, is_for_node) for key, config in self.settings.configs.items()}
        entries: dict[str, Entry] = {}
        for prefix, label, entry in self._entries_of(structure, placed):
            name = f"{prefix}{label}"
            if entry.weighted and name in entries and not entries[name].weighted:
                name = f"{prefix}weighted_{label}"
            if name in entries:
                path = entry.metric.format.config_path
                raise ValueError(f"{path}: two metrics are called {name!r}. Label them: {{one: ..., other: ...}}.")
            entry.metric.name = name
            entries[name] = self._carry_over(entry)
        self.entries = list(entries.values())
        self._used = {entry.output for entry in self.entries if isinstance(entry.output, int)}
        self._wholes = {entry.output for entry in self.entries if isinstance(entry.output, Node)}
        self._structure, self._is_matched = structure, True
        # Whole numbers add up alike in any grouping. Without `clone`, the user may look at the metrics at any time.
        only_counts = all(entry.metric.counts_positions and not entry.weighted for entry in self.entries)
        self._may_hold = self._clone and only_counts and len(structure.names) == 1
        return structure

    def _entries_of(
        self, structure: OutputStructure, placed: dict[str, list[tuple[Node, Any]]]
    ) -> list[tuple[str, str, Entry]]:
        """Build each metric for its node if it is whole, or else for each output there. Give its prefix and label."""
        formats = functools.cache(lambda: self._formats(structure))  # unused by a whole metric, which no loss need fit
        class_names = structure.per_output(self.settings.class_names, "class_names", lambda x, _: isinstance(x, tuple))
        found: list[tuple[int, str, str, Entry]] = []
        for key, parts in placed.items():
            for node, config in parts:
                own_path = f"{key}.{prefix[:-1]}" if (prefix := structure.prefix_of(node)) else key
                for label, spec in labelled_specs(config, own_path):
                    outputs: Sequence[int | Node] = [node] if self.settings.is_whole(spec) else node.span
                    needs_clone = self._clone or len(outputs) > 1 or sum(other is config for _, other in parts) > 1
                    for output in outputs:
                        index = output if isinstance(output, int) else node.span.start
                        prefix = structure.prefix(output) if isinstance(output, int) else structure.prefix_of(node)
                        path = f"{key}.{prefix[:-1]}" if prefix else key
                        metric = make_metric(clone_metrics(spec) if needs_clone else spec, path)
                        output_format = None if metric.whole else formats()[index]
                        if output_format is not None:
                            metric.inherit_format(output_format)
                        names = class_names[index] if node.span else None
                        entry = Entry(output, metric, key == "weighted_metrics", spec, output_format, names)
                        found.append((index, prefix, label or metric.label, entry))
        return [item[1:] for item in sorted(found, key=itemgetter(0))]

    def _output_names(self, form: Form) -> list[str] | None:
        """Return the metrics' own names, or else those of the loss, unless it is for other outputs."""
        losses = self._training_losses if self._losses.is_empty and self._loss_terms(form) else self._losses
        fits = len(losses.output_names or ()) == len(OutputStructure(form, None).names) or not self.settings.wholes
        return self.settings.output_names or (losses.output_names if fits else None)

    def _formats(self, structure: OutputStructure) -> list[OutputFormat]:
        """Return each output's format: the user's options, and then those of its loss."""
        options = {
            key: structure.per_output(value, key, is_spec) for key, value in self.settings.format_options.items()
        }
        formats = [OutputFormat("metrics") for _ in structure.names]
        for index, output_format in enumerate(formats):
            output_format.configure({key: values[index] for key, values in options.items()})
        for term in self._loss_terms(structure.form):
            formats[term.output].inherit(term.loss.format)
        return formats

    def _loss_terms(self, form: Form) -> list[Term]:
        if not self._losses.is_empty:
            return plan_outputs(self._losses, form).running_terms()
        if not self._training_losses.is_empty:
            with contextlib.suppress(ValueError):  # it is for other outputs than this stage's
                return plan_outputs(self._training_losses, form).running_terms()
        return []

    def _carry_over(self, new: Entry) -> Entry:
        """Return the entry with the state of the metric that had its name before the settings changed."""
        old = next((entry for entry in self.entries if entry.metric.name == new.metric.name), None)
        if old is None or not old.metric.has_state():
            return new
        if not is_same_spec(old.spec, new.spec):
            _warn_of_restart(new.metric.name, "was set again with other options or as another object")
        elif old.format == new.format:
            return new._replace(metric=old.metric)
        else:
            new.metric.load_running_state(old.metric.running_state(), old.metric.device)
        return new

    def update(self, given: OutputBatch) -> None:
        """Add the batch to each metric whose output it has."""
        structure = self._structure if self._is_matched and self._structure else self._match(flatten(given.outputs))
        if self._may_hold and structure.form is None and self._held.hold(given):
            return
        batch = structure.split_batch(*given, self._used) if self._used else {}
        for index, part in batch.items():
            if type(part.outputs) is not Tensor and is_sharded(part.outputs):  # as logits may be, over the classes
                batch[index] = part._replace(outputs=full_tensor(part.outputs.detach()))
        for node in self._wholes:
            if (part := structure.part_under(node, given)).outputs is not None:
                batch[node] = part
        if not (self._may_hold and structure.form is not None and batch and self._held.hold(batch[0])):
            self._add_held()
            self._add(batch)

    def _add_held(self) -> None:
        if (held := self._held.take()) is not None:
            self._add({0: held})

    def _add(self, batch: SplitBatch) -> None:
        with sharing():
            for entry in self.entries:
                metric, part = entry.metric, batch.get(entry.output)
                if part is None or (part.targets is None and metric.needs_targets):
                    continue
                for reference in self._marks:
                    if (marks := reference()) is not None and id(metric) not in marks:
                        marks[id(metric)] = metric.mark()
                outputs = part.outputs if metric.whole else detached(part.outputs)
                metric.add(outputs, part.targets, part.weight if entry.weighted else None, part.mask)

    def compute(self, *, for_step: bool = False) -> dict[str, Tensor]:
        """Return the values over all ranks, as scalars. A metric that has had no batch is left out."""
        self._add_held()
        forms = [] if self._structure is None else [self._structure.form]
        mine = {entry.metric.name: entry.metric.local_state() for entry in self.entries if entry.metric.has_state()}
        ranks = gather((forms, mine))
        forms = [form for rank_forms, _ in ranks for form in rank_forms]
        if self._structure is None and forms:  # only other ranks had a batch
            self._match(forms[0])
        values: dict[str, Tensor] = {}
        uses_class_names = False
        for entry in self.entries:
            metric, states = entry.metric, [rank_states.get(entry.metric.name) for _, rank_states in ranks]
            if all(state is None for state in states):
                continue
            result = metric.compute_from(states)
            if entry.class_names is not None and is_by_class(metric, result):
                named, uses_class_names = numbers_by_class(metric, result, entry.class_names), True
            else:
                named = numbers(metric.name, result)
            for name, value in named:
                if name in values:
                    raise ValueError(f"metrics: two values are called {name!r}. Give a metric another label.")
                values[name], self.higher_is_better[name] = value, metric.direction()
        if not for_step and not uses_class_names:
            self._warn_of_unused_class_names(values)
        return values

    def _warn_of_unused_class_names(self, values: dict[str, Tensor]) -> None:
        named = [entry for entry in self.entries if entry.class_names is not None]
        is_complete = all(entry.metric.name in values and not values[entry.metric.name].isnan() for entry in named)
        if values and self.settings.class_names is not None and is_complete:
            warn(
                "class_names: no metric gives a value for each class, so the names are not used. "
                "Ask for one with `average: none`, as in {name: iou, average: none}."
            )

    def has_targets(self) -> dict[str, bool]:
        """Return for each metric whether this rank has given it a batch, for which its output needs a target."""
        return {entry.metric.name: entry.metric.has_state() for entry in self.entries}

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all batches from now on."""
        held, marks = self._held.copy(), _Marks()
        self._marks = [*(reference for reference in self._marks if reference() is not None), weakref.ref(marks)]

        def undo() -> None:
            self._held = held.copy()
            for mark in marks.values():
                mark()

        return undo

    def reset(self) -> None:
        self._held, self._marks = HeldBatches(), ()
        for entry in self.entries:
            entry.metric.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state as tensors and builtins."""
        if self._structure is None:
            return {}
        self._add_held()
        metrics = {entry.metric.name: entry.metric.running_state() for entry in self.entries}
        form = self._structure.form
        return {"form": form, "output_names": self._output_names(form), "metrics": metrics}

    def load_share(self, states: Sequence[Mapping[str, Any]], own: range, device: torch.device) -> None:
        """Take over the states of the `own` ranks among all that have saved one, and warn of metrics without one."""
        first = next(filter(None, states), None)
        if first is None or self.settings.is_empty:
            return
        self._match(first["form"])
        for entry in self.entries:
            metric, empty = entry.metric, entry.metric.running_state()
            saved = [state["metrics"].get(metric.name, {}) if state else empty for state in states]
            if any(one.keys() != empty.keys() for one in saved):
                _warn_of_restart(metric.name, "is not in the checkpoint")
                continue
            try:
                metric.load_running_state(
                    saved[0] if own == range(len(saved)) == range(1) else metric.share_of(saved, own), device
                )
            except NotImplementedError:
                _warn_of_restart(metric.name, "has states that can't be merged for other ranks")


def _warn_of_restart(name: str, reason: str) -> None:
    warn(f"metrics: {name!r} {reason}, so its value for this epoch covers only the batches that remain.")
