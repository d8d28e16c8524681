"""One test for each private name of Lightning or torch, against their real behaviour."""

import contextlib
import functools
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.strategies.launchers import subprocess_script
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelPruning, SpikeDetection
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, PearsonCorrCoef, SpearmanCorrCoef, SumMetric

from lightning_extras._compat import callbacks, logged_values, loop, metric_states, patching, processes, torch_internals
from lightning_extras._compat.loop import Point
from lightning_extras._compat.numpy_state import NumpyState
from tests.support import make_trainer
from tests.support.ranks import rank
from tests.support.resuming import At, Plain, Records, assert_same, shuffled, validation


def fit(trainer, model=None, **options):
    trainer.fit(model or Plain(), shuffled(), validation(), **options)
    return trainer


class On(L.Callback):
    def __init__(self, **hooks):
        for name, action in hooks.items():
            setattr(self, name, lambda trainer, *_, action=action, **__: action(trainer))


@pytest.fixture
def mid_epoch():
    """A checkpoint after four of an epoch's six batches."""
    trainer = make_trainer(max_epochs=1)
    with loop.before(trainer, Point.BATCH, lambda: trainer.global_step == 4 and trainer.save_checkpoint("mid.ckpt")):
        fit(trainer)
    return "mid.ckpt"


def test_wrapper_attributes():
    inner = nn.Linear(1, 1, bias=False)
    wrappers = (torch.compile(inner, backend="eager"), checkpoint_wrapper(inner))
    found = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert found | {FSDP_WRAPPED_MODULE} == torch_internals.WRAPPER_ATTRIBUTES


def test_intercept_nests_pickles_as_the_original_and_is_undone():
    layer, ones = nn.Identity(), torch.ones(1)
    with patching.intercept(layer, "forward", lambda forward, x: forward(x) + 1):
        with patching.intercept(layer, "forward", lambda forward, x: forward(x) * 5):
            assert layer(ones) == 10 and pickle.loads(pickle.dumps(layer))(ones) == 1
        assert layer(ones) == 2
    assert "forward" not in vars(layer)


def test_the_blocks_of_intercept_may_end_in_any_order():
    layer, ones, first = nn.Identity(), torch.ones(1), contextlib.ExitStack()
    first.enter_context(patching.intercept(layer, "forward", lambda forward, x: forward(x) + 1))
    with patching.intercept(layer, "forward", lambda forward, x: forward(x) * 5):
        first.close()
        assert layer(ones) == 5
    assert "forward" not in vars(layer)


def test_the_points_of_a_step_and_the_first_batch_of_an_epoch():
    events = []

    def note(point, original, *arguments, **options):
        events.append(point)
        return original(*arguments, **options)

    names = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
    hooks = On(**{name: lambda _, name=name: events.append(name) for name in names})
    hooks.on_train_epoch_end = lambda trainer, _: events.append(loop.first_batch_of_epoch(trainer))
    trainer = make_trainer(max_epochs=2, limit_train_batches=1, limit_val_batches=0, callbacks=[hooks])
    with contextlib.ExitStack() as patches:
        for point in (Point.CONVERT_BATCH, Point.BACKWARD, Point.CLIP):
            patches.enter_context(loop.around(trainer, point, functools.partial(note, point)))
        fit(trainer)
    step = [Point.CONVERT_BATCH, names[0], Point.BACKWARD, *names[1:], Point.CLIP]
    assert events == [*step, 0, *step, 1]


@pytest.mark.two_ranks
def test_share_buffers_now():
    torch.distributed.init_process_group("gloo", rank=rank(), world_size=2)
    model = nn.parallel.DistributedDataParallel(norm := nn.BatchNorm1d(1).eval())
    norm.running_mean.fill_(rank() + 1)
    torch_internals.share_buffers_now(model)
    assert norm.running_mean == 1
    if rank():
        with torch.no_grad():
            model(torch.ones(2, 1))  # it would wait for the other rank
    torch.distributed.barrier()


def test_the_switch_for_a_second_backward_pass_and_the_kernel_for_many_norms():
    with torch_internals.allowing_repeated_backward():
        assert torch._functorch.config.donated_buffer is False
    assert callable(torch._foreach_norm)
    tensors = [torch.full((4,), 2.0**100), torch.ones(9)]
    for given in (tensors, [one.to_sparse() for one in tensors], [one * 1j for one in tensors]):
        assert torch_internals.norms_of(given, torch.float64) == [2.0**101, 3]


