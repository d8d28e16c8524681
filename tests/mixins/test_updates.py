"""An update doesn't depend on how its batch is split into ranks and accumulated batches."""

import copy
import random
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extras as lx
from lightning_extras.callbacks.scoring import ScoringCallback
from tests.support import accelerator, classification, make_trainer
from tests.support.accelerator import install, make_device_trainer, on_cpu
from tests.support.children import on_ranks
from tests.support.ranks import ddp, fsdp, rank
from tests.support.regression import scaler_plugin
from tests.support.resuming import Crash, expect_crash

WIDTH, CLASSES, CLASS_WEIGHTS = 5, 3, [0.1, 1.0, 7.0]
SGD = {"name": "sgd", "lr": 0.3, "momentum": 0.5}
ADAM = {"name": "adam", "lr": 0.03, "eps": 1e-2}  # with a smaller `eps`, Adam would hide a wrong scale
OPTIMIZERS = {
    "sgd": {"body": SGD},
    "adam": {"body": ADAM},
    "fused": {"body": ADAM | {"fused": True}},  # this one unscales inside its step
    "several": {"body": SGD | {"params": "body.*"}, "head": ADAM},
}
LOSSES = {
    "labels": {"kind": "ce"},
    "class weights": {"kind": {"name": "ce", "weight": CLASS_WEIGHTS}},
    "mask": {"size": "mse"},
    "same positions": {"kind": "ce", "size": {"name": "mse", "scale": 2}},
    "other positions": {"kind": "ce", "size": {"name": "mse", "scale": 2}},
    "sum": {"kind": {"name": "ce", "reduction": "sum", "scale": 0.1}},
    "sum and mean": {"kind": {"name": "ce", "reduction": "sum", "scale": 0.1}, "size": {"name": "mse", "scale": 2}},
}


@dataclass(frozen=True)
class Case:
    seed: int = 0
    ranks: int = 1
    batches: int = 5
    accumulate: int = 3
    loss: str = "labels"
    optimizer: str = "sgd"
    step: str = "mixin"  # or "own", "twice", "phases" or "same batch"
    extra: str | None = None  # a term in `extra_losses`
    clip: float | None = None
    scaler: bool = False
    crash: int | None = None
    empty: float = 0.2  # the share of batches in which nothing counts
    full: bool = False  # whether all batches have the same size, and all positions count

    @classmethod
    def draw(cls, seed, ranks):
        pick = random.Random(seed).choice
        step = ("mixin", "own", "mixin", "twice", "phases", "same batch")[seed % 6]
        accumulate = pick([1, 2, 3, 4] if ranks > 1 else [2, 3, 4])
        losses = list(LOSSES)
        loss = pick(losses if step != "twice" else [*losses[3:5], "sum and mean"])
        optimizer = "several" if step in ("phases", "same batch") else pick(list(OPTIMIZERS))
        extra = (
            pick([None, "penalty", "activity" if accumulate == 1 or loss == "sum" else None, "pair"])
            if step == "mixin"
            else None
        )
        scaler = pick([False, True])
        clip = None if scaler and optimizer == "fused" else pick([None, 0.2])
        crash = pick([None, None, 1])
        return cls(seed, ranks, pick([5, 6, 7]), accumulate, loss, optimizer, step, extra, clip, scaler, crash)

    def data(self, rank):
        """A rank's batches: inputs, labels with -100 for padding, sizes, and the mask of the sizes."""
        generator, batches = torch.Generator().manual_seed(100 * self.seed + rank), []
        for _ in range(self.batches):
            rows = 2 if self.full else int(torch.randint(1, 5, (), generator=generator))
            x, sizes = (torch.randn(rows, WIDTH, columns, generator=generator) for columns in (4, 2))
            kept, other = torch.rand(2, rows, WIDTH, generator=generator) < (1 if self.full else 0.6)
            kept = kept & (self.full or torch.rand((), generator=generator) >= self.empty)
            labels = torch.randint(CLASSES, (rows, WIDTH), generator=generator).masked_fill(~kept, -100)
            batches.append((x, labels, sizes, other if self.loss in ("other positions", "sum and mean") else kept))
        return batches

    def loader(self, rank=0):
        return DataLoader(self.data(rank), batch_size=None)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, CLASSES + 2)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=x.is_cuda):  # on the CPU, a scaler is tested without the rounding
            outputs = self.head(self.body(x).tanh())
        return {"kind": outputs[..., :CLASSES], "size": outputs[..., CLASSES:]}

    def penalty(self):
        return self.head.weight.square().sum() / 10


