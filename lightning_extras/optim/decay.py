"""A staircase decay of the learning rate, by epoch."""

from lightning_extras.config.values import integer


def step_decay(epoch: int, lr_init: float, drop: float, every: int, first: int | None = None) -> float:
    """Return `lr_init` times `drop` for each of the epochs `first`, `first + every`, ... up to `epoch`.

    Args:
        epoch: The epoch, counted from 0.
        lr_init: The rate before any drop.
        drop: The factor of each drop.
        every: The epochs between drops.
        first: The epoch of the first drop. The default is `every`.

    Example:
        >>> import lightning_extras as lx
        >>> [lx.step_decay(epoch, 1.0, 0.5, 10) for epoch in (0, 9, 10, 20)]
        [1.0, 1.0, 0.5, 0.25]
        >>> [lx.step_decay(epoch, 1.0, 0.5, 10, first=0) for epoch in (0, 9, 10)]
        [0.5, 0.5, 0.25]
    """
    every = integer(every, "step_decay: every", minimum=1)
    first = every if first is None else integer(first, "step_decay: first", minimum=0)
    return lr_init * drop ** max(0, 1 + (epoch - first) // every)
