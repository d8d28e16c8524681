"""What the config annotations need to know of jsonargparse's internals. If that changes, errors lose only a hint."""

from typing import Any


def read_override(value: Any) -> tuple[str, Any] | None:
    """Return the dotted key and the value of an override such as `--model.optimizer.lr=1`, or None for other values."""
    return (value.key, value.val) if hasattr(value, "key") and hasattr(value, "val") else None
