import copy
from functools import partial

import pytest
import torch
from torch import nn

import lightning_extras as lx
from tests.support.regression import make_net

TORCH_CLASSES = [
    item
    for item in vars(torch.optim).values()
    if isinstance(item, type) and issubclass(item, torch.optim.Optimizer) and item is not torch.optim.Optimizer
]


@pytest.mark.parametrize("kind", TORCH_CLASSES)
def test_every_torch_optimizer_has_torchs_defaults(kind):
    layer = nn.Linear(2, 2, bias=False)
    optimizer = lx.build_optimizer(layer, kind.__name__.upper())
    assert type(optimizer) is kind
    assert optimizer.defaults | {"fused": None} == kind(layer.parameters()).defaults | {"fused": None}
    assert bool(optimizer.defaults.get("fused")) == (kind.__name__ in ("Adam", "AdamW", "SGD", "Adagrad"))


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "Adam W", "lr": "1e-2", "betas": ["0", 0.9], "options": {"amsgrad": True}, "eps": None},
        {"name": "torch.optim.AdamW", "lr": 0.01, "betas": (0, 0.9), "amsgrad": True},
        {"name": torch.optim.AdamW, "lr": 0.01, "betas": (0, 0.9), "amsgrad": True},
        partial(torch.optim.AdamW, lr=0.01, betas=(0.0, 0.9), amsgrad=True),
        lx.OptimizerSpec("adamw", lr=0.01, betas=[0, 0.9], options={"amsgrad": True}),
    ],
)
def test_every_form_of_a_spec(spec):
    before = copy.deepcopy(spec)
    optimizer = lx.build_optimizer(make_net(), spec)
    assert type(optimizer) is torch.optim.AdamW
    assert [optimizer.defaults[key] for key in ("lr", "betas", "amsgrad", "eps")] == [0.01, (0, 0.9), True, 1e-8]
    assert repr(spec) == repr(before)


def test_parameters_in_any_form():
    net = make_net()
    net[0].requires_grad_(False)

    def sizes(given, **options):
        return [len(group["params"]) for group in lx.build_optimizer(given, "adamw", **options).param_groups]

    assert sizes(net) == sizes(net.parameters()) == [2]
    assert sizes(net, trainable_only=False) == [4]
    assert sizes(net.named_parameters(), params="*.bias") == [1]
    assert sizes(net.parameters(), no_decay=True) == [1, 1]
    assert sizes([{"params": net[2].weight, "lr": 1}, {"params": [net[2].bias, net[0].bias]}]) == [1, 1]
    with pytest.raises(ValueError, match="patterns need the parameters' names"):
        sizes(net.parameters(), params="*.bias")
    with pytest.raises(ValueError, match="no trainable parameter"):
        sizes(net[0])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("adamww", r"optimizer: unknown name 'adamww'\. Did you mean 'adamw'.*lx\.names\(\"optimizer\"\)"),
        ({"name": "adam", "momentum": 0.9}, r"adam has no option 'momentum' \(given 0\.9\)"),
        ({"name": "adam", "options": {"amsgard": True}}, "Did you mean 'amsgrad'"),
        ({"name": "adam", "amsgrad": "false"}, "amsgrad: 'false' is text"),
        ({"name": "adam", "lr": -1}, r"optimizer\.lr: -1 is too small"),
        ({"name": "adam", "lr": "0,001"}, r"optimizer\.lr: '0,001' is not a finite number"),
        ({"name": "adam", "lr": float("nan")}, "nan is not a finite number"),
        ({"name": "adam", "betas": 0.9}, "0.9 is not two numbers"),
        ({"name": "adam", "lr": 1, "options": {"lr": 2}}, "'lr' is 1, and 2 under options"),
        ({"name": "sgd", "nesterov": True}, "optimizer: sgd refuses .*Nesterov"),
        (
            {"name": "adam", "groups": {"a": {"params": "0.*", "betas": [2, 0.5]}}},
            r"optimizer\.groups\.a: adam refuses",
        ),
        ({"name": "adam", "groups": {"a": {"params": "0.*", "lrr": 1}}}, r"groups\.a: adam has no option 'lrr'"),
        ({"name": "adam", "groups": {"a": {"lr": 1}}}, "has no `params`"),
        ({"name": "adam", "params": "0"}, r"Did you mean '0\.\*'"),
        ({"name": "adam", "params": ["0.wieght"]}, "matches no parameter. Did you mean '0.weight'"),
        ({"name": "adam", "scheduler": "cosine"}, "returns no scheduler"),
        ({"name": "rprop", "no_decay": True}, "rprop has no weight decay"),
        ("muon", "muon trains only matrices, not '0.bias', '2.bias'"),
        ({"lr": 1}, "has no 'name'"),
    ],
)
def test_a_bad_spec_names_the_setting_and_the_fix(spec, message):
    with pytest.raises(ValueError, match=message):
        lx.build_optimizer(make_net(), spec)


def test_sgd_still_takes_sparse_gradients():
    table = nn.Embedding(3, 1, sparse=True)
    before = table.weight.detach().clone()
    optimizer = lx.build_optimizer(table.parameters(), "sgd", lr=1)
    table(torch.tensor([1])).backward(torch.ones(1, 1))
    optimizer.step()
    torch.testing.assert_close(before - table.weight, torch.tensor([[0.0], [1.0], [0.0]]))
