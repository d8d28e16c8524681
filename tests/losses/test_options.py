"""`z_loss`, `smooth`, `zero_infinity`, lists along the class axis, and the losses focal, jaccard and quantile."""

import pytest
import torch
from sklearn import metrics as sk
from torch.nn import functional as F
from torch.testing import assert_close

import lightning_extras as lx


def agree(ours, theirs, leaf):
    assert_close((ours, torch.autograd.grad(ours, leaf)), (theirs, torch.autograd.grad(theirs, leaf)))


@pytest.mark.parametrize("mask", [None, torch.ones(3)])
@pytest.mark.parametrize("weight", [None, torch.tensor([1, 2, 3, 4.0])])
def test_z_loss_is_averaged_as_the_cross_entropy_is(mask, weight):
    logits, labels = torch.randn(3, 4, 5, requires_grad=True), torch.randint(4, (3, 5))
    labels[0, 2:] = -100
    counts = (labels >= 0) * (1 if weight is None else weight[labels.clamp(min=0)])
    penalty = (logits.logsumexp(1).square() * counts).sum() / counts.sum()
    expected = F.cross_entropy(logits, labels, weight, label_smoothing=0.1) + 0.3 * penalty
    loss = lx.build_loss("cross_entropy", z_loss=0.3, label_smoothing=0.1, weight=weight)
    agree(loss(logits, labels, mask=mask), expected, logits)


def test_focal_is_binary_or_categorical_by_shape():
    logits, labels, answers = torch.randn(8, 3), torch.randint(3, (8,)), torch.randint(2, (8, 3)).float()
    costs = F.cross_entropy(logits, labels, reduction="none")
    expected = ((1 - (-costs).exp()) ** 2 * costs).mean()
    for targets in (labels, F.one_hot(labels, 3)):
        assert_close(lx.build_loss("focal", alpha=1)(logits, targets), expected)
    assert_close(lx.build_loss("focal")(logits, labels), expected / 4)
    costs = F.binary_cross_entropy_with_logits(logits, answers, reduction="none")
    each = (1 - (-costs).exp()) ** 1.5 * costs
    assert_close(lx.build_loss("focal", gamma=1.5)(logits[:, :1], answers[:, 0]), each[:, 0].mean())
    balanced = lx.build_loss("focal", gamma=1.5, alpha=0.75, multilabel=True)
    assert_close(balanced(logits, answers), (each * (0.25 + answers / 2)).mean())


@pytest.mark.parametrize("smooth", [0, 3])
@pytest.mark.parametrize("axes", [[0, 1, 2], [0, 2], [2]])
def test_smooth_is_added_to_both_sides_of_the_overlap(smooth, axes):
    scores, truth = torch.rand(4, 3, 5, requires_grad=True), torch.randint(2, (4, 3, 5)).float()
    both, predicted, true = (scores * truth).sum(axes), scores.sum(axes), truth.sum(axes)
    for spec, above, below in [
        ("dice", 2 * both, predicted + true),
        ("jaccard", both, predicted + true - both),
        ({"name": "tversky", "alpha": 0.3, "beta": 0.7}, both, 0.3 * predicted + 0.7 * true),
    ]:
        expected = 1 - ((above + smooth) / (below + smooth)).mean()
        assert_close(lx.build_loss(spec, smooth=smooth, axis=axes)(scores, truth), expected)
    assert lx.build_loss("dice", smooth=3)(scores, truth, mask=torch.zeros(4)) == 0


def test_quantile_takes_a_column_for_each_of_a_list():
    outputs, targets, keep = torch.randn(20, 2), torch.randn(20), torch.arange(20) > 4
    each = [sk.mean_pinball_loss(targets[keep], outputs[keep, i], alpha=q) for i, q in enumerate([0.1, 0.8])]
    ours = lx.build_loss("quantile", quantile=[0.1, 0.8])(outputs, targets, mask=keep)
    assert ours.item() == pytest.approx(sum(each) / 2)
    assert_close(lx.build_loss("quantile")(outputs[:, :1], targets), F.l1_loss(outputs[:, 0], targets) / 2)


def test_ctc_takes_zero_infinity_and_labels_padded_with_minus_100():
    logits, labels = torch.randn(2, 3, 5, requires_grad=True), torch.tensor([[1, 2, 3, 4], [2, -100, -100, -100]])
    assert lx.build_loss("ctc")(logits, labels).isinf()
    logs = logits.log_softmax(-1).transpose(0, 1)
    expected = F.ctc_loss(logs, labels.clamp(min=0), [3, 3], [4, 1], reduction="sum", zero_infinity=True) / 2
    agree(lx.build_loss("ctc", zero_infinity=True)(logits, labels), expected, logits)


