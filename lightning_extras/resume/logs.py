"""Have a rerun leave the TensorBoard and CSV logs that an undisturbed run would.

A checkpoint holds a mark for the file that each logger is writing: its name, and how far it had got. A rerun cuts that
file back to the mark, and keeps what it cuts off in a file beside it.
"""

import contextlib
import csv
import hashlib
import io
import itertools
import os
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_extras._compat import callbacks
from lightning_extras._compat.packages import is_a
from lightning_extras._utils.messages import warn
from lightning_extras.checkpoints import storage
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.resume.history import History, Mark
from lightning_extras.resume.trackers import TrackedRun, trackers_of

Row = Mapping[str, Any]


@contextlib.contextmanager
def only_warning(task: str) -> Iterator[None]:
    """Warn if this block fails. Tidy records are not worth a run."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  # each back end has errors of its own
        warn(f"AutoResume: could not {task}, so some records may be left over or repeated: {error!r}")


class _EventLog:
    """A `TensorBoardLogger`'s files. Their names hold the time, the host and the process, and so are proof enough.

    A purge event would not do in place of a cut: it drops all values from one step on, but each curve counts steps in
    its own way.
    """

    def __init__(self, logger: TensorBoardLogger) -> None:
        self._logger = logger
        self._at_setup: tuple[str, Mark] | None = None
        with only_warning("find TensorBoard's file"):
            self._at_setup = self.position()

    def position(self) -> tuple[str, Mark]:
        path = callbacks.event_file(self._logger)
        self._logger.experiment.flush()
        return path, {"size": storage.size_of(path)}

    def go_on(self, marks: list[tuple[str, Mark]], *, is_over: bool) -> None:
        folders = {posixpath.dirname(path) for path, _ in marks}
        if self._at_setup is not None and (is_over or posixpath.dirname(absolute(self._at_setup[0])) in folders):
            self._logger.experiment.close()  # Lightning has logged the hyperparameters once more
            marks = [*marks, self._at_setup]
        for path, mark in marks:
            if not mark.get("keeps_rest") and storage.size_of(path) > mark["size"]:
                storage.cut_off(path, mark["size"], _beside(path.replace(".tfevents.", ".undone.")))


class _CsvLog:
    """A `CSVLogger`'s file. Every run uses the same name, so a mark holds a digest of the rows before it."""

    def __init__(self, logger: CSVLogger, patches: contextlib.ExitStack, *, is_in_fit: bool) -> None:
        self._logger, self._writer, self._is_in_fit = logger, logger.experiment, is_in_fit
        self._size, self._digest = 0, ""
        patches.enter_context(callbacks.around_csv_flush(logger, self._flush))

    def _flush(self, flush: Callable[[], None]) -> None:
        rows = list(self._writer.metrics)
        flush()
        if not self._writer.metrics:
            self._size, self._digest = self._size + len(rows), _digest(rows, self._digest)

    def position(self) -> tuple[str, Mark]:
        self._logger.save()
        if not storage.exists(path := self._writer.metrics_file_path):
            storage.write_bytes(path, b"")  # so that no other run takes the name
        if callbacks.was_opened_early(self._logger) and not os.path.exists(_link(path)):
            self._keep_link(path)
        return path, {"size": self._size, "digest": self._digest}

    def _keep_link(self, path: str) -> None:
        """Give the file a second name. A program that uses its logger before `fit` has Lightning delete the first."""
        try:
            os.link(path, _link(path))
        except OSError:
            callbacks.forget_early_opening(self._logger)
            warn(f"AutoResume: a rerun with this version deletes {path!r}, unless the logger is first used in `fit`.")

    def go_on(self, marks: list[tuple[str, Mark]], *, is_over: bool) -> None:
        folder, own = absolute(self._logger.log_dir).rstrip("/"), None
        try:
            for path, mark in marks:
                if self._rewind(path, mark) and posixpath.dirname(path) == folder:
                    own = path
            if own is not None and self._is_in_fit:
                self._writer.metrics.clear()  # the hooks at the start have logged these once more
            link = _link(self._writer.metrics_file_path)
            if own is None and callbacks.was_opened_early(self._logger) and os.path.exists(link):
                os.replace(link, _beside(self._writer.metrics_file_path))  # all that is left of another run's log
            self._write_to(own or self._free_path(folder))
        finally:
            if callbacks.is_waiting(self._logger):  # after a failure, the rows still need a place
                callbacks.append_csv_to(self._logger, f"{_beside(storage.join(folder, 'metrics'))}.csv", [])

    def _rewind(self, path: str, mark: Mark) -> bool:
        """Cut a file back to a mark. Return False, and leave it alone, unless it begins with the marked rows."""
        sources = [_link(path), path] if callbacks.was_opened_early(self._logger) else [path]
        for source in filter(storage.exists, sources):
            rows = _read_rows(source)
            kept, rest = (rows, []) if mark.get("keeps_rest") else (rows[: mark["size"]], rows[mark["size"] :])
            if _digest(rows[: mark["size"]]) == mark["digest"]:
                if rest:
                    _write_rows(_beside(f"{path}.undone"), rest)
                if rest or source != path:
                    _write_rows(path, kept)
                return True
        return False

    def _free_path(self, folder: str) -> str:
        path: str = self._writer.metrics_file_path
        if not callbacks.is_waiting(self._logger) or not storage.exists(path):
            return path
        names = (storage.join(folder, f"metrics-v{number}.csv") for number in itertools.count(1))
        free = next(name for name in names if not storage.exists(name))
        warn(f"AutoResume: {path!r} is not from this run, so it stays, and this run logs to {free!r}.")
        return free

    def _write_to(self, path: str) -> None:
        rows = _read_rows(path) if storage.exists(path) else []
        self._size, self._digest = len(rows), _digest(rows)
        callbacks.append_csv_to(self._logger, path, _columns(rows))
        if callbacks.was_opened_early(self._logger):
            storage.remove(_link(path))
            self.position()


