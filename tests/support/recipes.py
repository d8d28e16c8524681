"""A small model of blocks, a config with every field, and the same recipe written by hand."""

import math

import torch
from torch import nn, optim

from tests.support.regression import loss_of


class Blocks(nn.Module):
    """Laid out as timm's ViT: loose parameters, an embedding, blocks, a norm and a head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.position = nn.Parameter(torch.randn(1, 8))
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 2)

    def no_weight_decay(self):
        return {"position", "absent_token"}

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.embed(x) + self.position)))


RECIPE = {
    "matrices": {
        "name": "muon",
        "lr": 0.02,
        "params": "net.blocks.*",
        "ndim": 2,
        "clip_norm": 0.05,
        "schedules": {"momentum": {"name": "linear", "start": 0.85, "end": 0.95, "total": 6}},
    },
    "rest": {
        "name": "adamw",
        "lr": 1e-2,
        "weight_decay": 0.1,
        "no_decay": "auto",
        "layer_decay": 0.75,
        "clip_value": 0.02,
        "groups": {"head": {"params": "net.head.*", "lr_scale": 10}},
        "scheduler": {"name": "cosine", "warmup": 2, "options": {"min_lr": 1e-3}},
        "schedules": {"weight_decay": {"name": "cosine", "end": 0.4}, "beta1": {"name": "linear", "end": 0.8}},
    },
}


def train_recipe_by_hand(batches, *, epochs=2, accumulate=1, reduce=None):
    net, total = Blocks(), epochs * math.ceil(len(batches) / accumulate)
    matrices = [block[1].weight for block in net.blocks]
    groups = []
    for name, param in net.named_parameters():
        if any(param is matrix for matrix in matrices):
            continue
        depth = 3 - int(name.split(".")[1]) if name.startswith("blocks") else 4 * name.startswith(("position", "embed"))
        rate = 1e-2 * (10 if name.startswith("head") else 1) * 0.75**depth
        groups.append({"params": [param], "peak": rate, "weight_decay": 0.1 * (param.ndim > 1 and name != "position")})
    muon, adamw = optim.Muon(matrices, lr=0.02), optim.AdamW(groups)
    windows = [batches[start : start + accumulate] for start in range(0, len(batches), accumulate)]
    for step, window in enumerate(windows * epochs):
        muon.param_groups[0]["momentum"] = 0.85 + 0.1 * min(1, step / 6)
        for group in adamw.param_groups:
            falling = 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 2) / (total - 2))) / 2
            group["lr"] = group["peak"] * ((step + 1) / 2 if step < 2 else falling)
            group["betas"] = (0.9 - 0.1 * step / total, 0.999)
            if group["weight_decay"]:
                group["weight_decay"] = 0.4 - 0.3 * (1 + math.cos(math.pi * step / total)) / 2
        net.zero_grad()
        for batch in window:
            (loss_of(net, batch) / accumulate).backward()
        if reduce:
            reduce(list(net.parameters()))
        nn.utils.clip_grad_norm_(matrices, 0.05)
        nn.utils.clip_grad_value_([group["params"][0] for group in groups], 0.02)
        muon.step()
        adamw.step()
    return net


def unfused(config):
    """Muon rounds to bfloat16, which would magnify the last bits by which a fused AdamW differs."""
    return config | {"rest": config["rest"] | {"foreach": False}}
