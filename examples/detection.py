"""Find discs, squares and triangles in drawings. It logs the parts of its loss, and the mean average precision.

Each image has its own number of objects, so the targets are a list of dicts. As in CenterNet, the model marks the
centre of each object on a grid, and gives its box there. Kill the run and start it again, and it goes on.

    python examples/detection.py
"""

import random

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

import lightning_extras as lx

CLASSES = {"disc": 64, "square": 4, "triangle": 3}  # with their corners
SIDE, STRIDE = 64, 8


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def corners(boxes):
    """Turn `(N, 4, H, W)` distances to the four sides, in cells, into `(N, H, W, 4)` corners in pixels."""
    steps = torch.arange(SIDE // STRIDE, device=boxes.device) + 0.5
    centres, distances = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1), boxes.movedim(1, -1)
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], -1) * STRIDE


def criterion(maps, targets):
    """Both terms are means over the objects, so each comes with their number."""
    image = torch.cat([torch.full_like(target["labels"], index) for index, target in enumerate(targets)])
    labels, boxes = (torch.cat([target[key] for target in targets]) for key in ("labels", "boxes"))
    column, row = ((boxes[:, :2] + boxes[:, 2:]) / (2 * STRIDE)).long().unbind(1)
    is_centre = torch.zeros_like(maps["centres"])
    is_centre[image, labels, row, column] = 1
    centres = F.binary_cross_entropy_with_logits(maps["centres"], is_centre, reduction="sum") / len(boxes)
    errors = F.l1_loss(corners(maps["boxes"])[image, row, column], boxes)
    return {"centre_loss": (centres, len(boxes)), "box_loss": (errors, len(boxes))}


def detections(maps, most=10):
    """Return the best peaks of each image, with the best first."""
    scores = maps["centres"].float().sigmoid()
    scores, places = (scores * (scores == F.max_pool2d(scores, 3, 1, 1))).flatten(1).topk(most)
    boxes = corners(maps["boxes"].float()).flatten(1, 2)
    cells = boxes.shape[1]
    return [
        {"boxes": own[place % cells], "scores": score, "labels": place // cells}
        for own, score, place in zip(boxes, scores, places, strict=True)
    ]


class AveragePrecision(Metric):
    """The area under each class's precision-recall curve, and their mean. A hit overlaps its object by half or more.

    With torchvision and pycocotools installed, the name "mean_average_precision" gives all of COCO's values instead.
    """

    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("found", [], dist_reduce_fx="cat")  # rows of label, score and whether it is a hit
        self.add_state("objects", torch.zeros(len(CLASSES)), dist_reduce_fx="sum")

    def update(self, outputs, targets):
        for found, target in zip(outputs, targets, strict=True):
            overlaps = iou(found["boxes"], target["boxes"]) * (found["labels"][:, None] == target["labels"])
            best, nearest = overlaps.max(1)
            claims = F.one_hot(nearest, len(target["labels"])) * (best >= 0.5)[:, None]
            is_hit = (claims * (claims.cumsum(0) == 1)).sum(1)  # an object counts for its best detection only
            self.found.append(torch.stack([found["labels"], found["scores"], is_hit], 1))
            self.objects += F.one_hot(target["labels"], len(CLASSES)).sum(0)

    def compute(self):
        found, values = dim_zero_cat(self.found), {}
        found = found[found[:, 1].argsort(descending=True, stable=True)]
        for label, name in enumerate(CLASSES):
            hits = found[found[:, 0] == label, 2]
            precisions = hits.cumsum(0) / torch.ones_like(hits).cumsum(0)
            values[name] = (precisions.flip(0).cummax(0).values.flip(0) * hits).sum() / self.objects[label]
        return {"mean": torch.stack(list(values.values())).nanmean(), **values}


def iou(boxes, others):
    boxes, others = boxes[:, None], others[None]
    sides = boxes[..., 2:].minimum(others[..., 2:]) - boxes[..., :2].maximum(others[..., :2])
    areas, shared = [(one[..., 2:] - one[..., :2]).prod(-1) for one in (boxes, others)], sides.clamp(min=0).prod(-1)
    return shared / (sum(areas) - shared)


class Detector(lx.SupervisedMixin, pl.LightningModule):
    log_name = "{stage}/{name}"

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 32), block(32, 64, 2), block(64, 64))
        self.centres, self.boxes = nn.Conv2d(64, len(CLASSES), 1), nn.Conv2d(64, 4, 1)
        nn.init.constant_(self.centres.bias, -4)  # most cells are empty
        self.set_optimizer({"name": "adamw", "lr": 1e-2, "scheduler": {"name": "cosine", "warmup": "5%"}})
        self.set_loss({"maps": {"name": criterion, "whole": True}}, weights={"maps_box_loss": 0.5})
        self.set_metrics({"found": {"name": AveragePrecision, "whole": True}}, stages=["val", "test"])

    def forward(self, images):
        features = self.body(images)
        maps = {"centres": self.centres(features), "boxes": self.boxes(features)}
        return {"maps": maps, "found": None if self.training else detections(maps)}

    def unpack_batch(self, batch):
        images, targets = batch
        return images, {"maps": targets, "found": targets}


def drawing():
    """Return a noisy image of one to four shapes, each in its own quarter, and their boxes and labels."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(random.randrange(90) for _ in range(3)))
    boxes, labels = [], []
    for quarter in random.sample(range(4), random.randint(1, 4)):
        x, y = (SIDE // 2 * half + random.randint(12, 20) for half in divmod(quarter, 2))
        shape, label = Image.new("1", (SIDE, SIDE)), random.randrange(len(CLASSES))
        circle, turn = (x, y, random.randint(8, 12)), random.randrange(360)
        ImageDraw.Draw(shape).regular_polygon(circle, list(CLASSES.values())[label], turn, fill=1)
        image.paste(tuple(random.randrange(110, 256) for _ in range(3)), mask=shape)
        boxes.append(shape.getbbox())
        labels.append(label)
    pixels = torch.tensor(np.array(image)).movedim(-1, 0) / 255
    target = {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}
    return pixels + 0.04 * torch.randn(pixels.shape), target


def collate(samples):
    images, targets = zip(*samples, strict=True)
    return torch.stack(images), list(targets)


def main(samples=2000, callbacks=None, **trainer_options):
    pl.seed_everything(0)
    train = DataLoader([drawing() for _ in range(samples)], batch_size=16, shuffle=True, collate_fn=collate)
    val = DataLoader([drawing() for _ in range(samples // 8)], batch_size=64, collate_fn=collate)
    callbacks = [lx.EMA(0.98, start="50%"), *(callbacks or [lx.AutoResume("runs/detection", every="1min")])]
    options = {"max_epochs": 10, "default_root_dir": "runs/detection", "enable_checkpointing": False}
    model, trainer = Detector(), pl.Trainer(callbacks=callbacks, **options | trainer_options)
    trainer.fit(model, train, val)
    return trainer.validate(model, val)[0]


if __name__ == "__main__":
    main()
