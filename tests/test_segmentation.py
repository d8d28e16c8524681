"""The segmentation example, on a few drawings."""

import pytest
import torch
from PIL import Image
from sklearn import metrics as sk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from examples import segmentation
from tests.support.event_files import scalars

FOLDER = "runs/segmentation/version_0"


@pytest.mark.slow
def test_it_scores_the_pixels_that_are_not_void_and_logs_a_picture():
    model, val, values = segmentation.main(32, max_epochs=1, accelerator="cpu", enable_progress_bar=False)
    images, labels = next(iter(val))
    known = labels != segmentation.VOID
    logits, truth = model.eval()(images).detach().movedim(1, -1)[known], labels[known]
    scores, rows = logits.softmax(1), F.one_hot(truth)
    ce, dice = F.cross_entropy(logits, truth), 1 - (2 * (scores * rows).sum(0) / (scores + rows).sum(0)).mean()
    ious = sk.jaccard_score(truth, logits.argmax(1), average=None)
    expected = {"loss": ce + dice, "ce_loss": ce, "dice_loss": dice, "mean_iou": ious.mean()}
    expected |= {f"iou_{name}": iou for name, iou in zip(segmentation.CLASSES, ious, strict=True)}
    assert values == pytest.approx({f"val_{name}": float(value) for name, value in expected.items()}, rel=1e-4)
    assert {"train_aux_loss", "train_main_ce_loss", "train_main_dice_loss"} <= scalars(FOLDER).keys()

    assert EventAccumulator(FOLDER).Reload().Images("predictions")
    with Image.open(f"{FOLDER}/predictions.png") as picture:
        assert picture.size == (400, 150)
    first_labels = torch.tensor(model.picture[51:99, 1:49])
    assert not known[0].all() and torch.equal((first_labels == 255).all(-1), ~known[0])
