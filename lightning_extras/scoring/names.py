"""The names under which a module's losses and metrics are logged."""

import re
from typing import NamedTuple

from torch import nn

from lightning_extras.config.errors import shown

DEFAULT = "{stage}_{name}"


class LogNames(NamedTuple):
    """Fills in a module's `log_name`.

    >>> names = LogNames("{name}/{stage}")
    >>> names.key("val", "loss"), names.is_of("val", "loss/val/dataloader_idx_0"), names.is_of("val", "loss/train")
    ('loss/val', True, False)
    """

    template: str = DEFAULT

    @classmethod
    def of(cls, module: nn.Module | None) -> "LogNames":
        """Read and check `log_name`. A program may keep something else on the instance under that name."""
        template = getattr(module, "log_name", DEFAULT)
        if not (isinstance(template, str) and "{" in template):
            template = getattr(type(module), "log_name", DEFAULT)
        if callable(template) or isinstance(template, property):
            return cls()
        if not isinstance(template, str) or sorted(re.findall(r"\{\w*\}|[{}]", template)) != ["{name}", "{stage}"]:
            raise ValueError(
                f"{type(module).__name__}.log_name: {shown(template)} must hold {{stage}} and {{name}}, and no other "
                "braces. Write it like '{stage}/{name}'."
            )
        return cls(template)

    def key(self, stage: str, name: str) -> str:
        """Return the logged name of a value in "train", "val" or "test"."""
        return self.template.format(stage=stage, name=name)

    def is_of(self, stage: str, key: str) -> bool:
        """Return whether a logged name has the form of that stage's."""
        before, after = map(re.escape, self.key(stage, "\0").split("\0"))
        return re.fullmatch(rf"{before}.+{after}(/dataloader_idx_\d+)?", key) is not None