def test_mark_metric():
    metric = SumMetric()
    metric.update(1)
    undo = metric_states.mark_metric(metric)
    metric.update(2)
    assert metric.compute() == 3
    undo()
    assert (metric.compute(), metric.update_count) == (1, 1)


def test_restore_read_and_the_pending_checkpoint():
    fit(make_trainer(max_epochs=1)).save_checkpoint("a.ckpt")
    trainer, model, seen = make_trainer(max_epochs=1), Plain(), []
    fresh = model.net[0].weight.clone()

    def read(original, *arguments, **options):
        original(*arguments, **options)
        seen.append((loop.pending_checkpoint(trainer)["global_step"], model.net[0].weight.equal(fresh)))

    def restore(original, path, weights_only):
        seen.append((path, weights_only))
        original("a.ckpt", weights_only)

    with loop.around(trainer, Point.RESTORE, restore), loop.around(trainer, Point.READ, read):
        fit(trainer, model, weights_only=True)
    assert seen == [(None, True), (6, True)] and not model.net[0].weight.equal(fresh)


def test_set_pending_checkpoint():
    checkpoint = loop.dump_checkpoint(fit(make_trainer(max_epochs=1)))
    steps = []
    hooks = On(
        on_fit_start=lambda trainer: loop.set_pending_checkpoint(trainer, checkpoint),
        on_train_start=lambda trainer: steps.append(trainer.global_step),
    )
    fit(make_trainer(max_epochs=2, callbacks=[hooks]))
    assert steps == [6]


def test_the_points_epoch_end_train_end_and_validation():
    events = []
    names = ("on_validation_start", "on_train_epoch_end", "on_train_end")
    hooks = On(**{name: lambda _, name=name: events.append(name) for name in names})
    trainer = make_trainer(max_epochs=2, callbacks=[hooks, At(8, lambda: setattr(trainer, "should_stop", True))])

    def validate(original):
        events.append((loop.batches_started(trainer), loop.validates_only_to_stop(trainer)))
        return original()

    with (
        loop.before(trainer, Point.EPOCH_END, lambda: events.append("epoch")),
        loop.before(trainer, Point.TRAIN_END, lambda: events.append("end")),
        loop.around(trainer, Point.VALIDATION, validate),
    ):
        fit(trainer)
    epoch = ["on_validation_start", "epoch", "on_train_epoch_end"]
    assert events == [(6, False), *epoch, (8, True), *epoch, "end", "on_train_end"]


def test_scheduler_progress():
    state = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1).state_dict()
    assert {key for key in state if key.startswith("_")} <= set(torch_internals.SCHEDULER_PROGRESS)


def test_sampler_inside():
    sampler = torch.utils.data.WeightedRandomSampler([1], 1)
    assert processes.sampler_inside(DistributedSamplerWrapper(sampler, num_replicas=1, rank=0)) is sampler
    assert processes.sampler_inside(sampler) is None


def test_spike_detection_still_lacks_its_attribute_and_its_window():
    old, new = SpikeDetection(window=2), SpikeDetection(window=2)
    for loss in (1.0, 2.0, 4.0):
        old.running_mean.update(loss)
    with pytest.raises(AttributeError, match="running"):
        new.load_state_dict(old.state_dict())
    callbacks.let_spike_detection_load(new)
    new.load_state_dict(old.state_dict())
    callbacks.set_spike_window(new, callbacks.spike_window(old), "cpu")
    new.running_mean.update(8.0)
    assert new.running_mean.compute() == 6


def test_without_idle_hooks_leaves_a_callbacks_own():
    callback = At(9)
    with callbacks.without_idle_hooks(callback):
        assert callback.on_before_backward is None
        fit(make_trainer(max_epochs=1, callbacks=[callback]))
    assert callback.left == 3 and callable(callback.on_before_backward)


def test_dump_checkpoint():
    trainer = fit(make_trainer(max_epochs=1))
    trainer.save_checkpoint("a.ckpt")
    assert_same(loop.dump_checkpoint(trainer), torch.load("a.ckpt"))


