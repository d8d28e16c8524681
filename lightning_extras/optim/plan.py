"""The printable table of what each optimizer will train."""

from collections.abc import Mapping

from torch import nn

from lightning_extras.optim.pair import OptimSched
from lightning_extras.optim.scheduler import Schedule


def format_plan(pairs: Mapping[str, OptimSched], model: nn.Module) -> str:
    """Return a row for each group, and one for the frozen parameters."""
    rows: list[tuple[str, ...]] = [("group", "optimizer", "tensors", "parameters", "lr", "weight_decay", "schedule")]
    for label, pair in pairs.items():
        settings = pair.sched.setup.summary() if isinstance(pair.sched, Schedule) else {}
        name, interval = settings.pop("name", "-"), settings.pop("interval", None)
        details = [f"{key} {value}" for key, value in settings.items()]
        schedule = ", ".join([f"{name} per {interval}" if interval else name, *details])
        for group in pair.optim.param_groups:
            title = group.get("name", label or "default")
            numbers = ["-" if group.get(key) is None else f"{float(group[key]):g}" for key in ("lr", "weight_decay")]
            rows.append((title, type(pair.optim).__name__, *_counts(group["params"]), *numbers, schedule))
    if frozen := [param for param in model.parameters() if not param.requires_grad]:
        rows.append(("(frozen)", "-", *_counts(frozen), "-", "-", "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _counts(params: list[nn.Parameter]) -> tuple[str, str]:
    lazy = any(map(nn.parameter.is_lazy, params))
    return str(len(params)), "?" if lazy else f"{sum(param.numel() for param in params):,}"
