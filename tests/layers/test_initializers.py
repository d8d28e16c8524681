import copy
import math

import keras
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import lightning_extras as lx

KERAS_NAMES = [
    "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "lecun_normal", "lecun_uniform", "RandomNormal",
    "RandomUniform", "normal", "uniform", "TruncatedNormal", "VarianceScaling", "Orthogonal",
]  # fmt: skip
LAYERS = {
    "linear": (lambda: nn.Linear(200, 50), "weight", (200, 50)),
    "convolution": (lambda: nn.Conv2d(32, 48, 3, groups=2), "weight", (3, 3, 16, 48)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 48, 3), "weight", (3, 3, 48, 16)),
    "embedding": (lambda: nn.Embedding(300, 40), "weight", (300, 40)),
    "attention": (lambda: nn.MultiheadAttention(96, 4), "in_proj_weight", (96, 96)),
    "recurrent": (lambda: nn.LSTM(100, 25), "weight_ih_l0", (100, 100)),
}


def keras_draw(config, shape):
    return keras.initializers.get(config)(shape).detach().numpy()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", KERAS_NAMES)
def test_a_draw_has_keras_distribution(name, layer):
    make, attribute, keras_shape = LAYERS[layer]
    if (name, layer) == ("Orthogonal", "transposed"):
        keras_shape = (48 * 9, 16)  # the two libraries flatten this kernel along different axes
    keras.utils.set_random_seed(0)
    ours = getattr(lx.initialize(make(), name), attribute).detach().numpy().ravel()
    theirs = keras_draw(name, keras_shape).ravel()
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-4
    assert ours.std() == pytest.approx(theirs.std(), rel=0.04)


def test_he_normal_is_cut():
    weight = lx.initialize(torch.empty(500, 200), "he_normal")
    assert weight.abs().max() == pytest.approx(2 * math.sqrt(2 / 200) / 0.87962566, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("Zeros", {}, (3, 4)),
        ("Ones", {}, (3, 4)),
        ("Constant", {"value": 0.25}, (3, 4)),
        ("Identity", {"gain": 2.0}, (3, 4)),
        ("STFT", {}, (16, 1, 9)),
        ("STFT", {"side": "imag", "window": "hamming", "scaling": "spectrum", "periodic": True}, (12, 1, 9)),
    ],
)
def test_fixed_values_equal_keras(name, options, shape):
    theirs = keras_draw({"class_name": name, "config": options}, shape)
    np.testing.assert_allclose(lx.initialize(torch.empty(shape[::-1]), name, **options).numpy(), theirs.T, atol=1e-5)


@pytest.mark.parametrize("name", ["kaiming_normal", "kaiming_uniform", "xavier_normal", "xavier_uniform"])
def test_torchs_names_are_torchs(name):
    layer = nn.Conv1d(3, 4, 5)
    torch.manual_seed(1)
    lx.initialize(layer, name)
    torch.manual_seed(1)
    assert torch.equal(layer.weight, getattr(nn.init, f"{name}_")(torch.empty(4, 3, 5)))


def make_model():
    layers = {"table": nn.Embedding(5, 4, padding_idx=2), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 5)}
    model = nn.ModuleDict(layers | {"attention": nn.MultiheadAttention(4, 2), "gru": nn.GRU(4, 4)})
    model.position = nn.Parameter(torch.zeros(3))
    return model


def test_norm_layers_and_padding_rows_are_left_alone():
    model = make_model()
    model.head.weight = model.table.weight
    assert lx.initialize(model, "constant", value=3, bias=0.5) is model
    assert model.table.weight[:, 0].tolist() == [3, 3, 0, 3, 3]
    values = {name: set(param.flatten().tolist()) for name, param in model.named_parameters()}
    assert [values.pop(name) for name in ("table.weight", "norm.weight", "norm.bias", "position")] == [
        {0, 3},
        {1},
        {0},
        {0},
    ]
    assert values == {name: {0.5 if "bias" in name else 3} for name in values}


