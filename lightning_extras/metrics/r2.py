"""The coefficient of determination, also for very small targets."""

import functools
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from lightning_extras._compat.metric_states import r2_sums


class R2Score(torchmetrics.R2Score):
    """torchmetrics' R2 with scikit-learn's formula. The original scores 1 if the squared errors sum to under 1e-4."""

    @functools.wraps(torchmetrics.R2Score.__init__)  # type: ignore[misc]  # options are read from the signature
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        r2_sums(self)  # raise now if they can't be read

    def compute(self) -> Tensor:
        count, errors, target_sum, target_squares = r2_sums(self)
        variation = target_squares - target_sum.square() / count
        # Constant targets vary only by rounding. As in scikit-learn, they score 1 if they are met and else 0.
        varies = variation > 8 * torch.finfo(variation.dtype).eps * target_squares
        use_formula = varies | variation.isnan() | errors.isnan()
        scores = torch.where(use_formula, 1 - errors / variation, (errors == 0).to(errors.dtype))
        if self.multioutput == "variance_weighted" and varies.any():
            scores = (scores * variation * varies).sum() / (variation * varies).sum()
        elif self.multioutput != "raw_values":
            scores = scores.mean()
        freedom = count - 1 - self.adjusted
        return (1 - (1 - scores) * (count - 1) / freedom).where(freedom > 0, torch.nan)
