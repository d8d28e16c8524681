"""Classify scikit-learn's handwritten digits, with everything but the layers set in a YAML file.

python examples/digits.py fit --config examples/digits.yaml
"""

import warnings

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_extras as lx


class Net(lx.SupervisedMixin, L.LightningModule):
    """A perceptron with one hidden layer.

    Args:
        width: The size of the hidden layer.
        activation: The name of its activation.
        optimizer: An optimizer with its schedule, or several under labels.
        loss: The loss.
        metrics: The metrics to log.
        init: How to draw the first weights.
    """

    def __init__(
        self,
        width: int = 256,
        activation: str = "relu",
        optimizer: lx.OptimizerConfig = {"name": "adamw"},
        loss: lx.LossConfig = {"name": "cross_entropy"},
        metrics: lx.MetricsConfig = "accuracy",
        init: lx.InitializerConfig = {"name": "he_normal"},
    ):
        super().__init__()
        self.save_hyperparameters()
        layers = [nn.Linear(64, width), lx.build_activation(activation), nn.Dropout(0.2), nn.Linear(width, 10)]
        self.net = self.initialize(nn.Sequential(*layers), init)
        self.set_optimizer(optimizer)
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        return self.net(x)


class Digits(L.LightningDataModule):
    """1,797 images of 8 by 8 pixels: 70% to train, 20% to validate and 10% to test."""

    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size
        pixels, labels = load_digits(return_X_y=True)
        self.data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
        self.train, held_out = lx.split_indices(len(labels), 0.3, seed=0)
        self.val, self.test = held_out[:360], held_out[360:]

    def train_dataloader(self):
        return DataLoader(Subset(self.data, self.train), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(self.data, self.val), 256)

    def test_dataloader(self):
        return DataLoader(Subset(self.data, self.test), 256)


def main(args=None):
    # A resumed run writes its config into the same folder again.
    cli = LightningCLI(Net, Digits, args=args, save_config_kwargs={"overwrite": True})
    if cli.subcommand == "fit" and cli.trainer.is_global_zero:
        print(cli.model.optimizer_plan())
        for name, value in sorted(cli.trainer.callback_metrics.items()):
            if name.startswith("val_"):
                print(f"{name}: {value:.4f}")
        print(f"See the curves and histograms with: tensorboard --logdir {cli.trainer.log_dir}")
    return cli


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is in memory already
    main()
