"""The optimizers of schedulefree, pytorch_optimizer and transformers, and ZeRO, against a plain loop."""

import contextlib
import copy
import importlib
import sys
import types
import warnings

import lightning as L
import pytest
import pytorch_optimizer as po
import schedulefree
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import optim

import lightning_extras as lx
from tests.support import make_trainer, ranks, resuming
from tests.support.regression import assert_same_weights, loader, loss_of, make_batches, make_net

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
FIRST = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "params": "net.0.*"}
FREE = {"name": "schedulefree.AdamWScheduleFree", "lr": 0.05}
SAM = {"name": "pytorch_optimizer.SAM", "lr": 0.1, "options": {"base_optimizer": "torch.optim.SGD", "rho": 0.5}}
LOOKAHEAD = {"name": "pytorch_optimizer.Lookahead", "lr": 0.01, "options": {"optimizer": "adamw", "k": 3}}


def adafactor(params):
    from transformers import Adafactor

    return Adafactor(params)


CASES = {
    "lookahead": (LOOKAHEAD, lambda params: po.Lookahead(optim.AdamW(params, lr=0.01), k=3)),
    "sam": (SAM, lambda params: po.SAM(params, optim.SGD, rho=0.5, lr=0.1)),
    "schedulefree": (FREE, lambda params: schedulefree.AdamWScheduleFree(params, lr=0.05)),
    "its_closure_form": ({"name": schedulefree.SGDScheduleFreeClosure}, schedulefree.SGDScheduleFreeClosure),
    "starts_in_training": ({"name": po.ScheduleFreeAdamW}, po.ScheduleFreeAdamW),
    "wrapper_with_modes": (
        {"name": po.ScheduleFreeWrapper, "optimizer": optim.RMSprop, "momentum": 0.8},
        lambda params: po.ScheduleFreeWrapper(optim.RMSprop(params), momentum=0.8),
    ),
    "state_of_no_parameter": ({"name": po.MADGRAD}, po.MADGRAD),
    "reads_the_loss_and_has_no_rate": ({"name": po.AliG}, po.AliG),
    "rate_is_none": pytest.param({"name": "transformers.Adafactor"}, adafactor, marks=pytest.mark.slow),
}


class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.net = make_net()
        self.set_optimizer(optimizer)
        self.set_loss(lambda outputs, targets: (outputs - targets).square().mean())

    def forward(self, x):
        return self.net(x)


def by_hand(build, beside=False, batches=None, reduce=None):
    """Train as each package's README says. Return the net, and each epoch's mean training and validation loss."""
    net, batches, losses = make_net(), batches or make_batches(), []
    first = optim.SGD(net[0].parameters(), lr=0.1, momentum=0.9) if beside else None
    optimizer = build(list((net[2] if beside else net).parameters()))
    repeats = isinstance(optimizer, po.SAM) or "Closure" in type(optimizer).__name__
    for _ in range(2):
        getattr(optimizer, "train", list)()
        training = []
        for batch in batches:

            def closure(batch=batch, training=training):
                net.zero_grad()
                (loss := loss_of(net, batch)).backward()
                if reduce:
                    reduce(list(net.parameters()))
                return loss

            training.append(closure())
            if first:
                first.step()
            optimizer.step(closure if repeats else lambda training=training: training[-1])
        getattr(optimizer, "eval", list)()
        losses.append([torch.stack(part).mean().item() for part in (training, [loss_of(net, one) for one in batches])])
    return net, losses


def fit(config, *callbacks, **options):
    trainer = make_trainer(**{"max_epochs": 2, "callbacks": list(callbacks), "num_sanity_val_steps": 1, **options})
    model = Net(config)
    with resuming.expect_crash(callbacks):
        trainer.fit(model, loader(), loader())
    return model


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside"])
@pytest.mark.parametrize(("config", "build"), CASES.values(), ids=CASES)
def test_it_equals_a_plain_loop_through_a_resume(config, build, beside):
    expected, losses = by_hand(build, beside)
    config = {"first": FIRST, "other": config} if beside else config
    for crash in (5, 4, 3, -1):  # so that runs go on inside an epoch, and after a validation
        model = fit(config, lx.AutoResume("run", 1, background=False), resuming.At(crash))
    assert_same_weights(model.net, expected)
    assert model.trainer.callback_metrics["val_loss"].item() == pytest.approx(losses[-1][1])
    if "Closure" not in str(build):  # which evaluates the loss at other weights
        assert model.trainer.callback_metrics["train_loss"].item() == pytest.approx(losses[-1][0])


