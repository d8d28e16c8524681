"""The metrics of all outputs, over an epoch."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_extras.config.specs import is_labelled, plain
from lightning_extras.distributed import gather
from lightning_extras.metrics.adapters import TorchmetricsAdapter
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.build import make_metric
from lightning_extras.outputs.format import OPTIONS, OutputFormat
from lightning_extras.outputs.structure import (
    Form,
    Node,
    OutputStructure,
    SplitBatch,
    check_names,
    flatten,
    is_spec,
    specs_in,
)
from lightning_extras.outputs.sums import to_result_dtype


class _Entry(NamedTuple):
    output: int
    metric: OutputMetric
    weighted: bool


class MetricTracker:
    """The core of `MetricsContainer` and `MetricsMixin`. It checks specs at once, and matches them at the first batch.

    `format_options` has the user's values of `from_logits` and the like, each one value or one for each output.
    """

    def __init__(
        self, metrics: Any, weighted: Any, output_names: Sequence[str] | None, format_options: Mapping[str, Any]
    ) -> None:
        self.configs = {"metrics": plain(metrics, "metrics"), "weighted_metrics": plain(weighted, "weighted_metrics")}
        self.output_names = check_names(output_names)
        self.format_options = {key: plain(value, key) for key, value in format_options.items()}
        for key, value in self.format_options.items():
            for where, item in specs_in(value, key):
                OPTIONS[key](item, where)
        self._given: list[Metric] = []
        self.is_empty = True
        for config_path, config in self.configs.items():
            for where, spec in _each(config, config_path):
                trial, self.is_empty = make_metric(spec, where), False
                if config_path == "weighted_metrics" and isinstance(trial, TorchmetricsAdapter):
                    raise trial.weights_error()
                if isinstance(given := spec.get("name") if isinstance(spec, dict) else spec, Metric):
                    if any(given is other for other in self._given):
                        raise ValueError(
                            f"{where}: this {trial.label} object is listed twice. Build one for each place."
                        )
                    self._given.append(given)
        self.entries: list[_Entry] = []
        self._used: set[int] = set()
        self.has_formats = False
        self._outputs: OutputStructure | None = None

    def clone(self) -> MetricTracker:
        """Return a tracker of the same metrics with state of its own."""
        metrics, weighted = map(clone_metrics, self.configs.values())
        return MetricTracker(metrics, weighted, self.output_names, self.format_options)

    def _match(self, form: Form) -> OutputStructure:
        outputs = OutputStructure(form, self.output_names)

        def is_whole(value: Any, node: Node) -> bool:
            if is_labelled(value):  # labels of metrics, unless they name the outputs
                names_output = node is outputs.root and (self.output_names or outputs.names[0] in value)
                return node.is_leaf and not names_output
            return is_spec(value, node) or not any(isinstance(item, list | tuple) for item in value)

        spread = {
            config_path: outputs.per_output(config, config_path, is_whole)
            for config_path, config in self.configs.items()
        }
        format_options = {key: outputs.per_output(value, key, is_spec) for key, value in self.format_options.items()}
        entries: dict[str, _Entry] = {}
        for index, config_path in itertools.product(range(len(outputs.names)), spread):
            config, prefix, weighted = (
                spread[config_path][index],
                outputs.prefix(index),
                config_path == "weighted_metrics",
            )
            if sum(other is config for other in spread[config_path]) > 1:
                config = clone_metrics(config)
            output_format = OutputFormat(config_path)
            output_format.configure({key: values[index] for key, values in format_options.items()})
            where = f"{config_path}.{outputs.names[index]}" if prefix else config_path
            for label, spec in _labelled(config, where):
                metric = make_metric(spec, where)
                metric.inherit_format(output_format)
                name = f"{prefix}{label or metric.label}"
                if weighted and name in entries and not entries[name].weighted:
                    name = f"{prefix}weighted_{label or metric.label}"
                if name in entries:
                    raise ValueError(f"{where}: two metrics are called {name!r}. Label them: {{one: ..., other: ...}}.")
                metric.name, entries[name] = name, _Entry(index, metric, weighted)
        self.entries, self._outputs = list(entries.values()), outputs
        self._used = {entry.output for entry in self.entries}
        return outputs

    def split_batch(self, outputs: Any, targets: Any, weight: Any, mask: Any) -> SplitBatch:
        """Pair each output with its part of the batch."""
        structure = self._outputs or self._match(flatten(outputs, []))
        return structure.split_batch(outputs, targets, weight, mask, self._used)

    def inherit_format(self, formats: Sequence[OutputFormat | None]) -> None:
        """Take what each output's loss says of it."""
        self.has_formats = True
        for entry in self.entries:
            if formats and (output_format := formats[entry.output]) is not None:
                entry.metric.inherit_format(output_format)

    def update(self, rows: SplitBatch) -> None:
        for index, metric, weighted in self.entries:
            if (row := rows.get(index)) is not None:
                metric.add(row.outputs, row.targets, row.weight if weighted else None, row.mask)

    def compute(self) -> dict[str, Tensor]:
        """Return the epoch's values over all ranks, as scalars. A metric that has had no batch is left out."""
        mine = (
            None
            if self._outputs is None
            else (self._outputs.form, [entry.metric.local_state() for entry in self.entries])
        )
        ranks = gather(mine)
        if self._outputs is None and (forms := [rank[0] for rank in ranks if rank is not None]):
            self._match(forms[0])
        values: dict[str, Tensor] = {}
        for index, (_, metric, _) in enumerate(self.entries):
            states = [None if rank is None else rank[1][index] for rank in ranks]
            if any(state is not None for state in states):
                for name, value in _scalars(metric.name, metric.compute_from(states)):
                    if name in values:
                        raise ValueError(f"metrics: two values are called {name!r}. Give a metric another label.")
                    values[name] = value
        return values

    def reset(self) -> None:
        for metric in [*self._given, *(entry.metric for entry in self.entries)]:
            metric.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state as tensors and builtins."""
        if self._outputs is None:
            return {}
        metrics = {metric.name: metric.running_state() for _, metric, _ in self.entries}
        return {"form": self._outputs.form, "output_names": self.output_names, "metrics": metrics}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        if not state:
            return
        self.output_names = self.output_names or state["output_names"]
        self._match(state["form"])
        for _, metric, _ in self.entries:
            saved = state["metrics"].get(metric.name)
            if saved is not None and saved.keys() == metric.running_state().keys():
                metric.load_running_state(saved, device)
            else:
                warnings.warn(
                    f"metrics: {metric.name!r} is not in the checkpoint, so its training value for the resumed epoch "
                    "covers only the batches that remain.",
                    stacklevel=2,
                )


def clone_metrics(config: Any) -> Any:
    """Return `config` with an empty copy of each metric object in it."""
    if isinstance(config, Metric | MetricCollection):
        with torch.inference_mode(False):
            shared = {id(parameter): parameter for parameter in _parameters(config)}
            config = copy.deepcopy(config, shared)
            config.reset()
        return config
    if isinstance(config, dict):
        return {key: clone_metrics(item) for key, item in config.items()}
    return type(config)(map(clone_metrics, config)) if type(config) in (list, tuple) else config


def _parameters(metric: Metric | MetricCollection) -> list[Tensor]:
    """A copy shares these: they belong to a network inside the metric, or to a loss that is being trained."""
    return [*metric.parameters(), *(p for term in getattr(metric, "terms", ()) for p in term.parameters())]


def _each(config: Any, config_path: str) -> Iterator[tuple[str, Any]]:
    for where, spec in specs_in(config, config_path):
        yield from specs_in(dict(spec.items()), where) if isinstance(spec, MetricCollection) else [(where, spec)]


def _labelled(config: Any, config_path: str) -> Iterator[tuple[str | None, Any]]:
    """Yield the label, if any, and the spec of each of one output's metrics."""
    for item in config if isinstance(config, list | tuple) else [config]:
        for label, spec in item.items() if is_labelled(item) or isinstance(item, MetricCollection) else [(None, item)]:
            if is_labelled(spec) or isinstance(spec, list | tuple):
                raise ValueError(
                    f"{config_path}.{label}: the model has no output {label!r}, and a label takes one metric. "
                    "Name the outputs with output_names, or return a mapping."
                )
            if spec is not None:
                yield None if label is None else str(label), spec


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Split a result that is a vector, a tuple or a mapping into `<name>_<i>` or `<name>_<key>`."""
    if isinstance(value, tuple) and any(isinstance(item, list) or torch.as_tensor(item).ndim for item in value):
        raise ValueError(f"metrics: {name!r} gives a curve, which can't be logged as numbers. Use its area, like auc.")
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim):
        items = list(enumerate(value))
    else:
        yield name, to_result_dtype(torch.as_tensor(value))
        return
    for key, item in items:
        yield from _scalars(f"{name}_{key}", item)
