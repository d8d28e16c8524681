"""Every loss and metric gives the CPU's value on the simulated accelerator, and doesn't wait for it."""

import contextlib
import functools
import inspect
import warnings

import pytest
import torch
import torchmetrics

import lightning_extras as lx
from lightning_extras._utils.nests import tensors_in
from lightning_extras.config import registry
from lightning_extras.metrics.torchmetrics import adapter
from tests.support.accelerator import DEVICE, install, no_waits, on_cpu

pytestmark = pytest.mark.in_child
on_cuda_and_mps = pytest.mark.parametrize("like", ["cuda", "mps"])


def labels(classes, *shape):
    return torch.randint(classes, shape)


# Each name is tried on all of these, and compared on those that it takes on the CPU.
BATCHES = {
    "labels": lambda: (torch.randn(12, 3).softmax(1), torch.randperm(12) % 3),
    "padded labels": lambda: (torch.randn(6, 4, 3).softmax(2), labels(3, 6, 4).index_fill(1, torch.tensor(3), -100)),
    "tokens": lambda: (torch.randn(4, 5, 7), labels(7, 4, 5)),
    "yes or no": lambda: (torch.rand(12), torch.randperm(12) % 2),
    "several labels": lambda: (torch.rand(12, 3), labels(2, 12, 3)),
    "values": lambda: (torch.rand(12) + 0.1, torch.rand(12) + 0.1),
    "rows": lambda: (torch.rand(12, 3).softmax(1), torch.rand(12, 3).softmax(1)),
    "groups": lambda: (labels(3, 24), labels(3, 24)),
    "maps": lambda: (torch.randn(2, 3, 8, 8).softmax(1), labels(3, 2, 8, 8)),
    "images": lambda: (torch.rand(2, 3, 48, 48), torch.rand(2, 3, 48, 48)),
    "grey images": lambda: (torch.rand(2, 1, 16, 16), torch.rand(2, 1, 16, 16)),
    "spectra": lambda: (torch.randn(2, 4, 6, 2), torch.randn(2, 4, 6, 2)),
    "sounds": lambda: (torch.randn(2, 2, 600), torch.randn(2, 2, 600)),
    "sequences": lambda: (torch.randn(3, 8, 4), labels(3, 3, 2) + 1),
}
# torch's own code for these reads lengths or indices on the host.
WAITING = {"ctc", "adaptive_log_softmax_with_loss"}
# These compute with sparse tensors, which the simulated device can't hold. Beside MPS they run on the CPU.
SPARSE = ("mutual_info_score", "rand_score", "completeness_score", "homogeneity_score", "v_measure_score")
# These take something other than outputs and targets, or need a package that the tests lack.
OTHER_INPUTS = {
    *("binary_fairness", "binary_group_stat_rates", "cluster_accuracy", "continuous_ranked_probability_score"),
    *("fleiss_kappa", "permutation_invariant_training", "quality_with_no_reference", "spatial_distortion_index"),
    *("total_variation", "mean_average_precision", "bleu_score", "chrf_score", "squad", "word_error_rate"),
    *("char_error_rate", "match_error_rate", "translation_edit_rate", "edit_distance", "extended_edit_distance"),
    *("word_info_lost", "word_info_preserved"),
}


def distinct_names(kind):
    return list({registry.lookup(kind, name, kind)[1]: name for name in lx.names(kind)}.values())


@functools.cache
def spec_of(name):
    options = {
        **{
            kind: {"num_classes": 3}
            for kind in ("cramers_v", "pearsons_contingency_coefficient", "theils_u", "tschuprows_t")
        },
        "multi_scale_structural_similarity_index_measure": {"betas": (0.5, 0.5)},
        "sum": {"terms": {"a": "mse", "b": "mae"}},
        "adaptive_log_softmax_with_loss": {"in_features": 3, "n_classes": 3, "cutoffs": [1], "div_value": 1.0},
        "linear_cross_entropy_loss": {"in_features": 3, "num_classes": 3},
    }
    needed = {"beta": 2.0, "threshold": 0.5, "p": 3, "data_range": 1.0}
    needed |= dict.fromkeys(["min_recall", "min_precision", "min_specificity", "min_sensitivity"], 0.5)
    if name in lx.names("metric"):
        for key, parameter in inspect.signature(registry.lookup("metric", name, "metric")[1]).parameters.items():
            if key in needed and parameter.default is parameter.empty:
                options.setdefault(name, {})[key] = needed[key]
    return {"name": name, **options.get(name, {})}


def may_wait(name, losses, masked):
    """MPS computes a loss that it has no kernel for on the CPU, and a mean over the batch takes no mask."""
    return name in WAITING or any(loss._needs_cpu or (masked and getattr(loss, "gives_mean", False)) for loss in losses)


