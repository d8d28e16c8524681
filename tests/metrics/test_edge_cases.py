"""Ties, empty classes, options without an effect, and states that an older release saved."""

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_extras as lx

CPU = torch.device("cpu")


def test_equal_scores_rank_in_the_order_of_their_classes():
    assert lx.build_metric("top_k_accuracy", k=2)(torch.zeros(10, 10), torch.arange(10)) == pytest.approx(0.2)
    assert lx.build_metric("auc", from_logits=True)(torch.randn(5).expand(37, 5), torch.arange(37) % 5) == 0.5
    metric = lx.build_metric("multiclass_accuracy", top_k=2, from_logits=True)
    assert metric(torch.tensor([[0, 1e4, 2e3, 4e3]] * 2), torch.tensor([3, 1])) == 1


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e4])
def test_auc_of_an_object_depends_only_on_the_order_of_the_logits(scale):
    logits, labels = scale * (torch.randn(60) + 20), torch.arange(60) % 2
    metric = lx.build_metric(torchmetrics.AUROC("binary"), from_logits=True)
    assert metric(logits, labels).item() == pytest.approx(sk.roc_auc_score(labels, logits))


def test_an_auc_goes_on_from_saved_scores_and_from_the_probabilities_of_an_older_checkpoint():
    logits, labels = 3 * torch.randn(60), torch.arange(60) % 2
    for is_old in (False, True):
        saved, metric = lx.build_metric("auc", from_logits=not is_old), lx.build_metric("auc", from_logits=True)
        saved.update(logits[:30].sigmoid() if is_old else logits[:30], labels[:30])
        state = saved.running_state()
        if is_old:
            del state["found"]["keeps_order"]
        metric.load_running_state(state, CPU)
        metric.update(logits[30:], labels[30:])
        assert metric.compute().item() == pytest.approx(sk.roc_auc_score(labels, logits))
        metric.reset()
        assert metric(logits + 99, labels).item() == pytest.approx(sk.roc_auc_score(labels, logits))


def test_a_column_without_a_value_is_nan_and_left_out_of_an_average():
    scores, labels, known = torch.rand(20, 2), (torch.arange(20) % 2)[:, None].expand(20, 2), torch.ones(20, 2)
    known[:, 1] = 0
    for name in ("auc", "average_precision", "f1"):
        first = lx.build_metric(name)(scores[:, 0], labels[:, 0])
        for average, expected in [("macro", first), ("weighted", first), (None, torch.tensor([first, torch.nan]))]:
            ours = lx.build_metric(name, average=average)(scores, labels, mask=known)
            assert_close(ours, expected, equal_nan=True)
    assert_close(lx.build_metric("r2")(scores, labels, mask=known), lx.build_metric("r2")(scores[:, 0], labels[:, 0]))
    assert lx.build_metric("auc")(scores[:, 0], torch.ones(20)).isnan()


@pytest.mark.parametrize("name", ["auroc", "iou", "specificity", "recall"])
def test_average_none_gives_a_value_for_each_class(name):
    scores, labels = torch.randn(30, 3).softmax(1), torch.arange(30) % 3
    expected = lx.build_metric(name, average="none")(scores, labels)
    assert expected.shape == (3,)
    for spec in ({"name": name, "average": None}, lx.MetricSpec(name, {"average": None})):
        assert_close(lx.build_metric(spec)(scores, labels), expected)
    assert_close(lx.build_metric({"name": name, "average": "macro"}, average=None)(scores, labels), expected)


def test_average_none_reaches_a_function_and_warns_where_there_is_no_average():
    def own(outputs, targets, average="macro"):
        return torch.tensor(float(average is None))

    assert lx.build_metric(own, average=None)(torch.ones(2), torch.ones(2)) == 1
    with pytest.warns(UserWarning, match="accuracy has no option 'average'"):
        lx.build_metric("accuracy", average=None)


@pytest.mark.parametrize("name", ["accuracy", "binary_accuracy", "f1", "auc"])
def test_a_target_that_is_nan_in_a_later_batch_raises_unless_it_is_masked(name):
    metric, scores, targets = lx.build_metric(name), torch.tensor([0.2, 0.9, 0.7]), torch.tensor([0, 1, torch.nan])
    metric.update(scores, targets, mask=~targets.isnan())
    assert metric.compute() == 1
    with pytest.raises(ValueError, match="some targets are NaN"):
        metric.update(scores, targets)


@pytest.mark.parametrize("name", ["psnr", "ssim", "focal"])
def test_logits_and_their_probabilities_have_the_same_value(name):
    logits, targets = torch.randn(2, 1, 12, 12), torch.rand(2, 1, 12, 12)
    expected = lx.build_metric(name)(logits.sigmoid(), targets)
    assert_close(lx.build_metric(name, from_logits=True)(logits, targets), expected)


@pytest.mark.parametrize("name", ["psnr", "ssim"])
def test_images_may_be_bytes(name):
    x, y = torch.randint(256, (2, 2, 1, 12, 12), dtype=torch.uint8)
    assert_close(lx.build_metric(name, data_range=255)(x, y), lx.build_metric(name)(x / 255, y / 255))


