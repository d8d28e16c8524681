"""`EMA`, against an average that is computed from each step's weights."""

import copy
import math
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer, on_cpu
from tests.support.ranks import CONFIG_FOR_FSDP, Sharded, fsdp, own_batches
from tests.support.resuming import (
    Alternating,
    Plain,
    Supervised,
    assert_exact,
    assert_same,
    fit,
    sample,
    shuffled,
    validation,
    weights,
)


def copied(module):
    return {name: value.detach().cpu().clone() for name, value in module.state_dict().items()}


class Watch(L.Callback):
    """Keeps the live weights after each update, and those that each validation has."""

    def __init__(self):
        self.live, self.validated = {}, {}

    def on_train_batch_end(self, trainer, module, *_):
        self.live.setdefault(trainer.global_step, copied(module))

    def on_validation_batch_start(self, trainer, module, *_):
        self.validated[trainer.global_step] = copied(module)

    def average(self, until, decay, first=1, every=1, warmup=False):
        if until < first:
            return self.live[until]
        average = {name: value.double() for name, value in self.live[first].items()}
        for count, step in enumerate(range(first + every, until + 1, every), 1):
            kept = min(decay, (1 + count) / (10 + count)) if warmup else decay
            average = {
                name: kept * value + (1 - kept) * self.live[step][name].double() for name, value in average.items()
            }
        return {
            name: average[name].to(value.dtype) if value.is_floating_point() else value
            for name, value in self.live[until].items()
        }


def watched(ema, model=Supervised, callbacks=(), **options):
    watch = Watch()
    return watch, fit(None, model=model, callbacks=lambda: [watch, ema, *callbacks], **options)


@pytest.mark.parametrize(
    ("options", "first", "accumulate"),
    [
        ({}, 1, 1),
        ({"start": 8}, 9, 1),
        ({"start": "2 epochs"}, 13, 1),
        ({"start": "1 epoch"}, 3, 4),
        ({"start": "50%", "every": 2}, 10, 1),
        ({"warmup": True, "every": 3}, 1, 1),
        ({"start": 100}, 101, 1),
    ],
    ids=str,
)
def test_validation_and_the_end_get_the_average_and_training_is_undisturbed(options, first, accumulate):
    watch, trainer = watched(lx.EMA(0.7, **options), accumulate_grad_batches=accumulate)
    expected = partial(
        watch.average, decay=0.7, first=first, **{key: options[key] for key in options.keys() - {"start"}}
    )
    assert len(watch.validated) == 3
    for step, found in [*watch.validated.items(), (trainer.global_step, weights(trainer))]:
        torch.testing.assert_close(dict(found), expected(step))
    plain = Watch()
    fit(None, model=Supervised, callbacks=lambda: [plain], accumulate_grad_batches=accumulate)
    assert_same(watch.live, plain.live)


class ScoresAtTheEnd(Supervised):
    """Its hooks write a buffer and a row, and merge and unmerge an adapter."""

    def __init__(self):
        super().__init__("adamw")
        self.register_buffer("best", torch.tensor(math.inf))

    def on_validation_epoch_start(self):
        self.net[0].weight += 0.1

    def on_validation_epoch_end(self):
        self.net[0].weight -= 0.1
        self.best.fill_(self.global_step)
        self.net[0].bias[0] = 7


def test_the_last_hooks_of_a_validation_get_the_average_and_keep_what_they_write():
    seen, after = [], {}

    def look(trainer, module):
        seen.append((trainer.global_step, copied(module)["net.0.weight"]))

    class Model(ScoresAtTheEnd):
        def on_validation_epoch_end(self):
            look(self.trainer, self)
            super().on_validation_epoch_end()

        def on_train_epoch_end(self):
            after[self.global_step] = copied(self)

    watch = Watch()
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    first, last = (LambdaCallback(on_validation_epoch_end=look) for _ in range(2))
    callbacks = [watch, first, lx.EMA(0.7), last, saver]
    fit(None, model=Model, callbacks=lambda: callbacks, enable_checkpointing=True, num_sanity_val_steps=0)
    assert (len(seen), len(after)) == (9, 3)
    for step, found in seen:
        torch.testing.assert_close(found, watch.average(step, 0.7)["net.0.weight"] + 0.1)
    for step, found in after.items():
        expected = copy.deepcopy(watch.live[step]) | {"best": torch.tensor(float(step))}
        expected["net.0.bias"][0] = 7
        assert_same(found, expected)
        assert_same(dict(torch.load(f"saved/step={step}.ckpt")["current_model_state"]), expected)


