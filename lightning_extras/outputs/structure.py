"""Nested outputs: their names, and which loss, metric, target or weight belongs to which of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from lightning_extras._utils.nests import is_sequence
from lightning_extras.config.errors import shown, suggest
from lightning_extras.config.other_tools import TYPE_KEYS
from lightning_extras.config.specs import is_labelled
from lightning_extras.config.types import SpecBase
from lightning_extras.config.values import checked_list
from lightning_extras.outputs.lazy import LazyLogits
from lightning_extras.outputs.shapes import TensorLike

# The form of a nest, in builtins that a checkpoint can hold: None for a leaf, a list for a sequence, a dict for a
# mapping, and a tuple of (field, form) for a named tuple or dataclass.
Form = Any
T = TypeVar("T")
# One value for every output, or a list or mapping of values that follows the outputs.
PerOutput: TypeAlias = T | Sequence[Any] | Mapping[str, Any] | None
# One loss or metric: a name, a mapping with `name`, a spec class, or a class, function or module.
Spec = str | Mapping[str, Any] | SpecBase | Callable[..., Any]
Specs = PerOutput[Spec]
Weights = PerOutput[TensorLike]  # sample weights or masks


class OutputBatch(NamedTuple):
    """One output of a batch, with its targets, sample weights and mask."""

    outputs: Tensor
    targets: Tensor
    weight: Any
    mask: Any

    def map(self, function: Callable[[Tensor], Tensor]) -> OutputBatch:
        """Return the batch with `function` applied to each of its tensors."""
        return OutputBatch(*(function(item) if isinstance(item, Tensor) else item for item in self))


SplitBatch = dict["int | Node", OutputBatch]  # by the index of the output, or the node of a whole metric


def fields_of(nest: Any) -> dict[str, Any] | None:
    """Return the fields of a named tuple or dataclass, or None for anything else."""
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return dict(zip(nest._fields, nest, strict=True))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type | LazyLogits):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def flatten(nest: Any, leaves: list[Any] | None = None) -> Form:
    """Return the form of `nest`, and append its leaves to `leaves`. A mapping's are in the order of its sorted keys."""
    if not isinstance(nest, Tensor):
        if isinstance(nest, Mapping):
            return {str(key): flatten(nest[key], leaves) for key in sorted(nest, key=str)}
        if (fields := fields_of(nest)) is not None:
            return tuple((key, flatten(item, leaves)) for key, item in fields.items())
        if is_sequence(nest):
            return [flatten(item, leaves) for item in nest]
    if leaves is not None:
        leaves.append(nest)
    return None


def specs_in(config: Any, config_path: str) -> list[tuple[str, Any]]:
    """Return the config path and the spec of each spec in a nest of lists and labelled mappings."""
    found = []
    map_specs(config, config_path, lambda spec, path: found.append((path, spec)))
    return found


def map_specs(config: Any, config_path: str, build: Callable[[Any, str], Any]) -> Any:
    """Return the same nest with `build(spec, config_path)` in place of each spec."""
    if is_labelled(config):
        return {key: map_specs(item, f"{config_path}.{key}", build) for key, item in config.items()}
    if isinstance(config, list | tuple):
        return [map_specs(item, f"{config_path}[{index}]", build) for index, item in enumerate(config)]
    return None if config is None else build(config, config_path)


