"""A loss, metric or term that does nothing is reported."""

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.classification import Net, data, loader


class TwoHeads(Net):
    def __init__(self):
        super().__init__({"a": "ce", "b": "ce"}, {"a": "accuracy", "b": "accuracy"})

    def forward(self, x):
        return {"a": self.net(x), "b": self.net(x)}


def labelled(*outputs):
    """A batch for each of the outputs, with the targets of that one alone."""
    x, y = data(8)
    return DataLoader([(x, {output: y}) for output in outputs], batch_size=None)


def test_an_output_that_never_has_a_target_is_named_once_for_each_stage():
    with pytest.warns(UserWarning, match="never computed") as caught:
        make_trainer(max_epochs=2, num_sanity_val_steps=1).fit(TwoHeads(), labelled("a", "a"), labelled("b"))
    names = [str(warning.message).partition(":")[0] for warning in caught if "never computed" in str(warning.message)]
    assert names == ["val_a_loss, val_a_accuracy", "train_b_loss, train_b_accuracy"]


def test_a_target_in_any_batch_or_loader_is_enough():
    model, trainer = TwoHeads(), make_trainer(max_epochs=1, num_sanity_val_steps=1)
    trainer.fit(model, labelled("a", "b"), [labelled("a"), labelled("a", "b")])
    trainer.test(model, [labelled("a"), labelled("b")], verbose=False)


def test_a_term_without_a_gradient_is_named_once_and_only_in_training():
    class Parts(Net):
        def extra_losses(self, outputs, batch):
            size = outputs.square().mean()
            return {"size": size, "detached": size.detach(), "number": size.item(), "off": 0}

    def errors(outputs, targets):
        return (outputs.argmax(1) != targets).float()

    watched = {"name": errors, "scale": 0}
    model = Parts({"name": "sum", "terms": {"ce": "ce", "errors": errors, "watched": watched}}, None)
    make_trainer().validate(model, loader(*data(16)), verbose=False)
    with pytest.warns(UserWarning, match="has no gradient") as caught:
        make_trainer(max_epochs=2).fit(model, loader(*data(16)), loader(*data(16)))
    names = [str(warning.message).split("'")[1] for warning in caught if "has no gradient" in str(warning.message)]
    assert names == ["detached", "errors_loss", "number"]


def test_a_container_names_it_too():
    with pytest.warns(UserWarning, match="the term 'kl' has no gradient"):
        lx.LossesContainer("mse")(torch.ones(2, requires_grad=True), torch.ones(2), regularization_losses={"kl": 1.0})
