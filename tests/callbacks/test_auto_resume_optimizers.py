"""Each parameter gets its own optimizer state back, and a schedule keeps its place in the run."""

import importlib
import itertools
import math
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn, optim
from torch.distributed import fsdp
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import Observer, make_trainer
from tests.support.children import on_ranks
from tests.support.ranks import FsdpOnCpu
from tests.support.resuming import At, Augmented, assert_same, caught, expect_crash, seed_generators, validation

ADAM = {"name": "adam", "lr": 0.05}


class Heads(Observer, lx.SupervisedMixin, L.LightningModule):
    """`optimizer` is a config, or a function of the module. `rates` has the first group's values at each update."""

    notes = ("rates",)

    def __init__(self, optimizer=ADAM, order=("main", "auxiliary"), **options):
        super().__init__()
        self.heads, self.rates = nn.ModuleDict(), []
        for key in order:
            torch.manual_seed(len(key))
            self.heads[key] = nn.Linear(4, 3)
        torch.manual_seed(0)
        self.by_hand = optimizer if callable(optimizer) else None
        self.set_loss("cross_entropy")
        if self.by_hand is None:
            self.set_optimizer(optimizer, **options)

    def forward(self, x):
        return self.heads["main"](x) + 0.01 * self.heads["auxiliary"](x)

    def configure_optimizers(self):
        return self.by_hand(self) if self.by_hand else super().configure_optimizers()

    def on_before_optimizer_step(self, optimizer):
        self.rates.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]))


def fit(folder, model, crash=None, *, batch_size=4, rows=16, callbacks=(), ranks=1, resume=None, **options):
    seed_generators(0)
    callbacks = [*callbacks, *([At(crash)] if crash else []), lx.AutoResume(folder, **{"every": 1, **(resume or {})})]
    devices = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer = make_trainer(callbacks=callbacks, **{"max_epochs": 2, "limit_val_batches": 0, **devices, **options})
    with expect_crash(bool(crash)):
        trainer.fit(model, DataLoader(Augmented(rows), batch_size))
    return model


def weights(model):
    params = dict(model.named_parameters())
    return {name: one.full_tensor() if hasattr(one, "full_tensor") else one.detach() for name, one in params.items()}


OPTIMIZERS = {
    "config": ADAM,
    "several": {"weights": ADAM | {"params": "*.weight"}, "rest": {"name": "sgd", "lr": 0.1, "momentum": 0.9}},
    "a group for each layer": lambda self: optim.Adam([{"params": one.parameters()} for one in self.heads.values()]),
    "one flat history": lambda self: optim.LBFGS(self.parameters(), 0.1, max_iter=2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_moments_follow_their_parameter_when_layers_are_registered_in_another_order(name):
    class Quiet(Heads):
        def on_before_optimizer_step(self, optimizer):
            pass

    fit("run", Quiet(OPTIMIZERS[name]), 4)
    resumed = fit("run", Quiet(OPTIMIZERS[name], ("auxiliary", "main")))
    assert_same(weights(resumed), weights(fit("straight", Quiet(OPTIMIZERS[name]))))


def test_so_they_do_from_a_file_of_lightnings_own():
    first = make_trainer(max_epochs=1, limit_val_batches=0)
    first.fit(Heads(), DataLoader(Augmented(16), 4))
    first.save_checkpoint("first.ckpt")
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, callbacks=[lx.AutoResume("run")])
    trainer.fit(Heads(order=("auxiliary", "main")), DataLoader(Augmented(16), 4), ckpt_path="first.ckpt")
    moments = [
        {name: one.optimizers[0].state[param]["exp_avg"] for name, param in one.lightning_module.named_parameters()}
        for one in (first, trainer)
    ]
    assert_same(*moments)


def test_a_parameter_in_another_group_is_refused():
    def split(first, second):
        def configure(self):
            groups = [[self.get_parameter(f"heads.{name}") for name in names] for names in (first, second)]
            return optim.Adam([{"params": group} for group in groups])

        return Heads(configure)

    fit("run", split(["main.weight", "main.bias"], ["auxiliary.weight", "auxiliary.bias"]), 3)
    with pytest.raises(ValueError, match="the groups differ in heads.main.bias, heads.auxiliary.bias"):
        fit("run", split(["main.weight", "auxiliary.bias"], ["auxiliary.weight", "main.bias"]))


class Thawing(Heads):
    """Adds its second head to the optimizer in its second epoch."""

    def __init__(self):
        super().__init__(lambda self: optim.Adam(self.heads["main"].parameters(), 0.05))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": self.heads["auxiliary"].parameters(), "lr": 0.2})


def test_a_group_that_a_hook_has_added_comes_back():
    fit("run", Thawing(), 7)
    assert_same(weights(fit("run", Thawing())), weights(fit("straight", Thawing())))


def adafactor():
    from transformers import Adafactor

    return {"name": Adafactor, "lr": 0.01, "relative_step": False, "scale_parameter": False}


@pytest.mark.parametrize("several", [False, True])
def test_a_state_keeps_its_type(several):
    config = {"main": adafactor() | {"params": "heads.main.*"}, "rest": ADAM} if several else adafactor()
    run = lambda folder, *crash: fit(folder, Heads(config), *crash, precision="bf16-true")  # noqa: E731
    run("run", 4)
    assert_same(weights(run("run")), weights(run("straight")))


def test_a_state_in_its_weights_type_follows_them_to_another_precision():
    fit("run", Heads(), 4)
    resumed = fit("run", Heads(), precision="64-true")
    assert {state["exp_avg"].dtype for state in resumed.trainer.optimizers[0].state.values()} == {torch.float64}


# Shards


class Sharded(Heads):
    def configure_model(self):
        for layer in self.heads.values():
            fsdp.fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


class Thawed(Sharded):
    """Also keeps an average of its shards, and a copy of them from its second epoch on."""

    def __init__(self, *arguments):
        super().__init__(ADAM, *arguments, trainable_only=False)
        self.heads["main"].requires_grad_(False)

    def on_train_start(self):
        self.average = self.heads["main"].bias.detach().clone()

    def on_train_epoch_start(self):
        self.heads["main"].requires_grad_(self.current_epoch >= 1)
        self.copied = self.heads["auxiliary"].bias.detach().clone()

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.heads["auxiliary"].bias.detach(), 0.5)
        self.heads["main"].bias.data += 0.1 * (self.average - self.copied)


