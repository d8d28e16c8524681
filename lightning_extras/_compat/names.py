"""Check that a private name exists before a feature relies on it, and find upstream classes by name."""

import operator
from collections.abc import Iterable
from importlib import metadata


def has_name(owner: object, path: str) -> bool:
    """Return whether `owner` has the attribute at a dotted `path`."""
    try:
        operator.attrgetter(path)(owner)
    except AttributeError:
        return False
    return True


def is_instance_of(instance: object, *class_names: str) -> bool:
    """Test for a class by its name, since `lightning.pytorch` and `pytorch_lightning` each have their own."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)


def require_names(feature: str, package: str, owner: object, paths: Iterable[str]) -> None:
    """Raise if this release of `package` lacks any of the attributes of `owner` that `feature` needs."""
    for path in paths:
        if not has_name(owner, path):
            raise RuntimeError(
                f"{feature} relies on the private name {path!r}, which {package} {metadata.version(package)} lacks.\n"
                f"Upgrade lightning-extras, install an earlier {package}, or go without {feature}."
            )
