"""Under DDP, parameters that are unfrozen in mid-run train as they do in one process."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch.nn import functional as F

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import ddp, rank
from tests.support.regression import assert_same_weights, loader, make_batches, make_net
from tests.support.resuming import At, expect_crash


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, initial_denom_lr=1)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = make_net()

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.1, momentum=0.5)


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def with_mixin(mixin, base=Plain):
    model = type("Net", (mixin, base), {})()
    if mixin is lx.OptimizerMixin:
        model.set_optimizer({"name": "sgd", "lr": 0.1})
    return model


def fit(model, make, batches, *callbacks, **options):
    with expect_crash(callbacks):
        make(max_epochs=3, callbacks=[Unfreeze(), *callbacks], **options).fit(model, loader(batches))
    return model


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:The provided params to be frozen already exist")
def test_with_any_mixin_and_with_auto_resume():
    both = [make_batches(4, seed) for seed in (0, 1)]
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*both, strict=True)]
    mixins = (lx.OptimizerMixin, lx.InitializerMixin, lx.LossMixin, lx.MetricsMixin)
    runs = [(mixin, Plain, 1 + index % 2) for index, mixin in enumerate(mixins)] + [(lx.LossMixin, Manual, 1)]
    for mixin, base, accumulate in runs:
        split = fit(with_mixin(mixin, base), ddp, both[rank()], accumulate_grad_batches=accumulate)
        whole = fit(with_mixin(mixin, base), make_trainer, joined, accumulate_grad_batches=accumulate)
        torch.testing.assert_close(split.state_dict(), whole.state_dict())
        assert not split.net[0].weight.equal(make_net()[0].weight)

    straight = fit(Plain(), ddp, both[rank()], lx.AutoResume("straight"))
    torch.testing.assert_close(straight.state_dict(), fit(Plain(), make_trainer, joined).state_dict())
    for crash in ([At(3)], [At(4)], []):
        resumed = fit(Plain(), ddp, both[rank()], lx.AutoResume("run", every=1), *crash)
    assert_same_weights(resumed, straight)


@pytest.mark.two_ranks
def test_a_layer_that_only_one_rank_uses_and_one_that_none_does():
    class Branching(lx.InitializerMixin, Plain):
        def __init__(self):
            super().__init__()
            self.branch, self.idle = (torch.nn.Parameter(torch.zeros(()), requires_grad=False) for _ in range(2))

        def on_train_start(self):
            self.requires_grad_(True)

        def training_step(self, batch):
            return super().training_step(batch) + (3 * self.branch if rank() else 0)

    ddp(max_steps=1).fit(model := Branching(), loader())
    assert (model.branch.grad, model.idle.grad) == (1.5, None)
