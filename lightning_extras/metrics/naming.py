"""Split a metric's result into named numbers, since loggers take no others."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_extras.config.errors import shown
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.outputs.sums import to_result_dtype


class ByClass(dict[int, Tensor]):
    """A value for each of some classes, by their labels, as a part of a metric's result."""


def read_class_names(value: Any, config_path: str) -> Any:
    """Return one list of names as a tuple, and the lists for several outputs as a list or mapping of such tuples.

    >>> read_class_names({"scene": ["road", "sky"], "digit": [0, 1]}, "class_names")
    {'scene': ('road', 'sky'), 'digit': ('0', '1')}
    """
    if value is None:
        return None
    if hasattr(value, "tolist"):  # as scikit-learn's `classes_`
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: read_class_names(item, f"{config_path}.{key}") for key, item in value.items()}
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{config_path}: {shown(value)} is not a list of names. List them in the classes' order.")
    if all(item is None or isinstance(item, list | tuple | Mapping) for item in value):
        return [read_class_names(item, f"{config_path}[{index}]") for index, item in enumerate(value)]
    for item in value:
        if isinstance(item, bool) or not isinstance(item, str | int) or item == "":
            raise ValueError(
                f"{config_path}: {shown(item)} is not a name. Write text, and in YAML quote 'yes' and 'no'."
            )
    names = tuple(map(str, value))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{config_path}: {shown(name)} is listed twice. Give each class a name of its own.")
    return names


def is_by_class(metric: OutputMetric, value: Any) -> bool:
    """Return whether the first axis of a result runs over the classes. That of averaged `stat_scores` doesn't."""
    if not isinstance(value, Tensor):
        return isinstance(value, Mapping) and any(isinstance(item, ByClass) and item for item in value.values())
    return value.ndim > (1 if metric.label.endswith("stat_scores") else 0)


def numbers_by_class(metric: OutputMetric, value: Any, class_names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Split a result into `<name>_<class>`. A confusion matrix has the classes on its second axis too."""
    if isinstance(value, Mapping):
        yield from numbers(metric.name, {key: _with_names(item, class_names) for key, item in value.items()})
        return
    has_background = getattr(getattr(metric, "inner", None), "include_background", True)
    names = class_names if has_background else class_names[1:]
    if len(value) != len(names):
        raise ValueError(
            f"class_names: has {len(class_names)} names, but {metric.name!r} has {len(value)} values. Name each class, "
            "an ignored one too. With several outputs, key the lists by output."
        )
    is_matrix = value.shape == (len(names), len(names)) and metric.label.endswith("confusion_matrix")
    for name, item in zip(names, value, strict=True):
        yield from numbers(f"{metric.name}_{name}", dict(zip(names, item, strict=True)) if is_matrix else item)


def _with_names(value: Any, class_names: Sequence[str]) -> Any:
    if not isinstance(value, ByClass):
        return value
    if lacking := [label for label in value if not 0 <= label < len(class_names)]:
        raise ValueError(f"class_names: has no name for the label {lacking[0]}. Name each class, from 0 on.")
    return {class_names[label]: item for label, item in value.items()}


def numbers(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Split a result that is a vector, a tuple or a mapping into `<name>_<i>` or `<name>_<key>`."""
    if isinstance(value, tuple) and any(isinstance(item, list) or torch.as_tensor(item).ndim for item in value):
        raise ValueError(
            f"metrics: {shown(name)} gives a curve, which can't be logged as numbers. Use its area, like auc."
        )
    if isinstance(value, Mapping | list | tuple) or (isinstance(value, Tensor) and value.ndim):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from numbers(f"{name}_{key}", item)
    else:
        yield name, to_result_dtype(torch.as_tensor(value))
