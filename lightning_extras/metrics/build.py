"""Metrics by name."""

import functools
import inspect
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, audio, classification, clustering, image, nominal, regression, segmentation, text
from torchmetrics.detection.mean_ap import MeanAveragePrecision

from lightning_extras._utils.devices import float32_by_default
from lightning_extras._utils.messages import warn
from lightning_extras.config import registry, specs
from lightning_extras.config.errors import normalize
from lightning_extras.config.specs import ResolvedSpec, is_factory, name_of, snake_case, unwrapped
from lightning_extras.config.values import flag
from lightning_extras.losses.build import LOSSES, make_loss
from lightning_extras.losses.distance import Cosine
from lightning_extras.losses.function import TORCH_LOSSES
from lightning_extras.metrics import confusion, means
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.torchmetrics import subclasses
from lightning_extras.metrics.torchmetrics.adapter import TorchmetricsAdapter
from lightning_extras.metrics.whole import WholeAdapter, WholeMean, is_whole_by_default
from lightning_extras.outputs.format import OPTIONS
from lightning_extras.outputs.structure import Spec

# What `torchmetrics.Metric` itself takes, through its subclasses' **kwargs.
_BASE_OPTIONS = ("compute_on_cpu", "compute_with_cache", "dist_sync_on_step", "process_group", "sync_on_compute")
_RMSE = functools.partial(LOSSES["mse"])  # a distinct object, by which `_from_loss` knows to take the root


def build_metric(spec: Spec, **options: Any) -> Metric:
    """Build a metric, to be updated as `metric.update(outputs, targets, sample_weight=None, *, mask=None)`.

    Outputs count as probabilities unless `from_logits` is set.

    Args:
        spec: A name from `lx.names("metric")` or `lx.names("loss")`, a mapping with `name`, or a class, function or
            metric.
        **options: The metric's options, over those in `spec`.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> accuracy = lx.build_metric("accuracy", from_logits=True)
        >>> accuracy(torch.tensor([0.3, -2.0, 0.4, 1.0]), torch.tensor([1, 0, 1, 0]))
        tensor(0.7500)
    """
    return make_metric(spec, "metric", options)


def make_metric(config: Any, config_path: str, overrides: dict[str, Any] | None = None) -> OutputMetric:
    """Build the metric of a spec. A metric that the user built is used, not copied."""
    config = specs.read_config("metric", config, config_path)
    kind = _kind_of(config.get("name") if isinstance(config, dict) else config)
    spec = specs.read_spec(kind, config, config_path, overrides=overrides)
    target = unwrapped(spec.target)
    name = target.label if isinstance(target, OutputMetric) else name_of(spec)
    is_metric = isinstance(target, Metric) or (isinstance(target, type) and issubclass(target, Metric))
    spec = _with_given_nones(spec, config, overrides or {}, is_metric=is_metric)
    if is_metric:
        metric = _from_metric(spec, name)
    elif kind == "metric" and spec.name and spec.name not in _BUILT_IN and is_factory(spec):
        metric = _from_factory(spec)
    else:
        metric = _from_loss(spec)
    metric.name = metric.label = name
    metric.format.config_path = config_path
    return metric


def _with_given_nones(spec: ResolvedSpec, config: Any, overrides: dict[str, Any], *, is_metric: bool) -> ResolvedSpec:
    """Put back an `average` or `reduction` of None. It asks for the single values, where other Nones mean "default"."""
    given = {**config, **(config.get("options") or {})} if isinstance(config, dict) else {}
    given |= overrides
    for key in ("average", "reduction") if is_metric else ("average",):
        if key not in given or given[key] is not None:
            continue
        if key in _keywords(spec.target):
            spec = replace(spec, options={**spec.options, key: None})
        else:
            warn(
                f"{spec.config_path}: {name_of(spec)} has no option {key!r}, so {key}=None has no effect. Leave it "
                "out. For a value for each class use recall, precision, f1_score or iou."
            )
    return spec


def _kind_of(name: Any) -> str:
    """Return the registry table to look `name` up in. A loss that the user registered can serve as a metric."""
    if not isinstance(name, str) or normalize(name) in _KNOWN:
        return "metric"
    listed = {kind: normalize(name) in map(normalize, registry.names(kind)) for kind in ("metric", "loss")}
    return "loss" if listed["loss"] and not listed["metric"] else "metric"


def _from_loss(spec: ResolvedSpec) -> OutputMetric:
    """Build the running mean of a loss or function."""
    is_built_in = spec.name in _BUILT_IN
    if "reduction" in spec.options and is_built_in and spec.target is not nn.KLDivLoss:
        raise spec.error("a metric is a mean, and has no reduction. Leave that option out.")
    loss = make_loss(spec)
    sets_from_logits = spec.target in (LOSSES["bce_with_logits"], LOSSES["sum"], *TORCH_LOSSES)
    if is_built_in and not sets_from_logits and "from_logits" not in spec.options:
        loss.format.from_logits = None  # inherit it from the output's loss, or else take probabilities as Keras does
    if all(term.whole for _, _, term in loss.terms()):
        return WholeMean(loss)
    return means.RootMean(loss) if spec.target is _RMSE else means.LossMean(loss)