def check_names(names: Sequence[str] | str | None) -> list[str] | None:
    """Return the user's `output_names` as a list."""
    if names is None:
        return None
    listed = checked_list(names, "output_names")
    if not all(isinstance(name, str) and name for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"output_names: {shown(names)} must hold a different, non-empty name for each output.")
    return listed


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One output, or a list or mapping of them. `span` holds the indices of the outputs under it.

    `path` has the keys that lead to it from the root.
    """

    span: range
    children: list[Node]
    keyed: dict[str, Node]
    is_leaf: bool = False
    is_mapping: bool = False
    name: str = ""
    path: tuple[str, ...] = ()

    def holds(self, other: Node) -> bool:
        """Return whether `other` is this node, or is under it."""
        return other.path[: len(self.path)] == self.path


class OutputStructure:
    """The structure of a model's outputs. It doesn't change once it is built.

    >>> OutputStructure({"a": [None, None], "b": None}, None).names, OutputStructure([None, None], None).names
    (['a_1', 'a_2', 'b'], ['output_1', 'output_2'])
    """

    _wholes: tuple[Node, ...] = ()

    def __init__(self, form: Form, names: Sequence[str] | None) -> None:
        self.form = form
        self.names: list[str] = []
        self._leaves: list[Node] = []
        if form is None:
            self.root = self._node(form, ["output", "1"])
        else:
            self.root = self._node(form, ["output"] if isinstance(form, list) else [])
        if names is not None:
            if len(names) != (count := len(self.names)):
                raise ValueError(
                    f"output_names: {shown(names)} has {len(names)} names, but the model has {count} outputs."
                )
            if isinstance(form, dict) and set(names) != set(self.names):
                raise ValueError(
                    f"output_names: {shown(names)} differs from the outputs' own, {self.names}. Leave it out."
                )
            if isinstance(form, list) or set(names) != set(self.names):
                self.names = list(names)
        self._named = dict(zip(self.names, self._leaves, strict=True))
        if len(self._named) < len(self.names):
            raise ValueError(f"outputs: two of the names {self.names} are the same. Rename a key.")

    def _node(self, form: Form, path: list[str]) -> Node:
        start = len(self.names)
        if form is None:
            self.names.append("_".join(path))
            self._leaves.append(Node(range(start, start + 1), [], {}, is_leaf=True, path=tuple(path)))
            return self._leaves[-1]
        items = enumerate(form, 1) if isinstance(form, list) else dict(form).items()
        nodes = {str(key): self._node(item, [*path, str(key)]) for key, item in items}
        keyed = {} if isinstance(form, list) else nodes
        span = range(start, len(self.names))
        return Node(span, list(nodes.values()), keyed, False, isinstance(form, dict), "_".join(path), tuple(path))

    def with_wholes(self, nodes: Sequence[Node]) -> OutputStructure:
        """Return a structure that hands on what is under each of these nodes as it is, under the node's first index."""
        structure = OutputStructure.__new__(OutputStructure)
        vars(structure).update(vars(self), _wholes=tuple(nodes))
        return structure

    def prefix(self, index: int) -> str:
        """Return what goes before the names that are logged for an output."""
        for node in self._wholes:
            if index in node.span and not node.is_leaf:
                return self.prefix_of(node)
        return f"{self.names[index]}_" if len(self.names) > 1 else ""

    def prefix_of(self, node: Node) -> str:
        """Return the `prefix` of something that takes all that is under a node."""
        if node.is_leaf:
            return self.prefix(node.span.start)
        return "" if node is self.root else f"{node.name}_"

    def per_output(self, value: Any, config_path: str, is_whole: Callable[[Any, Node], bool]) -> list[Any]:
        """Return the part of `value` that belongs to each output, or None.

        A part for which `is_whole` is true is not split further, and goes to every output under its node.
        """
        parts: list[Any] = [None] * len(self.names)
        for node, part in self.per_node(value, config_path, is_whole):
            for index in node.span:
                if parts[index] is not None:
                    raise ValueError(f"{config_path}: the output {self.names[index]!r} is named twice. Keep one.")
                parts[index] = part
        return parts

    def per_node(self, value: Any, config_path: str, is_whole: Callable[[Any, Node], bool]) -> list[tuple[Node, Any]]:
        """Return each part of `value` for which `is_whole` is true, with the node that it belongs to."""
        parts: list[tuple[Node, Any]] = []

        def visit(value: Any, node: Node, where: str) -> None:
            if value is None:
                return
            if is_whole(value, node):
                parts.append((node, value))
                return
            if (fields := fields_of(value)) is not None and not isinstance(value, Mapping):
                value = fields if node.keyed or fields.keys() <= self._named.keys() else list(fields.values())
            if isinstance(value, Mapping):
                for key, item in value.items():
                    visit(item, self._child(node, str(key), where), f"{where}.{key}")
                return
            children, names = [node] if node.is_leaf else node.children, self.names[node.span.start : node.span.stop]
            if node.is_mapping:
                raise ValueError(f"{where}: is a list, but the outputs are a mapping. Key it by {list(node.keyed)}.")
            if len(value) != len(children):
                raise ValueError(f"{where}: has {len(value)} entries, but the outputs {names} need {len(children)}.")
            for index, (item, child) in enumerate(zip(value, children, strict=True)):
                visit(item, child, f"{where}[{index}]")

        visit(value, self.root, config_path)
        return parts

    def _child(self, node: Node, key: str, where: str) -> Node:
        if key in node.keyed:
            return node.keyed[key]
        if key in self._named and self._named[key].span.start in node.span:
            return self._named[key]
        hint = suggest(key, [*node.keyed, *self.names[node.span.start : node.span.stop]])
        naming = "" if node.keyed else " Name the outputs with output_names, or return a mapping."
        if key in TYPE_KEYS:
            naming += f" If `{key}` is {TYPE_KEYS[key]} word for a class, write `name` in its place."
        raise ValueError(f"{where}: the model has no output {shown(key)}. {hint}{naming}")

    def split_batch(self, outputs: Any, targets: Any, weight: Any, mask: Any, used: Set[int]) -> SplitBatch:
        """Pair each output that is `used`, and isn't None, with its part of the batch. Its targets may be None."""
        if self.form is None and _is_dense(outputs) and _is_dense(targets) and weight is None and mask is None:
            return {0: OutputBatch(outputs, targets, None, None)}

        def is_opaque(node: Node) -> bool:
            """What is under such a node may have another form in each batch, as a list of texts has."""
            return node in self._wholes or used.isdisjoint(node.span)

        leaves: list[Any] = []
        if self._wholes or (form := flatten(outputs, leaves)) != self.form:
            if not self._wholes and _pruned(form, self.root, is_opaque) != _pruned(self.form, self.root, is_opaque):
                raise ValueError(
                    f"outputs: were {self.names} in the first batch and are now {OutputStructure(form, None).names}. "
                    "Keep their structure, with None for an output that a batch lacks."
                )
            leaves = self.per_output(outputs, "outputs", lambda _, node: node.is_leaf or is_opaque(node))
        given = {"targets": targets, "sample_weight": weight, "mask": mask}
        columns = [
            self.per_output(value, config_path, lambda part, node: _is_data(part) or is_opaque(node))
            for config_path, value in given.items()
        ]
        split: SplitBatch = {}
        for index, batch in enumerate(map(OutputBatch, leaves, *columns)):
            if index in used and batch.outputs is not None:
                if batch.targets is not None and not any(index in node.span for node in self._wholes):
                    self._check(self.names[index], batch)
                split[index] = batch
        return split

    def part_under(self, whole: Node, batch: OutputBatch) -> OutputBatch:
        """Return all that the batch has under one node, as it is. One tensor for all outputs counts for it too."""

        def is_end(part: Any, node: Node) -> bool:
            return node is whole or not node.holds(whole) or _is_data(part)

        def part_of(value: Any, config_path: str) -> Any:
            return next((part for node, part in self.per_node(value, config_path, is_end) if node.holds(whole)), None)

        return OutputBatch(*map(part_of, batch, ("outputs", "targets", "sample_weight", "mask")))

    def _check(self, name: str, batch: OutputBatch) -> None:
        for part, value in (("outputs", batch.outputs), ("targets", batch.targets)):
            if not _is_dense(value):
                fix = (
                    "pad ragged data and add a mask"
                    if isinstance(value, Tensor)
                    else "with `whole: true`, a function or a torchmetrics metric takes any object"
                )
                found = "a nested tensor" if isinstance(value, Tensor) else f"of type {type(value).__name__}"
                raise ValueError(f"{part}: {name!r} is {found}. Losses and metrics take plain tensors; {fix}.")
        if len(self.names) > 1 and batch.outputs.ndim == 0 and batch.targets.numel() > 1:
            raise ValueError(
                f"outputs: {name!r} is one number, and can't be compared with the targets. "
                f"Key the losses and metrics by the outputs that they are for, among {self.names}."
            )


def _pruned(form: Form, node: Node, is_opaque: Callable[[Node], bool]) -> Form:
    """Return a form without what it has under the opaque nodes. Where it doesn't fit `node`, it stays as it is."""
    if is_opaque(node):
        return None
    if form is None or len(form) != len(node.children):
        return form
    keys = range(len(form)) if isinstance(form, list) else dict(form)
    items = form if isinstance(form, list) else dict(form).values()
    pairs = zip(keys, items, node.children, strict=True)
    return type(form), [(key, _pruned(item, child, is_opaque)) for key, item, child in pairs]


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor | LazyLogits):
        return True
    return not (isinstance(value, Mapping) or is_sequence(value) or dataclasses.is_dataclass(value))


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor | LazyLogits) and not value.is_nested


def is_spec(value: Any, _: Node) -> bool:
    """Return whether `value` is one spec or option, and not a list or labelled mapping of them."""
    return not (is_labelled(value) or isinstance(value, list | tuple))
