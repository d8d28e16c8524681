"""Losses and metrics on large outputs: a language model's logits, a segmentation's maps, and many classes.

    python benchmarks/large_outputs.py [logits] [classes] [--rounds 5] [--device cuda]

The contenders take turns on one thread, and their results are compared. Extra memory is the peak of a new process
during a first and a second batch, gradient included.
"""

import argparse
import itertools
import logging
import statistics
import warnings
from functools import partial

import lightning as L
import torch
import torchmetrics
from memory import OPTION, peak_in_new_process, print_peak
from torch.nn import functional as F
from torchmetrics import classification
from training_step import Epoch, clock

import lightning_extras as lx

VOCABULARY = 50_257
NAMES = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1_score": "F1Score",
    "iou": "JaccardIndex",
}


def ratio(peer, own):
    ratios = [theirs / ours for theirs, ours in zip(peer, own, strict=True)]
    return f"{statistics.median(ratios):.1f}x ({min(ratios):.1f}-{max(ratios):.1f})"


def milliseconds(seconds):
    return f"{1000 * statistics.median(seconds):,.0f}"


class Scores(lx.SupervisedMixin, L.LightningModule):
    """Takes the logits themselves as its batch, and times its step with the backward pass, in turns with `peer`."""

    def __init__(self, options, peer=None):
        super().__init__()
        self.unused, self.peer, self.seconds, self.peer_seconds = torch.nn.Linear(1, 1), peer, [], []
        self.set_optimizer("sgd")
        self.set_loss({"name": "cross_entropy", **options})
        self.set_metrics(["accuracy", "perplexity"])

    def unpack_batch(self, batch):
        return batch[0].detach().requires_grad_(), batch[1], None, batch[2]

    def forward(self, logits):
        return logits

    def on_train_batch_start(self, batch, batch_idx):
        start = clock(self.device)
        self.expected = self.peer() if self.peer else None
        self.start = clock(self.device)
        self.peer_seconds.append(self.start - start)

    def on_after_backward(self):
        self.seconds.append(clock(self.device) - self.start)

    def run(self, batch, count):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = L.Trainer(accelerator=batch[0].device.type, devices=1, max_epochs=1, **quiet)
        trainer.fit(self, Epoch([batch] * count))
        return trainer.callback_metrics


def by_hand(logits, labels, mask, options):
    """`F.cross_entropy` in float32 and an `argmax`. Labels are moved and masked, so that the logits need no copy."""
    logits = logits.detach().requires_grad_()
    labels = labels if mask is None else labels.masked_fill(~mask, -100)
    labels = F.pad(labels[:, 1:], (0, 1), value=-100) if "shift" in options else labels
    weight, smoothing = options.get("weight"), options.get("label_smoothing", 0.0)
    loss = F.cross_entropy(logits.float().flatten(0, 1), labels.ravel(), weight, label_smoothing=smoothing)
    accuracy = (logits.argmax(-1) == labels).sum() / (labels != -100).sum()
    loss.backward()
    return loss.detach(), accuracy


CASES = ("none", "mask, shift", "those, smoothing, class weights")
SHAPES = ((4, 21, 256, 256), (4096, 1000), (256, 100_000))


def make_logits(dtype, case, device):
    """Return a batch, and the options of its loss."""
    labels = torch.randint(VOCABULARY, (4, 256), device=device)
    mask, weight = torch.rand(4, 256, device=device) < 0.9, torch.rand(VOCABULARY, device=device) + 0.5
    logits = torch.randn(4, 256, VOCABULARY, device=device, dtype=getattr(torch, dtype))
    logits.scatter_add_(-1, labels[..., None], logits.new_full((4, 256, 1), 4))
    options = [{}, {"shift": 1}, {"shift": 1, "label_smoothing": 0.1, "weight": weight}][CASES.index(case)]
    return (logits, labels, mask if options else None), options


def work_on_logits(dtype, case, contender, device):
    batch, options = make_logits(dtype, case, device)
    if contender == "ours":
        return lambda: Scores(options).run(batch, 2)
    return lambda: [by_hand(*batch, options) for _ in range(2)]


