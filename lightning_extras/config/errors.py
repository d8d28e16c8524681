"""The wording that error messages share."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lightning_extras._utils.messages import redact
from lightning_extras._utils.nests import is_sequence


def shown(value: object, limit: int = 120) -> str:
    """Return the start of a value's `repr`, on one line. The rest of a large nest is never looked at.

    >>> shown({"betas": (0.9, "0.99")}), shown(range(10**12), limit=8)
    ("{'betas': (0.9, '0.99')}", '[0, 1, 2...')
    """
    text = ""
    for part in _parts(value, limit):
        text += part
        if len(text) > limit:
            break
    return clipped(text, limit)


def _parts(value: object, limit: int) -> Iterator[str]:
    """Yield a `repr` piece by piece. `reprlib` would sort the keys, and expand all of any other class than dict."""
    if isinstance(value, Mapping):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{shown(key, limit)}: "
            yield from _parts(item, limit)
        yield "}"
    elif is_sequence(value):
        yield "(" if isinstance(value, tuple) else "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _parts(item, limit)
        yield ")" if isinstance(value, tuple) else "]"
    elif isinstance(value, int) and value.bit_length() > 1000:  # Python refuses to print the longest
        yield f"a number of {value.bit_length()} bits"
    elif isinstance(value, str):
        yield repr(redact(value[: limit + 4096])[:limit])
    else:
        yield redact(repr(value)).replace("\n", " ")


def clipped(text: object, limit: int = 500) -> str:
    """Return the start of a text that may quote a value in full, such as another library's error."""
    text = str(text)
    return text if len(text) <= limit else f"{text[:limit]}..."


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
    others = list(
        {normalize(choice): choice for choice in choices if not isinstance(word, str) or choice != word}.values()
    )
    if near := nearest(word, others):
        return f"Did you mean {' or '.join(map(shown, near))}?"
    if not others:
        return "There are none to choose from."
    return f"Choose from {', '.join(map(shown, others[:12]))}{', ...' if len(others) > 12 else '.'}"


def nearest(word: object, choices: Iterable[str], *, likeness: float = 0.6) -> list[str]:
    """Return up to three choices that are spelt much like `word`, the nearest first."""
    spellings = {normalize(choice): choice for choice in choices}
    spelling = normalize(word[:200] if isinstance(word, str) else shown(word))
    return [spellings[key] for key in difflib.get_close_matches(spelling, spellings, 3, likeness)]


def list_some(items: Sequence[str], limit: int = 3) -> str:
    """Join the first few items, and count the rest.

    >>> list_some(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    listed = ", ".join(items[:limit])
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
