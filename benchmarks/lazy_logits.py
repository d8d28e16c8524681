"""A language model's head, loss, accuracy and perplexity in a Trainer's step, with `LazyLogits` and without.

    python benchmarks/lazy_logits.py [--rounds 5] [--rows 1024] [--device cuda] [--no-memory] [--only-peer]

The hidden values are rows x 256, and there are 50,257 classes. A time runs from the batch's start to the end of its
backward pass. The contenders take turns on one thread, and the first two steps don't count. Memory is the peak of a new
process over two steps of SGD, and for `LazyLogits` also with ten times the rows.

On a CPU without bfloat16 instructions, each peer takes a minute a step in `bf16-mixed`. Add `--only-peer` there.
"""

import argparse
import importlib.util
import logging
import statistics
import warnings
from typing import NamedTuple

import lightning as L
import torch
from lockstep import in_turns
from memory import OPTION, peak_in_new_process, print_peak
from torch import nn
from torch.nn import functional as F
from training_step import Epoch, clock

import lightning_extras as lx

WIDTH, VOCABULARY = 256, 50_257


class Case(NamedTuple):
    precision: str
    is_fine_tune: bool  # with a frozen head, and half of the labels ignored


CASES = {
    "float32": Case("32-true", False),
    "half ignored, frozen head": Case("32-true", True),
    "bf16-mixed": Case("bf16-mixed", False),
}


class Timed(L.LightningModule):
    """The hidden values are its batch, plus a trained offset that needs their gradient."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(not case.is_fine_tune)
        self.offset, self.seconds = nn.Parameter(torch.zeros(WIDTH)), []

    def on_train_batch_start(self, batch, batch_idx):
        self.start = clock(self.device)

    def on_after_backward(self):
        self.seconds.append(clock(self.device) - self.start)


class Plain(lx.SupervisedMixin, Timed):
    def __init__(self, case):
        super().__init__(case)
        self.set_optimizer({"name": "sgd", "lr": 0.1})
        self.set_loss("cross_entropy")
        self.set_metrics(["accuracy", "perplexity"])

    def forward(self, hidden):
        return self.head(hidden + self.offset)


class Lazy(Plain):
    def forward(self, hidden):
        return lx.LazyLogits(hidden + self.offset, self.head)


def loss_and_hits(hidden, weight, labels):
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.float(), labels), (logits.argmax(-1) == labels).sum()


class ByHand(Timed):
    """It drops the ignored rows before the head, and takes the perplexity from the epoch's loss."""

    score = staticmethod(loss_and_hits)

    def training_step(self, batch):
        hidden, labels = batch[0] + self.offset, batch[1]
        counts = labels != -100
        loss, hits = self.score(hidden[counts], self.head.weight, labels := labels[counts])
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=len(labels))
        if hits is not None:
            self.log("train_accuracy", hits / len(labels), on_step=False, on_epoch=True, batch_size=len(labels))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], 0.1)


class Compiled(ByHand):
    score = staticmethod(torch.compile(loss_and_hits))


class Torchs(ByHand):
    def score(self, hidden, weight, labels):
        dtype = torch.get_autocast_dtype(self.device.type) if torch.is_autocast_enabled(self.device.type) else None
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden.to(dtype), weight.to(dtype), labels, options=options), None


class Ligers(ByHand):
    def score(self, hidden, weight, labels):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels), None


OURS, PEER = "LazyLogits", "By hand, dropping ignored rows first"


def contenders(device, only_peer):
    if only_peer:
        return {OURS: Lazy, PEER: ByHand}
    found = {OURS: Lazy, "The mixins, with plain logits": Plain, PEER: ByHand, "The same, compiled": Compiled}
    if hasattr(F, "linear_cross_entropy"):
        found["torch's linear_cross_entropy, no accuracy"] = Torchs
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        found["Liger's, no accuracy"] = Ligers
    return found


def prepare(kind, case, rows, steps, device, callbacks=()):
    """Return a module, and a function that trains it and gives its mean loss."""
    module = kind(case).to(device)
    hidden, labels = torch.randn(rows, WIDTH), torch.randint(VOCABULARY, (rows,))
    labels[:: 2 if case.is_fine_tune else rows + 1] = -100
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": device.type, "devices": 1, "precision": case.precision, "limit_val_batches": 0}
    trainer = L.Trainer(max_epochs=1, callbacks=list(callbacks), **options, **quiet)

    def fit():
        trainer.fit(module, Epoch([(hidden.to(device), labels.to(device))] * steps))
        return trainer.callback_metrics["train_loss"].item()

    return module, fit


def report(title, arguments):
    kinds, modules = contenders(arguments.device, arguments.only_peer), []

    def make_fit(kind, turn):
        module, fit = prepare(kind, CASES[title], arguments.rows, 2 + arguments.rounds, arguments.device, [turn])
        modules.append(module)
        return fit

    losses = in_turns([lambda turn, kind=kind: make_fit(kind, turn) for kind in kinds.values()], 1)[0]
    print(
        f"\n| {title} | Step, s | Speed-up of LazyLogits (range) | Peak memory, MB | Mean loss |\n" + "|---" * 5 + "|"
    )
    for name, module, loss in zip(kinds, modules, losses, strict=True):
        ratios = [theirs / ours for theirs, ours in zip(module.seconds[2:], modules[0].seconds[2:], strict=True)]
        speed_up = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        factors = () if arguments.no_memory else (1, 10) if name == OURS else (1,)
        memory = ", ".join(f"{peak_in_new_process(title, name, factor) / 1e6:,.0f}" for factor in factors)
        print(f"| {name} | {statistics.median(module.seconds[2:]):.3f} | {speed_up} | {memory} | {loss:.4f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" or ".join(map(repr, CASES)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    parser.add_argument("--no-memory", action="store_true", help="only measure times")
    parser.add_argument("--only-peer", action="store_true", help="only compare with the code by hand")
    parser.add_argument(OPTION, nargs=3, help="only print the peak of a case, a contender and a factor on the rows")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if arguments.memory_of:
        title, name, factor = arguments.memory_of
        kind, rows = contenders(arguments.device, arguments.only_peer)[name], arguments.rows * int(factor)
        print_peak(prepare(kind, CASES[title], rows, 2, arguments.device)[1], arguments.device)
        return
    for title in arguments.cases:
        report(title, arguments)


if __name__ == "__main__":
    main()
