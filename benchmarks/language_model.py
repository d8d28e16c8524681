"""A whole training step of a small GPT-2 with its full vocabulary, against a tuned module and Hugging Face's Trainer.

    python benchmarks/language_model.py [--rounds 11] [--precision bf16-mixed] [--device cuda]

The model has two layers of width 128, and a batch 4 x 256 tokens. The contenders take turns, a step at a time on one
thread, and the first two steps don't count. Peak memory is what a process with one contender gains in its fit: resident
memory on Linux, or torch's own count on CUDA. Hugging Face's loss is 0.4% lower: it divides by 1,024, not 1,020.
"""

import argparse
import logging
import statistics
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from memory import OPTION, peak_in_new_process, print_peak
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy
from training_step import Epoch, clock

import lightning_extras as lx

VOCABULARY, RATE = 50_257, 1e-3


def make_gpt():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=4, n_positions=256, use_cache=False, **dropouts)
    return transformers.GPT2LMHeadModel(config)


class WithMixins(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, gpt):
        super().__init__()
        self.gpt = gpt
        self.set_optimizer({"name": "adamw", "lr": RATE, "weight_decay": 0})
        self.set_loss({"name": "cross_entropy", "shift": 1})
        self.set_metrics(["accuracy", "perplexity"])

    def forward(self, tokens):
        return self.gpt(tokens).logits


class Lazy(WithMixins):
    def forward(self, tokens):
        return lx.LazyLogits(self.gpt.transformer(tokens).last_hidden_state, self.gpt.lm_head)


class Tuned(L.LightningModule):
    """A fused optimizer, an accuracy that is only updated and not validated, and the perplexity from the loss."""

    def __init__(self, gpt):
        super().__init__()
        self.gpt = gpt
        self.accuracy = MulticlassAccuracy(VOCABULARY, average="micro", ignore_index=-100, validate_args=False)

    def training_step(self, batch, batch_idx):
        logits, labels = self.gpt(batch[0]).logits.flatten(0, 1), F.pad(batch[1][:, 1:], (0, 1), value=-100).ravel()
        loss = F.cross_entropy(logits.float(), labels)
        self.accuracy.update(logits.argmax(-1), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def on_train_epoch_end(self):
        self.log("train_accuracy", self.accuracy)
        self.log("train_perplexity", self.trainer.callback_metrics["train_loss"].exp())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE, weight_decay=0, fused=True)


def train_module(kind, gpt, tokens, arguments, folder, note_step):
    trainer = L.Trainer(
        accelerator=arguments.device.type,
        devices=1,
        max_epochs=1,
        precision=arguments.precision,
        limit_val_batches=0,
        logger=TensorBoardLogger(folder),
        callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: note_step())],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(kind(gpt), Epoch([(batch, batch) for batch in tokens.split(4)]))
    return trainer.callback_metrics["train_loss"].item()


def train_with_hugging_face(gpt, tokens, arguments, folder, note_step):
    """It measures no accuracy, and clips nothing here, as the others don't."""

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            note_step()

    settings = transformers.TrainingArguments(
        folder,
        use_cpu=arguments.device.type == "cpu",
        bf16=arguments.precision == "bf16-mixed",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
    )
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    return transformers.Trainer(gpt, settings, train_dataset=samples, callbacks=[Watch()]).train().training_loss


CONTENDERS = {
    "mixins, LazyLogits": lambda *arguments: train_module(Lazy, *arguments),
    "mixins, plain logits": lambda *arguments: train_module(WithMixins, *arguments),
    "tuned module": lambda *arguments: train_module(Tuned, *arguments),
    "Hugging Face's Trainer": train_with_hugging_face,
}


def make_tokens(steps):
    return torch.randint(VOCABULARY, (4 * steps, 256), generator=torch.Generator().manual_seed(1))


def print_peak_memory(arguments):
    """Train one contender for three steps."""
    gpt, tokens = make_gpt(), make_tokens(3)
    assert transformers.Trainer  # imported for all, before the memory is read
    with tempfile.TemporaryDirectory() as folder:
        print_peak(
            lambda: CONTENDERS[arguments.memory_of](gpt, tokens, arguments, folder, lambda: None), arguments.device
        )


def time_in_turns(arguments):
    """Train all contenders, a step of each in turn. Return their seconds for each step, and their mean losses."""
    models, tokens = [make_gpt() for _ in CONTENDERS], make_tokens(2 + arguments.rounds)
    turns, seconds = [threading.Semaphore(0) for _ in CONTENDERS], [[] for _ in CONTENDERS]

    def train(index, contender, folder):
        def note_step():
            nonlocal start
            seconds[index].append(clock(arguments.device) - start)
            following.release()
            turns[index].acquire()
            start = clock(arguments.device)

        following = turns[(index + 1) % len(turns)]
        turns[index].acquire()
        start = clock(arguments.device)
        try:
            return contender(models[index], tokens, arguments, folder, note_step)
        finally:
            following.release(2 + arguments.rounds)  # so that none waits for one that has ended

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(turns)) as pool:
        fits = [pool.submit(train, index, contender, folder) for index, contender in enumerate(CONTENDERS.values())]
        turns[0].release()
        losses = [fit.result() for fit in fits]
    return [own[2:] for own in seconds], losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--precision", default="32-true", choices=["32-true", "bf16-mixed"])
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    parser.add_argument(OPTION, choices=CONTENDERS, help="only print this one's peak memory")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if arguments.memory_of:
        print_peak_memory(arguments)
        return
    seconds, losses = time_in_turns(arguments)
    print(f"| {arguments.precision} | Step, s | Our speed-up | Peak memory, MB | Mean loss |\n|---|---|---|---|---|")
    for name, own, loss in zip(CONTENDERS, seconds, losses, strict=True):
        low, middle, high = statistics.quantiles(theirs / ours for theirs, ours in zip(own, seconds[0], strict=True))
        figures = f"{statistics.median(own):.2f} | {middle:.2f}x ({low:.2f}-{high:.2f})"
        print(f"| {name} | {figures} | {peak_in_new_process(name) / 1e6:,.0f} | {loss:.5f} |")


if __name__ == "__main__":
    main()
