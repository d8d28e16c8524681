import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.regression import (
    CONFIG,
    ByHand,
    Configured,
    Recording,
    assert_same_weights,
    loader,
    loss_of,
    make_net,
    two,
)


def fit(model, **options):
    trainer = make_trainer(**{"max_epochs": 1, **options})
    trainer.fit(model, loader())
    return trainer


def groups_of(trainer):
    names = {param: name for name, param in trainer.lightning_module.named_parameters()}
    return {
        group["name"]: ([names[param] for param in group["params"]], group["lr"], group["weight_decay"])
        for group in trainer.optimizers[0].param_groups
    }


GROUPED = {"name": "adamw", "lr": 0.1, "no_decay": True, "groups": {"head": {"params": "net.2.*", "lr": "2e-1"}}}


def test_one_optimizer_is_the_plain_class_with_its_groups():
    trainer = fit(Configured(GROUPED))
    assert type(trainer.optimizers[0]) is torch.optim.AdamW
    assert groups_of(trainer) == {
        "default": (["net.0.weight"], 0.1, 0.01),
        "default/no_decay": (["net.0.bias"], 0.1, 0),
        "head": (["net.2.weight"], 0.2, 0.01),
        "head/no_decay": (["net.2.bias"], 0.2, 0),
    }


def test_the_plan():
    model = Configured(CONFIG)
    model.net[0].bias.requires_grad_(False)
    assert model.optimizer_plan().splitlines() == [
        "group     optimizer  tensors  parameters  lr    weight_decay  schedule",
        "body      SGD        1        32          0.1   0             exponential per step, gamma 0.9",
        "head      AdamW      2        18          0.01  0.01          step per epoch, step_size 1",
        "(frozen)  -          1        8           -     -             -",
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "sgd", "params": "net.0.*"}, "no optimizer's `params` match 'net.2.weight', 'net.2.bias'"),
        (
            {"a": {"name": "sgd", "params": "net.0.*"}, "b": {"name": "sgd", "params": ["*.bias", "net.2.*"]}},
            r"optimizer\.b\.params: 'net\.0\.bias' would also be trained by 'a'",
        ),
        ({"a": "sgd", "b": "adam"}, "'a' and 'b' have no `params`"),
        ({"a": {"name": "sgd", "params": "*"}, "b": "adam"}, r"optimizer\.b: no parameter is left"),
        ({"name": "sgd", "groups": {"a": {"params": "*"}, "b": {"params": "*.bias"}}}, "also be in the group 'a'"),
        ({"name": "sgd", "no_decay": ["*.norm.*"]}, r"no_decay: pattern '\*\.norm\.\*' matches no parameter"),
        ({"lr": 0.1}, "has no 'name'"),
    ],
)
def test_a_wrong_share_out_raises(config, message):
    with pytest.raises(ValueError, match=message):
        fit(Configured(config))


def test_a_tied_weight_matches_under_any_name_and_is_trained_once():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    net[1].weight = net[0].weight
    groups = groups_of(fit(Configured({"tied": {"name": "sgd", "params": "net.1.weight"}, "rest": "sgd"}, net)))
    assert groups["tied"][0] == ["net.0.weight"]
    assert len(groups["rest"][0]) == 4


def test_parameters_built_in_configure_model():
    class Late(Configured):
        def configure_model(self):
            self.net = make_net()

    fit(late := Late(CONFIG, nn.Identity()))
    fit(early := Configured(CONFIG))
    assert_same_weights(late, early)


def test_lazy_layers_train():
    model = Configured("adamw", nn.LazyLinear(2))
    assert len(fit(model).optimizers[0].state) == 2