@pytest.mark.skipif(sys.platform == "win32", reason="Lightning handles no signals there")
def test_instead_of_sigterm_handler():
    heard = []
    trainer = make_trainer(max_epochs=1, callbacks=[At(2, lambda: signal.raise_signal(signal.SIGTERM))])
    with loop.instead_of_sigterm_handler(trainer, lambda: heard.append(trainer.global_step)):
        fit(trainer)
    assert heard == [2] and trainer.global_step == 6


def test_the_points_train_epoch_start_and_batch():
    events = []
    names = ("on_sanity_check_end", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_end")
    hooks = On(**{name: lambda _, name=name: events.append(name) for name in names})
    trainer, loader = make_trainer(max_steps=1, num_sanity_val_steps=1, callbacks=[hooks]), shuffled()
    with (
        loop.around(trainer, Point.TRAIN, lambda run: (events.append("enter"), run(), events.append("leave"))),
        loop.before(trainer, Point.EPOCH_START, lambda: events.append("epoch")),
        loop.before(trainer, Point.BATCH, lambda: events.append(f"{len(loader.dataset.loaded)} loaded")),
    ):
        trainer.fit(Plain(), loader, validation())
    assert events == [names[0], "enter", names[1], "epoch", names[2], "0 loaded", *names[3:], "leave"]


@pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")
def test_around_worker_start_and_copy_loader():
    loader, starts = DataLoader(range(4), 2, num_workers=1, persistent_workers=True), []
    with processes.around_worker_start(loader, lambda start: starts.append(1) or start()):
        assert [len(list(loader)) for _ in range(2)] == [2, 2]
        twin = processes.copy_loader(loader, batch_sampler=[[3, 0, 1]])
        assert [batch.tolist() for batch in twin] == [[3, 0, 1]]
    assert starts == [1] and len(loader) == 2 and iter(twin) is not iter(loader)


def test_train_loaders_replaced():
    given, other, trainer = shuffled(), shuffled(8), make_trainer(max_epochs=2)
    with loop.train_loaders_replaced(trainer, lambda loaders: [other] * len(loaders)):
        trainer.fit(Plain(), given, validation())
    assert (len(given.dataset.loaded), len(other.dataset.loaded), trainer.global_step) == (0, 16, 4)
    assert trainer.train_dataloader is given


def test_train_loaders():
    first, second, seen = shuffled(), shuffled(), []
    hooks = On(on_fit_start=lambda trainer: seen.extend(loop.train_loaders(trainer)))
    make_trainer(max_steps=1, callbacks=[hooks]).fit(Plain(), {"a": first, "b": second}, validation())
    assert seen == [first, second]


def test_requeue_checkpoint():
    assert loop.requeue_checkpoint(make_trainer()) is None
    for number in (2, 10):
        Path(f"hpc_ckpt_{number}.ckpt").touch()
    assert Path(loop.requeue_checkpoint(make_trainer())).name == "hpc_ckpt_10.ckpt"


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_is_tuning():
    seen = []
    trainer = make_trainer(
        max_epochs=1, callbacks=[On(setup=lambda trainer: seen.append(callbacks.is_tuning(trainer)))]
    )
    Tuner(trainer).lr_find(model := Plain(), shuffled(), validation(), num_training=3, update_attr=False)
    fit(trainer, model)
    assert seen == [True, False]


@pytest.mark.parametrize(("steps", "expected"), [(8, (2, False)), (12, (6, True))])
def test_batches_done_and_epoch_is_complete(steps, expected):
    trainer = fit(make_trainer(max_steps=steps))
    assert (loop.batches_done(trainer), loop.epoch_is_complete(trainer)) == expected


def test_set_batches_done_and_start_fetching():
    trainer, loader = make_trainer(max_epochs=1), DataLoader(shuffled().dataset, 4)

    def jump():
        if trainer.global_step == 1:
            loop.set_batches_done(trainer, 4)
            loop.start_fetching(trainer)

    with loop.before(trainer, Point.BATCH, jump):
        trainer.fit(Plain(), loader, validation())
    assert loader.dataset.loaded == [*range(4), *range(8)] and loop.epoch_is_complete(trainer)


def test_epoch_continued(mid_epoch):
    with pytest.warns(UserWarning, match="resuming from a checkpoint that ended before"):
        fit(make_trainer(max_epochs=1), ckpt_path=mid_epoch)
    first = []
    hooks = On(on_train_batch_start=lambda trainer: first.append(trainer._logger_connector.should_reset_tensors("x")))
    trainer = make_trainer(max_epochs=1, callbacks=[hooks])

    def run(original):
        with loop.epoch_continued(trainer):
            original()

    with loop.around(trainer, Point.TRAIN, run):
        fit(trainer, ckpt_path=mid_epoch)
    assert first == [False, False]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize(("forget", "plateau_steps"), [(False, 0), (True, 1)])
def test_forget_restart(mid_epoch, forget, plateau_steps):
    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters())
        plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
        return [optimizer], [plateau]

    trainer = make_trainer(max_epochs=1)
    with (
        loop.before(trainer, Point.BATCH, lambda: loop.forget_restart(trainer)) if forget else contextlib.nullcontext()
    ):
        fit(trainer, Plain(configure), ckpt_path=mid_epoch)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == plateau_steps


