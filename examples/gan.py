"""A Wasserstein GAN with a gradient penalty, and no manual loop. It logs a picture of its samples.

python examples/gan.py                                     # scikit-learn's digits
python examples/gan.py --fashion FOLDER --epochs 20        # FOLDER has train-images-idx3-ubyte.gz

Debian's package dataset-fashion-mnist puts that file in /usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import lightning_extras as lx

NOISE = 32


def perceptron(inputs, width, outputs):
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(lx.AlternatingMixin, L.LightningModule):
    def __init__(self, side, width=256, n_critic=5):
        super().__init__()
        self.side = side
        self.generator = perceptron(NOISE, width, side * side).append(nn.Sigmoid())
        self.critic = perceptron(side * side, width, 1)
        self.register_buffer("fixed_noise", torch.randn(64, NOISE))
        adam = {"name": "adam", "lr": 1e-3, "betas": [0.5, 0.9], "scheduler": "linear"}
        self.set_optimizer({"critic": {**adam, "params": "critic.*"}, "generator": adam})
        self.set_phases(["critic"] * n_critic + ["generator"])

    def phase_loss(self, phase, real):
        fake = self.generator(torch.randn(len(real), NOISE, device=self.device))
        if phase == "generator":
            return -self.critic(fake).mean()
        fake = fake.detach()
        between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return self.critic(fake).mean() - self.critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    @torch.no_grad()
    def picture(self):
        """Return 64 samples as one grey image."""
        tiles = nn.functional.pad(self.generator(self.fixed_noise).view(8, 8, self.side, self.side), (1, 1, 1, 1))
        grid = tiles.transpose(1, 2).reshape(8 * (self.side + 2), -1)
        return grid.mul(255).byte().cpu().numpy()

    def on_train_epoch_end(self):
        self.logger.experiment.add_image("samples", self.picture(), self.global_step, dataformats="HW")


def load_images(folder):
    """Return one row of pixels, from 0 to 1, for each image."""
    if folder is None:
        return torch.tensor(load_digits().data / 16, dtype=torch.float32)
    content = bytearray(gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=16).view(-1, 28 * 28) / 255


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fashion", type=Path, help="a folder with Fashion-MNIST")
    parser.add_argument("--epochs", type=int, default=400)
    options = parser.parse_args(args)
    L.seed_everything(0)
    images = load_images(options.fashion)
    model = Gan(side=round(images.shape[1] ** 0.5))
    logger = TensorBoardLogger("runs", "gan")
    trainer = L.Trainer(max_epochs=options.epochs, logger=logger, log_every_n_steps=10, enable_checkpointing=False)
    trainer.fit(model, DataLoader(images, batch_size=64, shuffle=True, drop_last=True))
    path = Path(trainer.log_dir, "samples.png")
    if trainer.is_global_zero:
        Image.fromarray(model.picture()).resize((720, 720), Image.Resampling.NEAREST).save(path)
        print(f"Samples are in {path}, and each epoch's in: tensorboard --logdir {trainer.log_dir}")


if __name__ == "__main__":
    main()
