import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_extras import candle

SETTINGS = candle.KERAS_DEFAULTS | {
    "momentum_sgd": 0.9,
    "nesterov_sgd": True,
    "rho": 0.8,
    "epsilon": 1e-5,
    "beta_1": 0.5,
}


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("SGD", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("rmsprop", torch.optim.RMSprop, {"alpha": 0.8, "eps": 1e-5}),
        ("adagrad", torch.optim.Adagrad, {"eps": 1e-5}),
        ("adadelta", torch.optim.Adadelta, {"rho": 0.8, "eps": 1e-5}),
        ("adam", torch.optim.Adam, {"betas": (0.5, 0.999), "eps": 1e-5}),
    ],
)
def test_optimizers_take_the_settings_the_rate_and_only_trainable_parameters(name, kind, expected):
    layer = nn.Linear(2, 2)
    layer.bias.requires_grad_(False)
    optimizer = candle.build_pytorch_optimizer(layer, name, 0.123, SETTINGS)
    (group,) = optimizer.param_groups
    assert type(optimizer) is kind
    assert {key: group[key] for key in ("lr", *expected)} == {"lr": 0.123, **expected}
    assert len(group["params"]) == 1
    default = candle.build_pytorch_optimizer(layer, name, None, {}, trainable_only=False)
    assert (default.defaults["lr"], len(default.param_groups[0]["params"])) == (kind([layer.weight]).defaults["lr"], 2)


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [
        ("constant", 2, 0),
        ("uniform", 0.475, 1.05 / 12**0.5),
        ("normal", 0, 0.3),
        ("glorot_uniform", 0, (2 / 500) ** 0.5),
        ("glorot_normal", 0, (2 / 500) ** 0.5),
        ("lecun_uniform", 0, (1 / 200) ** 0.5),
        ("he_normal", 0, (2 / 200) ** 0.5),
    ],
)
def test_initializers(name, mean, std):
    weights = torch.empty(300, 200)
    candle.pytorch_initialize(weights, name, {"maxval_uniform": 1, "stddev_normal": 0.3}, seed=2017, constant=2)
    assert (weights.mean(), weights.std()) == (pytest.approx(mean, abs=0.01), pytest.approx(std, rel=0.02))


def test_losses():
    logits, labels, values = torch.randn(6, 3), torch.arange(6) % 3, torch.rand(6, 3)
    expected = {
        "categorical_crossentropy": (F.cross_entropy, logits, labels),
        "sparse_categorical_crossentropy": (F.cross_entropy, logits, labels),
        "binary_crossentropy": (F.binary_cross_entropy, logits.sigmoid(), values),
        "mean_squared_error": (F.mse_loss, logits, values),
        "smoothL1": (F.smooth_l1_loss, logits, values),
    }
    for name, (function, *arguments) in expected.items():
        torch.testing.assert_close(candle.get_pytorch_function(name)(*arguments), function(*arguments))
    torch.testing.assert_close(candle.pytorch_xent(labels, logits), F.cross_entropy(logits, labels))
    torch.testing.assert_close(candle.pytorch_mse(values, logits), F.mse_loss(logits, values))


def test_unknown_names_raise():
    assert type(candle.build_pytorch_activation("none")) is nn.Identity
    for call in (
        lambda: candle.build_pytorch_activation("custom"),
        lambda: candle.get_pytorch_function("custom"),
        lambda: candle.build_pytorch_optimizer(nn.Linear(1, 1), "custom", 0.1, SETTINGS),
        lambda: candle.pytorch_initialize(torch.empty(1), "custom", SETTINGS),
    ):
        with pytest.raises(ValueError, match="unknown name 'custom'"):
            call()


def test_seed_and_threads(monkeypatch):
    candle.set_pytorch_seed(7)
    assert torch.initial_seed() == 7
    monkeypatch.setenv("NUM_INTRA_THREADS", "2")
    candle.set_pytorch_threads()
    assert torch.get_num_threads() == 2
    candle.set_pytorch_threads(1)
    assert torch.get_num_threads() == 1