def _beside(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex[:8]}"


def _link(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.link")


def _cells(row: Row) -> list[tuple[str, str]]:
    return sorted((key, str(value)) for key, value in row.items() if key is not None and value not in (None, ""))


def _digest(rows: Iterable[Row], digest: str = "") -> str:
    """Return `digest` after more rows. It doesn't depend on the columns, which grow with each new name."""
    for row in rows:
        digest = hashlib.sha256(ascii((digest, _cells(row))).encode()).hexdigest()[:16]
    return digest


def _columns(rows: Iterable[Row]) -> list[str]:
    return sorted({key for row in rows for key, _ in _cells(row)})


def _read_rows(path: str) -> list[Row]:
    return list(csv.DictReader(io.TextIOWrapper(io.BytesIO(storage.read_bytes(path)), newline="")))


def _write_rows(path: str, rows: list[Row]) -> None:
    with io.TextIOWrapper(buffer := io.BytesIO(), newline="", write_through=True) as text:
        if rows:
            writer = csv.DictWriter(text, _columns(rows), extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        with storage.replacing(path) as file:
            file.write(buffer.getvalue())


class Logs:
    """The log files of a Trainer, from `setup` until `patches` is closed. Only rank 0 has any."""

    def __init__(self, trainer: Trainer, patches: contextlib.ExitStack) -> None:
        self._logs: dict[str, tuple[str, _EventLog | _CsvLog]] = {}  # with the folder that holds all versions
        self._is_in_fit = trainer.state.fn == "fit"
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if is_a(logger, CSVLogger):
                self._add("csv", logger.log_dir, _CsvLog(logger, patches, is_in_fit=self._is_in_fit))
            elif is_a(logger, TensorBoardLogger):
                self._add("events", logger.log_dir, _EventLog(logger))
        trackers = trackers_of(trainer) if trainer.is_global_zero and self._is_in_fit else {}
        self._trackers = [TrackedRun(key, logger, patches) for key, logger in trackers.items()]

    def settle_trackers(self, history: History) -> None:
        """Have each tracker go on in this history's run, or in a new one."""
        for tracker in self._trackers:
            with only_warning("go on in a tracker's run"):
                tracker.settle(history)

    def _add(self, kind: str, folder: str, log: _EventLog | _CsvLog) -> None:
        count = sum(key.startswith(kind) for key in self._logs)
        self._logs[f"{kind} {count}"] = f"{absolute(folder).rstrip('/').rpartition('/')[0]}/", log

    def marks(self, history: History) -> list[Mark]:
        """Flush the logs, and return where they stand."""
        marks = [{"job": history.token, "logger": one.key, "name": one.run_id} for one in self._trackers if one.run_id]
        for key, (root, log) in self._logs.items():
            with only_warning("mark the place in a log"):
                path, mark = log.position()
                name = absolute(path).removeprefix(root)
                marks.append({"job": history.token, "logger": key, "name": name, **mark})
        return marks

    def go_on(self, history: History, *, cuts_saved: bool, is_over: bool = False) -> None:
        """Go on in the run's own files, which a fit first cuts back to the `History`'s marks."""
        marks = [{**mark, "keeps_rest": not cuts_saved} for mark in history.saved_logs]
        marks += [{**mark, "keeps_rest": not self._is_in_fit} for mark in history.later_logs]
        for key, (root, log) in self._logs.items():
            placed = [(root + mark["name"], mark) for mark in marks if mark["logger"] == key]
            with only_warning("cut a log back to the checkpoint"):
                log.go_on([one for one in placed if history.has_written(one[1]["job"], one[0])], is_over=is_over)