def of_some_positions(outputs, batch):
    chosen = batch[0][..., 0] > 0.5
    return outputs["size"][..., 0].square().where(chosen, 0).sum() / chosen.sum().clamp_min(1), chosen.sum()


def plain_loss(case, net, batch):
    x, labels, sizes, known = batch
    outputs, loss = net(x), 0
    if "kind" in LOSSES[case.loss]:
        weight = torch.tensor(CLASS_WEIGHTS) if case.loss == "class weights" else None
        is_sum = case.loss.startswith("sum")
        reduction = "mean" if (labels >= 0).any() and not is_sum else "sum"
        loss = F.cross_entropy(outputs["kind"].flatten(0, 1), labels.flatten(), weight, reduction=reduction)
        loss = loss * (0.1 if is_sum else 1)
    if "size" in LOSSES[case.loss]:
        error = F.mse_loss(outputs["size"][known], sizes[known], reduction="mean" if known.any() else "sum")
        loss = loss + error * (1 if case.loss == "mask" else 2)
    if case.extra == "pair":
        loss = loss + of_some_positions(outputs, batch)[0]
    elif case.extra is not None:
        loss = loss + (net.penalty() if case.extra == "penalty" else outputs["kind"].square().mean())
    return loss


def plain_run(case, *, by_batch=False):
    """Train with torch alone, on one big batch for each update. Return what `Watch` notes, and the weights."""
    net, data = Layers(), [case.data(rank) for rank in range(case.ranks)]
    optimizers = {}
    for label, spec in OPTIMIZERS[case.optimizer].items():
        params = (getattr(net, label) if case.optimizer == "several" else net).parameters()
        options = {key: value for key, value in spec.items() if key not in ("name", "params")}
        optimizers[label] = (torch.optim.SGD if spec["name"] == "sgd" else torch.optim.Adam)(params, **options)
    grads, losses = [], []
    for step, start in enumerate(range(0, case.batches, case.accumulate)):
        batches = [batch for own in data for batch in own[start : start + case.accumulate]]
        net.zero_grad()
        if by_batch:
            loss = sum(plain_loss(case, net, batch) for batch in batches) / len(batches)
            (loss * len(batches) / (case.accumulate * case.ranks)).backward()
        else:
            loss = plain_loss(case, net, [torch.cat(column) for column in zip(*batches, strict=True)])
            (loss + (net.penalty() if case.step == "own" else 0)).backward()
        turns = [list(optimizers.values())]
        if case.step == "phases":
            turns = [[turns[0][step % 2]]]
        elif case.step == "same batch":
            turns = [[optimizer] for optimizer in turns[0]]
        for turn in turns:
            params = [param for optimizer in turn for param in optimizer.param_groups[0]["params"]]
            grads.append([param.grad.clone() for param in params])
            if case.clip:
                nn.utils.clip_grad_norm_(params, case.clip)
            for optimizer in turn:
                optimizer.step()
        losses.append(loss.detach())
    return grads, losses, list(net.parameters())


class Shared(Layers):
    def __init__(self, case, normalize="update"):
        super().__init__()
        self.case = case
        self.set_loss(LOSSES[case.loss], normalize=normalize)

    def unpack_batch(self, batch):
        return batch[0], {"kind": batch[1], "size": batch[2]}, None, {"size": batch[3]}

    def loss_of(self, batch, outputs=None, names=("kind", "size")):
        x, targets, _, mask = self.unpack_batch(batch)
        return self.compute_loss(outputs or self(x), {name: targets[name] for name in names}, mask=mask)


