"""Metrics of texts, of lists of dicts and of anything else, against the metric itself on all samples at once."""

import os
import random
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection, MinMaxMetric, text
from torchmetrics.functional.text import bleu_score, word_error_rate

import lightning_extras as lx
from tests.support import ROOT, make_trainer, run_python
from tests.support.accelerator import install, make_device_trainer
from tests.support.resuming import At, expect_crash

WORDS = ["red", "fox", "old", "owl", "ran", "far"]
_DRAW = random.Random(0)
SAID = [" ".join(_DRAW.choices(WORDS, k=_DRAW.randint(4, 9))) for _ in range(11)]
HEARD = [" ".join(word if _DRAW.random() < 0.8 else "cat" for word in line.split()) for line in SAID]
TRUTH = {"word_error_rate": word_error_rate(HEARD, SAID).item(), "bleu_score": bleu_score(HEARD, SAID).item()}


class Lengths(Metric):
    """It keeps a tensor for each sample, as a metric of detections does, and gives several values."""

    def __init__(self):
        super().__init__()
        self.add_state("letters", [], dist_reduce_fx=None)
        self.add_state("samples", torch.zeros(()), dist_reduce_fx=None)

    def update(self, outputs, targets):
        self.letters += [torch.ones(len(line)) for line in outputs]
        self.samples += len(targets)

    def compute(self):
        return {"longest": max(map(len, self.letters)), "mean": sum(map(len, self.letters)) / self.samples.sum()}


def matches(outputs, targets):
    hits = [one == other for one, other in zip(outputs, targets, strict=True)]
    words = [
        one == other
        for pair in zip(outputs, targets, strict=True)
        for one, other in zip(*map(str.split, pair), strict=True)
    ]
    return {"lines": sum(hits) / len(hits), "words": (sum(words) / len(words), len(words))}


METRICS = ["word_error_rate", text.BLEUScore(), {"name": Lengths, "whole": True}, {"name": matches, "whole": True}]
TRUTH |= {"lengths_longest": max(map(len, HEARD)), "lengths_mean": sum(map(len, HEARD)) / 11}
TRUTH |= {"matches_lines": matches(HEARD, SAID)["lines"], "matches_words": matches(HEARD, SAID)["words"][0]}


class Transcriber(lx.SupervisedMixin, L.LightningModule):
    """Its texts stand beside logits, which have a loss and a metric of their own."""

    def __init__(self, metrics=METRICS):
        super().__init__()
        self.head = nn.Linear(1, 2)
        self.set_optimizer("sgd")
        self.set_loss({"logits": "cross_entropy"})
        self.set_metrics({"logits": ["accuracy"], "text": metrics})

    def unpack_batch(self, batch):
        x, heard, said = batch
        return (x, heard), {"logits": (x[:, 0] > 5).long(), "text": said}

    def forward(self, inputs):
        return {"logits": self.head(inputs[0]), "text": inputs[1]}


def lines(size=4, count=11):
    return DataLoader([(torch.tensor([float(index)]), HEARD[index], SAID[index]) for index in range(count)], size)


def of_text(values, stage="val"):
    prefix = f"{stage}_text_"
    return {name.removeprefix(prefix): float(value) for name, value in values.items() if name.startswith(prefix)}


@pytest.mark.parametrize("size", [1, 4, 11])
def test_texts_beside_logits_in_batches_of_any_size(size):
    trainer = make_trainer(max_epochs=2)
    trainer.fit(Transcriber(), lines(size), lines(size))
    assert of_text(trainer.callback_metrics) == of_text(trainer.callback_metrics, "train") == pytest.approx(TRUTH)
    assert {"val_logits_accuracy", "val_loss"} < trainer.callback_metrics.keys()


