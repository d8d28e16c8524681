"""The coefficient of determination, at any scale."""

from __future__ import annotations

import torch
import torchmetrics
from torch import Tensor


class R2Score(torchmetrics.R2Score):
    """torchmetrics' R2, which by itself calls any fit perfect whose squared errors add up to less than 1e-4."""

    def compute(self) -> Tensor:
        count, errors = self.total, self.residual
        variation = self.sum_squared_error - self.sum_error.square() / count
        # What is left of constant targets is rounding. As in scikit-learn, they score 1 if they are met and else 0.
        varies = variation > 8 * torch.finfo(variation.dtype).eps * self.sum_squared_error
        scores = torch.where(
            varies | variation.isnan() | errors.isnan(), 1 - errors / variation, (errors == 0).to(errors.dtype)
        )
        if self.multioutput == "variance_weighted" and varies.any():
            scores = (scores * variation * varies).sum() / (variation * varies).sum()
        elif self.multioutput != "raw_values":
            scores = scores.mean()
        freedom = count - 1 - self.adjusted
        return (1 - (1 - scores) * (count - 1) / freedom).where(freedom > 0, torch.nan)