@pytest.mark.parametrize(
    ("spec", "columns", "words"),
    [
        ({"name": "auc", "max_fpr": 0.1}, 3, "max_fpr=0.1 has no effect"),
        ({"name": "iou", "average": "macro"}, 1, "average='macro' has no effect"),
        ({"name": "accuracy", "threshold": 0.9}, 3, "threshold is 0.9, but has no effect"),
    ],
)
def test_an_option_without_an_effect_warns_once(spec, columns, words):
    metric = lx.build_metric(spec)
    with pytest.warns(UserWarning, match=words) as caught:
        for _ in range(2):
            metric.update(torch.rand(6, 3).softmax(1)[:, :columns], torch.arange(6) % 2)
    assert len(caught) == 1


def test_a_last_batch_with_one_class_keeps_the_task():
    """In-batch negatives give scores of shape (N, N), and so (1, 1) for a last pair."""
    loss, accuracy = lx.build_loss("cross_entropy"), lx.build_metric("accuracy", from_logits=True)
    for scores, labels in ((5 * torch.eye(4), torch.arange(4)), (torch.tensor([[5.0]]), torch.tensor([0]))):
        assert_close(loss(scores, labels), F.cross_entropy(scores, labels))
        accuracy.update(scores, labels)
    assert accuracy.compute() == 1


@pytest.mark.in_child
def test_the_deterministic_mode_makes_no_table_of_positions_and_pairs_of_classes():
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **(options or {}))
            sizes.append(result.nbytes if isinstance(result, torch.Tensor) else 0)
            return result

    torch.use_deterministic_algorithms(True)
    sizes, logits, labels = [], torch.randn(512, 100), torch.arange(512) % 100
    for spec in ("cohen_kappa", "matthews_corr_coef", torchmetrics.CohenKappa("multiclass", num_classes=100)):
        metric = lx.build_metric(spec, from_logits=True)
        with Largest():
            metric.update(logits, labels)
    assert metric.compute().item() == pytest.approx(sk.cohen_kappa_score(labels, logits.argmax(1)), abs=1e-6)
    assert max(sizes) < 2**20 and torch.are_deterministic_algorithms_enabled()


def test_exact_match_is_the_share_of_whole_sequences():
    labels = torch.tensor([[1, 2, 0], [1, 2, -100], [0, 0, 0], [-100] * 3])
    scores = F.one_hot(torch.tensor([[1, 2, 0], [1, 2, 3], [0, 0, 1], [0, 0, 0]]), 5).float()
    assert lx.build_metric("exact_match")(scores, labels) == pytest.approx(2 / 3)


def test_the_columns_of_maps_are_their_channels():
    truth = torch.randn(4, 2, 3, 5) + torch.arange(5)
    guess = truth + torch.randn(truth.shape)
    expected = sk.r2_score(truth[:, 0].ravel(), guess[:, 0].ravel())
    assert lx.build_metric("r2")(guess[:, :1], truth[:, :1]).item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="class_dim"):
        lx.build_metric("r2")(guess, truth)


def test_masked_samples_leave_images_and_maps():
    x, y, keep = torch.rand(3, 2, 12, 12), torch.rand(3, 2, 12, 12), torch.tensor([True, False, True])
    pixels = keep[:, None, None].expand(3, 12, 12)
    for name, targets in [("ssim", y), ("generalized_dice_score", y.argmax(1))]:
        assert_close(lx.build_metric(name)(x, targets, mask=pixels), lx.build_metric(name)(x[keep], targets[keep]))
    assert_close(lx.build_metric("psnr", data_range=[0, 255])(255 * x, 255 * y), -10 * F.mse_loss(x, y).log10())


@pytest.mark.parametrize(
    ("spec", "outputs", "targets", "mask", "words"),
    [
        ("psnr", torch.ones(2, 4), torch.full((2, 4), 255.0), None, "data_range"),
        ({"name": "psnr", "data_range": 0}, None, None, None, "data_range: 0 is too small"),
        ("ssim", torch.ones(2, 1, 12, 12), -torch.ones(2, 1, 12, 12), None, "data_range"),
        ("signal_noise_ratio", torch.ones(2, 4), torch.ones(2, 4), torch.eye(2, 4), "Mask whole samples"),
        ("multilabel_accuracy", torch.ones(4, 1), torch.ones(4, 1), None, "binary form"),
        ("balanced_accuracy", torch.ones(4, 3), torch.ones(4, 3), None, "multi-label"),
        ("accuracy", torch.ones(2), torch.tensor([1, torch.nan]), None, "targets are NaN"),
        ("accuracy", torch.ones(2, 300), torch.ones(2).bfloat16(), None, "Give them as integers"),
        ({"name": "specificity", "multidim_average": "samplewise"}, torch.ones(2), torch.ones(2), None, "'global'"),
    ],
)
def test_what_would_be_wrong_raises(spec, outputs, targets, mask, words):
    with pytest.raises(ValueError, match=words):
        lx.build_metric(spec).update(outputs, targets, mask=mask)