class Late(Sharded):
    """Its second optimizer has no state when the first checkpoints are saved."""

    def __init__(self, *arguments):
        super().__init__(
            lambda self: [optim.Adam(self.heads[key].parameters()) for key in sorted(self.heads)], *arguments
        )
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers()[: self.current_epoch + 1]:
            optimizer.step()
        self.zero_grad()


PARTLY_STATELESS = {"main": {"name": "sgd", "lr": 0.1, "params": "heads.main.*"}, "rest": ADAM}
SHARDED = [Thawed, Late, partial(Sharded, PARTLY_STATELESS), partial(Sharded, {"name": "sgd", "lr": 0.1})]


@pytest.mark.two_ranks
@pytest.mark.parametrize("as_folder", [True, False])
def test_fsdp2_resumes_whichever_parameters_have_a_state(as_folder):
    def run(folder, model, *crash, every=1):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=as_folder)
        return fit(folder, model, *crash, strategy=strategy, devices=2, resume={"every": every})

    for index, model in enumerate(SHARDED):
        run(f"run{index}", model(), 4 if model is Thawed else 2)
        resumed = run(f"run{index}", model(("auxiliary", "main")), every=99)
        assert_same(weights(resumed), weights(run(f"straight{index}", model(), every=99)))


@pytest.mark.two_ranks
@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:.*(CPU|ShardedTensor|_get_pg_default)"
)  # torch's, about FSDP
@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_fsdp_resumes(kind):
    for config in (fsdp.FullStateDictConfig, fsdp.FullOptimStateDictConfig):
        # From the CPU to the CPU is no copy, and torch then frees or reuses what it has returned.
        config.offload_to_cpu = property(lambda _: False, lambda *_: None)

    def run(folder, config, *crash, every=1):
        strategy = FsdpOnCpu(state_dict_type=kind)
        return weights(fit(folder, Heads(config), *crash, strategy=strategy, devices=2, resume={"every": every}))

    for index, config in enumerate([ADAM, {"name": "sgd", "lr": 0.1}]):
        run(f"run{index}", config, 4)
        assert_same(run(f"run{index}", config, every=99), run(f"straight{index}", config, every=99), str(config))


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:`torch.jit.*` is deprecated")
def test_zero_resumes_with_layers_in_another_order():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = lambda self: ZeroRedundancyOptimizer(self.parameters(), optim.Adam, lr=0.05)  # noqa: E731
    fit("run", Heads(zero), 3, ranks=2)
    resumed = fit("run", Heads(zero, ("auxiliary", "main")), ranks=2)
    assert_same(weights(resumed), weights(fit("straight", Heads(zero), ranks=2)))


# Schedules


def cosine(share):
    return (1 + math.cos(math.pi * share)) / 2