@pytest.mark.parametrize("option", ["pos_weight", "weight"])
def test_a_list_of_weights_follows_the_class_axis(option):
    factors, loss = torch.tensor([1.0, 5, 9]), lx.build_loss("bce_with_logits", **{option: [1, 5, 9]})
    for width in (5, 3):  # the second would be ambiguous by itself
        logits, truth = torch.randn(2, 3, 4, width), torch.randint(2, (2, 3, 4, width)).float()
        expected = F.binary_cross_entropy_with_logits(logits, truth, **{option: factors[:, None, None]})
        assert_close(loss(logits, truth), expected)
    with pytest.raises(ValueError, match=f"{option}: its 3 numbers fit axis 1 or 3.*class_dim"):
        lx.build_loss("bce_with_logits", **{option: factors})(logits, truth)
    last = lx.build_loss("bce_with_logits", class_dim=-1, **{option: factors})
    assert_close(last(logits, truth), F.binary_cross_entropy_with_logits(logits, truth, **{option: factors}))


def test_a_list_that_fits_both_axes_of_sequences_asks_for_the_class_axis():
    logits, truth, factors = torch.randn(2, 3, 3), torch.randint(2, (2, 3, 3)).float(), torch.tensor([1.0, 5, 9])
    with pytest.raises(ValueError, match="fit axis 1 or 2.*class_dim"):
        lx.build_loss("bce_with_logits", pos_weight=[1, 5, 9])(logits, truth)
    ours = lx.build_loss("bce_with_logits", pos_weight=[1, 5, 9], class_dim=-1)(logits, truth)
    assert_close(ours, F.binary_cross_entropy_with_logits(logits, truth, pos_weight=factors))


@pytest.mark.parametrize(
    "spec",
    [
        "focal",
        "ce",
        {"name": "focal", "gamma": 0.5},
        {"name": "focal", "multilabel": True},
        {"name": "binary_focal_crossentropy", "from_logits": True},
    ],
    ids=str,
)
def test_a_class_that_minus_infinity_rules_out_gets_the_gradient_of_a_very_low_logit(spec):
    def loss_and_gradient(low, targets):
        logits = torch.tensor([[low, 1.0, 2.0], [0.5, low, -1.0]], requires_grad=True)
        (loss := lx.build_loss(spec)(logits, targets)).backward()
        return loss, logits.grad

    labels = torch.tensor([1, 2])
    is_binary = "multilabel" in spec or "from_logits" in spec
    for targets in [torch.eye(3)[labels]] + ([] if is_binary else [labels]):
        assert_close(loss_and_gradient(-torch.inf, targets), loss_and_gradient(-1e4, targets))


def test_kl_divergence_passes_over_a_class_that_both_rule_out():
    logits = torch.tensor([[0.0, 1, -torch.inf]], requires_grad=True)
    value = lx.build_loss("kl_divergence", from_logits=True)(logits, logits.detach().softmax(1))
    assert_close((value, *torch.autograd.grad(value, logits)), (torch.tensor(0.0), torch.zeros(1, 3)))


@pytest.mark.parametrize(
    ("spec", "columns", "words"),
    [
        ({"name": "ce", "z_loss": 0.1}, 1, "z_loss needs a logit for each class"),
        ({"name": "ce", "z_loss": 0.1, "from_logits": False}, 3, "the outputs are probabilities"),
        ({"name": "focal", "alpha": [1, 2]}, 1, "doesn't fit yes/no targets"),
        ({"name": "quantile", "quantile": [0.1, 0.9]}, 3, "For 2 quantiles"),
        ({"name": "quantile", "quantile": 90}, 1, "quantile: 90 is too large"),
        ({"name": "dice", "smooth": -1}, 1, "smooth: -1 is too small"),
        ({"name": "ce", "shift": -1}, 1, "shift: -1 is too small"),
        ({"name": "mse", "whole": True}, 1, "no option 'whole'"),
    ],
)
def test_an_option_that_does_not_fit_raises(spec, columns, words):
    with pytest.raises(ValueError, match=words):
        lx.build_loss(spec)(torch.rand(4, columns), torch.ones(4))