class Thaw(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.requires_grad_(True)


def test_a_parameter_that_is_unfrozen_later_is_trained_or_named():
    def frozen(**options):
        model = Configured(GROUPED, **options)
        model.net[0].requires_grad_(False)
        return model

    with pytest.raises(ValueError, match=r"'net\.0\.weight', 'net\.0\.bias' became trainable.*trainable_only=False"):
        fit(frozen(), max_epochs=2, callbacks=Thaw())
    fit(model := frozen(trainable_only=False), max_epochs=2, callbacks=Thaw())
    assert not torch.equal(model.net[0].weight, make_net()[0].weight)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: Configured(CONFIG), {"lr/body", "lr/head"}),
        (lambda: ByHand(two), {"lr/SGD", "lr/AdamW"}),
        (
            lambda: Configured({"a": {"name": "sgd", "params": "*.bias"}, "b": "adam"}),
            {"lr-CombinedOptimizer/a", "lr-CombinedOptimizer/b"},
        ),
        (lambda: Configured({"name": "sgd", "scheduler": "cosine"}), {"lr"}),
        (lambda: Configured(GROUPED | {"scheduler": "cosine", "no_decay": False}), {"lr/default", "lr/head"}),
    ],
)
def test_the_rate_monitor_has_one_name_a_group(make, names):
    monitor = callbacks.LearningRateMonitor("step")
    fit(model := make(), callbacks=monitor, logger=CSVLogger("."), log_every_n_steps=1)
    assert set(monitor.lrs) == names
    assert sorted(rates[-1] for rates in monitor.lrs.values()) == sorted(model.rates[-1])


class Swept(Configured):
    """Notes the rates that the steps really use."""

    def configure_optimizers(self):
        result = super().configure_optimizers()
        self.used = []
        for child in result[0][0].children:
            child.register_step_pre_hook(lambda child, *_: self.used.append(child.param_groups[0]["lr"]))
        return result


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize("own_attribute", [False, True])
def test_lr_find_keeps_the_groups_in_proportion_and_its_rate_is_used(as_callback, own_attribute):
    model = Swept(CONFIG)
    if own_attribute:
        model.learning_rate = 0.1
    if as_callback:
        fit(model, max_epochs=5, callbacks=(finder := callbacks.LearningRateFinder(1e-4, 1, 30)))
        found = finder.optimal_lr.suggestion()
    else:
        trainer = make_trainer(max_epochs=5)
        found = Tuner(trainer).lr_find(model, loader(), min_lr=1e-4, num_training=30).suggestion()
        assert model.used[::2] == pytest.approx([rate * 10 for rate in model.used[1::2]])
        assert_same_weights(model.net, make_net())
        trainer.fit(model, loader())
    assert model.used[-70:-66] == pytest.approx([found, found / 10, found * 0.9, found / 10])
    assert getattr(model, "learning_rate" if own_attribute else "lr") == found


def test_lr_find_on_optimizers_built_by_hand():
    model = ByHand(two)
    finder = Tuner(make_trainer(max_epochs=10)).lr_find(model, loader(), num_training=30, update_attr=False)
    assert finder.suggestion() > 0
    assert_same_weights(model.net, make_net())


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=0.01)


def biases_apart(net):
    first, second = torch.optim.SGD([net[2].bias], lr=0.1), torch.optim.Adam([net[2].weight], lr=0.1)
    return [(first, None, False), (second, torch.optim.lr_scheduler.LambdaLR(second, lambda t: 0.9**t), False)]


SPLIT = {"a": {"name": "muon", "params": "*.weight", "scheduler": "cosine"}, "b": {"name": "adamw"}}
FINETUNED = {
    "one": lambda: Configured(GROUPED | {"scheduler": "one_cycle"}),
    "several": lambda: Configured(SPLIT),
    "all frozen": lambda: Configured(CONFIG),
    "by hand": lambda: ByHand(biases_apart),
}


