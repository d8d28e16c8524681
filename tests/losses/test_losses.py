"""Losses against plain torch, and the inputs that could make them silently wrong."""

import copy
import functools
import inspect
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import lightning_extras as lx
from lightning_extras.config import registry


def gradient(loss, outputs, *arguments, **options):
    leaf = outputs.clone().requires_grad_()
    value = loss(leaf, *arguments, **options)
    return value.detach(), torch.autograd.grad(value, leaf)[0]


@pytest.mark.parametrize(
    ("weight", "ignore_index", "smoothing", "shape"),
    list(itertools.product([None, [1, 3, 0.5, 2]], [-100, 2, 255], [0.0, 0.1], [(16, 4), (3, 4, 5, 6)])),
)
def test_cross_entropy_is_torchs(weight, ignore_index, smoothing, shape):
    outputs, labels = torch.randn(shape), torch.randint(4, (shape[0], *shape[2:]))
    labels[1] = ignore_index
    options = {"ignore_index": ignore_index, "label_smoothing": smoothing}
    theirs = gradient(F.cross_entropy, outputs, labels, weight=weight and torch.tensor(weight), **options)
    assert_close(gradient(lx.build_loss("cross_entropy", weight=weight, **options), outputs, labels), theirs)


def test_cross_entropy_picks_its_form_by_shape():
    outputs, labels, soft = torch.randn(9, 4), torch.randint(4, (9,)), torch.rand(9, 4).softmax(-1)
    loss = lx.build_loss("CrossEntropy")  # one object, since mixup gives rows in training and labels in validation
    for targets in (labels, labels[:, None], labels.float(), labels.to(torch.uint8), F.one_hot(labels, 4)):
        assert_close(loss(outputs, targets), F.cross_entropy(outputs, labels))
    weight = torch.tensor([1.0, 2, 3, 4])
    assert_close(lx.build_loss("ce", weight=weight)(outputs, soft), F.cross_entropy(outputs, soft, weight))
    score, answer = outputs[:, 0], labels % 2
    for x, y in itertools.product((score, score[:, None]), (answer, answer[:, None], answer.bool())):
        assert_close(loss(x, y), F.binary_cross_entropy_with_logits(score, answer.float()))
    two = torch.stack([torch.zeros(9), score], 1)
    assert_close(
        lx.build_loss("ce", weight=[1, 5])(score, answer), F.cross_entropy(two, answer, torch.tensor([1.0, 5]))
    )


def test_with_sample_weights_a_loss_divides_by_the_count():
    outputs, labels, weights, classes = torch.randn(9, 3), torch.randint(3, (9,)), torch.rand(9), torch.rand(3)
    labels[0] = -100
    each = F.cross_entropy(outputs, labels, classes, reduction="none")
    assert_close(lx.build_loss("ce", weight=classes)(outputs, labels, weights), (each * weights).sum() / 8)
    flat, targets = torch.randn(9), torch.randn(9)
    assert_close(lx.build_loss("mse")(flat, targets, weights[:, None]), ((flat - targets) ** 2 * weights).mean())


def torch_case(name):
    scores, labels, answers = torch.randn(6, 4), torch.randint(4, (6,)), torch.randint(2, (6, 4)).float()
    return {
        "BCELoss": (scores.sigmoid(), answers, {}),
        "BCEWithLogitsLoss": (scores, answers, {"pos_weight": torch.rand(4)}),
        "CrossEntropyLoss": (scores, labels, {"weight": torch.rand(4), "ignore_index": 1}),
        "HingeEmbeddingLoss": (scores, 2 * answers - 1, {"margin": 2}),
        "HuberLoss": (scores, answers, {"delta": 2}),
        "KLDivLoss": (scores.log_softmax(1), answers.softmax(1), {"reduction": "batchmean"}),
        "L1Loss": (scores, answers, {"reduction": "sum"}),
        "MultiLabelMarginLoss": (scores, torch.tensor([[3, 0, -1, 1]] * 6), {}),
        "MultiMarginLoss": (scores, labels, {"p": 2}),
        "NLLLoss": (scores.log_softmax(1), labels, {"weight": torch.rand(4)}),
        "SmoothL1Loss": (scores, answers, {"beta": 0.3}),
        "SoftMarginLoss": (scores, 2 * answers - 1, {}),
    }.get(name, (scores, answers, {}))