class Supervised(Shared, lx.SupervisedMixin, L.LightningModule):
    def __init__(self, case, normalize="update"):
        super().__init__(case, normalize)
        self.set_optimizer(OPTIMIZERS[case.optimizer])

    def extra_losses(self, outputs, batch):
        if self.case.extra is None:
            return {}
        if self.case.extra == "pair":
            return {"extra": of_some_positions(outputs, batch)}
        return {"extra": self.penalty() if self.case.extra == "penalty" else outputs["kind"].square().mean()}

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard([self.body], mesh=self.device_mesh["data_parallel"])
            fully_shard([self.head], mesh=self.device_mesh["data_parallel"])


class OwnStep(Shared, lx.LossMixin, L.LightningModule):
    def training_step(self, batch):
        if self.case.step == "own":
            return {"loss": self.loss_of(batch) + self.penalty()}
        outputs = self(batch[0])
        with torch.no_grad():
            self.loss_of(batch)  # one that isn't trained on counts for nothing
        return self.loss_of(batch, outputs, ["kind"]) + self.loss_of(batch, outputs, ["size"])

    def configure_optimizers(self):
        if self.case.optimizer == "several":
            return lx.MultiOptim.from_config(self, OPTIMIZERS["several"]).to_lightning()
        options = dict(OPTIMIZERS[self.case.optimizer]["body"])
        return (torch.optim.SGD if options.pop("name") == "sgd" else torch.optim.Adam)(self.parameters(), **options)


class Phases(Shared, lx.AlternatingMixin, lx.LossMixin, L.LightningModule):
    def __init__(self, case, normalize="update"):
        super().__init__(case, normalize)
        self.set_optimizer(OPTIMIZERS["several"])
        self.set_phases(["body", "head"], same_batch=case.step == "same batch")

    def on_train_batch_start(self, batch, batch_idx):
        self.before = {name: param.detach().clone() for name, param in self.body.named_parameters()}

    def phase_loss(self, phase, batch):
        """The head's turn must not see the body's update of this step, or it would have no big batch to equal."""
        if phase == "body" or self.case.step == "phases":
            return self.loss_of(batch)
        with torch.autocast(self.device.type, enabled=False):
            outputs = self.head(F.linear(batch[0], **self.before).tanh())
        return self.loss_of(batch, {"kind": outputs[..., :CLASSES], "size": outputs[..., CLASSES:]})


MODULES = {"mixin": Supervised, "own": OwnStep, "twice": OwnStep, "phases": Phases, "same batch": Phases}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


class Watch(L.Callback):
    """Notes the gradients that a user's hook sees, and each update's logged loss."""

    def __init__(self, case):
        self.case, self.grads, self.losses, self.has_crashed = case, [], {}, False

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step
        if self.step == self.case.crash and not self.has_crashed:
            self.has_crashed = True
            raise Crash

    def on_before_optimizer_step(self, trainer, module, optimizer):
        is_scaled = self.case.scaler and self.case.optimizer == "fused"
        scale = trainer.precision_plugin.scaler.scale(torch.ones((), device=module.device)) if is_scaled else 1
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self.grads.append([whole(param.grad) / scale for param in params])

    def on_train_batch_end(self, trainer, *_):
        self.losses[self.step] = trainer.callback_metrics.get("train_loss_step")


def run(case, make=make_trainer, module=None, *, callbacks=(), **options):
    watch = Watch(case)
    options |= {"max_epochs": 1, "accumulate_grad_batches": case.accumulate, "gradient_clip_val": case.clip}
    for _ in range(1 if case.crash is None else 2):
        saver = [] if case.crash is None else [lx.AutoResume(f"run{case.seed}", every=1)]
        plugins = {"plugins": scaler_plugin(2.0**8, growth_interval=1)} if case.scaler else {}
        model = MODULES[case.step](case) if module is None else module
        trainer = make(callbacks=[watch, *saver, *callbacks], **plugins | options)
        with expect_crash(case.crash is not None and not watch.has_crashed):
            trainer.fit(model, case.loader(rank() if case.ranks > 1 else 0))
    return on_cpu([watch.grads, list(watch.losses.values()), [whole(param) for param in model.parameters()]])


