"""The private names behind TensorBoard's writer, which checksums every byte of an event in pure Python."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_extras._compat.patching import has_name

FILE = "file_writer.event_writer._async_writer._writer._writer"


def use_fast_checksum(writer: Any) -> None:
    """Have a `SummaryWriter` write the same records with a checksum in C. Without these names it stays as it is."""
    import google_crc32c

    if has_name(writer, FILE):
        records = writer.file_writer.event_writer._async_writer._writer
        records.write = partial(_write_record, records._writer, google_crc32c.value)


def _write_record(file: Any, crc32c: Callable[[bytes], int], data: bytes) -> None:
    length = struct.pack("<Q", len(data))
    file.write(length + _masked(crc32c(length)) + data + _masked(crc32c(data)))


def _masked(crc: int) -> bytes:
    """Return a checksum, rotated and offset as the format of TensorFlow's records has it."""
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