TWO_ARGUMENTS = [
    name
    for name in dir(nn)
    if name.endswith("Loss") and len(inspect.signature(getattr(nn, name).forward).parameters) == 3
]
WITH_PARAMETERS = {"AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss"}


@pytest.mark.parametrize("name", sorted(set(TWO_ARGUMENTS) - WITH_PARAMETERS))
def test_torchs_losses_by_name_class_and_instance(name):
    outputs, targets, options = torch_case(name)
    theirs = getattr(nn, name)(**options)
    listed = {key: value.tolist() if torch.is_tensor(value) else value for key, value in options.items()}
    keep = torch.tensor([True, True, False, True, False, True])
    for loss in (lx.build_loss(name, **listed), lx.build_loss(type(theirs), **options), lx.build_loss(theirs)):
        assert_close(gradient(loss, outputs, targets), gradient(theirs, outputs, targets))
        assert_close(loss(outputs, targets, mask=keep), theirs(outputs[keep], targets[keep]))
    assert theirs.reduction == options.get("reduction", "mean")


def test_torchs_losses_with_parameters():
    assert {name.lower() for name in TWO_ARGUMENTS} <= {name.replace("_", "") for name in lx.names("loss")}
    theirs, outputs, labels = nn.AdaptiveLogSoftmaxWithLoss(16, 9, [3]), torch.randn(5, 16), torch.randint(9, (5,))
    ours = lx.build_loss(theirs)
    assert_close(ours(outputs, labels), theirs(outputs, labels).loss)
    assert list(map(id, ours.parameters())) == list(map(id, theirs.parameters()))


def test_keras_has_a_shared_name_and_torch_the_one_with_loss():
    x, y = torch.rand(5, 3) + 1, torch.rand(5, 3)
    assert_close(lx.build_loss("poisson")(x, y), (x - y * x.log()).mean())
    assert_close(lx.build_loss("poisson_nll")(x, y), F.poisson_nll_loss(x, y))
    assert_close(lx.build_loss("smoothL1")(x, y), F.smooth_l1_loss(x, y))
    assert_close(
        lx.build_loss("bce_with_logits", pos_weight=3)(x, y), nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3))(x, y)
    )


@pytest.mark.parametrize("name", ["mse", "mae", "huber", "MSELoss", "smooth_l1", "bce", "dice", F.l1_loss])
def test_a_vector_meets_a_column_in_either_direction(name):
    x, y = torch.rand(7), torch.rand(7)
    expected = lx.build_loss(name)(x, y)
    assert_close(lx.build_loss(name)(x[:, None], y), expected)
    assert_close(lx.build_loss(name)(x, y[:, None]), expected)
    assert_close(lx.build_loss(name)(x[:1].squeeze(), y[:1]), lx.build_loss(name)(x[:1], y[:1]))


@pytest.mark.parametrize("name", ["mse", "L1Loss", "bce", "cosine_similarity"])
@pytest.mark.parametrize(("outputs", "targets"), [((4, 4), (4,)), ((4, 3), (4, 1)), ((4, 3), (1, 3)), ((4,), (1,))])
def test_any_other_broadcast_raises(name, outputs, targets):
    with pytest.raises(ValueError, match=r"shape \(4,"):
        lx.build_loss(name)(torch.rand(outputs), torch.rand(targets))


def test_a_squeezed_batch_of_one_names_the_cause():
    with pytest.raises(ValueError, match="squeeze"):
        lx.build_loss("ce")(torch.randn(1, 5).squeeze(), torch.tensor([2]))