def assert_close(actual, expected, case, tolerance=2e-5):
    torch.testing.assert_close(actual, list(expected), rtol=tolerance, atol=tolerance, msg=lambda x: f"{case}\n{x}")


def check(case, *arguments, **options):
    assert_close(run(case, *arguments, **options), plain_run(case), case)


@pytest.mark.parametrize("seed", range(36))
def test_accumulation_gives_the_update_of_one_big_batch(seed):
    check(Case.draw(seed, ranks=1))


def test_the_plain_mean_over_batches_would_fail_that_test():
    with pytest.raises(AssertionError, match="not close"):
        check(Case(), module=Supervised(Case(), "batch"))


def test_normalize_batch_gives_the_plain_mean():
    case = Case(extra="activity", loss="other positions")
    assert_close(run(case, module=Supervised(case, "batch")), plain_run(case, by_batch=True), case)


def check_bit_equal(case, make=make_trainer):
    (grads, _, weights), (plain_grads, _, plain_weights) = (
        run(case, make, Supervised(case, normalize)) for normalize in ("update", "batch")
    )
    assert_close([grads, weights], [plain_grads, plain_weights], case, tolerance=0)


def test_equal_counts_in_full_windows_change_no_bit():
    check_bit_equal(Case(batches=6, extra="activity", full=True))


def test_a_window_in_which_nothing_counts_keeps_the_gradient_of_a_penalty():
    check(Case(step="own", empty=1))


def backward_passes(case, make=make_trainer):
    """Check the run, and return the number of passes in each update."""

    class Counting(L.Callback):
        def on_train_start(self, trainer, module):
            module.body.bias.register_hook(lambda _: passes.update([trainer.global_step]))

    passes = Counter()
    check(case, make, callbacks=[Counting()])
    return [passes[step] for step in sorted(passes)]


@pytest.mark.parametrize(("loss", "later"), [("same positions", 2), ("other positions", 3)])
def test_after_their_first_updates_only_terms_with_other_counts_take_a_pass_of_their_own(loss, later):
    case = Case(loss=loss, batches=26, accumulate=2, empty=0, crash=11)
    assert backward_passes(case) == [4] * 10 + [later] * 3


def test_one_term_never_takes_a_second_pass():
    assert backward_passes(Case(batches=6, extra="penalty")) == [3, 3]


@dataclass(frozen=True)
class StraysLate(Case):
    def data(self, rank):
        early = replace(Case(**vars(self)), loss="same positions").data(rank)
        return early[:21] + super().data(rank)[21:]


def test_counts_that_stray_late_are_followed_from_then_on():
    """The update that first shows it has added the terms' gradients of its earlier batch already."""
    case = StraysLate(loss="other positions", batches=26, accumulate=2, empty=0)
    model, seen = Supervised(case), []
    model.on_train_batch_start = lambda batch, batch_idx: seen.append((batch, copy.deepcopy(model.state_dict())))
    grads = run(case, module=model)[0]
    for update in (9, 11, 12):
        (net := Layers()).load_state_dict(seen[2 * update][1])
        batches = [batch for batch, _ in seen[2 * update :][:2]]
        plain_loss(case, net, [torch.cat(column) for column in zip(*batches, strict=True)]).backward()
        assert_close(grads[update], [param.grad for param in net.parameters()], update)


class Skipping(OwnStep):
    """In its second batch, the last rank returns None or a loss of its own."""

    returns_none = False

    def training_step(self, batch, batch_idx):
        if batch_idx != 1 or self.global_rank < self.case.ranks - 1:
            return self.loss_of(batch)
        return None if self.returns_none else 0 * self(batch[0])["kind"].sum()


