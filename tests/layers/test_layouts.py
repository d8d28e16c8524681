"""Initializers on Hugging Face's `Conv1D`, on recurrent gates, and beside matrices of no known layer."""

import pytest
import torch
from torch import nn

import lightning_extras as lx


@pytest.mark.slow
@pytest.mark.parametrize("name", ["he_normal", "kaiming_uniform", "lecun_uniform", "orthogonal"])
def test_conv1d_is_drawn_as_the_linear_layer_that_it_is(name):
    from transformers.pytorch_utils import Conv1D

    layer, linear = Conv1D(256, 16), nn.Linear(16, 256)
    nn.init.ones_(layer.bias)
    for module in (layer, linear):
        lx.initialize(module, name)
    assert layer.weight.std().item() == pytest.approx(linear.weight.std().item(), rel=0.05)
    assert not layer.bias.any()


@pytest.mark.slow
def test_every_matrix_of_gpt2_is_reached_on_the_meta_device_too():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = lx.initialize(GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1)), "ones")
    for layer in model.to_empty(device="cpu").modules():
        getattr(layer, "reset_parameters", list)()
    assert all(param.eq(1).all() for param in model.parameters() if param.ndim == 2)


class Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.token = nn.Parameter(torch.zeros(1, 3, 4)), nn.Parameter(torch.zeros(1, 1, 4))
        self.norm, self.head = nn.LayerNorm((3, 4)), nn.Linear(4, 2)


@pytest.mark.parametrize("params", [None, "*"])
def test_a_matrix_that_is_passed_over_is_named(params):
    with pytest.warns(UserWarning, match="passed over 'position', of no layer"):
        assert not lx.initialize(Positioned(), "ones", params=params).position.any()


def test_but_not_if_it_is_set_too_or_not_asked_for():
    assert not lx.initialize(Positioned(), "ones", params="head.*").position.any()
    config = {"layers": {"name": "zeros"}, "position": {"name": "ones", "params": "position"}}
    assert lx.initialize(Positioned(), config).position.all()


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1), (nn.LSTMCell, 4), (nn.GRUCell, 3)])
def test_each_gate_is_a_matrix_of_its_own(kind, gates):
    for name, param in lx.initialize(kind(5, 5), "orthogonal", per_gate=True).named_parameters():
        for gate in param.chunk(gates) if name.startswith("weight") else ():
            torch.testing.assert_close(gate @ gate.T, torch.eye(5))
    inputs = next(lx.initialize(kind(64, 64), {"name": "glorot_uniform", "per_gate": True}).parameters())
    assert inputs.abs().max().item() == pytest.approx((6 / 128) ** 0.5, rel=0.01)


@pytest.mark.parametrize("bias", ["zeros", "keep"])
def test_the_forget_bias_is_what_the_gate_sees(bias):
    lstm = nn.LSTM(2, 3, num_layers=2, bidirectional=True, proj_size=1)
    before = lstm.bias_ih_l1_reverse.clone()
    lx.initialize(lstm, "zeros", forget_bias=2, bias=bias, per_gate=True)
    assert (lstm.bias_ih_l1_reverse + lstm.bias_hh_l1_reverse)[3:6].tolist() == [2, 2, 2]
    assert lstm.bias_ih_l1_reverse[6:].equal(before[6:] * (bias == "keep"))

    cell = lx.initialize(nn.LSTMCell(2, 3), lx.InitializerSpec("zeros", forget_bias=2))
    _, memory = cell(torch.ones(1, 2), (torch.ones(1, 3), torch.ones(1, 3)))
    torch.testing.assert_close(memory, torch.full((1, 3), 2.0).sigmoid())


def test_the_forget_bias_waits_for_materialization():
    with torch.device("meta"):
        cell = lx.initialize(nn.LSTMCell(2, 1), "ones", forget_bias=3)
    cell.to_empty(device="cpu").reset_parameters()
    assert cell.bias_ih.tolist() == [0, 3, 0, 0]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (nn.GRU(1, 1), {"forget_bias": 1}, "forget_bias: it reaches no LSTM"),
        (nn.LSTM(1, 1), {"forget_bias": "high"}, "forget_bias: 'high' is not a finite number"),
        (nn.LSTM(1, 1), {"per_gate": "yes"}, "per_gate: 'yes' is not true or false"),
        (torch.empty(4, 1), {"per_gate": True}, "a tensor has no gates"),
    ],
)
def test_mistakes(target, options, message):
    with pytest.raises(ValueError, match=message):
        lx.initialize(target, "zeros", **options)