def test_last_reload():
    seen = []
    hooks = On(
        on_train_start=lambda trainer: loop.set_last_reload(trainer, -1),
        on_train_epoch_start=lambda trainer: seen.append(loop.last_reload(trainer)),
    )
    fit(make_trainer(max_epochs=4, reload_dataloaders_every_n_epochs=2, callbacks=[hooks]))
    assert seen == [-1, 1, 1, 3]


def test_validation_log_steps():
    hooks = On(on_validation_start=lambda trainer: loop.validation_log_steps(trainer).update({0: 50}))
    trainer = fit(make_trainer(max_epochs=1, callbacks=[hooks], logger=Records(), log_every_n_steps=1))
    assert [step for step, key in trainer.logger.rows if key == "val_loss_step"] == [50, 51]
    assert loop.validation_log_steps(trainer) == {0: 52}


def test_logged_sums():
    class Counting(Plain):
        def training_step(self, batch):
            self.log("ones", 1.0, on_step=False, on_epoch=True, batch_size=1)
            return self.loss(batch)

    sums = {}
    fit(
        make_trainer(
            max_steps=2, callbacks=[On(on_train_batch_end=lambda one: sums.update(logged_values.logged_sums(one)))]
        ),
        Counting(),
    )
    assert sums == {"training_step.ones": {"value": 2, "cumulated_batch_size": 2}}
    sums["training_step.ones"]["value"] = torch.tensor(14.0)
    trainer = make_trainer(max_steps=2)
    with logged_values.logged_sums_continued(trainer, sums):
        fit(trainer, Counting())
    assert trainer.callback_metrics["ones"] == 4 and not sums


def test_load_metric_state():
    metric = SumMetric()
    with pytest.warns(UserWarning, match="before the ``update``"):
        metric.compute()
    metric_states.load_metric_state(metric, {"sum_value": torch.tensor(3.0)})
    assert metric.update_called and metric.compute() == 3


@pytest.mark.parametrize("fused", [None, True])
def test_unscales_in_step(fused):
    layer, scaler, seen = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=8), []
    optimizer = torch.optim.SGD(layer.parameters(), fused=fused)
    optimizer.register_step_pre_hook(lambda *_: seen.append(layer.bias.grad.item()))
    scaler.scale(layer(torch.ones(1))).backward()
    scaler.step(optimizer)
    assert seen == [8 if torch_internals.unscales_in_step(optimizer) else 1] and torch_internals.unscales_in_step(
        optimizer
    ) == bool(fused)


def test_let_ranks_exit():
    trainer = make_trainer(strategy="ddp", devices=2)
    with subprocess.Popen([sys.executable, "-c", "raise SystemExit(143)"]) as rank:
        trainer.strategy.launcher.procs.append(rank)
    observer = subprocess_script._ChildProcessObserver(0, trainer.strategy.launcher.procs)
    observer._terminate_all = lambda: pytest.fail("the launcher would kill rank 0")
    loop.let_ranks_exit(trainer)
    assert observer._run() and trainer.strategy.launcher.procs == [rank]


