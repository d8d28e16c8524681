"""`psnr` and `ssim`: torchmetrics' classes, for images from 0 to 1 unless `data_range` says otherwise."""

import functools
from typing import Any

from torch import Tensor
from torchmetrics import image

from lightning_extras.config.values import number
from lightning_extras.outputs.shapes import upcast


class PSNR(image.PeakSignalNoiseRatio):
    """The peak signal-to-noise ratio of the mean squared error over all pixels, in decibels."""

    @functools.wraps(image.PeakSignalNoiseRatio.__init__)  # type: ignore[misc]  # options are read from the signature
    def __init__(self, data_range: Any = None, **options: Any) -> None:
        super().__init__(data_range=_read_range(data_range), **options)
        self._knows_range = data_range is not None

    def update(self, preds: Tensor, target: Tensor) -> None:
        if not self._knows_range:
            _check_unit_range(target, "psnr")
            self._knows_range = True
        super().update(preds, target)


class SSIM(image.StructuralSimilarityIndexMeasure):
    """The mean structural similarity of `(N, C, H, W)` images. The original guesses the range anew at each batch."""

    @functools.wraps(image.StructuralSimilarityIndexMeasure.__init__)  # type: ignore[misc]
    def __init__(self, data_range: Any = None, **options: Any) -> None:
        super().__init__(data_range=_read_range(data_range), **options)
        self._knows_range = data_range is not None

    def update(self, preds: Tensor, target: Tensor) -> None:
        if not self._knows_range:
            _check_unit_range(target, "ssim")
            self._knows_range = True
        super().update(upcast(preds), target)


def _read_range(data_range: Any) -> Any:
    if isinstance(data_range, list | tuple):  # YAML has no tuples
        return tuple(data_range)
    return 1.0 if data_range is None else number(data_range, "data_range", minimum=1e-12)


def _check_unit_range(targets: Tensor, name: str) -> None:
    low, high = targets.min().item(), targets.max().item()
    if low < -1e-3 or high > 1 + 1e-3:
        raise ValueError(
            f"{name}: takes images from 0 to 1, but the targets run from {low:.3g} to {high:.3g}. "
            "Add `options: {data_range: ...}` with the width of their range, such as 2 or 255."
        )
