"""The running sums of an epoch's losses, which outlast a change of the losses or their weights."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_extras._utils.ranks import gather
from lightning_extras.outputs.sums import Means, merge_sums, to_result_dtype

# One term's part in one logged value: (the logged name, the term's name, the name of the term's loss function).
# `(logged name, "", "")` has no sums, and counts the samples during which that name existed.
Part = tuple[str, str, str]
TOTAL: Part = ("loss", "", "")
# The keys of regularization terms among the sums. The spaces keep them apart from the name of any loss term.
UNNAMED, NAMED = " unnamed", " named "


class LossSums:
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

    def compute(self) -> dict[str, Tensor]:
        """Return the epoch's values over all ranks. Each term is divided by its own denominator."""
        closed = LossSums()  # a copy, in which all of the terms' sums are weighted and moved to `earlier`
        closed.load_state_dict(self.state_dict())
        closed.set_factors({})
        ranks = gather(closed.state_dict())
        parts, rest = (merge_sums(rank[key] for rank in ranks) for key in ("earlier", "sums"))
        extras = {key: pair for key, pair in rest.items() if key.startswith((UNNAMED, NAMED))}
        samples = sum((Counter(rank["earlier_samples"]) for rank in ranks), Counter[Part]())
        if not parts and not extras:
            return {}
        summands: dict[str, list[Tensor]] = {"loss": []}
        for part, (total, count) in parts.items():
            name = part[0]
            if name != "loss" or count != 0:  # a term in which nothing counted is NaN, but leaves the total alone
                # Of the samples that the value covers, this fraction had the term. It is 1 unless the losses changed.
                fraction = max(samples[part], 1) / max(samples[name, "", ""], 1)
                summands.setdefault(name, []).append(total / count * fraction)
        for key, (total, count) in extras.items():
            summands["loss"].append(total / samples[TOTAL])  # a term that only some batches have is 0 in the others
            if key != UNNAMED:
                if (name := key.removeprefix(NAMED)) in summands:
                    raise ValueError(f"loss: the added term {name!r} has the name of an output's loss. Rename it.")
                summands[name] = [total / count]
        summands["loss"] = summands["loss"] or [torch.tensor(torch.nan)]
        return {name: to_result_dtype(torch.stack(values).sum()) for name, values in summands.items()}

    def names(self) -> list[str]:
        """Return the names that `compute` can give, as far as the batches so far have shown them."""
        if len(self.factors) == 1 and not self.current.pairs:
            return []
        extras = [key.removeprefix(NAMED) for key in self.current.pairs if key.startswith(NAMED)]
        return list(dict.fromkeys([*(part[0] for part in self.factors), *extras]))

    def state_dict(self) -> dict[str, Any]:
        current = {"sums": self.current.state_dict(), "samples": self.samples, "factors": self.factors}
        return {**current, "earlier": self.earlier.state_dict(), "earlier_samples": dict(self.earlier_samples)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the sums. If they come without factors, the present ones apply."""
        self.current, self.samples, self.factors = (
            Means(state["sums"]),
            state["samples"],
            state["factors"] or self.factors,
        )
        self.earlier, self.earlier_samples = Means(state["earlier"]), Counter(state["earlier_samples"])
