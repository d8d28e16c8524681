"""Segment drawings of discs, squares and triangles. It logs the IoU of each class, and a picture of its predictions.

The loss is cross-entropy plus Dice, and an auxiliary head helps in training only. As in Pascal VOC, the outline of each
object is void: it has the label 255, and counts in no loss or metric.

    python examples/segmentation.py
"""

import random
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extras as lx

CLASSES = {"background": (30, 30, 40), "disc": (230, 160, 0), "square": (85, 180, 235), "triangle": (0, 160, 115)}
VOID, SIDE = 255, 48


def block(inputs, outputs, **options):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=options.get("dilation", 1), bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def enlarge(maps):
    return F.interpolate(maps, SIDE, mode="bilinear")


class Segmenter(lx.SupervisedMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.fine = block(3, 8)
        self.coarse = nn.Sequential(
            block(8, 16, stride=2), block(16, 32, stride=2), block(32, 32), block(32, 32, dilation=2), block(32, 8)
        )
        self.head = nn.Sequential(block(16, 8), nn.Conv2d(8, len(CLASSES), 1))
        self.aux_head = nn.Conv2d(8, len(CLASSES), 1)
        self.set_optimizer({"name": "adamw", "lr": 2e-2, "scheduler": {"name": "cosine", "warmup": "5%"}})

        ce = {"name": "cross_entropy", "ignore_index": VOID}
        dice = {"name": "dice", "axis": [0, 2, 3]}  # one for each class, so that the background doesn't outweigh them
        loss = {"name": "sum", "terms": {"ce": ce, "dice": dice}}
        self.set_loss({"main": loss, "aux": ce}, weights={"aux": 0.4}, stages="train")
        self.set_loss(loss, stages=["val", "test"])
        metrics = {"iou": {"name": "iou", "average": "none"}, "mean_iou": "iou"}
        self.set_metrics(metrics, class_names=list(CLASSES), stages=["val", "test"])

    def forward(self, images):
        fine = self.fine(images)
        coarse = enlarge(self.coarse(fine))
        logits = self.head(torch.cat([fine, coarse], 1))
        return {"main": logits, "aux": self.aux_head(coarse)} if self.training else logits

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 0 and not self.trainer.sanity_checking:
            images, labels = (item[:8] for item in batch)
            self.picture = picture(images, labels, self(images).argmax(1))
            self.logger.experiment.add_image("predictions", self.picture, self.global_step, dataformats="HWC")


def picture(images, labels, predictions):
    """Return three rows: the images, their labels with the void pixels in white, and the predictions."""
    palette = torch.full((256, 3), 255)
    palette[: len(CLASSES)] = torch.tensor(list(CLASSES.values()))
    rows = [255 * images.cpu().float().movedim(1, -1).clamp(0, 1), palette[labels.cpu()], palette[predictions.cpu()]]
    tiles = F.pad(torch.stack([row.byte() for row in rows]), (0, 0, 1, 1, 1, 1), value=128)
    return tiles.transpose(1, 2).flatten(0, 1).flatten(1, 2).numpy()


def drawing():
    """Return a noisy image of three shapes in random colours, and its labels."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(random.randrange(90) for _ in range(3)))
    labels = Image.new("L", (SIDE, SIDE))
    for _ in range(3):
        kind, radius, turn = random.randint(1, 3), random.randint(8, 12), random.randrange(360)
        circle = (random.randint(8, SIDE - 8), random.randint(8, SIDE - 8), radius)
        corners = {1: 64, 2: 4, 3: 3}[kind]
        colour = tuple(random.randrange(70, 256) for _ in range(3))
        ImageDraw.Draw(image).regular_polygon(circle, corners, turn, fill=colour)
        ImageDraw.Draw(labels).regular_polygon(circle, corners, turn, fill=kind, outline=VOID)
    pixels = torch.tensor(np.array(image)).movedim(-1, 0) / 255
    return pixels + 0.04 * torch.randn(pixels.shape), torch.tensor(np.array(labels)).long()


def main(samples=1200, **trainer_options):
    L.seed_everything(0)
    train = DataLoader([drawing() for _ in range(samples)], batch_size=16, shuffle=True)
    val = DataLoader([drawing() for _ in range(samples // 4)], batch_size=64)
    model, logger = Segmenter(), TensorBoardLogger("runs", "segmentation")
    trainer = L.Trainer(**{"max_epochs": 8, "log_every_n_steps": 10, "logger": logger, **trainer_options})
    trainer.fit(model, train, val)
    values = trainer.validate(model, val)[0]
    path = Path(trainer.log_dir, "predictions.png")
    if trainer.is_global_zero:
        Image.fromarray(model.picture).save(path)
        print(f"Predictions are in {path}, and each epoch's in: tensorboard --logdir {trainer.log_dir}")
    return model, val, values


if __name__ == "__main__":
    main()
