"""One network, three tasks, on scikit-learn's handwritten digits with their two bottom rows hidden.

It names the digit, says whether it is odd, and paints the hidden rows. Only half of the training images keep their
digit label; the label -100 leaves the others out of that task's loss and metrics.

    python examples/multitask.py
"""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import lightning_extras as lx

SHOWN = 48  # of the 64 pixels


class MultiTask(lx.SupervisedMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(SHOWN, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU())
        widths = {"digit": 10, "odd": 1, "pixels": 64 - SHOWN}
        self.heads = nn.ModuleDict({name: nn.Linear(128, width) for name, width in widths.items()})
        self.set_optimizer({"name": "adamw", "lr": 5e-3, "scheduler": {"name": "cosine", "warmup": "5%"}})
        self.set_loss({"digit": "cross_entropy", "odd": "bce_with_logits", "pixels": "mse"}, weights={"pixels": 5})
        self.set_metrics(
            {
                "digit": ["accuracy", {"name": "f1_score", "average": "macro"}],
                "odd": ["accuracy", "auc"],
                "pixels": ["mae"],
            }
        )

    def forward(self, x):
        features = self.trunk(x)
        return {name: head(features) for name, head in self.heads.items()}


def loaders():
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

    def sample(index, labelled=True):
        digit = labels[index] if labelled else torch.tensor(-100)
        return pixels[index, :SHOWN], {"digit": digit, "odd": labels[index] % 2, "pixels": pixels[index, SHOWN:]}

    order = torch.randperm(len(labels))
    train = [sample(index, labelled=place % 2 == 0) for place, index in enumerate(order[360:])]
    return DataLoader(train, batch_size=64, shuffle=True), DataLoader(list(map(sample, order[:360])), batch_size=128)


def main(**trainer_options):
    L.seed_everything(0)
    model, (train, val) = MultiTask(), loaders()
    options = {"max_epochs": 25, "log_every_n_steps": 10, "default_root_dir": "runs/multitask", **trainer_options}
    trainer = L.Trainer(**options)
    trainer.fit(model, train, val)
    return trainer.validate(model, val)[0]


if __name__ == "__main__":
    main()
