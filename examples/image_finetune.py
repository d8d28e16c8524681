"""Fine-tune a pretrained vision transformer on Fashion-MNIST, with layer decay, mixup and an average of the weights.

python examples/image_finetune.py fit --config examples/image_finetune.yaml

It needs `transformers`, and downloads the model and the data. Kill it, and the same command goes on.
"""

import gzip
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel

import lightning_extras as lx

URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
CLASSES = 10


class Classifier(lx.SupervisedMixin, L.LightningModule):
    def __init__(
        self,
        pretrained: str,
        image_size: int = 56,
        mixup: float = 0.2,
        optimizer: lx.OptimizerConfig = {"name": "adamw"},
        train_loss: lx.LossConfig = {"name": "cross_entropy"},
    ):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = AutoModel.from_pretrained(pretrained).train()
        self.head = self.initialize(nn.Linear(self.backbone.config.hidden_size, CLASSES), "zeros")
        self.set_optimizer(optimizer)
        self.set_loss("cross_entropy")
        self.set_loss(train_loss, stages="train")
        self.set_metrics(["accuracy"], stages=["val", "test"])  # a mixed image has no one class

    def no_weight_decay(self):
        """What `no_decay: auto` spares beside biases and norms. timm's models have this method themselves."""
        return ["*_token", "*.position_embeddings"]

    def forward(self, images):
        images = F.interpolate((images - 0.45) / 0.225, self.hparams.image_size, mode="bicubic").expand(-1, 3, -1, -1)
        return self.head(self.backbone(images).last_hidden_state[:, 0])

    def unpack_batch(self, batch):
        images, labels = batch
        if not self.training or not self.hparams.mixup:
            return images, labels
        share = torch.distributions.Beta(self.hparams.mixup, self.hparams.mixup).sample().item()
        targets = lx.one_hot(labels, CLASSES)
        return images.lerp(images.flip(0), share), targets.lerp(targets.flip(0), share)


class FashionMnist(L.LightningDataModule):
    """The first `train` training images, the last `val` of them to validate, and the first `test` test images."""

    def __init__(self, folder: str, train: int = 55000, val: int = 5000, test: int = 10000, batch_size: int = 32):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def path(self, split, kind):
        return Path(self.hparams.folder, f"{split}-{kind}-idx{3 if kind == 'images' else 1}-ubyte.gz")

    def prepare_data(self):
        for path in (self.path(split, kind) for split in ("train", "t10k") for kind in ("images", "labels")):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(f"{URL}/{path.name}", str(path))

    def loader(self, split, part, **options):
        def read(kind, header):
            content = bytearray(gzip.decompress(self.path(split, kind).read_bytes()))
            return torch.frombuffer(content, dtype=torch.uint8, offset=header)

        images, labels = read("images", 16).view(-1, 1, 28, 28)[part], read("labels", 8)[part]
        return DataLoader(TensorDataset(images / 255, labels.long()), self.hparams.batch_size, **options)

    def train_dataloader(self):
        return self.loader("train", slice(self.hparams.train), shuffle=True)

    def val_dataloader(self):
        return self.loader("train", slice(-self.hparams.val, None))

    def test_dataloader(self):
        return self.loader("t10k", slice(self.hparams.test))


def main(args=None):
    cli = LightningCLI(Classifier, FashionMnist, args=args, save_config_kwargs={"overwrite": True})
    if cli.subcommand == "fit":
        cli.trainer.test(cli.model, cli.datamodule)  # the module now has the averaged weights
    return cli


if __name__ == "__main__":
    main()
