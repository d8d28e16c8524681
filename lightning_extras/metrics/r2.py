"""The coefficient of determination, also for very small targets and for missing ones."""

import functools
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from lightning_extras._compat.metric_states import add_to_r2_sums, r2_sums


class R2Score(torchmetrics.R2Score):
    """torchmetrics' R2 with scikit-learn's formula. The original scores 1 if the squared errors sum to under 1e-4."""

    @functools.wraps(torchmetrics.R2Score.__init__)  # type: ignore[misc]  # options are read from the signature
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        r2_sums(self)  # raise now if they can't be read

    def update(self, preds: Tensor, target: Tensor, known: Tensor | None = None) -> None:
        """Add `(N,)` or `(N, outputs)` values. Each column counts the rows in which it is `known`."""
        if known is None:
            count = torch.full(target.shape[1:], len(target), device=target.device)
        else:
            count, preds, target = known.sum(0), preds.where(known, 0), target.where(known, 0)
        add_to_r2_sums(self, count, (target - preds).square().sum(0), target.sum(0), target.square().sum(0))

    def compute(self) -> Tensor:
        count, errors, target_sum, target_squares = r2_sums(self)
        count = count.expand(errors.shape)  # an older checkpoint has one count for all columns
        variation = target_squares - target_sum.square() / count
        # Constant targets vary only by rounding. As in scikit-learn, they score 1 if they are met and else 0.
        varies = variation > 8 * torch.finfo(variation.dtype).eps * target_squares
        use_formula = varies | variation.isnan() | errors.isnan()
        scores = torch.where(use_formula, 1 - errors / variation, (errors == 0).to(errors.dtype))
        freedom = count - 1 - self.adjusted
        has_score = freedom > 0  # a column with too few targets is left out of an average
        scores = (1 - (1 - scores) * (count - 1) / freedom).where(has_score, torch.nan)
        if self.multioutput == "raw_values":
            return scores
        scores, weights = scores[has_score], (variation * varies)[has_score]
        if self.multioutput == "variance_weighted" and weights.any():
            return (scores * weights).sum() / weights.sum()
        return scores.mean()