def test_weights_that_dont_line_up_raise():
    with pytest.raises(ValueError, match=r"sample_weight of shape \(3,\)"):
        lx.build_loss("mse")(torch.rand(5, 3), torch.rand(5, 3), torch.rand(3))


def test_the_class_axis_is_the_one_the_targets_leave_and_stays_fixed():
    loss = lx.build_loss("ce")
    for length in (7, 4, 1):  # the second would be ambiguous by itself
        outputs, labels = torch.randn(3, length, 4), torch.randint(4, (3, length))
        assert_close(loss(outputs, labels), F.cross_entropy(outputs.transpose(1, 2), labels))
    outputs, labels = torch.randn(3, 4, 4), torch.randint(4, (3, 4))
    with pytest.raises(ValueError, match=r"axis 1 or 2.*class_dim"):
        lx.build_loss("ce")(outputs, labels)
    assert_close(lx.build_loss("ce", class_dim=1)(outputs, labels), F.cross_entropy(outputs, labels))
    assert_close(lx.build_loss("ce", class_dim=-1)(outputs, labels), F.cross_entropy(outputs.mT, labels))
    rows = F.one_hot(labels, 4).float()
    with pytest.raises(ValueError, match="class_dim"):
        lx.build_loss("ce")(outputs, rows)
    assert_close(lx.build_loss("ce", class_dim=2)(outputs, rows), F.cross_entropy(outputs.mT, labels))


def test_binary_maps_with_an_ignored_label():
    outputs, targets = torch.randn(2, 1, 5, 6), torch.randint(2, (2, 5, 6), dtype=torch.uint8)
    targets[:, 0] = 255
    expected = F.binary_cross_entropy_with_logits(outputs[:, 0, 1:], targets[:, 1:].float())
    for name, y in itertools.product(("ce", "bce_with_logits"), (targets, targets[:, None])):
        assert_close(lx.build_loss(name, ignore_index=255)(outputs, y), expected)


def test_softmax_given_as_logits_warns_once_and_switches_nothing():
    rows, labels, loss = torch.randn(8, 5).softmax(-1), torch.randint(5, (8,)), lx.build_loss("ce")
    with pytest.warns(UserWarning, match="softmax would be applied twice") as caught:
        values = [loss(rows, labels) for _ in range(3)]
    assert len(caught) == 1
    assert_close(values[-1], F.cross_entropy(rows, labels))


def test_logits_that_happen_to_lie_in_the_unit_interval_stay_logits():
    outputs, labels = torch.rand(8, 5), torch.randint(5, (8,))
    assert_close(lx.build_loss("ce")(outputs, labels), F.cross_entropy(outputs, labels))


@pytest.mark.parametrize(
    ("name", "outputs", "targets", "message"),
    [
        ("bce", [[-1.0], [0.5]], [0, 1], "set from_logits to true"),
        ("BCELoss", [[-1.0], [0.5]], [0, 1], "set from_logits to true"),
        ("dice", [[-1.0, 2.0]], [1], "set from_logits to true"),
        ("kld", [[-1.0, 2.0]], [[0.5, 0.5]], "set from_logits to true"),
        ("ce", [[-1.0, 2.0, 0.0]], [[1, 1, 0]], "bce_with_logits"),
        ("ce", [[-1.0, 2.0, 0.0]], [255], "ignore_index"),
        ("ce", [[-1.0, 2.0, 0.0]], [0.5], "whole numbers"),
        ("ce", [[-1.0], [2.0]], [0, 2], "a column for each class"),
        ("categorical_crossentropy", [[-1.0], [2.0]], [0, 1], "bce_with_logits"),
        ("poisson", [-1.0, 2.0], [1, 1], "poisson_nll"),
        ({"name": "ce", "weight": [1, 2]}, [[-1.0, 2.0, 0.0]], [1], "3 classes"),
        ({"name": "bce", "weight": [1, 2]}, [0.3, 0.4], [1, 0], "pos_weight"),
    ],
)
def test_inputs_of_the_wrong_kind_name_the_fix(name, outputs, targets, message):
    with pytest.raises(ValueError, match=message):
        lx.build_loss(name)(torch.tensor(outputs), torch.tensor(targets))