def run_loss(name, batches, device, masked):
    torch.manual_seed(0)
    loss, results = lx.build_loss(spec_of(name)), []
    for index, (outputs, targets) in enumerate(batches):
        outputs, targets = outputs.to(device, copy=True).requires_grad_(), targets.to(device)
        mask = torch.arange(len(outputs), device=device) > 0 if masked else None
        with contextlib.nullcontext() if index == 0 or may_wait(name, [loss], masked) else no_waits():
            value = loss(outputs, targets, mask=mask)
            value.backward()
        assert value.device == outputs.device
        results.append((value.detach(), outputs.grad))
    return on_cpu(results)


def run_metric(name, batches, device, masked):
    torch.manual_seed(0)
    metric = lx.build_metric(spec_of(name))
    for index, (outputs, targets) in enumerate(batches):
        outputs, targets = outputs.to(device), targets.to(device)
        mask = torch.arange(len(outputs), device=device) > 0 if masked else None
        with (
            contextlib.nullcontext()
            if index == 0 or may_wait(name, getattr(metric, "terms", ()), masked)
            else no_waits()
        ):
            metric.update(outputs, targets, mask=mask)
    return on_cpu(metric.compute())


def cases_on_the_cpu(name, run, examples):
    """Return the first two kinds of batch that the name has a finite value for: one without a mask, and one with."""
    cases = []
    for batches in examples:
        masked = len(cases) == 1
        with contextlib.suppress(Exception):  # each library refuses a batch in its own way
            expected = run(name, batches, "cpu", masked)
            if all(tensor.isfinite().all() for tensor in tensors_in(expected)):
                cases.append((batches, masked, expected))
        if len(cases) == 2:
            break
    return cases


def compare(kind, run, like):
    """Return the names that took none of the batches on the CPU."""
    warnings.simplefilter("ignore")
    examples = [[make() for _ in range(3)] for make in BATCHES.values()]
    names = [name for name in distinct_names(kind) if not (like == "cuda" and name.endswith(SPARSE))]
    cases = {name: cases_on_the_cpu(name, run, examples) for name in names}
    device, failures = install(like), []
    for name in names:
        for batches, masked, expected in cases[name]:
            try:
                actual = run(name, batches, device, masked)
                torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
            except Exception as error:  # noqa: BLE001  # all are reported together
                failures.append(f"{name} on {tuple(batches[0][0].shape)}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    return [name for name in names if not cases[name]]


@on_cuda_and_mps
def test_every_loss(like):
    assert compare("loss", run_loss, like) == []


@on_cuda_and_mps
def test_every_metric(like):
    assert set(compare("metric", run_metric, like)) - OTHER_INPUTS == set()


@pytest.mark.parametrize("title", ["labels", "padded labels", "yes or no", "several labels", "maps"])
def test_a_confusion_matrix_never_waits_however_long_the_epoch(title):
    device = install()
    adapter._MAX_HELD_BATCHES = 1
    batches = [BATCHES[title]() for _ in range(5)]
    for name in ("iou", "confusion_matrix", "matthews_corr_coef"):
        for masked in (False, True):
            torch.testing.assert_close(*(run_metric(name, batches, where, masked) for where in (device, "cpu")))


@pytest.mark.parametrize("limit", [{"_MAX_HELD_BATCHES": 4}, {"_MAX_HELD_BYTES": 4 * 12 * 12}])
def test_held_batches_are_copies_and_are_released_at_the_limit(limit):
    device = install()
    vars(adapter).update(limit)
    metric, reference = lx.build_metric("auc"), torchmetrics.AUROC("binary")
    outputs, targets = (tensor.to(device) for tensor in BATCHES["yes or no"]())
    waited = []
    for _ in range(10):
        reference.update(*(batch := BATCHES["yes or no"]()))
        outputs.copy_(batch[0]), targets.copy_(batch[1])  # as a CUDA graph reuses its buffers
        DEVICE.waits.clear()
        metric.update(outputs, targets)
        waited.append(bool(DEVICE.waits))
    assert [step for step, wait in enumerate(waited) if wait] == [0, 4, 8]
    torch.testing.assert_close(metric.compute().cpu(), reference.compute())


def test_r2_on_mps_sums_in_float64_and_its_owner_can_be_moved_again():
    device, metric = install("mps"), lx.build_metric("r2")
    targets = 1e4 + torch.randn(64)
    outputs = targets + torch.randn(64) / 2
    metric.update(outputs.to(device), targets.to(device))
    expected = 1 - (outputs - targets).double().square().mean() / targets.double().var(correction=0)
    assert metric.compute().item() == pytest.approx(expected.item(), rel=1e-5)
    metric.reset()
    assert metric.to(device).device == device


def test_class_weights_from_numpy_reach_mps():
    device, weight = install("mps"), torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    outputs, targets = torch.randn(12, 3), torch.arange(12) % 3
    value = lx.build_loss("cross_entropy", weight=weight)(outputs.to(device), targets.to(device))
    torch.testing.assert_close(value.cpu(), torch.nn.functional.cross_entropy(outputs, targets, weight.float()))
