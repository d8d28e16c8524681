"""Keep the sums of an epoch's losses, and make the logged values from them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.ranks import gather
from lightning_extras.losses.base import LossResult
from lightning_extras.losses.terms import ExtraTerm
from lightning_extras.outputs.sums import Means, Pair, accumulate, merge_sums, to_result_dtype

# One term's part in one logged value: (the logged name, the term's name, the name of the term's loss function).
# `(logged name, "", "")` has no sums, and counts the samples during which that name existed.
Part = tuple[str, str, str]
TOTAL: Part = ("loss", "", "")
SUMMED = " summed"  # after the name of a loss function whose reduction is "sum"
# The keys of extra terms among the sums. The spaces keep them apart from the name of any loss term.
UNNAMED = " unnamed"  # the means over samples in the total
COUNTED = " counted "  # a mean over its own count in the total
SHOWN = " shown "  # a logged term, before its weight
NAMED = " named "  # a mean over samples with the weight 1, which is logged and in the total
PART = " part "  # a named term's share of its output's loss, under that logged name, a line break and its own name


class LossSums(Pickled):
    """Keeps a numerator and a denominator for each term, and makes the logged values from them.

    A step adds unweighted sums to `current`. When the factors change, those sums are multiplied by the old factors and
    moved to `earlier`, so each batch counts with the weights that it had.
    """

    def __init__(self) -> None:
        self.factors: dict[Part, float] = {TOTAL: 1.0}
        self.reset()

    def reset(self) -> None:
        self.current, self.samples = Means(), 0
        self.earlier, self.earlier_samples = Means(), Counter[Part]()

    def set_factors(self, factors: dict[Part, float]) -> None:
        """Use these factors for the batches that follow."""
        if factors == self.factors:
            return
        sums = {term: self.current.pairs.pop(term) for _, term, _ in self.factors if term in self.current.pairs}
        for part, factor in self.factors.items():
            self.earlier_samples[part] += self.samples
            if (pair := sums.get(part[1])) is not None:
                self.earlier.add(part, pair[0] * factor, pair[1])
        self.factors, self.samples = factors, 0

    def add(self, name: str, result: LossResult) -> None:
        """Add a batch of a configured term, before its factors."""
        if result.numerator is None:
            self.current.add_mean(name, result.value, result.size)
        else:
            self.current.add(name, result.numerator, result.size)

    def add_extra(self, term: ExtraTerm, factor: float, samples: int) -> None:
        """Add a term that the user has computed, and that counts in the total with this factor."""
        count = samples if term.count is None else term.count
        total = term.value.detach() * count
        if term.name != "loss" and term.count is None and factor == 1:
            self.current.add(NAMED + term.name, total, count)
            return
        if term.name != "loss":
            self.current.add(SHOWN + term.name, total, count)
        self.current.add(UNNAMED if term.count is None else COUNTED + term.key, total * factor, count)

    def add_part(self, name: str, term: ExtraTerm, factor: float, samples: int) -> None:
        """Add such a term to the logged value `name` too, with this factor."""
        count = samples if term.count is None else term.count
        self.current.add(f"{PART}{name}\n{term.name}", term.value.detach() * count * factor, count)

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all batches from now on. The factors stay as they are then."""
        marks = self.current.mark(), self.earlier.mark()
        factors, samples, earlier_samples = self.factors, self.samples, self.earlier_samples.copy()

        def undo() -> None:
            for mark in marks:
                mark()
            now = self.factors
            self.factors, self.samples, self.earlier_samples = factors, samples, earlier_samples.copy()
            self.set_factors(now)

        return undo

    def compute(self) -> dict[str, Tensor]:
        """Return the epoch's values over all ranks. Each term is divided by its own denominator."""
        closed = LossSums()  # a copy, in which all of the terms' sums are weighted and moved to `earlier`
        closed.load_state_dict(self.state_dict())
        closed.set_factors({})
        ranks = gather(closed.state_dict())
        parts, rest = (merge_sums(rank[key] for rank in ranks) for key in ("earlier", "sums"))
        extras = {key: pair for key, pair in rest.items() if key.startswith(" ")}
        samples = sum((Counter(rank["earlier_samples"]) for rank in ranks), Counter[Part]())
        if not parts and not extras:
            return {}
        summands: dict[str, list[Tensor]] = {"loss": []}
        for part, (total, count) in parts.items():
            name = part[0]
            if part[2].endswith(SUMMED):
                summands.setdefault(name, []).append(total)
            elif name != "loss" or count != 0:  # a term in which nothing counted is NaN, but leaves the total alone
                # Of the samples that the value covers, this fraction had the term. It is 1 unless the losses changed.
                fraction = max(samples[part], 1) / max(samples[name, "", ""], 1)
                summands.setdefault(name, []).append(total / count * fraction)
        logged: dict[str, Pair] = {}
        for key, (total, count) in extras.items():
            if key.startswith((UNNAMED, NAMED)):  # a term that only some batches have is 0 in the others
                summands["loss"].append(total / samples[TOTAL])
            elif key.startswith(COUNTED) and count != 0:
                summands["loss"].append(total / count)
            elif key.startswith(PART) and count != 0:
                summands.setdefault(key.removeprefix(PART).partition("\n")[0], []).append(total / count)
            if (label := _logged_name(key)) is not None:
                logged[label] = accumulate(logged.get(label), total, count)
        for name, (total, count) in logged.items():
            if name in summands:
                raise ValueError(f"loss: the added term {name!r} has the name of an output's loss. Rename it.")
            summands[name] = [total / count]
        summands["loss"] = summands["loss"] or [torch.tensor(torch.nan)]
        return {name: to_result_dtype(torch.stack(values).sum()) for name, values in summands.items()}

    def names(self) -> list[str]:
        """Return the names that `compute` can give, as far as the batches so far have shown them."""
        if len(self.factors) == 1 and not self.current.pairs:
            return []
        extras = filter(None, map(_logged_name, self.current.pairs))
        return list(dict.fromkeys([*(part[0] for part in self.factors), *extras]))

    def state_dict(self) -> dict[str, Any]:
        current = {"sums": self.current.state_dict(), "samples": self.samples, "factors": self.factors}
        return {**current, "earlier": self.earlier.state_dict(), "earlier_samples": dict(self.earlier_samples)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the sums. If they come without factors, the present ones apply."""
        self.current, self.samples = Means(state["sums"]), state["samples"]
        self.factors = state["factors"] or self.factors
        self.earlier, self.earlier_samples = Means(state["earlier"]), Counter(state["earlier_samples"])


def _logged_name(key: str) -> str | None:
    return next((key.removeprefix(prefix) for prefix in (NAMED, SHOWN) if key.startswith(prefix)), None)


def share_of_sums(states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
    """Return a `LossTracker`'s state for a rank that takes over those of the `own` ranks among all `states`."""
    first, shares = next(filter(None, states), None), [states[rank] for rank in own if states[rank]]
    if first is None:
        return {}
    samples = sum((Counter(share["earlier_samples"]) for share in shares), Counter[Part]())
    added = {key: merge_sums(share[key] for share in shares) for key in ("sums", "earlier")}
    return {**first, **added, "samples": sum(share["samples"] for share in shares), "earlier_samples": dict(samples)}
