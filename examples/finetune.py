"""Fine-tune a Hugging Face model to tell which package of Python's standard library a docstring comes from.

python examples/finetune.py fit --config examples/finetune.yaml

It needs `transformers`, and downloads the model. The texts are read from the Python that runs it.
"""

import ast
import sysconfig
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, Subset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lightning_extras as lx

PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest")


class Classifier(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, pretrained: str, optimizer: lx.OptimizerConfig = {"name": "adamw"}):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=len(PACKAGES)).train()
        self.set_optimizer(optimizer)
        self.set_loss("cross_entropy")
        self.set_metrics(["accuracy"])

    def unpack_batch(self, batch):
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]

    def forward_batch(self, inputs):
        return self.model(**inputs).logits


def first_lines(package):
    """Return the first lines of a package's docstrings, each once."""
    folder = Path(sysconfig.get_path("stdlib"), package)
    nodes = (node for path in sorted(folder.glob("*.py")) for node in ast.walk(ast.parse(path.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return list(dict.fromkeys(text.splitlines()[0] for text in texts if text))


class Docstrings(L.LightningDataModule):
    def __init__(self, tokenizer: str, batch_size: int = 16):
        super().__init__()
        self.tokenizer, self.batch_size = AutoTokenizer.from_pretrained(tokenizer), batch_size
        self.samples = [(text, label) for label, package in enumerate(PACKAGES) for text in first_lines(package)]
        self.train, self.val = lx.split_indices(len(self.samples), 0.2, seed=0)

    def collate(self, samples):
        texts, labels = zip(*samples, strict=True)
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    def train_dataloader(self):
        return DataLoader(Subset(self.samples, self.train), self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(Subset(self.samples, self.val), 64, collate_fn=self.collate)


def main(args=None):
    cli = LightningCLI(Classifier, Docstrings, args=args)
    if cli.subcommand == "fit" and cli.trainer.is_global_zero:
        print(cli.model.optimizer_plan())
        print(f"val_accuracy: {cli.trainer.callback_metrics['val_accuracy']:.4f}")
    return cli


if __name__ == "__main__":
    main()