@dataclass(frozen=True)
class WithoutSecond(Case):
    def data(self, rank):
        batches = super().data(rank)
        if rank == self.ranks - 1:
            batches[1][1].fill_(-100)
        return batches


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("accumulate", [2, 3])
def test_a_step_that_returns_none_counts_for_nothing(accumulate):
    case = WithoutSecond(accumulate=accumulate, empty=0)
    model = Skipping(case)
    model.returns_none = True
    check(case, module=model)


def test_a_step_with_a_loss_of_its_own_leaves_the_counts_alone():
    case = WithoutSecond(accumulate=2, batches=2, empty=0)
    check(case, module=Skipping(case))


def test_a_module_that_trains_without_compute_loss_is_left_alone():
    case = Case()
    model = OwnStep(case)
    model.training_step = lambda batch, batch_idx: plain_loss(case, model, batch)
    grads, losses, _ = run(case, module=model)
    assert_close(grads, plain_run(case, by_batch=True)[0], case)
    assert losses == [None, None]


def test_the_monitors_see_the_final_gradients():
    case, logger, rows = Case(), CSVLogger("."), []
    logger.log_metrics = lambda metrics, step: rows.append(metrics)
    check(case, callbacks=[lx.HealthMonitor(every=1)], logger=logger, log_every_n_steps=1)
    grads, losses, _ = plain_run(case)
    norms = [nn.utils.get_total_norm(update).item() for update in grads]
    assert [row["health/grad_norm"] for row in rows if "health/grad_norm" in row] == pytest.approx(norms, rel=1e-5)
    assert [row["train_loss_step"] for row in rows if "train_loss_step" in row] == pytest.approx(torch.stack(losses))


def test_the_hooks_are_on_only_in_epochs_that_accumulate():
    class Probe(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            (weights,) = (callback for callback in trainer.callbacks if isinstance(callback, ScoringCallback))
            seen.append((weights.on_before_backward is not None, weights.on_before_optimizer_step is not None))

    seen, scheduler = [], GradientAccumulationScheduler({0: 1, 1: 2, 2: 1})
    make_trainer(max_epochs=3, callbacks=[scheduler, Probe()]).fit(Supervised(Case()), Case().loader())
    assert seen == [(False, False), (True, True), (False, False)]


def test_a_strategy_that_accumulates_by_itself_needs_the_mean_over_batches():
    class Engine(SingleDeviceStrategy):
        handles_gradient_accumulation = True

    with pytest.raises(ValueError, match="Engine accumulates the gradients by itself.*normalize='batch'"):
        run(Case(), strategy=Engine())
    assert len(run(Case(), module=Supervised(Case(), "batch"), strategy=Engine())[0]) == 5


def test_a_sparse_gradient_is_corrected_too_and_torchs_fast_multiplication_is_optional(monkeypatch):
    class Table(lx.SupervisedMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, CLASSES))
            self.forward = self.net.forward
            self.set_optimizer({"name": "sgd", "lr": 1.0})
            self.set_loss("ce")

    assert callable(torch._foreach_mul_)
    monkeypatch.delattr(torch, "_foreach_mul_")
    x, model, plain = torch.arange(9), Table(), Table()
    data = DataLoader(list(zip(x, x % CLASSES, strict=True)), batch_size=4)
    make_trainer(max_epochs=1, accumulate_grad_batches=4).fit(model, data)
    F.cross_entropy(plain(x), x % CLASSES).backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # from torch, at a graph break
