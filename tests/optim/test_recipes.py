"""The fields of fine-tuning and pretraining recipes, against the same recipe in a plain loop."""

import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.tuner import Tuner
from torch import nn, optim

import lightning_extras as lx
from tests.support import make_trainer, ranks, resuming
from tests.support.recipes import RECIPE, Blocks, train_recipe_by_hand, unfused
from tests.support.regression import (
    Configured,
    assert_same_weights,
    loader,
    loss_of,
    make_batches,
    make_net,
    plain_loop,
    scaler_plugin,
)

FALLING_DECAY = {"weight_decay": {"name": "linear", "end": 0.0}}


def assert_close_weights(net, expected):
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_whole_recipe_equals_a_plain_loop(accumulate):
    model = Configured(unfused(RECIPE), Blocks())
    make_trainer(max_epochs=2, accumulate_grad_batches=accumulate).fit(model, loader())
    assert_close_weights(model.net, train_recipe_by_hand(make_batches(), accumulate=accumulate))


@pytest.mark.two_ranks
def test_the_whole_recipe_on_two_ranks():
    model = Configured(unfused(RECIPE), Blocks())
    ranks.ddp().fit(model, loader(ranks.own_batches()))
    assert_close_weights(model.net, train_recipe_by_hand(ranks.own_batches(), reduce=ranks.average_over_ranks))


@pytest.mark.two_ranks
def test_clipping_and_curves_on_shards_resume_and_equal_those_of_whole_weights():
    config = {"name": "adamw", "lr": 0.01, "clip_norm": 0.1, "layer_decay": 0.5, "schedules": FALLING_DECAY}
    whole = Configured(config, lx.initialize(make_net(), "orthogonal", seed=1))
    ranks.ddp().fit(whole, loader(ranks.own_batches()))
    with pytest.raises(resuming.Crash):
        trainer = ranks.fsdp(callbacks=[lx.AutoResume("run", 3), resuming.At(10)])
        trainer.fit(ranks.Sharded(config), loader(ranks.own_batches()))
    ranks.fsdp(callbacks=[lx.AutoResume("run", 3)]).fit(model := ranks.Sharded(config), loader(ranks.own_batches()))
    torch.testing.assert_close(ranks.full(model), list(whole.parameters()))


def test_the_whole_recipe_in_a_loop_of_ones_own_and_through_its_state():
    def build():
        model = nn.ModuleDict({"net": Blocks()})
        return model, lx.MultiOptim.from_config(model, unfused(RECIPE), total_steps=14)

    model, multi = build()
    for step, batch in enumerate(make_batches() * 2):
        if step == 4:
            states = copy.deepcopy((model.state_dict(), multi.state_dict()))
            model, multi = build()
            model.load_state_dict(states[0])
            multi.load_state_dict(states[1])
        multi.zero_grad()
        loss_of(model.net, batch).backward()
        multi.step()
    assert_close_weights(model.net, train_recipe_by_hand(make_batches()))


def test_the_whole_recipe_under_manual_optimization():
    class Manual(Configured):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(loss_of(self.net, batch))
            for optimizer in self.optimizers():
                optimizer.step()
            self.lr_schedulers().step()

    make_trainer(max_epochs=2).fit(model := Manual(unfused(RECIPE), Blocks()), loader())
    assert_close_weights(model.net, train_recipe_by_hand(make_batches()))


@pytest.mark.slow
def test_the_whole_recipe_resumes_exactly():
    def fit(callbacks):
        monitor = LearningRateMonitor(log_weight_decay=True)
        trainer = make_trainer(max_epochs=2, callbacks=[*callbacks, monitor], logger=resuming.Records())
        trainer.fit(Configured(RECIPE, Blocks()), loader())

    lx.check_resume(fit, steps=[1, 4, 7, 10])


def test_the_plan_shows_each_field():
    rows = [row.split() for row in Configured(RECIPE, Blocks()).optimizer_plan().splitlines()]
    assert {row[0]: float(row[4]) for row in rows[1:]} == pytest.approx(
        {
            "matrices": 0.02,
            "rest/no_decay": 1e-2,
            **{f"rest/layer.{index}/no_decay": 1e-2 * 0.75 ** (3 - index) for index in range(3)},
            **dict.fromkeys(["rest/before_layers", "rest/before_layers/no_decay"], 1e-2 * 0.75**4),
            **dict.fromkeys(["rest/head", "rest/head/no_decay"], 0.1),
        },
        rel=1e-5,
    )
    lines = {row[0]: " ".join(row) for row in rows}
    assert lines["matrices"].endswith("clip_norm 0.05 momentum: linear, start 0.85, end 0.95, total 6 steps")
    assert "min_lr 0.001 clip_value 0.02 weight_decay: cosine, end 0.4; beta1: linear, end 0.8" in lines["rest/head"]
    assert "weight_decay" not in lines["rest/head/no_decay"]


