"""Metrics against scikit-learn, and the inputs that could make them silently wrong."""

import functools
import itertools
import pickle

import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch.nn import functional as F
from torch.testing import assert_close
from torchmetrics import classification, segmentation, text

import lightning_extras as lx


def feed(spec, *columns, sizes=(1, 17, 21, 1), **options):
    metric = lx.build_metric(spec, **options)
    assert isinstance(metric, torchmetrics.Metric)
    for batch in zip(*(column.split(sizes) for column in columns), strict=True):
        metric.update(*batch)
    return metric.compute()


def agree(ours, theirs):
    assert_close(ours, torch.as_tensor(theirs, dtype=torch.float32), rtol=1e-5, atol=1e-6)


def problem(task):
    """Return logits, targets, and the answers and truth as scikit-learn takes them."""
    if task == "multilabel":
        logits, truth = torch.randn(40, 3), torch.randint(2, (40, 3))
        truth[0] = 1
        return logits, truth, logits > 0, truth
    if task == "binary":
        logits, truth = torch.randn(40, 1), torch.randint(2, (40,))
        return logits, truth, (logits[:, 0] > 0).long(), truth
    classes = 2 if task == "two" else 5
    logits, truth = torch.randn(40, classes), torch.randint(classes, (40,))
    if task == "absent":  # one class is never true nor predicted, and another never predicted
        logits[:, 3:], truth = -9, truth.clamp(max=3)
    return logits, F.one_hot(truth, classes) if task == "one_hot" else truth, logits.argmax(1), truth


AVERAGED = itertools.product(
    ["binary", "two", "labels", "one_hot", "absent", "multilabel"], ["micro", "macro", "weighted"]
)


@pytest.mark.parametrize("name", ["precision", "recall", "f1_score"])
@pytest.mark.parametrize(("task", "average"), [("binary", None), ("two", None), ("labels", "none"), *AVERAGED])
def test_precision_recall_and_f1_are_scikit_learns(name, task, average):
    (logits, targets, answers, truth), weights = problem(task), torch.rand(40)
    theirs = functools.partial(
        getattr(sk, name if name == "f1_score" else f"{name}_score"),
        average={None: "binary", "none": None}.get(average, average),
        zero_division=0,
    )
    agree(feed(name, logits, targets, average=average, from_logits=True), theirs(truth, answers))
    ours = feed(name, logits, targets, weights, average=average, from_logits=True)
    agree(ours, theirs(truth, answers, sample_weight=weights))


@pytest.mark.parametrize("task", ["labels", "multilabel"])
def test_confusion_counts_are_scikit_learns(task):
    (logits, targets, answers, truth), weights = problem(task), torch.rand(40)
    cells = sk.multilabel_confusion_matrix(truth, answers, sample_weight=weights).reshape(-1, 4).T
    for name, cell in zip(
        ["true_negatives", "false_positives", "false_negatives", "true_positives"], cells, strict=True
    ):
        agree(feed(name, logits, targets, weights, average="none", from_logits=True), cell)
        agree(feed(name, logits, targets, weights, average="micro", from_logits=True), cell.sum())


@pytest.mark.parametrize("task", ["labels", "multilabel"])
@pytest.mark.parametrize("name", ["precision", "f1", "true_positives"])
def test_above_two_classes_an_average_is_required(name, task):
    with pytest.raises(ValueError, match="needs an average"):
        feed(name, *problem(task)[:2], from_logits=True)


@pytest.mark.parametrize("task", ["binary", "two", "labels", "one_hot", "multilabel"])
def test_auc_is_scikit_learns_though_batches_lack_classes(task):
    logits, targets, _, truth = problem(task)
    logits[0] = torch.rand(logits.shape[1])  # a batch of logits that look like probabilities
    chances = {"binary": logits[:, 0], "two": logits.softmax(1)[:, -1], "multilabel": logits}.get(
        task, logits.softmax(1)
    )
    agree(feed("auc", logits, targets, from_logits=True), sk.roc_auc_score(truth, chances, multi_class="ovr"))


@pytest.mark.parametrize(
    ("outputs", "targets"), [((40,), (40,)), ((40, 1), (40,)), ((40,), (40, 1)), ((40, 3), (40, 3))]
)
def test_r2_is_scikit_learns_far_from_zero(outputs, targets):
    truth = torch.randn(targets) + 3000
    guess = truth.reshape(outputs) + torch.randn(outputs) / 2
    agree(feed("r2_score", guess, truth), sk.r2_score(truth.double(), guess.double()))


