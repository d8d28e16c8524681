"""What `set_metrics` or a `MetricsContainer` was given."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.nests import map_leaves
from lightning_extras.config.other_tools import explaining_spellings
from lightning_extras.config.specs import is_labelled, plain, read_config
from lightning_extras.config.values import checked_copy, flag
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.build import make_metric
from lightning_extras.metrics.means import TopK
from lightning_extras.metrics.naming import read_class_names
from lightning_extras.metrics.torchmetrics.adapter import TorchmetricsAdapter
from lightning_extras.outputs.format import OPTIONS
from lightning_extras.outputs.structure import check_names, map_specs, specs_in


@dataclass(frozen=True)
class MetricSettings(Pickled):
    """The checked metric specs. They hold no running sums, so all stages share them."""

    configs: dict[str, Any]  # under "metrics" and "weighted_metrics"
    output_names: list[str] | None
    format_options: dict[str, Any]  # `from_logits` and the like, each one value or one for each output
    objects: list[Metric]  # the metrics in `configs` that the user built
    is_empty: bool
    class_names: Any = None  # a tuple of names, or a list or mapping of such tuples that follows the outputs
    on_step: bool = False
    wholes: tuple[Any, ...] = ()  # the specs of the metrics that take their outputs untouched
    needs_ranks: bool = False  # whether any metric asks how many classes are ahead of the label

    def is_whole(self, spec: Any) -> bool:
        """Return whether this is one of those."""
        return any(is_same_spec(spec, whole) for whole in self.wholes)

    @classmethod
    def read(
        cls,
        metrics: Any,
        weighted: Any,
        output_names: Sequence[str] | None,
        *,
        class_names: Any = None,
        on_step: bool = False,
        **options: Any,
    ) -> MetricSettings:
        """Check the user's arguments. Each metric is built once, so that a bad option raises now."""
        configs = {"metrics": metrics, "weighted_metrics": weighted}
        configs = {path: read_config("metric", config, path) for path, config in configs.items()}
        options = {key: plain(value, key) for key, value in options.items()}
        for key, value in options.items():
            map_specs(value, key, OPTIONS[key])
        built = [item for path, config in configs.items() for item in _try_building(config, path)]
        objects: list[Metric] = []
        for path, spec, metric in built:
            if path.startswith("weighted") and isinstance(metric, TorchmetricsAdapter):
                raise metric.weights_error()
            if isinstance(given := spec.get("name") if isinstance(spec, dict) else spec, Metric):
                if any(given is other for other in objects):
                    raise ValueError(f"{path}: this {metric.label} object is listed twice. Build one for each place.")
                objects.append(given)
        names = read_class_names(checked_copy(class_names, "class_names"), "class_names")
        wholes, on_step = tuple(spec for _, spec, metric in built if metric.whole), flag(on_step, "on_step")
        needs_ranks = any(type(metric) is TopK for _, _, metric in built)
        return cls(configs, check_names(output_names), options, objects, not built, names, on_step, wholes, needs_ranks)


def _try_building(config: Any, config_path: str) -> list[tuple[str, Any, OutputMetric]]:
    """Return the config path, the spec and a metric for each spec in a nest."""
    specs = specs_in(map_leaves(_as_dict, config), config_path)
    with explaining_spellings("metric", config, config_path):
        return [(path, spec, make_metric(spec, path)) for path, spec in specs]


def is_same_spec(one: Any, other: Any) -> bool:
    """Return whether two specs are equal. A metric object equals only itself."""
    return bool(map_leaves(_comparable, one) == map_leaves(_comparable, other))


def _comparable(leaf: Any) -> Any:
    """Return a stand-in for a part of a spec on which `==` doesn't give a bool."""
    if isinstance(leaf, Metric):
        return id(leaf)
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf


def _as_dict(leaf: Any) -> Any:
    """Return a `MetricCollection` as a mapping of labels to metrics."""
    return dict(leaf.items()) if isinstance(leaf, MetricCollection) else leaf


def labelled_specs(config: Any, config_path: str) -> Iterator[tuple[str | None, Any]]:
    """Yield the label, or None, and the spec of each of one output's metrics."""
    items = config if isinstance(config, list | tuple) else [config]
    for item in map(_as_dict, items):
        labelled = item if is_labelled(item) else {None: item}
        for label, spec in labelled.items():
            if is_labelled(spec) or isinstance(spec, list | tuple):
                raise ValueError(
                    f"{config_path}.{label}: the model has no output {label!r}, and a label takes one metric. "
                    "Name the outputs with output_names, or return a mapping."
                )
            if spec is not None:
                yield None if label is None else str(label), spec


def clone_metrics(config: Any) -> Any:
    """Return `config` with an empty copy of each metric object in it."""
    return map_leaves(_clone, config)


def _clone(leaf: Any) -> Any:
    if not isinstance(leaf, Metric | MetricCollection):
        return leaf
    # The copy shares parameters: they belong to a network inside the metric, or to a loss that is being trained.
    shared = {id(param): param for module in (leaf, *getattr(leaf, "terms", ())) for param in module.parameters()}
    with torch.inference_mode(False):
        clone = copy.deepcopy(leaf, shared)
        clone.reset()
    return clone