def test_a_compiled_module_gets_the_same_updates():
    case = Case(step="own", loss="other positions", batches=4, accumulate=2)
    try:
        check(case, module=torch.compile(OwnStep(case), backend="aot_eager"))
    finally:
        torch.compiler.reset()


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match="normalize: unknown value 'token'"):
        Supervised(Case(), "token")
    with pytest.raises(ValueError, match="normalize is for training, but stages is 'val'"):
        Supervised(Case()).set_loss("ce", stages="val", normalize="batch")


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_two_ranks_give_the_update_of_one_big_batch():
    for seed in range(8):
        check(Case.draw(seed, ranks=2), ddp)
    for step, extra in (("mixin", "activity"), ("own", None), ("twice", None)):
        check(Case(ranks=2, accumulate=1, loss="other positions", step=step, extra=extra, empty=0.4), ddp)
    for accumulate, loss in ((1, "other positions"), (3, "class weights"), (3, "other positions"), (2, "sum and mean")):
        check(Case(ranks=2, accumulate=accumulate, loss=loss, optimizer="several", extra="pair", clip=0.2), fsdp)
    for accumulate in (1, 3):
        check_bit_equal(Case(ranks=2, batches=6, accumulate=accumulate, extra="activity", full=True), ddp)

    case = Case(ranks=2, batches=6, loss="other positions", empty=0)
    expected = plain_run(case, by_batch=True)
    assert_close(run(case, ddp, Supervised(case, "batch")), expected, case)
    check(case, ddp)

    case = WithoutSecond(ranks=2, accumulate=1, empty=0)
    assert_close(run(case, ddp, Skipping(case))[::2], plain_run(case)[::2], case)
    case = replace(case, accumulate=2)
    assert_close(run(case, ddp, Skipping(case))[::2], plain_run(case)[::2], case)


@pytest.mark.in_child
def test_it_does_not_wait_for_an_accelerator_without_float64():
    install("mps")
    check(Case(loss="same positions", extra="penalty", optimizer="several"), make_device_trainer)
    check(Case(step="same batch", optimizer="several"), make_device_trainer)
    case = Case(loss="other positions", batches=24, accumulate=2, empty=0)
    assert backward_passes(case, make_device_trainer)[9:] == [4, 3, 3]


@pytest.mark.two_ranks
def test_it_does_not_wait_for_the_accelerators_of_two_ranks():
    install()
    for case in (
        Case(accumulate=1, loss="other positions", extra="activity"),
        Case(step="phases", optimizer="several"),
        Case(loss="sum and mean", extra="pair"),
    ):
        check(replace(case, ranks=2, empty=0), make_device_trainer, ranks=2, use_distributed_sampler=False)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_on_cuda_it_does_not_wait_under_a_scaler_and_a_fused_optimizer():
    class NoWaits(L.Callback):
        """Forbids waits in the second and third update. The first sets up the optimizer and checks the values."""

        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")  # the next batch is copied from pageable memory

        on_exception = on_train_batch_end

    case = Case(batches=8, optimizer="fused", scaler=True, empty=0)
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=2.0**8))
    actual = run(case, callbacks=[NoWaits()], accelerator="cuda", devices=1, plugins=plugin)
    assert_close(actual, plain_run(case), case, tolerance=5e-3)


def operations_of_a_batch(ranks, accumulate):
    """Count what the package itself sends to the device for the weights, views too, over eight batches."""
    install("cuda")
    compute, counted = accelerator.compute, []

    def counting(*arguments):
        files = [Path(frame.filename) for frame in traceback.extract_stack()]
        own = [file.name for file in files if file.parent.name == "scoring"]
        counted.extend({"window.py", "own_gradients.py", "update_weights.py"}.intersection(own[-1:]))
        return compute(*arguments)

    accelerator.compute, marks = counting, []
    note = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: marks.append(len(counted)))
    trainer = make_device_trainer(ranks=ranks, max_epochs=1, accumulate_grad_batches=accumulate, callbacks=[note])
    trainer.fit(classification.Net(), classification.loader(*classification.data(128 * ranks)))
    return (marks[11] - marks[3]) / 8


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 2), (2, 1), (2, 2)])
def test_weighting_a_batch_takes_few_operations(ranks, accumulate):
    assert 5 < max(on_ranks(operations_of_a_batch, ranks, accumulate, ranks=ranks)) <= 20
