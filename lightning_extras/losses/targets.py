"""Notice losses and metrics that are never computed, because their output has no target."""

import warnings
from collections.abc import Mapping

from lightning_extras.config.errors import list_some
from lightning_extras.distributed import gather


class TargetCheck:
    """Remembers which losses and metrics have had a target, and warns once of each that has not."""

    def __init__(self) -> None:
        self._is_settled: dict[str, bool] = {}  # by name: whether it has had a target or a warning

    def note(self, has_targets: Mapping[str, bool]) -> None:
        """Take in what each rank has seen. Every rank must call it."""
        for rank in gather(dict(has_targets)):
            for name, has_target in rank.items():
                self._is_settled[name] = self._is_settled.get(name, False) or has_target

    def warn(self) -> None:
        missing = [name for name, is_settled in self._is_settled.items() if not is_settled]
        self._is_settled |= dict.fromkeys(missing, True)
        if missing:
            warnings.warn(
                f"{list_some(missing)}: never computed, since its output or target was None or missing in every batch. "
                "Check the targets, or set it only where it has some.",
                stacklevel=3,
            )
