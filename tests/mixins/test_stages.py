"""Losses and metrics for single stages, and the names of classes."""

import lightning as L
import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

from tests.support import make_trainer
from tests.support.classification import Net, data, loader, logged

NAMES = ["road", "sky", "tree"]
RECALLS = {"name": "recall", "average": "none"}


class Auxiliary(Net):
    """Has a second head in training alone, and another loss for testing."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(metrics="accuracy")
        self.aux = nn.Linear(4, 3)
        self.set_loss({"main": "ce", "aux": "ce"}, weights={"aux": 0.4}, stages="train")
        self.set_loss({"name": "ce", "label_smoothing": 0.5}, stages="test")
        self.set_metrics({"main": "accuracy"}, stages="train")
        self.set_metrics(RECALLS, class_names=NAMES, stages=["test"])

    def forward(self, x):
        return {"main": self.net(x), "aux": self.aux(x)} if self.training else self.net(x)


def test_each_stage_has_its_own_outputs_losses_and_metrics():
    model, (x, y), trainer = Auxiliary(), data(21), make_trainer(max_epochs=1, num_sanity_val_steps=1)
    trainer.fit(model, loader(x, y), loader(x, y))
    logits = model.net(x).detach()
    main, aux = F.cross_entropy(logits, y).item(), F.cross_entropy(model.aux(x), y).item()
    accuracy = sk.accuracy_score(y, logits.argmax(1))
    train = {"loss": main + 0.4 * aux, "main_loss": main, "aux_loss": aux, "main_accuracy": accuracy}
    wanted = {f"train_{name}": value for name, value in train.items()} | {"val_loss": main, "val_accuracy": accuracy}
    assert logged(trainer) == pytest.approx(wanted)

    recalls = sk.recall_score(y, logits.argmax(1), average=None)
    wanted = {f"test_recall_{name}": value for name, value in zip(NAMES, recalls, strict=True)}
    wanted["test_loss"] = F.cross_entropy(logits, y, label_smoothing=0.5).item()
    assert trainer.test(model, loader(x, y), verbose=False) == [pytest.approx(wanted)]


def test_outside_of_a_step_the_loss_is_that_of_the_trainers_stage_or_else_of_the_modules_mode():
    model, (x, y), seen = Auxiliary(), data(8), []
    plain, smoothed = (F.cross_entropy(model.net(x), y, label_smoothing=share).item() for share in (0, 0.5))
    assert model.compute_loss(model(x), y) > plain
    assert model.eval().compute_loss(model(x), y).item() == pytest.approx(plain)
    probe = L.pytorch.callbacks.LambdaCallback(on_test_end=lambda *_: seen.append(model.compute_loss(model(x), y)))
    make_trainer(callbacks=probe).test(model, loader(x, y), verbose=False)
    assert seen[0].item() == pytest.approx(smoothed)


def test_a_later_call_for_all_stages_replaces_those_for_one():
    model, (x, y) = Auxiliary(), data(8)
    model.set_loss("ce")
    model.set_metrics(None)
    wanted = {"test_loss": pytest.approx(F.cross_entropy(model.net(x), y).item())}
    assert make_trainer().test(model, loader(x, y), verbose=False) == [wanted]


def test_in_a_stage_without_a_loss_the_metrics_follow_the_training_loss_if_it_fits():
    model, (x, y) = Net(None, "accuracy"), data(21)
    model.set_loss({"name": "ce", "ignore_index": 0}, stages="train")
    right = (model(x).argmax(1) == y).float()
    assert make_trainer().test(model, loader(x, y), verbose=False) == [{"test_accuracy": right[y != 0].mean().item()}]
    with pytest.raises(ValueError, match="no loss is set for the stage 'val'"):
        model.eval().compute_loss(model(x), y)
    model.set_loss({"main": "ce", "aux": "ce"}, stages="train")
    assert make_trainer().test(model, loader(x, y), verbose=False) == [{"test_accuracy": right.mean().item()}]


def test_class_names_follow_the_outputs_and_both_axes_of_a_confusion_matrix():
    model, (x, y) = Net(), data(21)
    model.forward = lambda x: {"a": model.net(x), "b": model.net(x)}
    metrics = {"a": ["confusion_matrix", "accuracy", "stat_scores"], "b": RECALLS}
    model.set_metrics(metrics, class_names={"a": np.array(NAMES)})
    (values,) = make_trainer().test(model, loader(x, y), verbose=False)
    matrix = [[values[f"test_a_confusion_matrix_{true}_{said}"] for said in NAMES] for true in NAMES]
    assert matrix == sk.confusion_matrix(y, model.net(x).argmax(1)).tolist()
    assert {"test_a_accuracy", "test_a_stat_scores_4", "test_b_recall_2"} <= values.keys()


def test_class_names_that_do_not_fit_or_name_nothing_are_reported():
    model = Net()
    model.set_metrics(RECALLS, class_names=NAMES[:2])
    with pytest.raises(ValueError, match="has 2 names, but 'recall' has 3 values"):
        make_trainer().test(model, loader(*data(8)), verbose=False)
    model.set_metrics("accuracy", class_names=NAMES)
    with pytest.warns(UserWarning, match="class_names: no metric gives a value for each class"):
        make_trainer().test(model, loader(*data(8)), verbose=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": "valid"}, "stages: unknown value 'valid'. Did you mean 'val'"),
        ({"stages": []}, "stages: the list is empty"),
        ({"class_names": "road"}, "'road' is not a list of names"),
        ({"class_names": ["a", "b", "a"]}, "'a' is listed twice"),
        ({"class_names": {"answer": [False, True]}}, "class_names.answer: False is not a name"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Net().set_metrics("accuracy", **options)
