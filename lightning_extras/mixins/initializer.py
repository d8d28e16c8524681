"""`InitializerMixin`: initializers from a config."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_extras.config.types import InitializerSpec
from lightning_extras.layers.initialize import Target, initialize
from lightning_extras.mixins._hooks import check_order


class InitializerMixin:
    """Initializes layers where they are built, and never from a hook, so that it can't overwrite loaded weights."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_order(cls, InitializerMixin)

    def initialize(
        self,
        module: Target,
        config: str | InitializerSpec | Mapping[str, Any] | Callable[..., Any] | None,
        **options: Any,
    ) -> Target:
        """Initialize `module` in place, as `lx.initialize` does, and return it."""
        return initialize(module, config, **options)