MASKABLE = [
    "ce",
    "categorical_focal_crossentropy",
    "categorical_hinge",
    "circle",
    {"name": "dice", "from_logits": True},
]


@pytest.mark.parametrize("name", [*MASKABLE, "mse", "mape", "cosine_similarity", "bce_with_logits", F.mse_loss])
def test_masked_samples_count_for_nothing_whatever_they_hold(name):
    outputs, keep = F.normalize(torch.randn(12, 3)), torch.arange(12) % 4 > 0
    targets = torch.randint(3, (12,)) if name in MASKABLE else torch.rand(12, 3)
    expected, slope = gradient(lx.build_loss(name), outputs[keep], targets[keep])
    outputs[~keep], targets[~keep] = torch.nan, 99 if name in MASKABLE else torch.nan
    value, masked = gradient(lx.build_loss(name), outputs, targets, mask=keep)
    assert_close((value, masked[keep], masked[~keep]), (expected, slope, torch.zeros(3, 3)))
    nothing = gradient(lx.build_loss(name), outputs, targets, mask=torch.zeros(12))
    assert_close(nothing, (torch.tensor(0.0), torch.zeros(12, 3)))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": [1, 2, 3]}])
def test_a_batch_of_only_ignored_labels_costs_nothing(options):
    result = gradient(lx.build_loss("ce", **options), torch.randn(4, 3), torch.full((4,), -100))
    assert_close(result, (torch.tensor(0.0), torch.zeros(4, 3)))


def test_ctc_takes_a_mask_of_frames():
    outputs, labels, frames = torch.randn(3, 8, 4), torch.tensor([[1, 2], [3, 0], [2, 2]]), torch.tensor([8, 3, 5])
    expected = F.ctc_loss(
        outputs.log_softmax(-1).transpose(0, 1), labels, frames, (labels > 0).sum(1), reduction="none"
    )
    assert_close(lx.build_loss("ctc")(outputs, labels, mask=torch.arange(8) < frames[:, None]), expected.mean())


def test_dice_takes_labels_like_one_hot_rows_and_weights_samples():
    chances, labels = torch.randn(4, 3, 5, 6).softmax(1), torch.randint(3, (4, 5, 6))
    rows = F.one_hot(labels, 3).movedim(-1, 1)
    for axis in (None, [2, 3], [0, 2, 3]):
        axes = axis or [0, 1, 2, 3]
        expected = (1 - 2 * (chances * rows).sum(axes) / (chances + rows).sum(axes)).mean()
        assert_close(lx.build_loss("dice", axis=axis)(chances, labels), expected)
        assert_close(lx.build_loss("dice", axis=axis)(chances, rows), expected)
        assert_close(lx.build_loss("dice", axis=axis, from_logits=True)(chances.log(), labels), expected)
    twice = [0, 0, 1, 2]
    assert_close(
        lx.build_loss("dice")(chances, labels, [2, 1, 1, 0]), lx.build_loss("dice")(chances[twice], labels[twice])
    )


def test_the_terms_of_a_sum_share_what_one_says_of_the_output():
    outputs, labels = torch.randn(20, 3), torch.randint(3, (20,))
    labels[:5] = 255
    terms = {"ce": {"name": "cross_entropy", "ignore_index": 255}, "dice": {"name": "dice", "scale": 0.5}}
    dice = lx.build_loss("dice")(outputs[5:].softmax(1), labels[5:])
    expected = 3 * (F.cross_entropy(outputs, labels, ignore_index=255) + 0.5 * dice)
    assert_close(lx.build_loss({"name": "sum", "terms": terms, "scale": "3"})(outputs, labels), expected)

    answers = torch.randint(2, (20, 3)).float()
    dice = lx.build_loss("dice")(outputs.sigmoid(), answers)
    loss = lx.build_loss("sum", terms={"a": "bce_with_logits", "b": "dice"})
    assert_close(loss(outputs, answers), F.binary_cross_entropy_with_logits(outputs, answers) + dice)