@pytest.mark.parametrize("multioutput", ["raw_values", "uniform_average", "variance_weighted"])
def test_r2_is_scikit_learns_for_tiny_and_constant_targets(multioutput):
    truth = torch.randn(40, 4) * torch.tensor([1e-4, 1e-3, 0, 0]) + torch.tensor([0, 0, 0.5, 0.25])
    guess = truth + torch.randn(40, 4) * torch.tensor([1e-4, 1e-4, 1e-4, 0])
    theirs = sk.r2_score(truth.double(), guess.double(), multioutput=multioutput)
    agree(feed("r2", guess, truth, multioutput=multioutput), theirs)
    x, y = 1e4 * guess[:, 0], 1e4 * truth[:, 0]
    assert_close(feed("r2", x, y, adjusted=3), torchmetrics.R2Score(adjusted=3)(x, y))


def test_no_name_builds_a_metric_that_downloads_a_network():
    assert not [name for name in lx.names("metric") if any(word in name for word in ("bert", "info_lm", "inception"))]


def test_other_names_classes_and_objects_are_torchmetrics():
    logits, labels, answers, _ = problem("labels")
    agree(feed("CohenKappa", logits, labels), sk.cohen_kappa_score(labels, answers))
    agree(feed("mean_iou", logits, labels), sk.jaccard_score(labels, answers, average="macro"))
    agree(feed(classification.MulticlassAccuracy, logits, labels), sk.balanced_accuracy_score(labels, answers))
    agree(
        feed(classification.MulticlassAccuracy(5, average="micro"), answers, labels), sk.accuracy_score(labels, answers)
    )
    agree(feed("torchmetrics.classification.MatthewsCorrCoef", logits, labels), sk.matthews_corrcoef(labels, answers))
    x, y = torch.randn(2, 40)
    agree(feed("pearson_correlation", x[:, None], y, sizes=(2, 38)), torch.corrcoef(torch.stack([x, y]))[0, 1])


def test_accuracy_is_the_share_of_right_samples_not_a_mean_over_classes():
    always_first, labels = torch.tensor([[1.0, 0.0]] * 40), (torch.arange(40) < 4).long()
    agree(feed("accuracy", always_first, labels), 0.9)
    agree(feed("accuracy", torch.zeros(40, dtype=torch.long), 3 * labels), 0.9)


@pytest.mark.parametrize("spec", ["accuracy", "precision", classification.BinaryAccuracy(), "specificity"])
def test_logits_in_the_unit_interval_stay_logits(spec):
    metric = lx.build_metric(spec, from_logits=True)
    metric.update(torch.tensor([0.3, 0.4]), torch.tensor([1, 1]))
    metric.update(torch.tensor([-2.0, 3.0]), torch.tensor([0, 1]))
    assert metric.compute() == 1


@pytest.mark.parametrize("name", ["accuracy", "recall", "auc", "bce", "ce"])
def test_logits_given_as_probabilities_raise(name):
    with pytest.raises(ValueError, match="set from_logits to true"):
        lx.build_metric(name).update(torch.tensor([-2.0, 3.0]), torch.tensor([0, 1]))


def test_multi_label_targets_are_never_taken_for_one_hot_rows():
    logits, truth, answers, _ = problem("multilabel")
    with pytest.raises(ValueError, match="binary_accuracy"):
        feed("accuracy", logits, truth)
    agree(feed("binary_accuracy", logits, truth, from_logits=True), (answers == truth).float().mean())
    truth[0] = torch.tensor([0, 1, 0])  # the first batch gives no hint
    for spec in ("accuracy", {"name": "recall", "average": "micro"}, "auc"):
        with pytest.raises(ValueError, match="multi-label"):
            feed(spec, logits, truth, from_logits=True)
    ours = feed("recall", logits, truth, average="micro", from_logits=True, multilabel=True)
    agree(ours, sk.recall_score(truth, answers, average="micro"))


def hits(outputs, targets):
    return (outputs.argmax(1) == targets).float().mean()


OVER_MAPS = [
    "accuracy",
    {"name": "top_k_accuracy", "k": 2},
    {"name": "f1", "average": "macro"},
    "auc",
    "iou",
    "ce",
    "dice",
]


@pytest.mark.parametrize(("spec", "dim"), [*itertools.product(OVER_MAPS, [1, -1]), (hits, 1)])
def test_maps_and_sequences_equal_their_kept_positions(spec, dim):
    rows, labels = torch.randn(40, 6, 7, 4), torch.randint(4, (40, 6, 7))
    labels[torch.rand(40, 6, 7) < 0.3] = labels[-1] = 255
    kept, options = labels != 255, {"from_logits": True}
    expected = lx.build_metric(spec, **options)(rows[kept], labels[kept])
    assert_close(feed(spec, rows.movedim(-1, dim), labels, ignore_index=255, **options), expected)


