"""Make a batch's loss from those of its parts. Each term is the mean of the parts', weighted by their counts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras.losses.terms import ExtraTerm
from lightning_extras.losses.tracker import BatchLoss, BatchTerm
from lightning_extras.outputs.sums import Count, on_host_if_there

# A key stands for the same term in all parts and on all ranks. All sums share one, and so do all means over samples.
SUMS, BARE = "sums", "bare"


class PartTerm(NamedTuple):
    """The values of one key in one part, and what they are a mean over. A sum has the count 1."""

    values: list[Tensor]
    count: Count  # type: ignore[assignment]


def terms_of(loss: BatchLoss) -> dict[str, PartTerm]:
    """Return a part's terms by key. A term without a count is 0 in a part that lacks it, so its key is always there."""
    terms: dict[str, PartTerm] = {}
    for key, term in _keyed(loss):
        if term is not None and term.value is not None:
            count = 1 if key == SUMS else loss.samples if term.count is None else term.count
            count = on_host_if_there(count)
            count = count.to(term.value.dtype) if isinstance(count, Tensor) else count
            terms.setdefault(key, PartTerm([], count)).values.append(term.value)
    terms.setdefault(BARE, PartTerm([], loss.samples))
    return terms


def _keyed(loss: BatchLoss) -> Iterator[tuple[str, BatchTerm | ExtraTerm | None]]:
    for place, term in enumerate(loss.terms):
        yield _key_of(place, term), term
    for extra in loss.extras:
        yield _key_of_extra(extra), extra


def _key_of(place: int, term: BatchTerm | None) -> str:
    return SUMS if term is not None and term.loss.reduction == "sum" else f"term {place}"


def _key_of_extra(extra: ExtraTerm) -> str:
    return BARE if extra.count is None else f"extra {extra.key}"


def ratio(numerator: Count, denominator: Count) -> Count:
    """Divide two counts, on the device if either is there. Where nothing counts, the result is 0."""
    if isinstance(denominator, Tensor):
        return (numerator / denominator).nan_to_num_(0, 0, 0)
    return numerator / denominator if denominator else 0.0


class PartLosses:
    """The values and counts of the parts so far, without their graphs."""

    def __init__(self) -> None:
        self._parts: list[dict[str, PartTerm]] = []
        self._terms: dict[int, BatchTerm | None] = {}  # by place, without values
        self._extras: dict[str, ExtraTerm] = {}
        self._samples = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, loss: BatchLoss, terms: Mapping[str, PartTerm]) -> None:
        """Add a part. `terms` are its `terms_of`."""
        self._parts.append({key: PartTerm([v.detach() for v in one.values], one.count) for key, one in terms.items()})
        for place, term in enumerate(loss.terms):
            self._terms[place] = self._terms.get(place) or (term and BatchTerm(term.loss))
        for extra in loss.extras:
            self._extras.setdefault(_key_of_extra(extra), extra._replace(value=extra.value.detach()))
        self._samples += loss.samples

    def count(self, key: str) -> Count:
        """Return what a term is a mean over, in all parts together."""
        counts = [part[key].count for part in self._parts if key in part]
        return 1 if key == SUMS else sum(counts[1:], counts[0]) if counts else 0

    def values(self) -> dict[str, Tensor]:
        """Return the whole batch's value of each term that any part has had."""
        shares: dict[str, list[Tensor]] = {}
        for key in dict.fromkeys(key for part in self._parts for key, term in part.items() if term.values):
            total = self.count(key)
            for values, count in (part[key] for part in self._parts if key in part):
                weighted = values if len(self._parts) == 1 else [value * ratio(count, total) for value in values]
                shares.setdefault(key, []).extend(weighted)
        return {key: sum(values[1:], values[0]) for key, values in shares.items()}

    def are_in_proportion(self, keys: list[str]) -> bool:
        """Return whether each of these terms has the first one's share of its count in every part.

        With counts on a device, it waits for that.
        """
        if len(keys) < 2 or len(self._parts) < 2:
            return True
        if SUMS in keys:
            return False
        counts = [[part[key].count if key in part else 0 for part in self._parts] for key in keys]
        on_device = [count for row in counts for count in row if isinstance(count, Tensor)]
        fetched = iter(torch.stack(on_device).tolist() if on_device else ())
        table: list[list[Any]] = [[next(fetched) if isinstance(one, Tensor) else one for one in row] for row in counts]
        first, *rows = table
        return all(
            abs(own / sum(row) - other / (sum(first) or 1)) < 1e-6
            for row in rows
            if sum(row)
            for own, other in zip(row, first, strict=True)
        )

    def as_one_batch(self, values: Mapping[str, Tensor]) -> BatchLoss:
        """Return the loss that the whole batch would have had, with these `values` for its terms."""
        left = dict(values)
        terms: list[BatchTerm | None] = []
        for place, term in self._terms.items():
            if term is not None and (key := _key_of(place, term)) in left:
                term = BatchTerm(term.loss, left.pop(key), self.count(key))
            terms.append(term)
        extras = [
            extra._replace(value=values[key], count=None if key == BARE else self.count(key))
            for key, extra in self._extras.items()
        ]
        first, *others = values.values()
        return BatchLoss(sum(others, first), terms, extras, self._samples)