WITH_REFERENCES = [text.BLEUScore, text.SacreBLEUScore, text.CHRFScore, text.TranslationEditRate]
WITH_REFERENCES += [text.ExtendedEditDistance, partial(text.ROUGEScore, rouge_keys=("rouge1", "rougeL"))]
WITH_ONE = [text.CharErrorRate, text.EditDistance, text.MatchErrorRate, text.WordInfoLost, text.WordInfoPreserved]


@pytest.mark.parametrize("make", WITH_REFERENCES + WITH_ONE)
def test_each_metric_of_texts_reads_a_stock_loaders_tuples(make):
    found = of_text(make_trainer().validate(Transcriber({"score": make()}), lines(5), verbose=False)[0])
    truth = make()(HEARD, [[line] for line in SAID] if make in WITH_REFERENCES else SAID)
    truth = {f"score_{key}": value for key, value in truth.items()} if isinstance(truth, dict) else {"score": truth}
    assert found == pytest.approx({key: value.item() for key, value in truth.items()})


def test_a_wrapped_bleu_takes_lone_references():
    metrics = lx.MetricsContainer({"bleu": MinMaxMetric(text.BLEUScore())})
    metrics.update(HEARD, SAID)
    assert metrics.compute()["bleu_raw"] == pytest.approx(TRUTH["bleu_score"])


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("make", WITH_REFERENCES)
def test_several_references_are_right_in_lists_and_refused_where_a_loader_has_regrouped_them(make, size):
    references = [[said, heard[::-1]] for said, heard in zip(SAID[:6], HEARD, strict=False)]
    samples, metric = list(zip(HEARD, references, strict=False)), lx.build_metric(make())
    with pytest.raises(ValueError, match="default collate_fn"):
        metric.update(*next(iter(DataLoader(samples, size))))
    for batch in DataLoader(samples, size, collate_fn=lambda some: list(zip(*some, strict=True))):
        metric.update(*batch)
    metric.update(HEARD[:2], [references[0], SAID[1]])
    truth = make()([*HEARD[:6], *HEARD[:2]], [*references, references[0], [SAID[1]]])
    torch.testing.assert_close(metric.compute(), truth)


@pytest.mark.parametrize(
    "config",
    [
        {"wer": "word_error_rate"},
        [{"wer": text.WordErrorRate()}],
        MetricCollection({"wer": text.WordErrorRate()}),
        {"wer": {"_target_": "torchmetrics.text.WordErrorRate"}},
    ],
    ids=["label", "object", "collection", "path"],
)
def test_a_list_of_texts_as_the_only_output(config):
    metrics = lx.MetricsContainer(config)
    for start in range(0, 11, 4):
        metrics.update(HEARD[start : start + 4], SAID[start : start + 4])
    assert metrics.compute() == pytest.approx({"wer": TRUTH["word_error_rate"]})


def test_a_metric_gets_the_very_objects_even_if_they_are_empty():
    seen, outputs, targets = [], [[], []], {"any": object()}
    metrics = lx.MetricsContainer({"name": lambda *given: seen.extend(given) or (0.5, 2), "whole": True})
    metrics.update(outputs, targets)
    assert (seen[0] is outputs, seen[1] is targets, metrics.compute()) == (True, True, {"lambda": 0.5})


class Spread(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, outputs):
        self.rows.append(outputs["features"])

    def compute(self):
        return torch.cat(self.rows).std()


def test_a_metric_without_targets_keeps_no_graph():
    features, spread = torch.randn(6, 2, requires_grad=True), Spread()
    metrics = lx.MetricsContainer([{"name": spread, "whole": True}])
    for part in features.split(4):
        metrics.update({"features": part}, None)
    assert metrics.compute()["spread"] == features.std()
    assert [rows.requires_grad for rows in spread.rows] == [False, False]


@pytest.mark.parametrize("spec", ["word_error_rate", {"name": lambda *pair: word_error_rate(*pair), "whole": True}])
def test_one_that_is_built_alone_gives_its_batchs_value(spec):
    metric = lx.build_metric(spec)
    assert [metric(["a b"], ["a c"]), metric(["a b"], ["a b"]), metric.compute()] == [0.5, 0, 0.25]