def names_in(optimizer, model):
    names = {param: name for name, param in model.named_parameters()}
    return [[names[param] for param in group["params"]] for group in optimizer.param_groups]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ndim": 2}, [["0.weight", "2.weight"]]),
        ({"ndim": [1, 2], "exclude": "2.*"}, [["0.weight", "0.bias"]]),
        ({"params": "2.*", "ndim": "1"}, [["2.bias"]]),
        ({"groups": {"g": {"ndim": 1, "exclude": ["0.*"]}}}, [["0.weight", "0.bias", "2.weight"], ["2.bias"]]),
        ({"groups": {"g": lx.GroupSpec(ndim=2, lr_scale=2)}}, [["0.bias", "2.bias"], ["0.weight", "2.weight"]]),
        ({"no_decay": [True, "2.weight"]}, [["0.weight"], ["0.bias", "2.weight", "2.bias"]]),
        ({"no_decay": "auto"}, [["0.weight", "2.weight"], ["0.bias", "2.bias"]]),
    ],
)
def test_choosing_parameters(fields, expected):
    assert names_in(lx.build_optimizer(net := make_net(), "adamw", **fields), net) == expected


def test_auto_asks_each_module_for_names_globs_and_submodules_and_true_does_not():
    class Listing(nn.Sequential):
        def no_weight_decay(self):
            return ["0", "1.w*"]

    net = nn.Sequential(nn.Linear(2, 2, False), Listing(*(nn.Linear(2, 2, False) for _ in range(3))))
    sizes = {
        repr(no_decay): list(map(len, names_in(lx.build_optimizer(net, "adamw", no_decay=no_decay), net)))
        for no_decay in (True, "auto", ["auto", "0.weight"])
    }
    assert sizes == {"True": [4], "'auto'": [2, 2], "['auto', '0.weight']": [1, 3]}


def test_a_parameter_called_auto_is_still_a_pattern():
    net = nn.ParameterDict({"auto": torch.ones(2, 2), "bias": torch.ones(2)})
    assert names_in(lx.build_optimizer(net, "adamw", no_decay="auto"), net) == [["bias"], ["auto"]]


def test_a_scale_multiplies_the_default_rate_of_a_class_or_a_factory():
    group = {"head": {"params": "2.*", "lr_scale": 4}}
    for name, rate in (("adadelta", 1.0), (lambda groups: optim.SGD(groups, lr=0.5), 0.5)):
        assert [one["lr"] for one in lx.build_optimizer(make_net(), name, groups=group).param_groups] == [
            rate,
            4 * rate,
        ]


def test_a_field_that_the_class_has_as_an_argument_too_asks_for_options():
    class Own(optim.SGD):
        def __init__(self, params, clip_norm=None, lr_scale=1, **options):
            super().__init__(params, **options)
            self.given = clip_norm

    class Derived(Own):
        def __init__(self, params, **options):
            super().__init__(params, **options)

    for kind in (Own, Derived):
        with pytest.raises(ValueError, match="optimizer.clip_norm: 5 could be .* under `options`"):
            lx.build_optimizer(make_net(), {"name": kind, "clip_norm": 5})
        clipping = lx.build_optimizer(net := make_net(), {"name": kind, "clip_norm": 1, "options": {"clip_norm": None}})
        net[2].bias.grad = torch.tensor([3.0, 4.0])
        clipping.step()
        assert clipping.given is None and net[2].bias.grad.tolist() == pytest.approx([0.6, 0.8])
        groups = {"head": {"params": "2.*", "options": {"lr_scale": 3}}}
        spec = {"name": kind, "lr": 0.1, "groups": groups, "options": {"clip_norm": 5}}
        built = lx.build_optimizer(make_net(), spec)
        assert (built.given, built.param_groups[1]["lr_scale"], built.param_groups[1]["lr"]) == (5, 3, 0.1)
    with pytest.raises(ValueError, match="sgd has no option 'clip_norm'"):
        lx.build_optimizer(make_net(), {"name": "sgd", "options": {"clip_norm": 1}})


def test_a_fields_name_can_be_a_label():
    assert "layers" in Configured({"layers": {"name": "sgd"}}).optimizer_plan()


