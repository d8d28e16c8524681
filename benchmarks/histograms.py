"""Histograms of a transformer's weights and gradients, against `SummaryWriter.add_histogram`, writing included.

python benchmarks/histograms.py [--device cuda]

The peer spends its time in NumPy's sort. On some processors the AVX-512 form of that is ten times as slow as the AVX2
form, so this tries both, and runs with the faster.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from training_step import clock

import lightning_extras as lx

SORT = "import numpy, timeit; x = numpy.random.randn(65536); print(min(timeit.repeat(lambda: numpy.sort(x), number=3)))"
SETTING = "NPY_DISABLE_CPU_FEATURES"
WITHOUT_AVX512 = "X86_V4 AVX512F AVX512_SKX AVX512_ICL AVX512_SPR"  # in the names of several releases


def with_fastest_sort():
    """Return the environment in which NumPy sorts fastest, on one thread."""

    def seconds(environment):
        return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", SORT], env=environment))

    return min((os.environ | {SETTING: names, "OMP_NUM_THREADS": "1"} for names in ("", WITHOUT_AVX512)), key=seconds)


def main(rounds=15):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu, cuda or mps")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        inputs, weights = torch.randn(2, 4, 32, 512).to(device)
        (model(inputs) * weights).mean().backward()
        optimizer.step()
    tensors = {name: param.detach() for name, param in model.named_parameters()}
    tensors |= {f"{name}/grad": param.grad for name, param in model.named_parameters()}
    contenders = {
        "add_histogram": lambda writer: [writer.add_histogram(tag, tensor, 0) for tag, tensor in tensors.items()],
        "write_histograms": lambda writer: lx.write_histograms(writer, model, 0),
        "max_samples=None": lambda writer: lx.write_histograms(writer, model, 0, max_samples=None),
        "one read (the limit)": lambda writer: [tensor.sum() for tensor in tensors.values()],
    }
    seconds = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # Each has its own writer, since ours gives it a faster checksum.
        writers = [stack.enter_context(SummaryWriter(f"{folder}/{index}")) for index in range(len(contenders))]
        for _ in range(rounds):
            for writer, (name, run) in zip(writers, contenders.items(), strict=True):
                start = clock(device)
                run(writer)
                writer.flush()
                seconds[name].append(clock(device) - start)
    print(f"{len(tensors)} tensors, {sum(map(torch.numel, tensors.values())):,} values; medians of {rounds} rounds")
    for name, times in seconds.items():
        ratios = [stock / own for stock, own in zip(seconds["add_histogram"], times, strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        print(f"{name:22} {statistics.median(times) * 1e3:8.1f} ms {ratio:7.1f}x ({low:.1f}-{high:.1f})")


if __name__ == "__main__":
    if SETTING in os.environ:
        main()
    else:
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=with_fastest_sort()))
