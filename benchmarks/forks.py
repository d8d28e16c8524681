"""Fresh runs that fork their loader's workers while a background save is under way, locally and to S3. It needs Linux.

    python benchmarks/forks.py [--runs 200]

Each run is a new process that has never saved, so its writer still has imports to make. Its workers call `torch.load`
and log. Every other run saves to moto's S3 server on the loopback address. It exits with 1 if a run hung or failed.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import fsspec
import lightning as L
import s3fs  # noqa: F401  # a slow import, which each run would repeat
import torch
import torch._dynamo
from faults import Net

import lightning_extras as lx

FORK = multiprocessing.get_context("fork")
SAMPLES, EPOCHS = 16, 3


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        logging.getLogger("data").warning("loading %d", index)
        return torch.load(f"{index}.pt")


def serve(sender):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    sender.send(server.get_host_and_port()[1])
    signal.pause()


def prepare():
    fsspec.filesystem("s3").mkdir("runs")
    for index in range(SAMPLES):
        torch.save((torch.randn(16), index % 4), f"{index}.pt")


def train(folder):
    L.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[lx.AutoResume(folder, keep=1)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Net(256), torch.utils.data.DataLoader(Files(), 4, num_workers=4))
    sys.exit(lx.find_latest_step(folder) != EPOCHS * SAMPLES // 4)


def outcome(work, *arguments):
    process = FORK.Process(target=lambda: (os.setpgid(0, 0), work(*arguments)))
    process.start()
    process.join(60)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        return "hung"
    return "failed" if process.exitcode else "finished"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    logging.getLogger("data").addHandler(logging.FileHandler(os.devnull))
    warnings.simplefilter("ignore")
    receiver, sender = FORK.Pipe(duplex=False)
    FORK.Process(target=serve, args=(sender,), daemon=True).start()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    fsspec.config.conf["s3"] = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": f"http://127.0.0.1:{receiver.recv()}",
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        outcome(prepare)
        for run in range(runs):
            place = ("local", Path(f"run{run}")) if run % 2 == 0 else ("S3", f"s3://runs/run{run}")
            tally[place[0], outcome(train, place[1])] += 1
    for (place, result), count in sorted(tally.items()):
        print(f"{place}: {count} {result}")
    sys.exit(any(result != "finished" for _, result in tally))


if __name__ == "__main__":
    main()