def test_sam_logs_the_loss_before_its_ascent_at_each_step():
    model = fit(SAM, max_steps=1, logger=resuming.Records(), log_every_n_steps=1)
    assert model.logger.rows[0, "train_loss_step"] == pytest.approx(loss_of(make_net(), make_batches()[0]).item())


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"accumulate_grad_batches": 2}, "accumulate_grad_batches: SAM evaluates"), ({"precision": "bf16-mixed"}, None)],
)
def test_sam_under_other_settings(options, message, beside):
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        model = fit({"first": FIRST, "sam": SAM} if beside else SAM, **options)
        assert model.trainer.callback_metrics["val_loss"] < loss_of(make_net(), make_batches()[0]) + 1


@pytest.mark.parametrize(("config", "build"), [CASES["sam"], CASES["lookahead"]], ids=["sam", "lookahead"])
def test_multi_optim_steps_and_saves_them_in_a_loop_of_ones_own(config, build):
    model, state = Net("sgd"), None
    for batch in make_batches() * 2:
        multi = lx.MultiOptim.from_config(model, {"first": FIRST, "other": config})
        if state:
            multi.load_state_dict(state)
        multi.step(lambda batch=batch, multi=multi: (multi.zero_grad(), loss_of(model.net, batch).backward()))
        state = copy.deepcopy(multi.state_dict())
    assert_same_weights(model.net, by_hand(build, beside=True)[0])


def test_a_wrapper_takes_groups_clipping_a_schedule_and_parameters_that_join_later():
    class Joining(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.net[0].requires_grad_(True)
                self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    model = Joining(LOOKAHEAD | {"no_decay": True, "scheduler": "linear", "clip_value": 1e-12})
    model.net[0].requires_grad_(False)
    make_trainer(max_epochs=2).fit(model, loader())
    groups = model.trainer.optimizers[0].optimizer.param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0, 0.01), (0, 0)] * 2
    torch.testing.assert_close(model.net[2].bias, make_net()[2].bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "val_loss"},
        {"monitor": "val_loss", "save_weights_only": True},
        {"monitor": "val_loss", "save_on_train_epoch_end": False},
        {"every_n_train_steps": 14, "save_weights_only": True},
    ],
)
def test_a_saved_file_and_the_final_weights_are_the_average(options):
    expected, _ = by_hand(CASES["schedulefree"][1])
    model = fit(FREE, best := ModelCheckpoint("best", **options), enable_checkpointing=True)
    torch.testing.assert_close(model.net.state_dict(), expected.state_dict())
    loaded = Net.load_from_checkpoint(best.best_model_path, optimizer=FREE)
    torch.testing.assert_close(loaded.net.state_dict(), expected.state_dict())


def test_lightnings_own_checkpoint_resumes_an_average():
    whole = fit(FREE, ModelCheckpoint("all", save_top_k=-1), enable_checkpointing=True)
    make_trainer(max_epochs=2).fit(model := Net(FREE), loader(), loader(), ckpt_path="all/epoch=0-step=7.ckpt")
    assert_same_weights(model, whole)


def test_a_run_that_stops_or_ends_at_its_average_goes_on_exactly():
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    fit(FREE, lx.AutoResume("run"), Stop())
    make_trainer(max_steps=10, callbacks=[lx.AutoResume("run")]).fit(
        Net(FREE), loader(), loader(), ckpt_path=lx.latest_checkpoint("run")
    )
    expected, _ = by_hand(CASES["schedulefree"][1])
    for _ in range(2):  # the second finds the run finished
        with resuming.caught():
            assert_same_weights(fit(FREE, lx.AutoResume("run")).net, expected)


def test_a_wrapper_does_not_hide_the_modes():
    inner = {"optimizer": "schedulefree.AdamWScheduleFree", "k": 100}
    model = fit({"name": po.Lookahead, "lr": 0.05, "options": inner})
    assert_same_weights(model.net, by_hand(CASES["schedulefree"][1])[0])


@pytest.mark.slow
def test_lr_find_sweeps_an_optimizer_with_modes():
    assert (
        Tuner(make_trainer(max_epochs=1)).lr_find(Net(FREE), loader(make_batches(20)), num_training=20).suggestion() > 0
    )


@pytest.mark.two_ranks
def test_zero_schedulefree_and_sam_resume_on_two_ranks():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of torch.jit, in torch's own code
        importlib.import_module("torch.distributed.optim")  # for the dotted path

    zero = {"name": "torch.distributed.optim.ZeroRedundancyOptimizer", "lr": 0.01, "weight_decay": 0}
    zero["options"] = {"optimizer_class": "torch.optim.AdamW"}
    cases = [(zero, lambda params: optim.AdamW(params, 0.01, weight_decay=0)), CASES["schedulefree"], CASES["sam"]]
    for index, ((config, build), beside) in enumerate([(cases[0], False), *((case, True) for case in cases)]):
        for crash in (5, 6, -1):
            model = Net({"first": FIRST, "other": config} if beside else config)
            trainer = ranks.ddp(callbacks=[lx.AutoResume(f"run{index}", 4), resuming.At(crash)])
            with resuming.expect_crash(crash > 0):
                trainer.fit(model, loader(ranks.own_batches()), loader())
        assert_same_weights(model.net, by_hand(build, beside, ranks.own_batches(), ranks.average_over_ranks)[0])


