"""Map logits into [0, 1], as torchmetrics needs them, without making ties. In float32 a sigmoid is 1 from 17 on."""

import math

from torch import Tensor

from lightning_extras.config.devices import widest_float
from lightning_extras.outputs.format import ClassBatch


def ordered_scores(batch: ClassBatch, *, from_logits: bool) -> Tensor:
    """Return scores from 0 to 1 that are in the order of the probabilities, and equal where those are.

    >>> import torch
    >>> logits = torch.tensor([0.0, 9999.0, 10000.0])
    >>> scores = ordered_scores(ClassBatch("binary", logits, logits, None, None), from_logits=True)
    >>> scores[0].item(), bool(scores[1] < scores[2] < 1)
    (0.5, True)
    """
    log_odds = batch.scores.to(widest_float(batch.scores.device))
    if not from_logits:
        log_odds = log_odds.clamp(0, 1).logit()
    elif batch.kind != "binary":  # the rounding hides the last bits, which can differ between equal rows
        log_odds = _log_odds(log_odds).round(decimals=12).float().to(log_odds.dtype)
    log_odds = log_odds.clamp(-1e30, 1e30)
    return 0.5 + log_odds / (2 + 2 * log_odds.abs())


def _log_odds(logits: Tensor) -> Tensor:
    """Return `log(p / (1 - p))` for each class. For the likeliest class, `1 - p` is the sum over the others."""
    logs = logits.log_softmax(-1)
    best = logits.argmax(-1, keepdim=True)
    rest = logs.scatter(-1, best, -math.inf).logsumexp(-1, keepdim=True)
    return logs - (-logs.exp()).log1p().scatter(-1, best, rest)
