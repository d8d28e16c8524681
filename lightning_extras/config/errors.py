"""The wording that error messages share."""

import difflib
from collections.abc import Iterable, Sequence


def normalize(name: str) -> str:
    """Return the form in which names are compared: case, `_`, `-` and spaces don't matter.

    >>> normalize("Smooth_L1") == normalize("smooth l1")
    True
    """
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the choices nearest to `word`, or lists them if they are few and none is near.

    >>> suggest("adamww", ["adamw", "sgd"])
    "Did you mean 'adamw'?"
    >>> suggest("zzz", ["adamw", "sgd"])
    "Choose from 'adamw', 'sgd'."
    """
    spellings = {normalize(choice): choice for choice in choices}
    near = difflib.get_close_matches(normalize(str(word))[:200], spellings, n=3)
    if near:
        return f"Did you mean {' or '.join(repr(spellings[key]) for key in near)}?"
    if not spellings:
        return "There are none to choose from."
    listed = ", ".join(map(repr, list(spellings.values())[:12]))
    return f"Choose from {listed}{', ...' if len(spellings) > 12 else '.'}"


def list_some(items: Sequence[str], limit: int = 3) -> str:
    """Join the first few items, and count the rest.

    >>> list_some(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    listed = ", ".join(items[:limit])
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