SCHEDULED = {"name": "sgd", "lr": 0.1, "weight_decay": 0.2, "schedules": {"weight_decay": {"name": "linear", "end": 0}}}
SCHEDULERS = {
    "cosine": "cosine",
    "warm-up in epochs": {"name": "linear", "warmup": "3 epochs"},
    "warm-up over": {"name": "wsd", "warmup": "25%", "decay": "2 epochs"},
    "total in epochs": {"name": "cosine", "total": "3 epochs", "final": 0.1},
    "per epoch": {"name": "cosine", "interval": "epoch", "warmup": "1 epoch"},
    "torch's": "one_cycle",
    "Hugging Face's": {"name": "transformers.get_linear_schedule_with_warmup", "warmup": "25%"},
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("new", [{"batch_size": 2}, {"accumulate_grad_batches": 2}], ids=["smaller", "accumulated"])
def test_a_schedule_goes_on_from_the_same_share_of_the_run(name, new):
    importlib.import_module("transformers.optimization")

    def rates(folder, *crash, **options):
        with caught():
            return fit(
                folder, Heads(SCHEDULED | {"scheduler": SCHEDULERS[name]}), *crash, max_epochs=4, **options
            ).rates

    rates("run", 7)  # the last save is in the middle of the second epoch
    resumed = rates("run", 3, **new)[: 2 if "batch_size" in new else 1] + rates("run", resume={"every": 99}, **new)
    straight = rates("straight", resume={"every": 99}, **new)
    expected = straight[len(straight) * 3 // 8 :]
    if name == "per epoch":  # its rate stays for the rest of an epoch
        assert resumed[0][0] == pytest.approx(0.1)
    assert [*itertools.chain(*resumed)] == pytest.approx([*itertools.chain(*expected)])


@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"total": 12}])
def test_a_schedule_in_steps_goes_on_counting_them(limit):
    scheduler = {"name": "cosine", **({"total": 12, "final": 0.0} if "total" in limit else {})}
    options = {"max_epochs": 9, "max_steps": 12}
    model = lambda: Heads({"name": "sgd", "lr": 0.1, "scheduler": scheduler})  # noqa: E731
    fit("run", model(), 7, **options)
    with caught():
        rates = fit("run", model(), batch_size=2, **options).rates
    assert [rate for rate, _ in rates] == pytest.approx([0.1 * cosine(step / 12) for step in range(6, 12)])


def test_so_does_a_scheduler_of_the_users_own_whose_length_is_the_runs():
    def configure(self):
        optimizer = optim.SGD(self.parameters(), 0.1)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    fit("run", Heads(configure), 5)
    with pytest.warns(UserWarning, match="T_max was 8 and is 16"):
        rates = fit("run", Heads(configure), batch_size=2).rates
    assert [rate for rate, _ in rates] == pytest.approx([0.1 * cosine(step / 16) for step in range(8, 16)])


def cosine_rates(crash, ranks):
    with caught():
        model = fit("run", Heads({"name": "sgd", "lr": 0.1, "scheduler": "cosine"}), crash, ranks=ranks, max_epochs=4)
    return [rate for rate, _ in model.rates]


@pytest.mark.slow
def test_a_cosine_goes_on_along_its_curve_on_two_ranks():
    cosine_rates(9, 1)
    assert on_ranks(cosine_rates, None, 2)[1] == pytest.approx([0.1 * cosine(step / 8) for step in range(4, 8)])


def test_a_schedule_follows_reloaded_loaders_that_grow():
    class Growing(Heads):
        def train_dataloader(self):
            return DataLoader(Augmented(8 * (self.current_epoch + 1)), 4)

    model = Growing({"name": "sgd", "lr": 0.1, "scheduler": "cosine"})
    make_trainer(max_epochs=3, limit_val_batches=0, reload_dataloaders_every_n_epochs=1).fit(model)
    shares = [(epoch + step / (2 * epoch + 2)) / 3 for epoch in range(3) for step in range(2 * epoch + 2)]
    assert [rate for rate, _ in model.rates] == pytest.approx([0.1 * cosine(share) for share in shares])


# Optimizers that average


@pytest.mark.parametrize("optimizer", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_a_schedule_free_file_holds_the_average_and_resumes_at_the_training_point(optimizer):
    import schedulefree

    model = lambda: Heads({"name": getattr(schedulefree, optimizer), "lr": 0.1})  # noqa: E731
    fit("run", model(), 4, callbacks=[ModelCheckpoint("own", every_n_train_steps=3)], enable_checkpointing=True)
    stopped, straight = fit("stopped", model(), max_steps=3), fit("straight", model(), resume={"every": 99})
    for path in (lx.latest_checkpoint("run"), lx.latest_checkpoint("own")):
        assert_same(torch.load(path)["state_dict"], stopped.state_dict())
    (scored,) = make_trainer().validate(model(), validation(), ckpt_path=lx.latest_checkpoint("run"), verbose=False)
    assert [scored] == make_trainer().validate(stopped, validation(), verbose=False)
    assert_same(weights(fit("run", model())), weights(straight))
