"""The printable table of what each optimizer will train."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_extras.optim.group_values import numbers_in
from lightning_extras.optim.pair import OptimSched
from lightning_extras.optim.setups import OptimizerSetup

_COLUMNS = ("group", "optimizer", "tensors", "parameters", "lr", "weight_decay", "schedule")


def format_plan(pairs: Mapping[str, OptimSched], setups: Mapping[str, OptimizerSetup], model: nn.Module) -> str:
    """Return a row for each group, and one for the frozen parameters. A column that is rare shows only if it's used."""
    rows: list[dict[str, str]] = []
    for label, pair in pairs.items():
        setup = setups[label]
        for group in pair.optim.param_groups:
            row = {"group": group.get("name", label or "default"), "optimizer": type(pair.optim).__name__}
            row |= _counts(group["params"])
            row |= {key: f"{float(group[key]):g}" for key in ("lr", "weight_decay") if group.get(key) is not None}
            if setup.schedule:
                row["schedule"] = _describe(setup.schedule.summary())
            if setup.clipping:
                row["clipping"] = f"{setup.clipping.field} {setup.clipping.limit:g}"
            if curves := [curve for curve in setup.value_curves if numbers_in(group)[curve.key]]:
                row["schedules"] = "; ".join(f"{curve.key}: {_describe(curve.summary())}" for curve in curves)
            rows.append(row)
    if frozen := [param for param in model.parameters() if not param.requires_grad]:
        rows.append({"group": "(frozen)", **_counts(frozen)})
    columns = [*_COLUMNS, *(key for key in ("clipping", "schedules") if any(key in row for row in rows))]
    table = [columns, *([row.get(key, "-") for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _describe(summary: dict[str, Any]) -> str:
    name, interval = summary.pop("name"), summary.pop("interval", None)
    return ", ".join([f"{name} per {interval}" if interval else name, *(f"{key} {summary[key]}" for key in summary)])


def _counts(params: list[nn.Parameter]) -> dict[str, str]:
    lazy = any(map(nn.parameter.is_lazy, params))
    return {"tensors": str(len(params)), "parameters": "?" if lazy else f"{sum(param.numel() for param in params):,}"}