@pytest.mark.parametrize("make", FINETUNED.values(), ids=FINETUNED)
@pytest.mark.slow
def test_finetuning_trains_the_unfrozen_layer_and_resumes(make):
    saver = callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fit(whole := make(), max_epochs=4, callbacks=[Unfreeze(), saver], enable_checkpointing=True)
    assert not any(map(torch.equal, whole.net.parameters(), make_net().parameters()))
    assert whole.rates[7][-1] == 0.01
    assert all(0 < rates[-1] <= 0.01 for rates in whole.rates[7:])
    for epoch in (0, 1):
        trainer = make_trainer(max_epochs=4, callbacks=Unfreeze())
        trainer.fit(resumed := make(), loader(), ckpt_path=f"saved/epoch={epoch}.ckpt")
        assert_same_weights(resumed, whole)


def test_an_unfrozen_layer_gets_its_optimizer_and_no_decay():
    groups = groups_of(fit(Configured(GROUPED), max_epochs=2, callbacks=Unfreeze()))
    assert groups["added2/default"] == (["net.0.weight"], 0.01, 0.01)
    assert groups["added2/default/no_decay"] == (["net.0.bias"], 0.01, 0)
    muon, adamw = fit(model := Configured(SPLIT), max_epochs=2, callbacks=Unfreeze()).optimizers[0].children
    assert model.net[0].weight in muon.state
    assert model.net[0].bias in adamw.state


def test_early_stopping():
    assert fit(Configured(CONFIG), max_epochs=9, callbacks=callbacks.EarlyStopping("flat_epoch")).current_epoch == 4


@pytest.mark.parametrize("whole", [False, True])
def test_patterns_are_the_same_under_compile(whole):
    class Silent(Configured):  # torch.compile can't trace Lightning's self.log
        def training_step(self, batch, batch_idx):
            return loss_of(self.net, batch)

    model = Silent(CONFIG)
    if not whole:
        model.net = torch.compile(model.net, backend="eager")
    fit(torch.compile(model, backend="eager") if whole else model)
    fit(eager := Configured(CONFIG))
    assert all(map(torch.equal, model.parameters(), eager.parameters()))


def test_swa_works_with_one_scheduler_and_refuses_two():
    def averaging():
        return callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)

    fit(
        model := Configured(CONFIG | {"body": {"name": "sgd", "params": "net.0.*"}}),
        max_epochs=4,
        callbacks=averaging(),
    )
    assert model.rates[-1] == pytest.approx([0.05, 0.05])
    with pytest.raises(Exception, match="more than 1 `lr_scheduler`"):
        fit(model := Configured(CONFIG), max_epochs=4, callbacks=averaging())
    assert not model.rates


def test_under_manual_optimization_it_hands_over_each_optimizer():
    class Manual(Configured):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(loss_of(self.net, batch))
            for optimizer in self.optimizers():
                optimizer.step()
            for scheduler in self.lr_schedulers()[: 1 + self.trainer.is_last_batch]:
                scheduler.step()

    config = copy.deepcopy(CONFIG)
    config["head"]["scheduler"]["warmup"] = 3
    manual = Manual(config)
    manual.automatic_optimization = False
    fit(manual, max_epochs=2)
    fit(automatic := Configured(config), max_epochs=2)
    assert_same_weights(manual, automatic)


def test_the_module_stays_plain():
    fit(model := Configured(CONFIG))
    assert list(model.state_dict()) == list(Recording().state_dict())
    assert pickle.loads(pickle.dumps(model)).optimizer_plan() == copy.deepcopy(model).optimizer_plan()


@pytest.mark.parametrize("mixin", [lx.OptimizerMixin, lx.InitializerMixin, lx.AlternatingMixin])
def test_the_wrong_order_of_bases_raises(mixin):
    with pytest.raises(TypeError, match="Put it last"):
        type("Wrong", (L.LightningModule, mixin), {})


def test_a_missing_set_optimizer_is_named():
    with pytest.raises(ValueError, match=r"Call self\.set_optimizer"):
        fit(type("Bare", (lx.OptimizerMixin, Recording), {})())
