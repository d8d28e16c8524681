"""Every family of metrics against scikit-learn, SciPy or a float64 formula, on seeded random problems.

A problem is drawn as a table with a row for each position. The metric gets it in random batches, in any layout and
float type, with masks and ignored labels. The reference gets the rows that count, in float64.
"""

import random
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from scipy import special, stats
from sklearn import metrics as sk
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import make_trainer

SEEDS = range(12)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SAMPLES, POSITIONS = 12, 6
pytestmark = pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`", "ignore:y_pred contains classes")


@dataclass
class Problem:
    outputs: torch.Tensor
    targets: torch.Tensor
    mask: torch.Tensor | None
    options: dict
    x: np.ndarray  # the rows that count
    y: np.ndarray
    known: np.ndarray  # which of their values count

    def columns(self):
        return [(x[known], y[known]) for x, y, known in zip(self.x.T, self.y.T, self.known.T, strict=True)]


def draw_logits(seed, columns):
    torch.manual_seed(seed)
    scale, offset = [(1, 0), (1, 20), (30, 0), (2500, 0)][seed % 4]
    logits = torch.randn(SAMPLES * POSITIONS, columns)
    has_ties = seed % 5 < 2
    return ((logits.round() if has_ties else logits) * scale + offset).to(DTYPES[seed % 3])


def arrange(seed, outputs, targets, known, ignored):
    """Hide what is not `known` by a mask or by the label `ignored`, and give the table one of three layouts."""
    rows = known.reshape(len(known), -1).any(1)
    table = outputs[rows].double().numpy(), targets[rows].double().numpy(), known[rows].numpy()
    mask, options = None, {}
    if ignored is None:
        mask = known
        outputs = outputs.where(known.reshape(len(known), -1), torch.nan)
    else:
        targets, options = targets.where(known, ignored), {"ignore_index": ignored}

    def lay_out(values):
        if values is None or layout == "rows":
            return values
        values = values.unflatten(0, (SAMPLES, POSITIONS) if layout == "sequences" else (SAMPLES, 2, POSITIONS // 2))
        return values.movedim(-1, 1) if layout == "maps" and values.ndim == 4 else values

    layout = random.Random(seed).choice(["rows", "sequences", "maps"])
    options["class_dim"] = 1 if layout == "maps" else -1
    return Problem(lay_out(outputs), lay_out(targets), lay_out(mask), options, *table)


def multiclass(seed, classes=4):
    logits, labels = draw_logits(seed, classes), torch.randint(classes - seed % 2, (SAMPLES * POSITIONS,))
    ignored = [None, -100, 255, None, 0, 255][seed // 2 % 6]
    return arrange(seed, logits, labels, (torch.rand(len(labels)) > 0.2) & (labels != ignored), ignored)


def multilabel(seed, columns=3):
    logits = draw_logits(seed, columns)
    known = torch.rand(logits.shape) > 0.2 * (seed > 1)
    return arrange(seed, logits, torch.randint(2, logits.shape), known, [None, -1, 255][seed // 3 % 3])


def values(seed, *, whole_rows):
    torch.manual_seed(seed)
    targets = torch.randn(SAMPLES * POSITIONS, 3) * torch.tensor([1, 5, 2]) + torch.tensor([0, 50, 2])
    outputs = (targets + torch.randn(targets.shape) / 2).to(DTYPES[seed % 3])
    known = torch.rand(len(targets), 1 if whole_rows else 3).expand(targets.shape) > 0.2
    return arrange(seed, outputs, targets.round() if seed % 5 == 0 else targets, known, [None, -999][seed % 2])


def check(problem, cases, from_logits=True, **shared):
    """Compare each `(spec, expected value)`, fed in random batches."""
    cuts = sorted((1 + torch.randperm(len(problem.outputs) - 1)[:2]).tolist())
    batches = [item.tensor_split(cuts) for item in (problem.outputs, problem.targets)]
    masks = [None] * 3 if problem.mask is None else problem.mask.tensor_split(cuts)
    for spec, expected in cases:
        metrics = lx.MetricsContainer(spec, from_logits=from_logits, **problem.options, **shared)
        for outputs, targets, mask in zip(*batches, masks, strict=True):
            metrics.update(outputs, targets, mask=mask)
        ours = [value.item() for value in metrics.compute().values()]
        np.testing.assert_allclose(ours, np.ravel(expected), rtol=2e-5, atol=2e-6, err_msg=str(spec))


def named(name, **options):
    return {"name": name, **options}


def log_odds(logits):
    """Return what orders the samples for each class as its probability does, without rounding to 0 or 1."""
    others = [special.logsumexp(np.delete(logits, index, 1), 1) for index in range(logits.shape[1])]
    return (logits - np.stack(others, 1)).round(12).astype(np.float32)


@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_of_one_class_among_several(seed):
    problem = multiclass(seed)
    logits, truth = problem.x, problem.y.astype(int)
    answers, logs = logits.argmax(1), special.log_softmax(logits, 1)
    classes = sorted({*truth, *answers} - {problem.options.get("ignore_index")})
    precision, recall, f1, support = sk.precision_recall_fscore_support(
        truth, answers, labels=classes, average=None, zero_division=0
    )
    top_two = (np.argsort(-logits, kind="stable")[:, :2] == truth[:, None]).any(1).mean()
    entropy = -logs[np.arange(len(truth)), truth].mean()
    pairs = [(truth == index, log_odds(logits)[:, index]) for index in np.unique(truth)]
    cases = [
        ("auc", np.mean([sk.roc_auc_score(*pair) for pair in pairs])),
        ("average_precision", np.mean([sk.average_precision_score(*pair) for pair in pairs])),
        ("accuracy", (answers == truth).mean()),
        (named("top_k_accuracy", k=1), (answers == truth).mean()),
        (named("top_k_accuracy", k=2), top_two),
        ("balanced_accuracy", sk.balanced_accuracy_score(truth, answers)),
        (named("precision", average="macro"), precision.mean()),
        (named("recall", average="macro"), recall.mean()),
        (named("f1", average="weighted"), np.average(f1, weights=support)),
        ("multiclass_f1_score", f1.mean()),
        ("iou", sk.jaccard_score(truth, answers, labels=classes, average="macro")),
        ("matthews_corr_coef", sk.matthews_corrcoef(truth, answers)),
        ("cohen_kappa", sk.cohen_kappa_score(truth, answers)),
        ("cross_entropy", entropy),
        ("kl_divergence", entropy),
    ]
    if entropy < 10:
        cases.append(("perplexity", np.exp(entropy)))
    check(problem, cases)


@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_of_yes_or_no(seed):
    problem = multilabel(seed, columns=1)
    ((logits, truth),) = problem.columns()
    answers = logits > 0
    cases = [
        ("accuracy", (answers == truth).mean()),
        (named("accuracy", threshold=0.9), ((special.expit(logits) > 0.9) == truth).mean()),
        ("balanced_accuracy", sk.balanced_accuracy_score(truth, answers)),
        ("f1", sk.f1_score(truth, answers)),
        ("specificity", sk.recall_score(truth, answers, pos_label=0)),
        ("iou", sk.jaccard_score(truth, answers)),
        ("auc", sk.roc_auc_score(truth, logits)),
        (named("auc", max_fpr=0.3), sk.roc_auc_score(truth, logits, max_fpr=0.3)),
        ("average_precision", sk.average_precision_score(truth, logits)),
        ("bce", np.logaddexp(0, logits * (1 - 2 * truth)).mean()),
    ]
    check(problem, cases)


@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_of_several_labels_some_of_which_are_missing(seed):
    problem = multilabel(seed)
    columns, logits, truth = problem.columns(), problem.x[problem.known], problem.y[problem.known]
    areas = [sk.roc_auc_score(y, x) for x, y in columns]
    right = (problem.x > 0) == problem.y
    cases = [
        ("binary_accuracy", right[problem.known].mean()),
        ("hamming_distance", 1 - right[problem.known].mean()),
        ("exact_match", (right | ~problem.known).all(1).mean()),
        (named("f1", average=None), [sk.f1_score(y, x > 0) for x, y in columns]),
        (named("f1", average="micro"), sk.f1_score(truth, logits > 0)),
        ("iou", np.mean([sk.jaccard_score(y, x > 0) for x, y in columns])),
        ("auc", np.mean(areas)),
        (named("auc", average=None), areas),
        (named("auc", average="weighted"), np.average(areas, weights=[y.sum() for _, y in columns])),
        (named("auc", average="micro"), sk.roc_auc_score(truth, logits)),
        ("average_precision", np.mean([sk.average_precision_score(y, x) for x, y in columns])),
    ]
    check(problem, cases)
    ranking = "multilabel_ranking_average_precision"
    if problem.known.all():
        check(problem, [(ranking, sk.label_ranking_average_precision_score(problem.y, problem.x))])
    else:
        with pytest.raises(ValueError, match="whole rows of labels, but not single ones"):
            check(problem, [(ranking, None)])


@pytest.mark.parametrize("seed", SEEDS[:6])
@pytest.mark.parametrize("whole_rows", [True, False])
def test_metrics_of_values_in_several_columns(seed, whole_rows):
    problem = values(seed, whole_rows=whole_rows)
    columns, x, y = problem.columns(), problem.x[problem.known], problem.y[problem.known]
    scores = [sk.r2_score(y, x) for x, y in columns]
    cases = [
        ("mae", sk.mean_absolute_error(y, x)),
        ("rmse", sk.root_mean_squared_error(y, x)),
        (named("quantile", quantile=0.9), sk.mean_pinball_loss(y, x, alpha=0.9)),
        ("weighted_mean_absolute_percentage_error", np.abs(x - y).sum() / np.abs(y).sum()),
        (named("psnr", data_range=100), 10 * np.log10(100**2 / np.mean((x - y) ** 2))),
        ("r2", np.mean(scores)),
        (named("r2", multioutput="raw_values"), scores),
        ("pearson_correlation", [stats.pearsonr(*column).statistic for column in columns]),
    ]
    check(problem, cases, from_logits=False)
    for case in [
        ("explained_variance", np.mean([sk.explained_variance_score(y, x) for x, y in columns])),
        ("spearman_corr_coef", [stats.spearmanr(*column).statistic for column in columns]),
        ("kendall_rank_corr_coef", [stats.kendalltau(*column).statistic for column in columns]),
    ]:
        if whole_rows:
            check(problem, [case], from_logits=False)
        else:
            with pytest.raises(ValueError, match="whole rows but not single values"):
                check(problem, [case], from_logits=False)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_fifty_thousand_classes(dtype):
    logits, labels = (4 * torch.randn(6, 50_000)).to(dtype), torch.randint(50_000, (6,))
    labels[:2] = logits[:2].argmax(1)
    x, y = logits.double().numpy(), labels.numpy()
    logs, answers = special.log_softmax(x, 1), x.argmax(1)
    perplexity = np.exp(-logs[np.arange(6), y].mean())
    problem = Problem(logits, labels, None, {}, x, y, None)
    cases = [
        ("accuracy", 1 / 3),
        ("balanced_accuracy", 1 / 3),
        (named("top_k_accuracy", k=20_000), (stats.rankdata(-x, "ordinal", axis=1)[np.arange(6), y] <= 20_000).mean()),
        (named("f1", average="macro"), sk.f1_score(y, answers, average="macro")),
        ("iou", sk.jaccard_score(y, answers, average="macro")),
        ("perplexity", perplexity),
        ("auc", np.mean([sk.roc_auc_score(y == label, logs[:, label]) for label in y])),
    ]
    check(problem, cases)
    for name in ("cohen_kappa", "multiclass_recall"):
        with pytest.raises(ValueError, match="50,000 classes, which takes 20 GB"):
            check(problem, [(name, None)])

    probabilities, rows = logits.float().softmax(1), (4 * torch.randn(6, 50_000)).softmax(1)
    divergence = special.rel_entr(rows.double().numpy(), np.exp(logs)).sum(1).mean()
    check(Problem(logits, rows, None, {}, x, y, None), [("kl_divergence", divergence)])
    check(Problem(probabilities, rows, None, {}, x, y, None), [("kl_divergence", divergence)], from_logits=False)
    check(Problem(probabilities, labels, None, {}, x, y, None), [("perplexity", perplexity)], from_logits=False)


def structural_similarity(x, y):
    """The formula of Wang and others, with torchmetrics' reflected border."""
    taps = torch.exp(-((torch.arange(11.0, dtype=torch.float64) - 5) ** 2) / 4.5)
    window = torch.outer(taps, taps)[None, None] / taps.sum() ** 2
    a, b, aa, bb, ab = (F.conv2d(F.pad(z, [5] * 4, "reflect"), window) for z in (x, y, x * x, y * y, x * y))
    return (
        (2 * a * b + 1e-4) * (2 * (ab - a * b) + 9e-4) / (a * a + b * b + 1e-4) / (aa + bb - a * a - b * b + 9e-4)
    ).mean()


def hits(outputs, targets):
    return (outputs.argmax(-1) == targets).sum() / len(targets)


class Passing(lx.MetricsMixin, L.LightningModule):
    """Its batches are its outputs and targets, which every 16-bit type holds exactly."""

    def __init__(self):
        super().__init__()
        self.own = torchmetrics.MeanSquaredError()  # an attribute, which the Trainer converts to 16 bits
        metrics = {
            "kind": ["accuracy", "perplexity", "auc", "iou", hits],
            "value": ["r2", self.own, "pearson_correlation"],
            "image": ["psnr", "ssim"],
        }
        self.set_metrics(metrics, from_logits={"kind": True})

    def validation_step(self, batch, batch_idx):
        names = ("kind", "value", "image")
        self.update_metrics(dict(zip(names, batch[:3], strict=True)), dict(zip(names, batch[3:], strict=True)))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed"])
def test_a_trainers_precision_changes_no_metric(precision):
    def exact(values):
        return values.bfloat16().half().bfloat16().float()

    logits, labels = exact(3 * torch.randn(140, 5)), torch.randint(5, (140,))
    value, image = exact(100 + 30 * torch.randn(140)), exact(torch.rand(140, 1, 12, 12))
    guess, copy = exact(value + 30 * torch.randn(140)), exact(image + torch.randn(image.shape) / 10)
    data = DataLoader(TensorDataset(logits, guess, copy, labels, value, image), 7)
    (logged,) = make_trainer(precision=precision).validate(Passing(), data, verbose=False)

    logits, guess, copy, value, image = (item.double() for item in (logits, guess, copy, value, image))
    expected = {
        "kind_accuracy": sk.accuracy_score(labels, logits.argmax(1)),
        "kind_perplexity": F.cross_entropy(logits, labels).exp(),
        "kind_auc": sk.roc_auc_score(labels, logits.softmax(1), multi_class="ovr"),
        "kind_iou": sk.jaccard_score(labels, logits.argmax(1), average="macro"),
        "kind_hits": sk.accuracy_score(labels, logits.argmax(1)),
        "value_r2": sk.r2_score(value, guess),
        "value_mean_squared_error": sk.mean_squared_error(value, guess),
        "value_pearson_correlation": stats.pearsonr(value, guess).statistic,
        "image_psnr": -10 * (copy - image).square().mean().log10(),
        "image_ssim": structural_similarity(copy, image),
    }
    assert logged == pytest.approx({f"val_{name}": float(value) for name, value in expected.items()}, rel=1e-5)
