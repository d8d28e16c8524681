"""`InitializerMixin`: initializers from a config."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_extras.config.types import InitializerSpec
from lightning_extras.layers.initialize import Target, initialize
from lightning_extras.mixins.base import Mixin


class InitializerMixin(Mixin):
    """Initializes layers where they are built, and never from a hook, so that it can't overwrite loaded weights.

    Example:
        >>> import lightning as L
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> class Net(lx.InitializerMixin, L.LightningModule):
        ...     def __init__(self, init="he_normal"):
        ...         super().__init__()
        ...         self.net = self.initialize(nn.Linear(2, 1), init)
        >>> Net("ones").net.weight.tolist()
        [[1.0, 1.0]]
    """

    def initialize(
        self,
        module: Target,
        config: str | InitializerSpec | Mapping[str, Any] | Callable[..., Any] | None,
        **options: Any,
    ) -> Target:
        """Initialize `module` in place, as `lx.initialize` does, and return it.

        Args:
            module: A module or a tensor.
            config: An initializer spec, a mapping of labels to specs, or None to change nothing.
            **options: The keywords of `lx.initialize`.
        """
        return initialize(module, config, **options)