class Both(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.log("theirs", batch[0])
        return self.weight * batch[0]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if logged_values.is_logging_step(self.trainer):
            logged_values.log_now(self.trainer, {"ours": batch[0]})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("accumulate", [1, 3])
def test_is_logging_step_and_log_now_follow_self_log(accumulate):
    logger = CSVLogger(".")
    rows = []
    logger.log_metrics = lambda metrics, step: rows.append((step, metrics))
    trainer = make_trainer(logger=logger, max_epochs=2, log_every_n_steps=2, accumulate_grad_batches=accumulate)
    trainer.fit(Both(), DataLoader(torch.arange(8.0)))
    ours, theirs = (
        [(step, row[name], row["epoch"]) for step, row in rows if name in row] for name in ("ours", "theirs")
    )
    assert ours == theirs and len(ours) >= 3


def test_the_members_hooks_and_pruned_names_of_a_layer():
    layer = nn.Linear(2, 1, bias=False)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("cache", None, persistent=False)
    layer.child = nn.Tanh()
    layer.register_forward_hook(print)
    layer.register_full_backward_pre_hook(print)
    prune.identity(layer, "weight")
    *members, persistent = torch_internals.members_of(layer)
    assert list(map(set, members)) == [{"weight_orig", "bias"}, {"kept", "cache", "weight_mask"}, {"child"}]
    assert persistent == [True, False, True] and set(torch_internals.LAYER_NAMES) <= set(vars(layer))
    assert torch_internals.hooks_of(layer) == ("_forward_hooks", "_backward_pre_hooks")
    assert torch_internals.pruned_names(layer) == ["weight"]


def test_a_fit_leaves_only_the_frameworks_attributes_on_a_module():
    module = fit(make_trainer(max_epochs=1), Plain()).lightning_module
    assert set(vars(module)) - callbacks.frameworks_attributes(Plain) == {"training", "_hparams", "configure", "lr"}


def test_lottery_tickets():
    pruning, module = ModelPruning("l1_unstructured", parameter_names=["weight"], make_pruning_permanent=False), Plain()
    first = module.net[0].weight.detach().clone()
    fit(make_trainer(max_epochs=1, callbacks=[pruning]), module)
    live, ticket = callbacks.lottery_tickets(pruning)[0]
    assert live is module.net[0].weight_orig and ticket.equal(first)


def test_building_the_loaders_as_in_another_epoch():
    built = []

    class Loading(Plain):
        def val_dataloader(self):
            built.append(self.current_epoch)
            return validation()

    def build_again(trainer):
        assert len(loop.built_loaders(trainer, "val")) == 1 and not loop.is_reload_due(trainer, "val")
        loop.forget_loaders(trainer, "val")
        with loop.in_epoch(trainer, 7):
            loop.build_val_loaders(trainer)
        built.append(trainer.current_epoch)

    make_trainer(max_epochs=1, callbacks=[On(on_train_start=build_again)]).fit(Loading(), shuffled())
    assert built == [0, 7, 0]


def test_without_optimizers():
    trainer = fit(make_trainer(max_epochs=1))
    assert loop.lightning_optimizers(trainer) == [trainer.lightning_module.optimizers()]
    with loop.without_optimizers(trainer):
        assert trainer.optimizers == []
    assert len(trainer.optimizers) == 1


@pytest.mark.parametrize("kind", [PearsonCorrCoef, SpearmanCorrCoef, MeanSquaredError])
@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save all")
def test_share_of_states(kind):
    pairs, states = torch.arange(40.0).square().sin().view(2, 2, 10), []
    for pair in pairs:
        (metric := kind()).update(*pair)
        states.append(metric_states.compact_state(metric))
    metric_states.load_metric_state(merged := kind(), metric_states.share_of_states(merged, states, range(2)))
    torch.testing.assert_close(merged.compute(), kind()(pairs[:, 0].flatten(), pairs[:, 1].flatten()))


def test_numpys_state_is_read_again_after_any_draw():
    read, rng = NumpyState(), np.random.default_rng(0)
    draws = [lambda: None, np.random.rand, np.random.randn, lambda: np.random.rand(312), lambda: np.random.seed(1)]
    for choice in rng.integers(len(draws), size=300):
        draws[choice]()
        np.testing.assert_equal(read(), np.random.get_state(legacy=False))
    np.random.seed(0)
    assert read() is read()