def time_logits(rounds, device):
    print("| Logits | Options | By hand, ms | Ours, ms | Speed-up | Extra memory by hand | Ours |\n" + "|---" * 7 + "|")
    for dtype, case in itertools.product(("float32", "bfloat16"), CASES):
        batch, options = make_logits(dtype, case, device)
        logged = (model := Scores(options, partial(by_hand, *batch, options))).run(batch, 1 + rounds)
        torch.testing.assert_close((logged["train_loss"], logged["train_accuracy"]), model.expected)
        peaks = [peak_in_new_process("logits", dtype, case, contender) for contender in ("theirs", "ours")]
        memory = " | ".join(f"{peak / batch[0].nbytes:.2f}x" for peak in peaks)
        times = model.peer_seconds[1:], model.seconds[1:]
        print(f"| {dtype} | {case} | {' | '.join(map(milliseconds, times))} | {ratio(*times)} | {memory} |")


def make_collection(classes):
    """torchmetrics' five. Above 30,000 classes its macro averages take a square of memory, so they are micro there."""
    options = {"num_classes": classes, "validate_args": False, "average": "macro" if classes < 30_000 else "micro"}
    names = [name for name in NAMES if classes < 30_000 or name != "iou"]
    kinds = {name: getattr(classification, f"Multiclass{NAMES[name]}") for name in names}
    return torchmetrics.MetricCollection(
        {name: kind(**options | ({"average": "micro"} if name == "accuracy" else {})) for name, kind in kinds.items()}
    )


def make_container():
    specs = [{"name": name, "average": "macro"} for name in NAMES if name != "accuracy"]
    return lx.MetricsContainer(["accuracy", *specs], from_logits=True)


def make_classes(shape, device):
    """Return scores and labels, and torchmetrics' metrics and ours."""
    scores = torch.randn(shape, device=device)
    labels = scores.argmax(1).where(torch.rand(scores[:, 0].shape, device=device) < 0.7, 0)
    return (scores, labels), {"theirs": lambda: make_collection(shape[1]).to(device), "ours": make_container}


def work_on_classes(index, contender, device):
    batch, builders = make_classes(SHAPES[int(index)], device)

    def work():
        metrics = builders[contender]()
        for _ in range(2):
            metrics.update(*batch)

    return work


def time_classes(rounds, device):
    print(
        "| Outputs | torchmetrics, ms | Ours, ms | Speed-up | Extra memory of theirs, MB | Ours |\n" + "|---" * 6 + "|"
    )
    for index, shape in enumerate(SHAPES):
        batch, builders = make_classes(shape, device)
        contenders, times = [build() for build in builders.values()], ([], [])
        for _ in range(2 + 3 * rounds):  # the collection finds its groups in the first
            for metrics, seconds in zip(contenders, times, strict=True):
                start = clock(device)
                metrics.update(*batch)
                seconds.append(clock(device) - start)
        theirs, ours = (metrics.compute() for metrics in contenders)
        for name in theirs if shape[1] < 30_000 else ["accuracy"]:
            torch.testing.assert_close(ours[name], theirs[name])
        memory = " | ".join(f"{peak_in_new_process('classes', index, name) / 1e6:.0f}" for name in builders)
        times = [seconds[2:] for seconds in times]
        print(f"| {shape} | {' | '.join(map(milliseconds, times))} | {ratio(*times)} | {memory} |")


def main():
    parts = {"logits": time_logits, "classes": time_classes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=" or ".join(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    parser.add_argument(OPTION, nargs="+", help="only print the peak of one part, case and contender")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if arguments.memory_of:
        part, *names = arguments.memory_of
        print_peak(
            {"logits": work_on_logits, "classes": work_on_classes}[part](*names, arguments.device), arguments.device
        )
        return
    for part in arguments.parts:
        parts[part](arguments.rounds, arguments.device)
        print()


if __name__ == "__main__":
    main()