def test_a_switch_of_the_modules_own_around_validation_is_undisturbed():
    class Switches(Supervised):
        def on_validation_start(self):
            self.net[0].weight *= 2

        def on_validation_end(self):
            self.net[0].weight /= 2

    plain = Watch()
    fit(None, model=Switches, callbacks=lambda: [plain])
    assert_same(watched(lx.EMA(0.7), Switches)[0].live, plain.live)


def test_it_resumes_exactly_with_hooks_that_write_during_validation():
    assert_exact((7, 7), model=ScoresAtTheEnd, callbacks=lambda: [lx.EMA(0.7)])


def test_pruning_at_the_end_of_a_validation_keeps_the_live_weights():
    def cut(trainer, module):
        if trainer.current_epoch == 1:
            prune.l1_unstructured(module.net[0], "weight", 0.5)

    after = []
    hooks = LambdaCallback(on_validation_epoch_end=cut, on_train_epoch_end=lambda _, one: after.append(copied(one)))
    watch, _ = watched(lx.EMA(0.7), callbacks=[hooks])
    assert torch.equal(after[1]["net.0.weight_orig"], watch.live[12]["net.0.weight"])


class WithTables(Supervised):
    def __init__(self):
        super().__init__("adamw")
        self.register_buffer("index", torch.arange(169))
        self.register_buffer("table", torch.rand(100))
        self.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("centre", torch.zeros(3))
        self.twin = nn.Linear(4, 8)
        self.twin.weight = self.net[0].weight

    def forward(self, x):
        outputs = self.net(x)
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * outputs.detach().mean(0)  # a new tensor each time
            self.lowest.fill_(1 if self.global_step > 3 else math.inf)
        return outputs


def test_tables_masks_and_replaced_buffers():
    watch, trainer = watched(lx.EMA(0.9999), WithTables)
    final, first = weights(trainer), watch.live[1]
    assert_same(
        {name: final[name] for name in ("index", "table", "mask")},
        {name: first[name] for name in ("index", "table", "mask")},
    )
    assert final["lowest"] == 1
    torch.testing.assert_close(final["centre"], watch.average(18, 0.9999)["centre"])


def test_the_average_of_bfloat16_weights_moves():
    watch, trainer = watched(
        lx.EMA(0.999), partial(Supervised, {"name": "adamw", "lr": 0.05}), precision="bf16-true", max_epochs=20
    )
    expected = watch.average(120, 0.999)
    assert not torch.equal(expected["net.0.weight"], watch.live[1]["net.0.weight"])
    torch.testing.assert_close(dict(weights(trainer)), expected, rtol=1e-2, atol=1e-4)


class Thawing(Supervised):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.net[1].bias.requires_grad_(False)
        self.set_optimizer({"name": "sgd", "lr": 0.5}, trainable_only=False)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch == 1)


def test_a_layer_that_trains_only_for_a_while():
    watch, trainer = watched(lx.EMA(0.9), Thawing)
    torch.testing.assert_close(dict(weights(trainer)), watch.average(18, 0.9))


def test_frozen_weights_stay_out_of_a_lean_checkpoint():
    resume = {"save_frozen": False, "keep": None}
    fit("run", model=Thawing, callbacks=lambda: [lx.EMA(0.9)], resume=resume, max_steps=3)
    saved = torch.load(lx.latest_checkpoint("run"))
    assert {"net.0.weight", "net.1.bias"}.isdisjoint({*saved["state_dict"], *saved["current_model_state"]})


@pytest.mark.parametrize(
    ("model", "ema", "options"),
    [
        (Supervised, {"start": 4, "every": 2, "warmup": True}, {}),
        (Plain, {"start": "1 epoch"}, {"accumulate_grad_batches": 2, "crashes": (3, 5, 5)}),
        (Alternating, {}, {"val_check_interval": 2}),
        (WithTables, {}, {}),
        (Thawing, {}, {}),
        (partial(Supervised, "adamw"), {}, {"precision": "bf16-true"}),
    ],
    ids=["late", "accumulating", "phases", "buffers", "unfrozen", "bfloat16"],
)
def test_it_resumes_exactly(model, ema, options):
    assert_exact(model=model, callbacks=lambda: [lx.EMA(0.8, **ema)], **{"crashes": (3, 5, 7), **options})


def test_a_finished_run_is_left_alone_and_a_longer_one_trains_on_from_the_live_weights():
    options = {"model": partial(Supervised, "adamw"), "callbacks": lambda: [lx.EMA(0.8)]}
    short = fit("run", max_epochs=1, **options)
    assert_same(weights(fit("run", max_epochs=1, **options)), weights(short))
    assert_same(weights(fit("run", **options)), weights(fit("whole", **options)))