def test_clipping_sees_unscaled_gradients():
    model, net = Configured({"name": "sgd", "lr": 0.1, "clip_norm": 0.3, "foreach": False}), make_net()
    make_trainer(max_epochs=2, plugins=[scaler_plugin()]).fit(model, loader())
    skipped = plain_loop(
        net,
        [(optim.SGD(net.parameters(), 0.1), None, False)],
        make_batches(),
        clip=lambda params: nn.utils.clip_grad_norm_(params, 0.3),
        dtype=torch.float16,
        scaler=torch.amp.GradScaler("cpu", init_scale=2.0**19),
    )
    assert 0 < skipped < 14
    assert_same_weights(model.net, net)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"clip_norm": 1}, {"gradient_clip_val": 2}, r"clip_norm: 1 and the Trainer's gradient_clip_val=2 would both"),
        ({"clip_value": 1, "fused": True}, {"plugins": [scaler_plugin(1.0)]}, "scaler leaves gradients scaled"),
        ({"schedules": FALLING_DECAY}, {"max_epochs": -1}, r"schedules\.weight_decay: .* Give `total` in steps"),
    ],
)
def test_what_the_trainer_rules_out_is_refused_before_any_update(config, options, message):
    model = Configured({"name": "adamw", **config})
    with pytest.raises(ValueError, match=message):
        make_trainer(**{"max_epochs": 1, **options}).fit(model, loader())
    assert_same_weights(model.net, make_net())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ndim": 3}, r"optimizer: no parameter fits \{'ndim': \[3\]\}"),
        ({"ndim": "two"}, r"optimizer\.ndim: 'two' is not a finite number"),
        ({"exclude": "head.*"}, r"optimizer\.exclude: pattern 'head\.\*' matches no parameter"),
        ({"exclude": "net.2.*"}, r"no optimizer's `params` match 'net\.2\.weight'"),
        ({"groups": {"g": {"ndim": 1, "lr": 1, "lr_scale": 2}}}, r"groups\.g: it has both lr 1 and lr_scale 2"),
        ({"groups": {"g": {"ndim": 1, "lr_scale": -1}}}, r"groups\.g\.lr_scale: -1 is too small"),
        ({"groups": {"g": {"ndim": 1, "scheduler": "cosine"}}}, "'scheduler' is no setting of a group.*another optim"),
        ({"groups": {"g": {"ndim": 1, "no_decay": True}}}, "Write `weight_decay: 0` here"),
        ({"clip_norm": 1, "clip_value": 1}, "both clip_norm and clip_value"),
        ({"clip_norm": 0}, r"clip_norm: 0 would erase"),
        ({"schedules": {"lr": {"name": "linear", "end": 0}}}, "Move this schedule to `scheduler`"),
        ({"schedules": {"name": "linear"}}, "names no number to schedule"),
        ({"schedules": {"weight_decay": "cosine"}}, "runs from `start` to `end`"),
        ({"schedules": {"weight_decay": {"name": "one_cycle", "end": 1}}}, "has no end to reach"),
        ({"schedules": {"momentum": {"name": "linear", "end": 0.5}}}, "AdamW has no such number.*'beta1'"),
        ({"schedules": {"beta2": {"name": "linear", "end": 1.5}}}, r"beta2\.end: 1\.5 is too large"),
        ({"schedules": FALLING_DECAY, "weight_decay": 0}, "is 0 in every group"),
        ({"schedules": {"beta1": {"name": "linear", "end": 0.5}}, "scheduler": "one_cycle"}, "cycle_momentum: false"),
        ({"scheduler": {"name": "cosine", "min_lr": 1}}, "min_lr: 1 is above the optimizer's rate, 0.001"),
        ({"scheduler": {"name": "wsd", "min_lr": 1e-5, "final": 0.1}}, "both min_lr 1e-05 and final 0.1"),
        ({"scheduler": {"name": "cosine", "interval": "validation"}}, "'validation' is for plateau, not cosine"),
    ],
)
def test_mistakes_name_their_place(fields, message):
    with pytest.raises(ValueError, match=message):
        Configured({"name": "adamw", **fields}).optimizer_plan()


@pytest.mark.parametrize("fields", [{"layer_decay": 0.5}, {"no_decay": "auto"}, {"exclude": "0.*"}])
def test_fields_that_need_the_model_say_so(fields):
    with pytest.raises(ValueError, match="Pass the model"):
        lx.build_optimizer(make_net().parameters(), "adamw", **fields)


def test_build_optimizer_refuses_to_lose_a_curve():
    with pytest.raises(ValueError, match="that of 'weight_decay' would be lost"):
        lx.build_optimizer(make_net(), "adamw", schedules=FALLING_DECAY)


class Decays(Configured):
    def on_before_optimizer_step(self, optimizer):
        self.rates.append([(group["lr"], group["weight_decay"]) for group in optimizer.param_groups])


def test_a_curve_may_start_at_zero_and_end_before_the_run():
    curve = {"name": "wsd", "start": 0, "end": 1, "total": "1 epoch", "options": {"decay": 4}}
    model = Decays({"name": "adamw", "no_decay": True, "schedules": {"weight_decay": curve}})
    make_trainer(max_steps=9).fit(model, loader())
    assert [groups[0][1] for groups in model.rates] == [0, 0, 0, 0, 0.25, 0.5, 0.75, 1, 1]
    assert {groups[1][1] for groups in model.rates} == {0}
    assert [config.scheduler.last_epoch for config in model.trainer.lr_scheduler_configs] == [9]


