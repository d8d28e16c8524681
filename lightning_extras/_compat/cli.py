"""What the config annotations need of jsonargparse's internals. `tests/test_cli.py` fails if those change."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def read_override(value: Any) -> tuple[str, Any] | None:
    """Return the dotted key and the value of an override such as `--model.optimizer.lr=1`, or None for other values."""
    return (value.key, value.val) if hasattr(value, "key") and hasattr(value, "val") else None


def observer_type(name: str, observe: Callable[[Any], str]) -> type:
    """Return a member for a union that accepts nothing, but shows each value to `observe`, which says why not.

    jsonargparse has no hook for that, but it tries `isinstance` first. It lists no subclasses of a dataclass.
    """

    class Observer(type):
        def __instancecheck__(cls, value: Any) -> bool:
            raise ValueError(observe(value))

    observer: type[Any] = Observer(name, (), {"__module__": __name__})
    return dataclasses.dataclass(observer)


def stop_parsing(message: str) -> NoReturn:
    """End the program as its parser does, with `message` as the last line.

    jsonargparse would go on with a union's other members, and then list each one's complaint. That still happens for a
    parser that doesn't exit on errors, such as the one for the `init_args` of a class that is chosen by its path.
    """
    context = getattr(sys.modules.get("jsonargparse._common"), "parent_parser", None)
    parser = None if context is None else context.get()
    if parser is not None and parser.exit_on_error:
        parser.error(message)
    raise ValueError(message)