@pytest.mark.parametrize("only_weights", [False, True])
def test_the_best_checkpoint_has_the_weights_that_were_validated(only_weights):
    best = ModelCheckpoint("best", monitor="val_loss", save_weights_only=only_weights)
    watch, _ = watched(lx.EMA(0.8), WithTables, [best], enable_checkpointing=True)
    saved = torch.load(best.best_model_path)
    assert_same(copied(WithTables.load_from_checkpoint(best.best_model_path)), watch.validated[saved["global_step"]])


def test_a_checkpoint_from_inside_a_validation_and_a_failure_there_keep_the_live_weights():
    def fail(trainer, *_):
        trainer.save_checkpoint("inside.pt")
        raise KeyError

    watch, model = Watch(), Supervised()
    trainer = make_trainer(max_epochs=1, callbacks=[watch, lx.EMA(0.8), LambdaCallback(on_validation_batch_end=fail)])
    with pytest.raises(KeyError):
        trainer.fit(model, shuffled(), validation())
    saved = torch.load("inside.pt")
    assert_same(
        [saved["current_model_state"], copied(model), saved["state_dict"]],
        [watch.live[6], watch.live[6], watch.validated[6]],
    )


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("is_ours_first", [False, True])
def test_it_shares_its_checkpoints_with_lightnings_callback(is_ours_first):
    def run(callback, epochs, path=None):
        torch.manual_seed(0)
        model = Plain()
        model.net = nn.Linear(4, 3)
        model.on_after_batch_transfer = lambda batch, _: batch
        save = ModelCheckpoint("files", "{epoch}", save_top_k=-1, enable_version_counter=False)
        trainer = make_trainer(max_epochs=epochs, callbacks=[callback, save], enable_checkpointing=True)
        trainer.fit(model, validation(), ckpt_path=path)
        return copied(model)

    first, then = [EMAWeightAveraging(decay=0.8), lx.EMA(0.8)][:: -1 if is_ours_first else 1]
    whole = run(first, 3)
    torch.testing.assert_close(run(then, 3, "files/epoch=0.ckpt"), whole)


@pytest.mark.two_ranks
def test_two_ranks_validate_and_end_with_one_average_and_resume_exactly():
    options = {"model": partial(Supervised, "adamw"), "strategy": "ddp", "devices": 2, "train": lambda: shuffled(48)}
    assert_exact((3, 5), callbacks=lambda: [lx.EMA(0.8, start=2)], **options)
    watch, trainer = watched(lx.EMA(0.8), **options)
    expected = trainer.strategy.broadcast(watch.average(18, 0.8))
    torch.testing.assert_close([dict(weights(trainer)), watch.validated[18]], [expected, expected])


@pytest.mark.in_child
@pytest.mark.parametrize("like", ["cuda", "mps"])
def test_it_makes_no_step_wait_for_an_accelerator(like):
    model, data = WithTables(), DataLoader([sample(index) for index in range(24)], 4)
    model.net[3].p = 0
    twin = copy.deepcopy(model)
    make_trainer(max_epochs=2, callbacks=lx.EMA(0.8, start=2)).fit(twin, data, validation())
    install(like)
    make_device_trainer(max_epochs=2, callbacks=[lx.EMA(0.8, start=2)]).fit(model, data, validation())
    names = ["net.4.weight", "net.1.running_var", "centre", "index", "mask"]
    torch.testing.assert_close(
        [on_cpu(model.state_dict()[name]) for name in names],
        [twin.state_dict()[name] for name in names],
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.mark.two_ranks
def test_a_sharded_strategy_is_refused():
    with pytest.raises(ValueError, match="EMA: ModelParallelStrategy shards the weights"):
        fsdp(callbacks=lx.EMA()).fit(Sharded(CONFIG_FOR_FSDP), own_batches())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decay": 1}, "EMA: decay: 1 would keep the first weights"),
        ({"decay": 99.9}, "EMA: decay"),
        ({"start": 0.5}, "write '50%'"),
        ({"start": "10min"}, "EMA: start"),
        ({"every": 0}, "EMA: every"),
        ({"warmup": 100}, "EMA: warmup"),
    ],
)
def test_a_bad_value_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        lx.EMA(**options)


def test_a_second_average_is_refused():
    with pytest.raises(ValueError, match="another WeightAveraging"):
        fit(None, callbacks=lambda: [lx.EMA(), EMAWeightAveraging()])
    with pytest.raises(ValueError, match="StochasticWeightAveraging would also set the final weights"):
        fit(None, callbacks=lambda: [lx.EMA(), StochasticWeightAveraging(0.1)])
