"""Fine-tune a causal language model with LoRA, on padded batches of which any hardware makes the same updates.

python examples/language_model.py fit --config examples/language_model.yaml

It needs `transformers` and `peft`, and downloads the model. The text is the language reference that comes with Python,
or your own with `--data.path=book.txt`. Checkpoints hold only the adapter, and a second run resumes from them.
"""

import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
from lightning.pytorch.cli import LightningCLI
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, Subset
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_extras as lx


class LanguageModel(lx.SupervisedMixin, L.LightningModule):
    """A Hugging Face causal model with an adapter.

    Args:
        pretrained: The model's name on the Hub, or a folder.
        lora: Arguments of peft's `LoraConfig`.
        overrides: Changes to the model's own config, such as its dropout.
    """

    def __init__(
        self,
        pretrained: str,
        lora: dict[str, Any],
        overrides: dict[str, Any] = {},
        optimizer: lx.OptimizerConfig = {"name": "adamw"},
        loss: lx.LossConfig = {"name": "cross_entropy", "options": {"shift": 1, "class_dim": -1}},
        metrics: lx.MetricsConfig = ["perplexity"],
    ):
        super().__init__()
        self.save_hyperparameters()
        base = AutoModelForCausalLM.from_pretrained(pretrained, **overrides)
        self.model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **lora)).train()
        self.set_optimizer(optimizer)
        self.set_loss(loss)
        self.set_metrics(metrics, on_step=True)

    def unpack_batch(self, batch):
        return {key: batch[key] for key in ("input_ids", "attention_mask")}, batch.get("labels")

    def forward_batch(self, inputs):
        """The logits would be most of the memory, so the loss makes them a few rows at a time.

        If your model caps or scales its logits after the head, as Gemma 2 does, give a function that does so too.
        """
        model = self.model.get_base_model()
        hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
        return lx.LazyLogits(hidden, model.get_output_embeddings())


def paragraphs(text):
    """Return the paragraphs of three words or more, each on one line, and each once."""
    split = (paragraph.split() for paragraph in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(" ".join(words) for words in split if len(words) >= 3))


class Paragraphs(L.LightningDataModule):
    """A sample is a paragraph, cut to `max_length` tokens. A tenth of them are for validation."""

    def __init__(self, tokenizer: str, path: str | None = None, batch_size: int = 4, max_length: int = 64):
        super().__init__()
        self.tokenizer, self.batch_size, self.max_length = (
            AutoTokenizer.from_pretrained(tokenizer),
            batch_size,
            max_length,
        )
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        self.texts = paragraphs("\n\n".join(topics.values()) if path is None else Path(path).read_text("utf-8"))
        if len(self.texts) < 10:
            raise ValueError(f"path: {path} has {len(self.texts)} paragraphs. Give 10 or more, between blank lines.")
        self.train, self.val = lx.split_indices(len(self.texts), 0.1, seed=0)

    def collate(self, texts):
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
        labels[:, 0] = -100  # nothing predicts the first token, but Hugging Face's Trainer would count it for GPT-2
        return {**tokens, "labels": labels}

    def train_dataloader(self):
        return DataLoader(Subset(self.texts, self.train), self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(Subset(self.texts, self.val), self.batch_size, collate_fn=self.collate)


def main(args=None, *, run=True):
    cli = LightningCLI(LanguageModel, Paragraphs, args=args, run=run, save_config_kwargs={"overwrite": True})
    if cli.subcommand == "fit" and cli.trainer.is_global_zero:
        for name, value in cli.trainer.callback_metrics.items():
            if name.startswith("val_"):
                print(f"{name}: {value:.4f}")
    return cli


if __name__ == "__main__":
    main()
