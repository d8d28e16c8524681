"""Turn a SIGTERM to any rank into an exit of all ranks at the same step."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_extras._compat import fit_loop
from lightning_extras.distributed import Poll, gather
from lightning_extras.resume.workers import kill_workers_when_stuck


class SigtermHandler:
    """Notes the signal, in place of Lightning's handler, which would end the run wherever it stands."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._poll = Poll(shared=trainer.world_size > 1)
        self._received = False
        self._uninstalled = threading.Event()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handle SIGTERM inside this block."""
        try:
            with fit_loop.instead_of_sigterm_handler(self._trainer, self._handle):
                yield
        finally:
            self._uninstalled.set()

    def _handle(self) -> None:
        if not self._received:
            self._received = True
            kill_workers_when_stuck(until=self._uninstalled)

    def poll(self, *, has_failed: bool) -> bool:
        """Return whether all ranks must stop at this step, for the signal or since one `has_failed`.

        It waits for no other rank unless they must.
        """
        return self._poll.any_rank(self._received or has_failed)

    def has_reached_any_rank(self) -> bool:
        """Wait for all ranks, and return whether any has received the signal."""
        return any(gather(self._received)) if self._trainer.world_size > 1 else self._received

    def exit(self) -> NoReturn:
        """Exit with the code 143. Every rank must call this."""
        rank_zero_info(f"AutoResume: SIGTERM at step {self._trainer.global_step}. Run the same command to go on.")
        fit_loop.let_ranks_exit(self._trainer)
        self._trainer.strategy.barrier()
        stop = SIGTERMException()  # its constructor differs between releases of Lightning
        stop.code = 128 + signal.SIGTERM
        raise stop