def test_binary_maps_need_a_class_axis_or_to_be_called_so():
    chances, truth = torch.rand(40, 1, 5, 6), torch.randint(2, (40, 5, 6))
    f1, iou = (score(truth.ravel(), chances.ravel() > 0.5) for score in (sk.f1_score, sk.jaccard_score))
    for targets in (truth, truth[:, None]):
        agree(feed("f1", chances, targets, multilabel=True), f1)
        agree(feed("iou", chances, targets), iou)
    agree(feed("f1", chances[:, 0], truth, multilabel=True, average="micro"), f1)
    agree(feed("iou", chances[:, 0], truth, task="binary"), iou)
    for name in ("accuracy", "f1", "iou"):
        with pytest.raises(ValueError, match="a class axis of size 1"):
            feed(name, chances[:, 0], truth)


def test_segmentation_metrics_get_answers_and_an_ignored_class_leaves_the_average():
    logits, labels = torch.randn(40, 3, 5, 6), torch.randint(3, (40, 5, 6))
    answers = logits.argmax(1)
    theirs = segmentation.DiceScore(3, input_format="index", average="macro")(answers, labels)
    assert_close(feed("dice_score", logits, labels, average="macro"), theirs)
    theirs = classification.MulticlassJaccardIndex(3, ignore_index=0)(answers, labels)
    assert_close(feed("iou", logits, labels, ignore_index=0), theirs)


def test_perplexity_skips_padding():
    logits, labels = torch.randn(40, 6, 9), torch.randint(9, (40, 6))
    labels[:, 4:] = -100
    expected = F.cross_entropy(logits.mT, labels).exp()
    assert_close(feed("perplexity", logits, labels, ignore_index=-100), expected)
    assert_close(feed(text.Perplexity(ignore_index=-100), logits, labels), expected)


@pytest.mark.parametrize("name", ["accuracy", "mae", "precision", "auc"])
def test_a_metric_of_nothing_is_not_a_number(name):
    metrics = lx.MetricsContainer(name)
    metrics.update(torch.rand(4), torch.ones(4), mask=torch.zeros(4))
    assert metrics.compute()[name].isnan()


@pytest.mark.parametrize("name", ["rmse", "auc", "recall"])
def test_calling_gives_the_batchs_value_and_adds_to_the_epochs(name):
    chances, truth = torch.rand(40), torch.arange(40) % 2
    metric = lx.build_metric(name)
    metric(chances[:10], truth[:10])
    metric = pickle.loads(pickle.dumps(metric))
    assert_close(metric(chances[10:], truth[10:]), feed(name, chances[10:], truth[10:], sizes=30))
    assert_close(metric.compute(), feed(name, chances, truth))


def test_sums_keep_their_precision_in_a_long_half_precision_epoch():
    metric = lx.build_metric("mae")
    metric.update(torch.full((2**20,), 1024.0, dtype=torch.float16), torch.zeros(2**20))
    for _ in range(1000):
        metric.update(torch.ones(1, dtype=torch.float16), torch.zeros(1))
    assert metric.total == 2**30 + 1000


def test_torchmetrics_refuse_weights():
    with pytest.raises(ValueError, match="takes no sample weights"):
        lx.build_metric("r2").update(torch.rand(4), torch.rand(4), torch.rand(4))
    with pytest.raises(ValueError, match="takes no sample weights"):
        lx.MetricsContainer(weighted_metrics=["auc"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("acuracy", "Did you mean 'accuracy'"),
        ({"name": "f1", "averag": "macro"}, "Did you mean 'average'"),
        ({"name": "f1", "average": "mean"}, "average: unknown value 'mean'"),
        ({"name": "auc", "max_fp": 0.1}, "Did you mean 'max_fpr'"),
        ({"name": "auc", "task": "ternary"}, "ternary"),
        ({"name": "r2", "multioutput": "all"}, "multioutput"),
        ({"name": "top_k_accuracy", "k": 0}, "k: 0 is too small"),
        ({"name": "mae", "reduction": "sum"}, "no reduction"),
        ({"name": "mae", "k": 1}, "no option 'k'"),
        ("minkowski_distance", "'p'"),
    ],
)
def test_a_bad_spec_fails_when_it_is_built(spec, message):
    with pytest.raises(ValueError, match=message):
        lx.build_metric(spec)
