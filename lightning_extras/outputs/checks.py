"""Checks on values. They wait for the device, so they run on a first batch only."""

import warnings

import torch
from torch import Tensor

# Loose enough for rows that were computed in bfloat16.
TOLERANCE = 0.02


def _span(values: Tensor) -> str:
    return f"from {values.min().item():.3g} to {values.max().item():.3g}"


def invalid_distributions(rows: Tensor) -> Tensor:
    """Return True for each row that has a negative value or doesn't sum to 1."""
    return ((rows.sum(-1) - 1).abs() > TOLERANCE) | (rows < 0).any(-1)


def check_probabilities(scores: Tensor, config_path: str) -> None:
    """Raise if a score lies outside [0, 1]."""
    if ((scores < -1e-6) | (scores > 1 + 1e-6)).any():
        raise ValueError(
            f"{config_path}: takes probabilities, but the outputs run {_span(scores)}. "
            "If they are logits, set from_logits to true; or end the model with a sigmoid or softmax."
        )


def warn_of_softmax(config_path: str) -> None:
    """Warn that the logits look like the result of a softmax."""
    warnings.warn(
        f"{config_path}: takes logits, but each row of the outputs sums to 1, so softmax would be applied twice. "
        "Remove the model's softmax, or set from_logits to false.",
        stacklevel=2,
    )


def check_targets(kind: str, targets: Tensor, classes: int, config_path: str) -> None:
    """Raise if the targets are not valid yes/no values, one-hot rows or labels, as `kind` requires."""
    if targets.isnan().any():
        raise nan_targets(config_path)
    if kind == "rows" and invalid_distributions(targets).any():
        raise not_one_hot(config_path)
    if kind == "binary" and ((targets < 0) | (targets > 1)).any():
        raise ValueError(
            f"{config_path}: one score for each target needs targets from 0 to 1, but they run {_span(targets)}. "
            "Give the model a column for each class, or name the label to leave out in ignore_index."
        )
    if kind == "labels" and targets.is_floating_point() and (targets != targets.round()).any():
        raise ValueError(f"{config_path}: the targets have the shape of class labels, but are not whole numbers.")
    if kind == "labels" and targets.is_floating_point() and classes - 1 > 2 / torch.finfo(targets.dtype).eps:
        raise ValueError(
            f"{config_path}: the labels are {targets.dtype}, which can't tell {classes} classes apart. "
            "Give them as integers, which no precision setting converts."
        )
    if kind == "labels" and (targets.min().item() < 0 or targets.max().item() >= classes):
        raise ValueError(
            f"{config_path}: the labels run {_span(targets)}, but the outputs have {classes} classes. "
            f"Number them from 0 to {classes - 1}, or name the label to leave out in ignore_index."
        )


def nan_targets(config_path: str) -> ValueError:
    """Return the error for missing targets that no mask leaves out."""
    return ValueError(f"{config_path}: some targets are NaN. Leave them out with `mask=~targets.isnan()`.")


def not_one_hot(config_path: str) -> ValueError:
    """Return the error for multi-label targets that were given where one-hot rows are needed."""
    return ValueError(
        f"{config_path}: takes one-hot targets, but some rows don't sum to 1. For multi-label targets use the loss "
        "bce_with_logits and the metric binary_accuracy; focal, dice, precision and the like take `multilabel: true`. "
        "Leave empty rows out with a mask."
    )