@pytest.mark.two_ranks
def test_shards_are_averaged_too_and_a_wrapper_is_refused_there():
    class Validated(ranks.Sharded):
        def validation_step(self, batch, batch_idx):
            loss_of(self.net, batch)

    config = FREE | {"foreach": False}
    ranks.fsdp().fit(model := Validated(config), loader(), loader())
    whole = Net(config)
    lx.initialize(whole.net, "orthogonal", seed=1)
    ranks.ddp().fit(whole, loader(), loader())
    torch.testing.assert_close(ranks.full(model), list(whole.parameters()))
    with pytest.raises(ValueError, match="ModelParallelStrategy can't save the state of Lookahead"):
        ranks.fsdp().fit(ranks.Sharded(LOOKAHEAD), loader())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scheduler": "cosine"}, r"optimizer\.scheduler: AliG has no rate to schedule"),
        ({"layer_decay": 0.5}, "AliG has no rate for lr_scale or layer_decay"),
    ],
)
def test_what_needs_a_rate_is_refused_without_one(fields, message):
    with pytest.raises(ValueError, match=message):
        Net({"name": po.AliG, **fields}).optimizer_plan()


def test_step_decay_refuses_an_optimizer_without_a_rate():
    with pytest.raises(ValueError, match="StepDecay: AliG has no rate"):
        fit({"name": po.AliG}, lx.StepDecay())


def test_a_state_that_a_resume_would_refuse_is_reported_at_the_first_save():
    with pytest.warns(UserWarning, match=r"(?s)holds a LMONorm.*weights_only=False"):
        fit({"name": po.SCION}, lx.AutoResume("run", 3), resuming.At(5))
    model = Net({"name": po.SCION})
    make_trainer(max_epochs=2, callbacks=[lx.AutoResume("run", 3)]).fit(model, loader(), loader(), weights_only=False)
    assert_same_weights(model.net, by_hand(po.SCION)[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": po.Lion, "weight_decy": 0.1}, "Lion names no option 'weight_decy'.*Did you mean 'weight_decay'"),
        ({"name": po.Lion, "sheduler": "cosine"}, "Did you mean 'scheduler'"),
        ({"name": po.Lion, "learning_rate": 0.1}, "Write `lr: 0.1`"),
        ({"name": po.Lion, "groups": {"g": {"ndim": 1, "lr_scael": 2}}}, r"groups\.g: .*Did you mean 'lr_scale'"),
        ({"name": po.SAM, "base_optimizer": po.Lion, "beta": (0.9, 0.9)}, "Did you mean 'betas'"),
    ],
)
def test_a_near_miss_that_kwargs_would_swallow_warns(config, message):
    with pytest.warns(UserWarning, match=message):
        Net(config)


def test_other_keywords_pass_quietly_and_the_inner_optimizer_is_checked():
    assert lx.build_optimizer(make_net(), po.ScheduleFreeAdamW, use_palm=True).defaults["use_palm"]
    with pytest.raises(ValueError, match="AdamW has no option 'alpah'.*Did you mean 'alpha'"):
        Net(LOOKAHEAD | {"alpah": 0.5})


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("antigravity.Fly", r"optimizer\.base_optimizer: .* has not imported"),
        ("torch.nn.Linear", "is not a loaded Optimizer class"),
    ],
)
def test_a_class_as_an_option_follows_the_rule_for_dotted_paths(path, message):
    with pytest.raises(ValueError, match=message):
        Net({"name": po.SAM, "base_optimizer": path})
    assert "antigravity" not in sys.modules


def test_a_factory_that_asks_for_text_gets_text():
    def typed(groups, base: str):
        return optim.SGD(groups, lr=len(base))

    def untyped(groups, base):
        return optim.SGD(groups, lr=len(base))

    for factory in (typed, untyped):
        assert lx.build_optimizer(make_net(), factory, base="torch.optim.SGD").defaults["lr"] == 15


def test_a_lazy_package_is_searched_and_never_made_to_import(monkeypatch):
    package, part = types.ModuleType("lazy"), types.ModuleType("lazy.part")
    package.__getattr__, package.__dir__ = pytest.fail, lambda: ["Fast"]
    monkeypatch.setitem(sys.modules, "lazy", package)
    with pytest.raises(ValueError, match="Add `from lazy import Fast`"):
        Net("lazy.Fast")
    part.Fast = optim.SGD
    monkeypatch.setitem(sys.modules, "lazy.part", part)
    assert type(lx.build_optimizer(make_net(), "lazy.Fast")) is optim.SGD
