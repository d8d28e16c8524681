"""A `whole` loss with named terms, or without targets, against a plain loop."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer, on_cpu
from tests.support.resuming import assert_exact, layers

_DRAW = torch.Generator().manual_seed(0)
X, Y = torch.randn(16, 4, generator=_DRAW), torch.randint(3, (16,), generator=_DRAW)


def criterion(outputs, labels):
    """The second term is a mean over only some samples. The terms have the names of the outputs."""
    has_size = labels > 0
    size = outputs["size"][:, 0].square().where(has_size, 0).sum() / has_size.sum().clamp(min=1)
    return {"kind": F.cross_entropy(outputs["kind"], labels), "size": (size, has_size.sum())}


class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, loss=None, net=None, **options):
        super().__init__()
        self.net = net or nn.Linear(4, 3)
        self.set_optimizer({"name": "sgd", "lr": 0.1})
        self.set_loss(loss or {"name": criterion, "whole": True, "scale": 0.5}, **{"weights": {"size": 3}, **options})

    def forward(self, x):
        outputs = self.net(x)
        return {"kind": outputs, "size": outputs[:, :1]}


def data(size):
    return DataLoader(list(zip(X, Y, strict=True)), size)


def by_hand(model):
    """Return the values to log, and the weight after one update on all samples."""
    model = copy.deepcopy(model)
    terms = criterion(model(X), Y)
    values = {"kind": terms["kind"], "size": terms["size"][0], "loss": 0.5 * (terms["kind"] + 3 * terms["size"][0])}
    values["loss"].backward()
    return {
        f"train_{name}": value.item() for name, value in values.items()
    }, model.net.weight - 0.1 * model.net.weight.grad


def check_one_update(trainer, size):
    torch.manual_seed(0)
    model = Net()
    values, weight = by_hand(model)
    trainer.fit(model, data(size))
    assert {name: float(trainer.callback_metrics[name]) for name in values} == pytest.approx(values)
    torch.testing.assert_close(on_cpu(model.net.weight), weight)


@pytest.mark.parametrize("size", [16, 5])
def test_they_are_added_weighted_and_logged(size):
    check_one_update(make_trainer(max_epochs=1, accumulate_grad_batches=4), size)


@pytest.mark.two_ranks
def test_on_two_ranks():
    check_one_update(make_trainer(max_epochs=1, accumulate_grad_batches=3, strategy="ddp", devices=2), 3)


@pytest.mark.in_child
def test_on_an_accelerator():
    install("cuda")
    check_one_update(make_device_trainer(max_epochs=1, accumulate_grad_batches=4), 5)


def test_through_a_resume():
    straight = assert_exact((3, 5), model=lambda: Net(net=layers()))
    assert {"train_kind", "train_size", "val_size"} < straight.callback_metrics.keys()


def test_terms_have_the_prefix_of_their_output_and_of_their_label():
    def parts(outputs, _):
        return {"a": outputs.mean(), "b": outputs.max()}

    whole = {"name": parts, "whole": True}
    losses = lx.LossesContainer(
        {"x": whole, "y": {"name": "sum", "terms": {"p": whole, "q": "mae"}}}, {"x": 2, "x_a": 10}
    )
    outputs = {"x": torch.tensor([1.0, 3.0]), "y": torch.tensor([4.0, 8.0])}
    assert losses(outputs, {"y": torch.zeros(2)}) == 2 * (10 * 2 + 3) + 6 + 8 + 6
    totals = {"loss": 66, "x_loss": 23, "y_loss": 20, "y_p_loss": 14, "y_q_loss": 6}
    assert losses.compute() == totals | {"x_a": 2, "x_b": 3, "y_p_a": 6, "y_p_b": 8}


def test_a_loss_that_is_built_alone_adds_them():
    loss = lx.build_loss(lambda outputs, _: {"a": outputs.sum(), "b": (outputs.max(), 3)}, whole=True, scale=2)
    assert loss(torch.tensor([1.0, 2.0]), None) == 10


class Unlabelled(Net):
    def unpack_batch(self, batch):
        return batch[0], None


def test_it_trains_without_targets():
    model = Unlabelled({"name": lambda outputs, targets: outputs["kind"].square().mean(), "whole": True}, weights=None)
    twin = copy.deepcopy(model.net)
    make_trainer(max_epochs=1, accumulate_grad_batches=4).fit(model, data(5))
    twin(X).square().mean().backward()
    torch.testing.assert_close(model.net.weight, twin.weight - 0.1 * twin.weight.grad)


def test_none_skips_a_batch():
    losses = lx.LossesContainer({"name": lambda outputs, y: y if y is None else (outputs - y).mean(), "whole": True})
    assert [losses(torch.ones(2), None), losses(torch.ones(2), torch.zeros(2))] == [None, 1]
    assert losses.compute() == {"loss": 1}


def test_a_term_with_the_weight_zero_is_only_logged():
    def with_error(outputs, labels):
        return {
            "kind": F.cross_entropy(outputs["kind"], labels),
            "error": (outputs["kind"].argmax(1) != labels).float().mean(),
        }

    trainer = make_trainer(max_epochs=1)
    trainer.fit(Net({"name": with_error, "whole": True}, weights={"error": 0}), data(8))  # and gives no warning
    assert trainer.callback_metrics["train_loss"] == trainer.callback_metrics["train_kind"]
    assert 0 < trainer.callback_metrics["train_error"] < 1


@pytest.mark.parametrize(
    ("weights", "terms", "extras", "labels", "words"),
    [
        ({"knd": 2}, {"kind": 1.0}, None, 0, "'knd'"),
        (None, {"kind": torch.ones(2)}, None, 0, r"'kind' has shape \(2,\)"),
        (None, {"kind": 1.0}, {"kind": 2.0}, 0, "two terms are called 'kind'"),
        (None, {"kind": 1.0, "loss": 1.0}, None, 0, "called 'loss', as their sum is"),
        (None, {"kind": 1.0}, None, -100, "has no count"),
    ],
)
def test_what_does_not_fit_is_refused(weights, terms, extras, labels, words):
    losses = partial(
        lx.LossesContainer({"name": lambda *_: terms, "whole": True}, weights), regularization_losses=extras
    )
    with pytest.raises(ValueError, match=words):
        losses(torch.ones(2), torch.tensor([0, labels]))
