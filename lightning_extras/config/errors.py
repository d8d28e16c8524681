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
    others = list({normalize(choice): choice for choice in choices if choice != word}.values())
    if near := nearest(word, others):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not others:
        return "There are none to choose from."
    return f"Choose from {', '.join(map(repr, others[:12]))}{', ...' if len(others) > 12 else '.'}"


def nearest(word: object, choices: Iterable[str], *, likeness: float = 0.6) -> list[str]:
    """Return up to three choices that are spelt much like `word`, the nearest first."""
    spellings = {normalize(choice): choice for choice in choices}
    return [spellings[key] for key in difflib.get_close_matches(normalize(str(word))[:200], spellings, 3, likeness)]


def list_some(items: Sequence[str], limit: int = 3) -> str:
    """Join the first few items, and count the rest.

    >>> list_some(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    listed = ", ".join(items[:limit])
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