def _keywords(factory: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(factory).parameters
    return {key: p for key, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _from_factory(spec: ResolvedSpec) -> OutputMetric:
    """Build a name that was registered with a factory, which may return a metric or a function."""
    ours = [*OPTIONS, "whole"]
    own = {key: value for key, value in spec.options.items() if key in _keywords(spec.target) or key not in ours}
    specs.check_options(replace(spec, options=own), also=ours)
    rest = {key: value for key, value in spec.options.items() if key not in own}
    return make_metric(spec.target(**own), spec.config_path, rest)


def _from_metric(spec: ResolvedSpec, name: str) -> OutputMetric:
    """Build a `Metric` class or take a `Metric` object, and wrap it unless it is one of ours."""
    target = unwrapped(spec.target)
    is_class = isinstance(target, type)
    kind = target if is_class else type(target)
    is_ours = issubclass(kind, OutputMetric)
    keywords = _keywords(spec.target) if is_class else {}
    is_whole = not is_ours and is_whole_by_default(target)
    if not is_ours and "whole" in spec.options.keys() - keywords:
        is_whole = flag(spec.options["whole"], f"{spec.config_path}.whole")
    extra_options = kind.extra_options if is_ours else ("whole", *(() if is_whole else OPTIONS))
    is_upstream = kind.__init__.__module__.startswith("torchmetrics.")  # a user's class may take any keyword
    if kind.__module__.startswith("torchmetrics.classification"):
        keywords.pop("ignore_index", None)  # such positions are dropped before the metric sees them
    own = {key: value for key, value in spec.options.items() if key in keywords or key not in extra_options}
    for key, value in own.items():
        passed_on = is_class and not is_ours and (key in _BASE_OPTIONS or not is_upstream)
        if key not in keywords and not passed_on:
            raise specs.unknown_option(spec, key, [*keywords, *extra_options], name_of(spec))
        if key in keywords and isinstance(keywords[key].default, bool):
            flag(value, f"{spec.config_path}.{key}")
    metric: OutputMetric = target
    with spec.reporting(ValueError, prefix=f"{name}: "):
        if is_whole:
            with torch.inference_mode(False), float32_by_default():  # its state may be updated outside of that mode
                metric = WholeAdapter(spec.target(**own) if is_class else target)
        elif not is_ours:
            metric = TorchmetricsAdapter(spec.target, own)
        elif is_class:
            metric = spec.target(**own)
    metric.format.config_path = spec.config_path
    metric.format.configure(spec.options)
    metric.inherit_format(metric.format)  # a `LossMean` passes it on to its terms
    return metric


# Metrics that download a network or a tokenizer get no name, because a name may come from a checkpoint.
_DOWNLOADS = "ARNIQA|Inception|Perceptual|DeepImage|DeepNoise|NonIntrusive|BERT|InfoLM|ROUGE|Sacre"
_TORCHMETRICS = {
    snake_case(name): getattr(package, name)
    for package in (text, audio, image, nominal, segmentation, clustering, regression, classification)
    for name in package.__all__
    if not re.search(_DOWNLOADS, name)
}
_COUNTS = {name: functools.partial(confusion.Confusion, name) for name in confusion.STATISTICS}
_OURS: dict[str, registry.Factory] = {
    "accuracy acc": means.Accuracy,
    "balanced_accuracy": confusion.BalancedAccuracy,
    "binary_accuracy": means.BinaryAccuracy,
    "categorical_accuracy sparse_categorical_accuracy": means.CategoricalAccuracy,
    "top_k_categorical_accuracy sparse_top_k_categorical_accuracy top_k_accuracy": means.TopK,
    "cosine_similarity": Cosine,
    "log_cosh_error": LOSSES["log_cosh"],
    "root_mean_squared_error rmse": _RMSE,
    "f1": _COUNTS["f1_score"],
    **_COUNTS,
    "auc": classification.AUROC,
    "iou mean_iou": classification.JaccardIndex,
    "mean_average_precision": MeanAveragePrecision,
    "squad": text.SQuAD,
    "perplexity": means.Perplexity,
    "r2_score r2": subclasses.R2Score,
    "psnr": subclasses.PSNR,
    "ssim": subclasses.SSIM,
    "pearson_correlation": regression.PearsonCorrCoef,
    "concordance_correlation": regression.ConcordanceCorrCoef,
}
# Where two of these share a name, the later one has it.
_CANDIDATES = (_TORCHMETRICS, LOSSES, {name: factory for names, factory in _OURS.items() for name in names.split()})
_KNOWN = {normalize(name): (name, factory) for table in _CANDIDATES for name, factory in table.items()}
_BUILT_IN = dict(_KNOWN.values())
registry.define("metric", Metric, _BUILT_IN)
