import numpy as np
import pytest
import torch
from torch import nn

import lightning_extras as lx


@pytest.mark.parametrize("labels", [torch.tensor([2, 0]), torch.tensor([[2.0], [0.0]]), np.array([2, 0]), [2, 0]])
def test_one_hot(labels):
    torch.testing.assert_close(lx.one_hot(labels, 3), torch.eye(3)[[2, 0]])


@pytest.mark.parametrize(
    ("labels", "message"), [([3], "label 3"), ([-1], "label -1"), ([0.5], "label 0.5"), ([[0, 1]], "shape")]
)
def test_one_hot_refuses_what_is_no_label(labels, message):
    with pytest.raises(ValueError, match=message):
        lx.one_hot(labels, 3)


@pytest.mark.parametrize(("n", "share"), [(0, 0.5), (10, 0), (10, 1), (101, 0.29)])
def test_a_split_is_disjoint_and_whole(n, share):
    train, val = lx.split_indices(n, share)
    assert len(val) == int(share * n)
    assert sorted(train + val) == list(range(n))


def test_a_seeded_split_repeats_and_spares_the_global_generator():
    state = torch.get_rng_state()
    assert lx.split_indices(50, 0.2, seed=1) == lx.split_indices(50, 0.2, seed=1) != lx.split_indices(50, 0.2, seed=2)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match=r"val_pct \(a share, such as 0.2\): 20 is too large"):
        lx.split_indices(50, 20)


def test_predict_one_runs_in_eval_mode_and_restores_each_modules_mode():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.9))
    model[0].eval()
    sample = np.array([1.0, 2.0, 3.0])
    result = lx.predict_one(model, sample)
    assert [layer.training for layer in model] == [False, True, True]
    expected = model.eval()(torch.tensor(sample).float()[None])[0]
    assert torch.equal(result.output, expected)
    assert result.label == expected.argmax()
    assert result.seconds > 0
    assert lx.predict_one(nn.Linear(3, 1), sample).label is None
