"""A program that checks torchmetrics' mean average precision through the mixins. It needs `make .venv/detection`."""

import os

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics.detection.mean_ap import MeanAveragePrecision

import lightning_extras as lx
from examples import detection
from tests.support import make_trainer
from tests.support.resuming import At, expect_crash


def samples(count):
    """Return noisy detections with their truth. No object is of class 0."""
    L.seed_everything(0, verbose=False)
    made = []
    for _ in range(count):
        target = detection.drawing()[1]
        target["labels"].clamp_(min=1)
        boxes, labels = target["boxes"].repeat(2, 1), target["labels"].repeat(2)
        scores = torch.rand(len(boxes)).sort(descending=True).values
        made.append(({"boxes": boxes + 3 * torch.randn(boxes.shape), "scores": scores, "labels": labels}, target))
    return made


def collate(batch):
    return tuple(map(list, zip(*batch, strict=True)))


class Scored(lx.MetricsMixin, lx.OptimizerMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.set_optimizer("sgd")
        coco, own = (
            {"name": "mean_average_precision", "class_metrics": True},
            {"name": detection.AveragePrecision, "whole": True},
        )
        self.set_metrics({"coco": coco, "own": own}, class_names=list(detection.CLASSES))

    def training_step(self, batch):
        self.update_metrics(*batch)
        return self.weight.square()

    validation_step = training_step


def check(logged, stage, data):
    metric = MeanAveragePrecision(class_metrics=True, sync_on_compute=False)
    metric.update(*collate(data))
    truth = metric.compute()
    assert 0.05 < truth["map"] < truth["map_50"] < 0.95
    for key in ("map", "map_50", "mar_100"):
        assert logged[f"{stage}_coco_{key}"] == truth[key], key
    by_class = [logged[f"{stage}_coco_map_per_class_{name}"] for name in ("square", "triangle")]
    assert by_class == truth["map_per_class"].tolist()
    assert not [name for name in logged if "classes" in name or "coco_map_per_class_disc" in name]
    assert float(logged[f"{stage}_own_mean"]) == pytest.approx(
        truth["map_50"].item(), abs=0.01
    )  # COCO takes 101 points


def run(rank=None):
    options = {}
    if rank is not None:
        os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2", NODE_RANK="0")
        options = {"strategy": "ddp", "devices": 2}
    data = samples(25)
    check(
        make_trainer(**options).validate(Scored(), DataLoader(data, 4, collate_fn=collate), verbose=False)[0],
        "val",
        data,
    )
    for crash in (3, None):
        callbacks = [lx.AutoResume(f"run {rank is None}", every=1), *([At(crash)] if crash else [])]
        trainer = make_trainer(max_epochs=1, callbacks=callbacks, **options)
        with expect_crash(bool(crash)):
            trainer.fit(Scored(), DataLoader(data[:24], 3, collate_fn=collate))
    assert "step_2" in trainer.ckpt_path
    check(trainer.callback_metrics, "train", data[:24])


if __name__ == "__main__":
    from lightning.pytorch.plugins.environments import LightningEnvironment

    os.environ["MASTER_PORT"] = str(LightningEnvironment().main_port)
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    run()