def test_the_epoch_of_a_resume_has_all_its_texts():
    torch.manual_seed(0)
    for crash in (3, None):
        callbacks = [lx.AutoResume("run", every=1), *([At(crash)] if crash else [])]
        trainer = make_trainer(max_epochs=1, callbacks=callbacks)
        with expect_crash(bool(crash)):
            trainer.fit(Transcriber(), lines(2))
    assert "step_2" in trainer.ckpt_path
    assert of_text(trainer.callback_metrics, "train") == pytest.approx(TRUTH)


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders")
def test_two_ranks_with_unequal_shares_and_through_a_resume():
    ddp = partial(make_trainer, strategy="ddp", devices=2, max_epochs=1)
    assert of_text(ddp().validate(Transcriber(), lines(), verbose=False)[0]) == pytest.approx(TRUTH)
    alone = of_text(ddp().validate(Transcriber(), lines(count=1), verbose=False)[0])  # rank 1 has no sample of its own
    assert alone["word_error_rate"] == pytest.approx(word_error_rate(HEARD[:1], SAID[:1]).item())
    for crash in (3, None):
        trainer = ddp(callbacks=[lx.AutoResume("run", every=1), *([At(crash)] if crash else [])])
        with expect_crash(bool(crash)):
            trainer.fit(Transcriber(), lines(1, count=10))
    logged = of_text(trainer.callback_metrics, "train")
    assert logged["word_error_rate"] == pytest.approx(word_error_rate(HEARD[:10], SAID[:10]).item())
    assert logged["lengths_mean"] == pytest.approx(sum(map(len, HEARD[:10])) / 10)
    assert logged["matches_words"] == pytest.approx(matches(HEARD[:10], SAID[:10])["words"][0])


@pytest.mark.in_child
def test_on_an_accelerator():
    install("cuda")
    trainer = make_device_trainer(max_epochs=1)
    trainer.fit(Transcriber(), lines(), lines())
    assert of_text(trainer.callback_metrics) == pytest.approx(TRUTH)


@pytest.mark.parametrize(
    ("config", "outputs", "targets", "mask", "words"),
    [
        ("word_error_rate", {"text": ["a"]}, {"text": ["b"]}, None, "takes a list with a text for each sample"),
        ("word_error_rate", torch.ones(1), ["b"], None, "Key the metrics and the targets by that output"),
        ("char_error_rate", ["a b"], [["a c"]], None, r"can't compare the output 'a b' with the target \['a c'\]"),
        ("char_error_rate", [torch.ones(2)], ["ab"], None, "Decode both, and give one text for each sample"),
        ("bleu_score", ["a", "b"], ["b"], None, "got 2 outputs and 1 targets"),
        ("word_error_rate", ["a"], ["b"], torch.ones(1), "takes its inputs whole, and so no mask"),
        ({"txet": "word_error_rate"}, {"text": ["a"]}, None, None, "no output 'txet'. Did you mean 'text'"),
        (Lengths(), ["a"], ["b"], None, "with `whole: true`"),
        ({"name": "accuracy", "whole": True}, None, None, None, "accuracy has no option 'whole'"),
        ({"name": "bleu_score", "from_logits": True}, None, None, None, "no option 'from_logits'"),
    ],
)
def test_what_does_not_fit_is_refused(config, outputs, targets, mask, words):
    with pytest.raises(ValueError, match=words):
        lx.MetricsContainer(config).update(outputs, targets, mask=mask)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".venv/detection").exists(), reason="needs `make .venv/detection`")
def test_mean_average_precision_alone_on_two_ranks_and_through_a_resume():
    path = os.pathsep.join([str(ROOT), str(ROOT / ".venv/detection")])
    run_python("-m", "tests.support.detection", env={"PYTHONPATH": path})
