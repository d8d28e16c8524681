import keras
import pytest
import torch
from torch import nn

import lightning_extras as lx
from tests.support import require_current_keras

KERAS_NAMES = [
    name for name in dir(keras.activations) if name[0] != "_" and name not in ("get", "serialize", "deserialize")
]
# Where the defaults differ, ours are torch's.
OPTIONS = {
    "leaky_relu": ({"negative_slope": 0.2}, {}),
    "threshold": ({"threshold": 0.5, "value": 2}, {"threshold": 0.5, "default_value": 2}),
}


@pytest.mark.parametrize("name", KERAS_NAMES)
def test_keras_names_give_keras_values(name):
    if name == "sparsemax":
        require_current_keras()
    ours, theirs = OPTIONS.get(name, ({}, {}))
    x = 2 * torch.randn(3, 2, 6)
    rows = [getattr(keras.activations, name)(row[None], **theirs)[0] for row in x.flatten(0, 1)]
    torch.testing.assert_close(lx.build_activation(name, **ours)(x).flatten(0, 1), torch.stack(rows))


@pytest.mark.parametrize("name", sorted(set(nn.modules.activation.__all__) - {"MultiheadAttention", "Threshold"}))
def test_torchs_names_give_torchs_classes(name):
    assert type(lx.build_activation(name)) is getattr(nn, name)


def test_other_forms():
    assert lx.build_activation("leaky_relu").negative_slope == 0.01
    assert all(type(lx.build_activation(name)) is nn.Identity for name in ("linear", "None", None))
    assert lx.build_activation(module := nn.ReLU()) is module
    assert lx.build_activation(torch.sin)(torch.zeros(1)).item() == 0
    assert lx.build_activation({"name": nn.ELU, "alpha": "2"}).alpha == 2
    with pytest.raises(ValueError, match="linear has no option 'slope'"):
        lx.build_activation("linear", slope=2)


def test_sparsemax_has_the_right_gradient():
    assert torch.autograd.gradcheck(
        lx.build_activation("sparsemax"), torch.randn(4, 5, dtype=torch.double).requires_grad_()
    )
