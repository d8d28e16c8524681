"""Read back what the real wandb has written for an offline run."""

import json
import struct
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_CONSOLE": "off"}
BLOCK, HEADER = 32768, 7


def offline_logger(monkeypatch, **options):
    """Return a logger that reaches no server, and writes only under the working folder."""
    folders = {f"WANDB_{name}_DIR": str(Path("home").resolve()) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (OFFLINE | folders).items():
        monkeypatch.setenv(name, value)
    return WandbLogger(offline=True, save_dir=".", **options)


def _records(data):
    """Yield the records of LevelDB's log format, in which one may be split over blocks."""
    place, record = HEADER, b""
    while place + HEADER <= len(data):
        if BLOCK - place % BLOCK < HEADER:
            place += BLOCK - place % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        record += data[place + HEADER : place + HEADER + size]
        place += HEADER + size
        if kind in (1, 4):  # a whole record, or its last part
            yield record
            record = b""


def wandb_histograms():
    """End the run, and return each histogram's `values` and `bins` by tag and step."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.finish()
    wandb.teardown()
    found = {}
    for path in Path("wandb").glob("offline-*/*.wandb"):
        for record in map(Record.FromString, _records(path.read_bytes())):
            row = {tuple(item.nested_key) or (item.key,): json.loads(item.value_json) for item in record.history.item}
            for tag in [key[0] for key, value in row.items() if value == "histogram"]:
                step = row["trainer/global_step",]
                found.setdefault(tag, {})[step] = row[tag, "values"], row[tag, "bins"]
    return found