def test_frozen_weights_stay_unless_a_pattern_names_them():
    net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    pretrained = copy.deepcopy(net[0].state_dict())
    lx.initialize(net, "ones")
    torch.testing.assert_close(net[0].state_dict(), pretrained)
    assert net[1].weight.eq(1).all()
    with pytest.raises(ValueError, match=r"all the weights are frozen.*params='\*'"):
        lx.initialize(net[0], "ones")
    assert lx.initialize(net, "ones", params="0.*")[0].weight.eq(1).all()


def test_patterns_and_labels():
    before, model = copy.deepcopy(model := make_model()), model
    lx.initialize(
        model, {"a": {"name": "ones", "params": "head.*", "bias": "keep"}, "b": {"name": "ones", "params": "position"}}
    )
    lx.initialize(model, "constant", value=2, params="gru.bias*")
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before.state_dict()[name])}
    assert changed == {"head.weight", "position", "gru.bias_ih_l0", "gru.bias_hh_l0"}
    assert model.gru.bias_hh_l0.unique().tolist() == [2]


def test_a_seed_repeats_the_draw_and_spares_the_global_generator():
    first, second, third = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(3))
    state = torch.get_rng_state()
    for model, seed in ((first, 1), (second, 1), (third, 2)):
        lx.initialize(model, "he_normal", seed=seed)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first[0].weight, second[0].weight)
    assert not torch.equal(first[0].weight, first[1].weight)
    assert not torch.equal(first[0].weight, third[0].weight)


def test_on_the_meta_device_it_takes_effect_at_materialization():
    with torch.device("meta"):
        model = copy.deepcopy(lx.initialize(make_model(), "orthogonal", seed=3))
    model.to_empty(device="cpu")
    for layer in model.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    expected = lx.initialize(make_model(), "orthogonal", seed=3)
    model.position = expected.position
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_half_precision_and_plain_functions():
    weight = lx.initialize(torch.empty(8, 8, dtype=torch.bfloat16), "orthogonal").float()
    torch.testing.assert_close(weight @ weight.T, torch.eye(8), atol=0.02, rtol=0)
    assert lx.initialize(torch.zeros(2), torch.ones_like).tolist() == [1, 1]
    assert lx.initialize(torch.zeros(2), nn.init.constant_, val=2).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("target", "spec", "message"),
    [
        (nn.Linear(2, 2), "he_nromal", "initializer: unknown name 'he_nromal'. Did you mean 'he_normal'"),
        (nn.Linear(2, 2), {"name": "normal", "std": 1}, "no option 'std'.*'stddev'"),
        (nn.Linear(2, 2), {"name": "normal", "stddev": -1}, "stddev: -1 is too small"),
        (nn.Linear(2, 2), {"name": "normal", "bias": "zeroes"}, "initializer.bias: unknown name 'zeroes'"),
        (nn.Linear(2, 2), {"name": "normal", "params": "wieght"}, "Did you mean 'weight'"),
        (nn.Conv1d(2, 2, 2), "identity", r"can't fill 'weight', of shape \(2, 2, 2\)"),
        (nn.LazyLinear(2), "normal", "no shape yet"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "normal", "Initialize it before weight_norm"),
        (type("Custom", (nn.PReLU,), {})(), "normal", "Custom has no linear"),
    ],
)
def test_what_cannot_be_done_raises(target, spec, message):
    with pytest.raises(ValueError, match=message):
        lx.initialize(target, spec)


@pytest.mark.parametrize(("arguments", "expected"), [({}, 1), ({"bias": "zeros"}, 0), ({"bias": 2}, 2)])
def test_an_explicit_bias_wins_over_the_specs_even_if_it_is_the_default(arguments, expected):
    layer = lx.initialize(nn.Linear(2, 2), {"name": "he_normal", "bias": "ones"}, **arguments)
    assert layer.bias.tolist() == [expected] * 2