def test_a_curve_counts_only_its_own_turns():
    class Turns(lx.AlternatingMixin, Decays):
        def phase_loss(self, phase, batch):
            return loss_of(self.net, batch)

    model = Turns({"a": {"name": "sgd", "weight_decay": 1, "ndim": 1, "schedules": FALLING_DECAY}, "b": "sgd"})
    model.set_phases(["a", "a", "b"], same_batch=True)
    make_trainer(max_steps=2).fit(model, loader())
    assert [groups[0][1] for groups in model.rates] == [1, 0.75, 0, 0.5, 0.25, 0]


def test_a_group_that_joins_later_follows_the_curve_from_its_own_value():
    class Joining(Decays):
        def on_train_batch_end(self, *_):
            if self.global_step == 1:
                self.net[0].requires_grad_(True)
                self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters(), "weight_decay": 2.0})

    model = Joining({"name": "sgd", "weight_decay": 1, "schedules": FALLING_DECAY})
    model.net[0].requires_grad_(False)
    make_trainer(max_steps=4).fit(model, loader())
    assert [groups[-1][1] for groups in model.rates] == [1, 2, 1, 0.5]


BASE = {"name": "sgd", "lr": 0.1, "weight_decay": 0.5, "layer_decay": 0.5, "groups": {"g": {"ndim": 1, "lr_scale": 2}}}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"schedules": FALLING_DECAY}),
        ({"schedules": FALLING_DECAY}, {}),
        ({"schedules": FALLING_DECAY}, {"schedules": {"weight_decay": {"name": "cosine", "end": 1}}}),
        ({"schedules": FALLING_DECAY}, {"schedules": FALLING_DECAY, "weight_decay": 0.2}),
        ({}, {"layer_decay": 0.9, "groups": {"g": {"ndim": 1, "lr_scale": 3}}, "clip_norm": 1}),
        ({"scheduler": "cosine"}, {"scheduler": {"name": "cosine", "min_lr": 0.01}}),
    ],
)
def test_a_changed_field_is_refused_or_applied_from_the_resumed_step(old, new):
    def fit(config, *callbacks):
        make_trainer(max_steps=7, callbacks=list(callbacks)).fit(model := Decays(BASE | config), loader())
        return model.rates

    with pytest.raises(resuming.Crash):
        fit(old, lx.AutoResume("run", 3), resuming.At(4))
    with pytest.raises(ValueError, match="the optimizer config has changed"):
        fit(new, lx.AutoResume("run", 3))
    with pytest.warns(UserWarning, match="applies from step 3 on"):
        assert fit(new, lx.AutoResume("run", 3, on_change="apply")) == fit(new)[3:]


@pytest.mark.parametrize("name", ["linear", "cosine", "polynomial", "wsd"])
def test_min_lr_is_the_end_of_the_optimizers_own_rate_even_if_no_group_has_that(name):
    groups = {"all": {"params": "*", "lr_scale": 3}}
    model = Configured({"name": "sgd", "lr": 0.1, "groups": groups, "scheduler": {"name": name, "min_lr": "1e-3"}})
    make_trainer(max_epochs=1).fit(model, loader())
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(3e-3)


@pytest.mark.slow
def test_min_lr_stays_a_rate_after_lr_find():
    model = Configured({"name": "sgd", "lr": 0.5, "layer_decay": 0.5, "scheduler": {"name": "linear", "min_lr": 1e-9}})
    trainer = make_trainer(max_epochs=1)
    data = loader(make_batches(25))
    suggestion = Tuner(trainer).lr_find(model, data, num_training=25, max_lr=0.1).suggestion()
    model.rates.clear()
    trainer.fit(model, data)
    assert model.rates[0] == pytest.approx([suggestion, suggestion / 2])
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([1e-9 / 2, 1e-9 / 4], abs=0)


def test_a_module_with_the_recipe_can_be_pickled_and_run_briefly():
    model = pickle.loads(pickle.dumps(Configured(RECIPE, Blocks())))
    L.Trainer(accelerator="cpu", fast_dev_run=True, enable_progress_bar=False).fit(model, loader())
    assert model.first_rates == [0.02]


def test_a_schedulers_own_warmup_goes_under_options():
    def ramp(optimizer, warmup):
        return optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / warmup))

    model = Configured(
        {"name": "sgd", "lr": 1, "scheduler": {"name": ramp, "interval": "step", "options": {"warmup": 2}}}
    )
    make_trainer(max_steps=4).fit(model, loader())
    assert model.first_rates == [0, 0.5, 1, 1]
