"""Classify scikit-learn's handwritten digits in a Hydra app. Kill any of these, and the same command goes on.

python examples/hydra_app/train.py
python examples/hydra_app/train.py optimizer=sgd optimizer.lr=0.05
python examples/hydra_app/train.py --multirun optimizer=adamw,sgd,muon
"""

import warnings

import hydra
import lightning as L
import torch
from omegaconf import DictConfig, OmegaConf
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_extras as lx


class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, width, optimizer, loss, metrics):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))
        self.set_optimizer(optimizer)
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        return self.net(x)


def loaders(batch_size):
    pixels, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
    train, val = lx.split_indices(len(data), 0.2, seed=0)
    return DataLoader(Subset(data, train), batch_size, shuffle=True), DataLoader(Subset(data, val), 256)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    L.seed_everything(config.seed)
    # The mixins take OmegaConf's containers too, but torch won't load a checkpoint whose hyperparameters hold them.
    model = Net(**OmegaConf.to_container(config.model, resolve=True))
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    trainer.fit(model, *loaders(config.batch_size))
    accuracy = trainer.callback_metrics["val_accuracy"].item()
    print(f"val_accuracy: {accuracy:.4f}")
    return accuracy  # for a sweeper that searches


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the data is in memory already
    main()