def pinball(outputs, targets, quantile=0.5):
    return torch.maximum(quantile * (targets - outputs), (quantile - 1) * (targets - outputs))


def test_functions_take_options_and_weights_if_they_keep_the_samples_apart():
    x, y, w = torch.randn(6, 2), torch.randn(6, 2), torch.rand(6)
    assert_close(lx.build_loss(pinball, quantile=0.9, scale=2)(x, y, w), 2 * (pinball(x, y, 0.9) * w[:, None]).mean())
    assert_close(lx.build_loss(functools.partial(nn.HuberLoss, delta=0.1))(x, y), F.huber_loss(x, y, delta=0.1))
    assert_close(lx.build_loss(F.cross_entropy)(x, (w > 0.5).long()), F.cross_entropy(x, (w > 0.5).long()))
    with pytest.raises(ValueError, match="can't take sample weights"):
        lx.build_loss(F.mse_loss)(x, y, w)


def test_a_registered_loss_is_a_loss_and_a_metric(monkeypatch):
    monkeypatch.setattr(registry._TABLES["loss"], "entries", dict(registry._TABLES["loss"].entries))
    lx.register("loss", "pinball", pinball)
    lx.register("loss", "made", lambda quantile: functools.partial(pinball, quantile=quantile))
    x, y = torch.randn(6), torch.randn(6)
    for build, name in itertools.product((lx.build_loss, lx.build_metric), ("Pinball", "made")):
        assert_close(build(name, quantile=0.2)(x, y), pinball(x, y, 0.2).mean())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cross_entrpy", "Did you mean 'cross_entropy'"),
        ({"name": "ce", "options": {"label_smoothin": 0.1}}, "Did you mean 'label_smoothing'"),
        ({"name": "ce", "ignore_indx": 1}, "Did you mean 'ignore_index'"),
        ({"name": "ce", "label_smoothing": 2}, "label_smoothing: 2 is too large"),
        ({"name": "ce", "weight": "balanced"}, "not a list of numbers"),
        ({"name": "ce", "weight": [1, -1]}, "weight: -1 is too small"),
        ({"name": "bce", "from_logits": "false"}, "from_logits: 'false' is not true or false"),
        ({"name": "mse", "from_logits": True}, "mse has no option 'from_logits'"),
        ({"name": "mse", "reduction": "avg"}, "reduction: unknown value 'avg'"),
        ({"name": "MSELoss", "reduction": "avg"}, "reduction: unknown value 'avg'"),
        ({"name": "mse", "terms": {"a": "mae"}}, "no option 'terms'"),
        ({"name": "sum"}, "loss.terms"),
        ({"name": "sum", "terms": {"a": "msee"}}, "loss.terms.a: unknown name"),
        ({"name": pinball, "quantil": 1}, "Did you mean 'quantile'"),
        ({"name": nn.MSELoss(), "delta": 1}, "no option 'delta'"),
        (object(), "can't be called"),
    ],
)
def test_a_bad_spec_fails_when_it_is_built(spec, message):
    with pytest.raises(ValueError, match=message):
        lx.build_loss(spec)


def test_every_loss_can_be_copied_and_pickled_and_saves_nothing():
    needs_options = ("sum", "adaptive", "linear")
    for name in [name for name in lx.names("loss") if not name.startswith(needs_options)]:
        loss = lx.build_loss(name)
        assert pickle.loads(pickle.dumps(copy.deepcopy(loss))).name == name
        assert not loss.state_dict()
