"""The option `shift` against slices made by hand, and the manual's Hugging Face recipe."""

import re
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity

import lightning_extras as lx
from lightning_extras.metrics.torchmetrics.adapter import TorchmetricsAdapter
from tests.support import ROOT, make_trainer


def tokens():
    logits, labels = torch.randn(4, 6, 9), torch.randint(9, (4, 6))
    labels[0, 3:] = -100
    return logits, labels


def by_position(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


@pytest.mark.parametrize("shift", [1, 2])
@pytest.mark.parametrize(
    "spec",
    [
        "ce",
        {"name": "ce", "weight": list(range(1, 10)), "label_smoothing": 0.1},
        {"name": "sum", "terms": {"a": "categorical_focal_crossentropy", "b": "dice"}},
        {"name": by_position, "ignore_index": -100},
    ],
)
def test_a_shifted_loss_is_the_loss_of_slices(spec, shift):
    (logits, labels), weights, mask = tokens(), torch.rand(4, 6), torch.rand(4, 6) > 0.3
    logits.requires_grad_()
    cut = logits[:, :-shift], labels[:, shift:]
    for given, sliced in [
        ({}, {}),
        ({"mask": mask[:, 0]}, {"mask": mask[:, 0]}),
        ({"sample_weight": weights, "mask": mask}, {"sample_weight": weights[:, shift:], "mask": mask[:, shift:]}),
    ]:
        ours, expected = lx.build_loss(spec, shift=shift)(logits, labels, **given), lx.build_loss(spec)(*cut, **sliced)
        assert_close((ours, torch.autograd.grad(ours, logits)), (expected, torch.autograd.grad(expected, logits)))


def test_shift_finds_the_positions_in_any_layout():
    logits, labels = torch.randn(4, 6, 9), torch.randint(9, (4, 6))
    expected = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    for outputs, targets in [(logits, labels.byte()), (logits.mT, labels), (logits.mT, labels[:, None])]:
        assert_close(lx.build_loss("ce", shift=1)(outputs, targets), expected)
    assert_close(lx.build_loss("ce", shift=1, class_dim=1)(logits.mT, F.one_hot(labels, 9).mT), expected)
    x, y = torch.rand(2, 4, 6)
    for outputs in (x, x[..., None]):
        assert_close(lx.build_loss("mse", shift=1)(outputs, y), F.mse_loss(x[:, :-1], y[:, 1:]))
        assert_close(lx.build_loss("bce", shift=1)(outputs, y), F.binary_cross_entropy(x[:, :-1], y[:, 1:]))
    assert lx.build_loss("ce", shift=1)(logits[:, :1], labels[:, :1]) == 0


@pytest.mark.parametrize(("outputs", "targets"), [((4, 6, 9), (4, 6, 9)), ((4, 6, 9), (4, 6, 1)), ((4, 9), (4, 1))])
def test_targets_without_positions_on_their_last_axis_raise(outputs, targets):
    with pytest.raises(ValueError, match="holds no positions"):
        lx.build_loss("ce", shift=1, class_dim=-1)(torch.randn(outputs), torch.zeros(targets))


def test_shift_keeps_no_copy_of_the_logits_and_counts_the_scored_labels():
    logits, labels = tokens()
    result = lx.build_loss("ce", shift=1).evaluate(logits.requires_grad_(), labels, None, None)
    assert result.size == (labels[:, 1:] != -100).sum()
    node, steps = result.value.grad_fn, []
    while node is not None:
        steps.append(node.name())
        node = node.next_functions[0][0] if node.next_functions else None
    assert not [step for step in steps if "Slice" in step or "Clone" in step or "Where" in step]


@pytest.mark.parametrize("name", ["accuracy", "top_k_accuracy", "perplexity", "iou", Perplexity])
def test_a_metric_takes_its_own_shift(name):
    logits, labels = tokens()
    expected = lx.build_metric(name, from_logits=True, ignore_index=-100)(logits[:, :-1], labels[:, 1:])
    assert_close(lx.build_metric(name, from_logits=True, ignore_index=-100, shift=1)(logits, labels), expected)


def test_perplexity_goes_on_from_the_sums_of_torchmetrics():
    (logits, labels), saved, metric = tokens(), TorchmetricsAdapter(Perplexity, {}), lx.build_metric("perplexity")
    saved.update(logits[1:], labels[1:])
    assert saved.running_state().keys() == metric.running_state().keys()
    metric.load_running_state(saved.running_state(), torch.device("cpu"))
    metric.update(logits[:1], labels[:1])
    assert_close(metric.compute(), F.cross_entropy(logits.mT, labels).exp())


class Bigrams(nn.Embedding):
    def forward(self, input_ids):
        return SimpleNamespace(logits=super().forward(input_ids))


def test_the_manuals_recipe_scores_the_next_token():
    page, recipe = (ROOT / "docs/losses-and-metrics.md").read_text(encoding="utf-8"), {"lx": lx, "L": L}
    exec(re.search(r"class CausalLM.*?(?=```)", page, re.DOTALL)[0], recipe)
    model, labels = Bigrams(9, 9), tokens()[1]
    rows = [{"input_ids": row.clamp(min=0), "labels": row} for row in labels]
    (logged,) = make_trainer().validate(recipe["CausalLM"](model), DataLoader(rows, 3), verbose=False)
    kept = labels[:, 1:] != -100
    logits, labels = model.weight.detach()[labels[:, :-1][kept]], labels[:, 1:][kept]
    loss, accuracy = F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
    expected = {"val_loss": loss.item(), "val_perplexity": loss.exp().item(), "val_accuracy": accuracy.item()}
    assert logged == pytest.approx(expected, rel=1e-5)
