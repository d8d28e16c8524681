"""Learn features without labels, as BYOL does: a student predicts what its momentum teacher sees in another view.

The images are noisy stripes in one of eight directions. Training has no targets at all. Validation tells how good the
features are, by how often an image's nearest neighbour has its direction. Kill the run and start it again, and it goes
on: the teacher is part of the module, so it is saved with it.

    python examples/self_supervised.py
"""

import copy
import math

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx

DIRECTIONS, SIDE, CROP = 8, 32, 16


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, outputs))


def recolour(images):
    contrast, brightness = torch.rand(2, len(images), 3, 1, 1, device=images.device)
    return images * (0.5 + contrast) + 4 * brightness - 2


def view(images):
    """Return a random crop of each image, in other colours and with more noise."""
    corners = torch.randint(SIDE - CROP + 1, (len(images), 2)).tolist()
    crops = torch.stack([one[:, y : y + CROP, x : x + CROP] for one, (y, x) in zip(images, corners, strict=True)])
    return recolour(crops - crops.mean((2, 3), keepdim=True)) + 0.3 * torch.randn_like(crops)


def agreement(outputs, targets):
    """The loss. Each view's prediction is compared with the teacher's features of the other view."""
    return 2 - 2 * F.cosine_similarity(outputs["student"], outputs["teacher"].flip(1), dim=-1).mean()


def neighbours(outputs, labels):
    """The metric: the share of images whose nearest neighbour in the batch has their label."""
    features = F.normalize(outputs["features"].float())
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    return (labels[nearest] == labels).float().mean()


class Byol(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, momentum=0.98):
        super().__init__()
        encoder = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.student, self.predictor = nn.Sequential(encoder, mlp(64, 32)), mlp(32, 32)
        self.teacher, self.momentum = copy.deepcopy(self.student).requires_grad_(False), momentum
        schedule = {"name": "cosine", "warmup": "5%"}
        self.set_optimizer({"name": "adamw", "lr": 3e-3, "no_decay": True, "scheduler": schedule})
        self.set_loss({"name": agreement, "whole": True}, stages="train")
        self.set_metrics({"name": neighbours, "whole": True}, stages="val")

    def unpack_batch(self, batch):
        return (batch, None) if self.training else batch

    def forward(self, images):
        if not self.training:
            return {"features": self.teacher[0](images)}
        views = [view(images), view(images)]
        student = torch.stack([self.predictor(self.student(one)) for one in views], 1)
        return {"student": student, "teacher": torch.stack([self.teacher(one) for one in views], 1)}

    def optimizer_step(self, *arguments, **options):
        """Move the teacher after each update. Its momentum rises to 1 over the run."""
        super().optimizer_step(*arguments, **options)
        progress = self.global_step / self.trainer.estimated_stepping_batches
        share = (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                slow.lerp_(fast, share)


def stripes(count):
    """Return images of stripes with random widths, colours and noise, and their directions."""
    labels, steps = torch.randint(DIRECTIONS, (count,)), torch.arange(SIDE)
    angle, (width, phase) = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1), torch.rand(2, count, 1, 1, 1)
    waves = torch.sin((angle.cos() * steps + angle.sin() * steps[:, None]) * (0.8 + 0.2 * width) + math.tau * phase)
    return recolour(waves) + 0.5 * torch.randn(count, 3, SIDE, SIDE), labels


def main(samples=4096, callbacks=None, **trainer_options):
    L.seed_everything(0)
    train = DataLoader(stripes(samples)[0], batch_size=64, shuffle=True)
    val = DataLoader(TensorDataset(*stripes(samples // 8)), batch_size=128)
    callbacks = callbacks or [lx.AutoResume("runs/self_supervised", every="1min")]
    options = {"max_epochs": 15, "default_root_dir": "runs/self_supervised", "enable_checkpointing": False}
    model, trainer = Byol(), L.Trainer(callbacks=callbacks, **options | trainer_options)
    before = trainer.validate(model, val, verbose=False)[0]["val_neighbours"]
    trainer.fit(model, train, val)
    after = trainer.validate(model, val, verbose=False)[0]["val_neighbours"]
    print(f"The nearest neighbour has the same direction for {after:.0%} of the images. Untrained: {before:.0%}.")
    return before, after


if __name__ == "__main__":
    main()
