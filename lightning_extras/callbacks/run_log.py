"""The `RunLog` callback."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_extras._compat.packages import Callback
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import gather_from
from lightning_extras.config.values import folder
from lightning_extras.monitoring.log_file import append_lines, system_info, with_time


class RunLog(Callback):
    """Append the machine's description, and one line an epoch, to `log.txt`. Python's logging is left alone.

    Args:
        dirpath: A folder or an fsspec URL. The default is the Trainer's `default_root_dir`, which a resume keeps.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(callbacks=[lx.RunLog("runs/first")])
    """

    _unwritten: tuple[str, ...] = ()  # lines that wait for the storage to come back

    def __init__(self, dirpath: str | Path | None = None) -> None:
        if dirpath is not None:
            folder(dirpath, "RunLog: dirpath")
        self.dirpath = dirpath
        self._since = 0.0
        self._ended: tuple[int, float] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        machine = ", ".join(f"{key}: {_text(value)}" for key, value in system_info().items())
        start = f"training {type(pl_module).__name__} from epoch {trainer.current_epoch}, step {trainer.global_step}"
        self._write(trainer, *enumerate(gather_from(trainer, machine)), (0, start), is_first=True)
        self._since, self._ended = time.monotonic(), None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The line waits for the next hook, since the module's own `on_train_epoch_end` has yet to log.
        self._ended = (trainer.current_epoch, time.monotonic() - self._since)
        self._since = time.monotonic()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_epoch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_epoch(trainer)
        self._write(trainer, (0, f"finished at step {trainer.global_step}"))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            self._write(
                trainer, (trainer.global_rank, f"stopped at step {trainer.global_step}: {exception!r}"), own=True
            )

    def _write_epoch(self, trainer: Trainer) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            metrics = trainer.callback_metrics  # on every rank, since reading it may pool values
            values = [f"{name} {float(value):.6g}" for name, value in sorted(metrics.items()) if value.numel() == 1]
            head = [f"epoch {ended[0]}", f"step {trainer.global_step}", f"{ended[1]:.1f} s"]
            self._write(trainer, (0, ", ".join(head + values)))

    def _write(self, trainer: Trainer, *lines: tuple[int, str], own: bool = False, is_first: bool = False) -> None:
        """Write lines, each with the rank that it is about. Only rank 0 writes, unless they are this rank's `own`.

        If the storage fails after the first write, the lines wait for the next one.
        """
        if not (own or trainer.is_global_zero) or getattr(trainer, "fast_dev_run", False):
            return
        marked = [f"[rank {rank}] {line}" if trainer.world_size > 1 else line for rank, line in lines]
        self._unwritten += tuple(map(with_time, marked))
        try:
            append_lines(self.dirpath or trainer.default_root_dir, self._unwritten)
        except Exception as error:
            if is_first:
                raise
            warn(f"RunLog: could not write log.txt, and will try again with its next line: {error!r}")
        else:
            self._unwritten = ()


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key} {item}" for key, item in value.items()]
    if isinstance(value, list):
        return " / ".join(value) or "none"
    return str(value)
