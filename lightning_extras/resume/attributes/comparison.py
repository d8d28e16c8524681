"""Describe all attributes of a fit, so that `check_resume` can compare two runs. That includes what can't be stored."""

import hashlib
import pickle
import types
import warnings
from typing import Any

from lightning_extras._utils.messages import is_credential
from lightning_extras.config.descriptions import SCALARS
from lightning_extras.resume.attributes.kinds import Kind, is_resource, kind_of, package_of
from lightning_extras.resume.attributes.roots import Roots
from lightning_extras.resume.attributes.scan import Named, Scan, describe


class Unshown(str):
    """Stands for values that are too many to show."""


def describe_attributes(roots: Roots) -> dict[str, Any]:
    """Return each slot's value by its name, as a number, a text or a digest that is equal in equal runs."""
    scan = Scan(roots()).finish()
    described: dict[str, Any] = {}
    for path, marks in scan.marks.items():
        for slot, mark in marks.items():
            name, value = describe(path, slot), scan.slots[path][slot]
            if type(value) in SCALARS and value == value and not is_credential(name, value):
                described[name] = value
            elif mark != (*path, slot):
                described[name] = _digest([described.get(name), mark])  # an array has several slots under one name
            else:  # an object, which has slots of its own
                described.setdefault(name, _digest(type(value).__qualname__))
    for original in scan.originals.values():
        value = scan.objects.get(original.path)
        if original.read is None and kind_of(type(value)) in (Kind.OPAQUE, Kind.ITERATOR):
            described[describe(original.path)] = _digest(_look_inside(value))
    return described


def _look_inside(value: Any) -> Any:
    """Return what can be seen of a function, an iterator or an object that is written in C."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return value.__code__.co_code, _marks_of([*cells, *(value.__defaults__ or ()), *value.__code__.co_consts])
    if isinstance(value, types.GeneratorType):
        return value.gi_frame and (value.gi_frame.f_lasti, _marks_of(list(value.gi_frame.f_locals.values())))
    is_iterator = kind_of(type(value)) is Kind.ITERATOR
    if not is_iterator and (
        hasattr(value, "__dict__") or is_resource(type(value)) or package_of(type(value)) == "torch"
    ):
        return type(value).__qualname__
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python is dropping this for `itertools`
            return _marks_of(value.__reduce_ex__(2)[1:3])
    except (TypeError, NotImplementedError, pickle.PicklingError):
        return _marks_of([item for item in getattr(value, "__dict__", {}).values() if type(item) is int])


def _marks_of(values: Any) -> Any:
    """Mark numbers and tensors. Other objects are compared where the module holds them, or are not the run's."""
    kinds = (Kind.SCALAR, Kind.COMPOUND, Kind.ARRAY, Kind.GENERATOR, Kind.ITERATOR)
    plain = [value for value in values if kind_of(type(value)) in kinds]
    scan = Scan([Named(("values",), plain, lambda items: dict(enumerate(items)))]).finish()
    hints = [value.__length_hint__() for value in scan.objects.values() if hasattr(value, "__length_hint__")]
    return scan.marks, hints


def _digest(value: Any) -> Unshown:
    return Unshown(hashlib.sha256(repr(value).encode()).hexdigest()[:16])
