"""The predicted classes and their counts, which the metrics of one output find once, and batches that are held back."""

import lightning as L
import pytest
import torch
from torch import nn
from torchmetrics import classification

import lightning_extras as lx
from lightning_extras._utils.devices import highest
from lightning_extras.metrics import confusion
from lightning_extras.outputs import format as output_format
from tests.support import make_trainer, resuming
from tests.support.regression import loader

FIVE = ["accuracy", *({"name": name, "average": "macro"} for name in ("precision", "recall", "f1_score", "iou"))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("shape", [(70, 513), (3, 20, 1024), (9, 5000), (4000, 9), (3, 21, 30, 30), (2, 300, 9, 9)])
@pytest.mark.parametrize("odd", [None, torch.nan, -torch.inf])
def test_the_highest_score_is_torchs_with_ties_and_odd_values(shape, dtype, odd):
    scores = (torch.randn(shape) * 2).round().clamp(max=5).to(dtype)
    scores = scores.movedim(1, -1) if len(shape) == 4 else scores
    scores[1, ..., -1] = 9
    if odd is not None and dtype.is_floating_point:
        scores[0] = odd
        scores[torch.rand(scores.shape) < 1e-3] = odd
    assert torch.equal(highest(scores), scores.argmax(-1))
    assert torch.equal(highest(scores[:, 1:]), scores[:, 1:].argmax(-1))


@pytest.mark.parametrize("average", ["micro", "macro", "weighted", "none"])
@pytest.mark.parametrize("ignored", [None, 1, 255])
@pytest.mark.parametrize("shape", [(2, 6, 9, 9), (10, 40)], ids=["by pairs", "by class"])
def test_iou_is_torchmetrics(shape, ignored, average):
    ours = lx.build_metric("iou", average=average, ignore_index=ignored, from_logits=True)
    theirs = classification.MulticlassJaccardIndex(shape[1], average, ignored)
    for _ in range(3):
        scores = torch.randn(shape).index_fill(1, torch.tensor(4), -9)  # a class that never occurs
        labels = torch.randint(4, scores[:, 0].shape)
        labels[0] = ignored or 0
        torch.testing.assert_close(ours(scores, labels), theirs(scores, labels))
    torch.testing.assert_close(ours.compute(), theirs.compute())


def test_iou_keeps_its_other_inputs_and_options():
    scores, labels = torch.randn(20, 5).index_fill(1, torch.tensor(4), -9), torch.arange(20) % 4
    options = {"num_classes": 5, "average": "none", "zero_division": 1}
    expected = classification.MulticlassJaccardIndex(**options)(scores, labels)
    for batches in ([scores.argmax(1)], [scores, scores.argmax(1)]):
        metric = lx.build_metric("multiclass_jaccard_index", **options)
        for outputs in batches:
            metric.update(outputs, labels)
        torch.testing.assert_close(metric.compute(), expected)
    with pytest.raises(ValueError, match="num_classes is 6, but the outputs have 5"):
        lx.build_metric("iou", num_classes=6).update(scores, labels)


@pytest.mark.parametrize("label", [3, 99, -1])
@pytest.mark.parametrize("name", ["iou", "recall"])
def test_a_label_out_of_range_in_a_later_batch_raises(name, label):
    metric, scores, labels = lx.build_metric(name, average="macro"), torch.randn(20, 3), torch.arange(20) % 3
    metric.update(scores, labels)
    with pytest.raises((ValueError, RuntimeError)):
        metric.update(scores, labels.index_fill(0, torch.tensor(0), label))


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(0) or function(*arguments))
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_five_metrics_find_and_count_once_and_a_reused_buffer_is_read_anew(monkeypatch, dtype):
    searches, countings = counted(monkeypatch, output_format, "highest"), counted(monkeypatch, confusion, "_count")
    together = lx.MetricsContainer([*FIVE, "cohen_kappa"], ignore_index=255, from_logits=True)
    scores, labels, batches = torch.empty(2, 4, 5, 5, dtype=dtype, requires_grad=True), torch.empty(2, 5, 5).byte(), []
    for _ in range(3):
        scores.data.normal_(), labels.data.random_(4)[0].fill_(255)
        batches.append((scores.detach().float().clone(), labels.clone(), torch.rand(2, 5, 5).round()))
        together.update(scores, labels, mask=batches[-1][2])
    assert (len(searches), len(countings)) == (3, 3)
    for spec, value in zip([*FIVE, "cohen_kappa"], together.compute().values(), strict=True):
        alone = lx.build_metric(spec, ignore_index=255, from_logits=True)
        for outputs, targets, mask in batches:
            alone.update(outputs, targets, mask=mask)
        assert alone.compute() == value


def test_metrics_with_other_formats_or_weights_share_nothing_that_differs():
    scores, labels, weight = torch.randn(6, 5, 3), torch.randint(3, (6, 5)), torch.rand(6)
    specs = {
        str(index): {"name": "recall", "average": "micro", **options}
        for index, options in enumerate([{}, {"ignore_index": 0}, {"shift": 1}, {"shift": 2}])
    }
    together = lx.MetricsContainer(specs, specs, from_logits=True)
    together.update(scores, labels, sample_weight=weight)
    alone = [lx.build_metric(spec)(scores, labels, given) for given in (None, weight) for spec in specs.values()]
    assert list(together.compute().values()) == alone


class Counting(lx.SupervisedMixin, L.LightningModule):
    """Its outputs are its inputs, in one buffer for all batches of a size."""

    def __init__(self, metrics=FIVE[:4], **options):
        super().__init__()
        self.shift, self.buffers_by_size = nn.Parameter(torch.zeros(())), {}
        self.set_optimizer("sgd")
        self.set_loss(None)
        self.set_metrics(metrics, from_logits=True, **options)

    def extra_losses(self, outputs, batch):
        return {"unused": self.shift.square()}

    def forward(self, x):
        return self.buffers_by_size.setdefault(len(x), torch.empty_like(x)).copy_(x)


def many_batches():
    sizes = [4] * 70 + [3] + [4] * 5 + [2]
    return [(torch.randn(size, 3), torch.randint(3, (size,))) for size in sizes]


def of_all(batches, prefix="train_", suffix=""):
    metrics = lx.MetricsContainer(FIVE[:4])
    metrics.update(*map(torch.cat, zip(*batches, strict=True)))
    return {f"{prefix}{name}{suffix}": value for name, value in metrics.compute().items()}


def test_small_batches_that_are_held_back_all_count_through_a_resume_and_a_new_config():
    class Renewing(Counting):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 74:
                self.set_metrics(FIVE[:4], from_logits=True, on_step=True)

    batches, records = many_batches(), resuming.Records()
    options = {"max_epochs": 1, "logger": records, "log_every_n_steps": 10}
    with pytest.raises(resuming.Crash):
        trainer = make_trainer(callbacks=[lx.AutoResume("run", 5), resuming.At(7)], **options)
        trainer.fit(Renewing(on_step=True), loader(batches), loader(batches))
    trainer = make_trainer(callbacks=[lx.AutoResume("run", 1000)], **options)
    trainer.fit(Renewing(on_step=True), loader(batches), loader(batches))
    expected = of_all(batches) | of_all(batches, "val_")
    assert {name: trainer.callback_metrics[name] for name in expected} == expected
    for step in (9, 19):
        for name, value in of_all(batches[step - 9 : step + 1], suffix="_step").items():
            assert records.rows[step, name] == value.item()
