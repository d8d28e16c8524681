"""Runs for the monitors to watch: each way of making gradients, and a layer that makes NaN on cue."""

import pytest
import torch
from torch import nn

from tests.support.regression import CONFIG, Configured, Recording, loss_of, make_batches, make_net, scaler_plugin


class Fused(Recording):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class Manual(Recording):
    """Accumulates over two batches, and clips before any hook of the step."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss_of(self.net, batch) / 2)
        if batch_idx % 2:
            nn.utils.clip_grad_norm_(self.parameters(), 1e-3)
            self.optimizers().step()
            self.zero_grad()


def first_gradients(dtype=None, scale=1):
    net = make_net()
    for batch in make_batches()[:2]:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_of(net, batch) / 2
        (loss * scale).backward()
    return {name: param.grad / scale for name, param in net.named_parameters()}


AUTOMATIC = {"accumulate_grad_batches": 2, "gradient_clip_val": 1e-3}
RUNS = {
    "several": (lambda: Configured(CONFIG), lambda: AUTOMATIC, {}),
    "bf16": (lambda: Configured("adam"), lambda: AUTOMATIC | {"precision": "bf16-mixed"}, {"dtype": torch.bfloat16}),
    "scaler": (lambda: Configured(CONFIG), lambda: AUTOMATIC | {"plugins": scaler_plugin(256.0)}, None),
    "fused scaler": (Fused, lambda: {"accumulate_grad_batches": 2, "plugins": scaler_plugin(256.0)}, None),
    "manual": (Manual, dict, {}),
    "manual scaler": (Manual, lambda: {"plugins": scaler_plugin(256.0)}, None),
}
every_kind_of_run = pytest.mark.parametrize(("make", "options", "reference"), RUNS.values(), ids=RUNS)
SCALED = {"dtype": torch.float16, "scale": 256}
MARK = 77.0


class Fault(nn.Module):
    """Goes wrong on a batch whose first value is the mark."""

    def __init__(self, direction):
        super().__init__()
        self.direction, self.armed = direction, False

    def forward(self, x):
        if not self.armed:
            return x
        return x + (x - x.detach()).sqrt() if self.direction == "backward" else x / 0


def plant(model, direction):
    model.net.insert(2, fault := Fault(direction))
    model.net.register_forward_pre_hook(lambda _, args: setattr(fault, "armed", bool(args[0][0, 0] == MARK)))
    return model


def marked(*indices, value=MARK, part=0):
    batches = make_batches()
    for index in indices:
        batches[index][part][0, 0] = value
    return batches
