"""`Batching(micro_batch=)` against the same run with whole batches, and against a plain torch loop."""

import gc
import random
import sys
import weakref

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import make_trainer, resuming
from tests.support.batching import (
    OUT_OF_MEMORY,
    WORDS,
    Counted,
    Penalized,
    Tagger,
    assert_same_run,
    fit,
    sentences,
    sharded,
)
from tests.support.ranks import FsdpOnCpu, ddp, fsdp, rank
from tests.support.regression import Configured, loader, scaler_plugin
from tests.support.resuming import At, caught, expect_crash

pytestmark = pytest.mark.filterwarnings(OUT_OF_MEMORY)
ways = pytest.mark.parametrize(("micro_batch", "where"), [(3, "forward"), ("auto", "forward"), ("auto", "backward")])
KINDS = {
    "tokens": Tagger,
    "lazy": lambda *arguments: Tagger(*arguments, lazy=True),
    "penalty": Penalized,
    "counts": lambda *arguments: Counted(*arguments, lazy=True),
    "sum": lambda *arguments: Penalized(*arguments, {"name": "cross_entropy", "reduction": "sum", "scale": 0.03}),
    "by batch": lambda *arguments: Counted(*arguments, normalize="batch"),
}


def auto():
    return lx.Batching(micro_batch="auto")


@ways
def test_the_update_is_that_of_a_plain_loop(micro_batch, where):
    model, plain, (x, y) = Penalized(3, where).double(), Tagger().double(), sentences(16).tensors
    fit(model, lx.Batching(micro_batch=micro_batch), data=sentences(16), max_epochs=1, precision="64-true")
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5, momentum=0.5, weight_decay=0.01)
    for inputs, tags in zip(x.split(8), y.split(8), strict=True):
        optimizer.zero_grad()
        hidden = plain.body(inputs)
        (F.cross_entropy(plain.head(hidden).flatten(0, 1), tags.ravel()) + hidden.float().square().mean()).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}], ids=["one", "two"])
def test_the_updates_and_all_logged_values_are_the_whole_batchs(kind, options):
    whole = fit(KINDS[kind](99, "forward"), **options)
    assert_same_run(fit(KINDS[kind](3, "forward"), lx.Batching(micro_batch=3), **options), whole)
    assert_same_run(fit(KINDS[kind](2, "backward"), auto(), **options), whole)


def test_the_sizes_of_the_parts_and_what_it_says():
    fit(fixed := Tagger(), lx.Batching(micro_batch=3), max_epochs=1)
    assert fixed.sizes == [3, 3, 2, 3, 3, 2, 3, 3] * 2
    with pytest.warns(UserWarning, match="From now on, training takes each batch in parts of [42]"):
        fit(model := Tagger(2, "backward"), auto(), max_epochs=1)
    assert model.sizes == [8, 4, *[2] * 11, 8, 8, 6]  # validation has a size of its own
    with pytest.warns(UserWarning, match="at step 0, with 8 samples at once. From now on, evaluation .* parts of 4"):
        make_trainer(callbacks=auto()).test(Tagger(4), DataLoader(sentences(), 8), verbose=False)


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 3}], ids=["one", "three"])
def test_with_enough_memory_auto_changes_no_bit_of_equal_batches(options):
    full = TensorDataset(*[sentences(24).tensors[0]] * 2)
    runs = [fit(Tagger(layers=lambda: [nn.Dropout()]), *added, data=full, **options) for added in ([auto()], [])]
    assert_same_run(*runs, tolerance=0)


@ways
def test_a_scaler_scales_each_parts_backward_pass(micro_batch, where):
    """Unscaled, these gradients would vanish in float16. The first part has few tokens, and must not overflow."""

    def run(room, *callbacks):
        model = Penalized(room, where, {"name": "cross_entropy", "scale": 1e-7}, weights={"size": 1e-7})
        model.set_optimizer({"name": "sgd", "lr": 5e6})
        return fit(model, *callbacks, plugins=scaler_plugin(2.0**35), accumulate_grad_batches=2, gradient_clip_val=1)

    whole, split = run(99), run(3, lx.Batching(micro_batch=micro_batch))
    assert_same_run(split, whole, 3e-3)
    assert split.precision_plugin.scaler.get_scale() == 2.0**35
    assert not torch.allclose(split.lightning_module.head.weight, Tagger().head.weight, atol=0.02)


def test_terms_share_a_backward_pass_until_their_counts_differ():
    x, y = sentences(8 * 14).tensors
    y = torch.cat([x[:96], y[96:]])  # padding begins in the thirteenth batch
    passes = []
    count = LambdaCallback(on_train_batch_start=lambda *_: passes.append(0))
    model, options = Penalized(), {"data": TensorDataset(x, y), "max_epochs": 1, "validates": False}
    model.body[0].register_full_backward_pre_hook(lambda *_: passes.append(passes.pop() + 1))
    with caught():
        split = fit(model, lx.Batching(micro_batch=4), count, **options)
    assert_same_run(split, fit(Penalized(), **options))
    assert passes == [4, *[2] * 11, 2 + 4, 4]


def test_parts_and_batches_in_which_nothing_counts():
    x, y = sentences(24).tensors
    y[:3], y[8:16] = -100, -100
    for callback in (lx.Batching(micro_batch=3), auto()):
        runs = [fit(Penalized(), *added, data=TensorDataset(x, y)) for added in ([callback], [])]
        torch.testing.assert_close(*(run.lightning_module.state_dict() for run in runs))


class Noisy(Tagger):
    """Has all that a failed attempt could leave behind."""

    def __init__(self, *arguments):
        super().__init__(*arguments, layers=lambda: [nn.BatchNorm1d(6), nn.Dropout(0.3)])
        self.seen = torchmetrics.SumMetric()
        self.register_buffer("running_rows", torch.zeros(()))

    def unpack_batch(self, batch):
        return batch.pop(0).add_(1).remainder_(WORDS), batch[0]

    def terms(self, squares, y):
        self.seen.update(len(y))
        self.running_rows = self.running_rows + len(y)
        if self.training:
            self.log("seen", self.seen, on_step=False, on_epoch=True)
            self.log("noise", random.random() + np.random.rand(), on_epoch=True)
        return {}


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failed_attempt_leaves_no_sums_statistics_random_state_or_change_to_the_batch(where):
    def run(room, micro_batch):
        L.seed_everything(0, verbose=False)
        model, options = Noisy(99, where), {"data": sentences(32), "accumulate_grad_batches": 2, "validates": False}
        shrink = At(2, lambda: setattr(model, "room", room))  # in the second update, and after a part of two
        fix = At(2, lambda: setattr(batching._findings, "training_size", micro_batch))
        return fit(model, batching := auto(), shrink, fix, **options)

    assert_same_run(run(2, None), run(99, 2), tolerance=0)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.in_child
def test_a_batch_that_can_not_be_written_into_is_taken_again():
    x, y = sentences(8).tensors
    np.save("words.npy", x.numpy())
    batch = torch.from_numpy(np.load("words.npy", mmap_mode="r")), y[:1].expand(8, -1)
    assert_same_run(*(fit(*run, data=DataLoader([batch], None)) for run in ((Tagger(2), auto()), (Tagger(),))))


def test_a_failure_in_a_later_part_of_an_updates_later_batch():
    class Late(Tagger):
        def claim(self, samples):
            if self.training and len(self.sizes) == 5:
                raise RuntimeError("CUDA error: out of memory")
            super().claim(samples)

    split = fit(model := Late(4, "backward"), auto(), accumulate_grad_batches=3)
    assert model.sizes[:9] == [8, 4, 4, 4, 4, 2, 2, 2, 2]
    assert_same_run(split, fit(Tagger(), accumulate_grad_batches=3))


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("lazy", [False, True])
def test_no_tensor_of_a_failed_attempt_or_an_earlier_part_is_held(where, lazy):
    model, made = Penalized(2, where, lazy=lazy), []

    def note(layer, inputs, output):
        vars(model).pop("hidden_square", None)
        assert not any(reference() for reference in made)
        assert len(output) < 8 or all(param.grad is None for param in model.parameters())
        made.append(weakref.ref(output.untyped_storage()))

    model.body[0].register_forward_hook(note)
    gc.disable()
    try:
        fit(model, auto(), max_epochs=1, validates=False)
    finally:
        gc.enable()
    assert len(made) >= 13


def test_other_errors_pass_and_so_does_a_sample_that_does_not_fit():
    with pytest.raises(torch.OutOfMemoryError, match="no room for 1 samples"):
        fit(model := Tagger(0), auto())
    assert model.sizes == [8, 4, 2, 1]
    with pytest.raises(torch.OutOfMemoryError, match="no room for 3 samples"):
        fit(Tagger(2), lx.Batching(micro_batch=3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(model := Tagger(layers=lambda: [nn.Linear(5, 6)]), auto())
    assert model.sizes == [8]


@pytest.mark.in_child
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_real_cap_on_the_hosts_memory():
    import resource

    class Hungry(Tagger):
        def claim(self, samples):
            torch.empty(samples, 1 << 30, dtype=torch.uint8)

    whole = fit(Tagger())
    with open("/proc/self/statm", encoding="ascii") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (3 << 30), resource.getrlimit(resource.RLIMIT_AS)[1]))
    with pytest.warns(UserWarning, match="out of memory"):
        assert_same_run(fit(model := Hungry(), auto()), whole)
    assert model.sizes[:3] == [8, 4, 2]


def test_values_of_self_log_are_reduced_over_the_parts():
    class Logging(Tagger):
        def terms(self, squares, x):
            self.log("mean", squares.mean(), on_step=self.training, on_epoch=True)
            self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True)
            self.log_dict({"most": squares.max()}, reduce_fx=torch.max)
            self.log("low", x[x < 12].float().mean(), batch_size=int((x < 12).sum()), on_epoch=True)
            return {}

    assert_same_run(fit(Logging(3), auto()), fit(Logging()))


def test_hooks_see_one_backward_pass_and_the_steps_return_the_batchs_loss():
    def run(*callbacks):
        model, seen = Counted(), []
        model.head.weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        model.head.bias.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.clone()))
        notes = LambdaCallback(
            on_before_zero_grad=lambda *_: seen.append(model.head.bias.grad),
            on_before_backward=lambda trainer, module, loss: seen.append(loss.detach()),
            on_validation_batch_end=lambda trainer, module, loss, *_: seen.append(loss),
        )
        return fit(model, notes, *callbacks), seen

    (split, seen), (whole, expected) = run(lx.Batching(micro_batch=3)), run()
    assert_same_run(split, whole)
    torch.testing.assert_close(seen, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_sparse_and_unused_layers(reentrant):
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant and x.requires_grad)

    def run(*callbacks):
        model = Penalized(layers=lambda: [Checkpointed(6, 6)])
        model.body[0].sparse, model.unused = True, nn.Linear(2, 2)
        model.set_optimizer({"name": "sgd", "lr": 0.5})
        return fit(model, *callbacks)

    assert_same_run(split := run(lx.Batching(micro_batch=3)), run())
    assert split.lightning_module.unused.weight.grad is None


def test_batch_norm_is_left_no_part_of_one_sample():
    fit(model := Tagger(layers=lambda: [nn.BatchNorm1d(6)]), lx.Batching(micro_batch=3), size=7, data=sentences(7))
    assert model.sizes[:3] == [3, 2, 2]


def test_targets_keep_their_digits_in_bfloat16():
    class Constant(lx.SupervisedMixin, L.LightningModule):
        def forward(self, x):
            return x * 0 + 1000

    model, data = Constant(), DataLoader(TensorDataset(torch.ones(8, 1), torch.full((8, 1), 1001.0)), 8)
    model.set_metrics("mae")
    trainer = make_trainer(precision="bf16-true", callbacks=lx.Batching(micro_batch=3))
    assert trainer.validate(model, data, verbose=False) == [{"val_mae": 1.0}]


def test_optimizers_that_evaluate_a_batch_again_and_the_tuner():
    def run(room, *callbacks):
        (model := Tagger(room)).set_optimizer({"name": "lbfgs", "lr": 0.3, "max_iter": 2})
        return fit(model, *callbacks, max_epochs=1)

    assert_same_run(run(3, auto()), run(99), 1e-3)
    losses = []
    for room, callbacks in ((3, [auto()]), (99, [])):
        tuner = Tuner(make_trainer(callbacks=callbacks, max_epochs=9))
        losses.append(tuner.lr_find(Tagger(room), DataLoader(sentences(), 8), num_training=14).results["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_compiled_module_stays_compiled():
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: (calls.append(1), graph(*arguments))[1]

    class Quiet(Tagger):
        def forward(self, x):
            return self.head(self.body(x))

        def extra_losses(self, outputs, batch):
            return {}

    options = {"data": sentences(32), "validates": False, "max_epochs": 1}
    seen = At(2, lambda: (graphs.clear(), calls.clear()))
    split = fit(torch.compile(Quiet(), backend=backend), lx.Batching(micro_batch=4), seen, **options)
    assert not graphs and len(calls) >= 4
    assert_same_run(split, fit(Quiet(), **options))


def test_predictions_are_joined():
    class Several(Tagger):
        def forward(self, x):
            return {"logits": (super().forward(x), None), "firsts": x[:, 0].tolist()}

    data = DataLoader(sentences(), 8)
    expected = make_trainer().predict(Several(lazy=True), data)
    torch.testing.assert_close(make_trainer(callbacks=auto()).predict(Several(3, lazy=True), data), expected)


def test_the_health_monitor_replays_a_batch_in_parts():
    (model := Tagger(2, layers=lambda: [nn.Linear(6, 6)])).body[1].bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match=r"forward pass of 'body\.1' \(Linear\), whose bias"):
        fit(model, auto(), lx.HealthMonitor())


def test_the_size_is_saved_and_the_run_resumes_exactly():
    def cramped():
        return Penalized(2, "backward", layers=lambda: [nn.Dropout(0.3)])

    def data(shuffle=False):
        return DataLoader(sentences(), 8, shuffle)

    resuming.assert_exact(crashes=(2, 3), model=cramped, train=lambda: data(True), val=data, callbacks=lambda: [auto()])
    trainer = make_trainer(max_epochs=4, callbacks=auto())
    trainer.fit(model := cramped(), data(), ckpt_path=lx.latest_checkpoint("resumed"))
    assert set(model.sizes) == {2}


@pytest.mark.two_ranks
@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_ranks_of_which_one_runs_out(accumulate):
    options = {"make": ddp, "data": sentences(22, rank() + 1), "accumulate_grad_batches": accumulate}
    options["max_epochs"] = 1
    for kind, where in (("tokens", "forward"), ("counts", "backward"), ("sum", "backward")):
        with caught():
            split = fit(KINDS[kind](2 if rank() else 99, where), auto(), **options)
        assert_same_run(split, fit(KINDS[kind](99, where), **options))
    for name in ("find_unused_parameters", "gradient_as_bucket_view"):
        split = fit(Penalized(), lx.Batching(micro_batch=3), strategy=DDPStrategy(**{name: True}), **options)
        assert_same_run(split, fit(Penalized(), **options))


@pytest.mark.two_ranks
def test_each_rank_resumes_with_its_own_size():
    def run(folder, crash=None):
        model, crashes = Tagger(2 if rank() else 99), [At(crash)] if crash else []
        with expect_crash(crashes), caught():
            fit(model, auto(), lx.AutoResume(folder, 1), *crashes, make=ddp, validates=False)
        return model

    run("resumed", 3)
    resumed = run("resumed")
    assert max(resumed.sizes) == (2 if rank() else 8)
    resuming.assert_same(resumed.state_dict(), run("whole").state_dict())


@pytest.mark.two_ranks
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_fsdp2_with_ranks_whose_batches_differ_in_size(accumulate):
    data = sentences(*[(24, 1), (6, 2)][rank()])
    options = {"make": fsdp, "data": data, "size": len(data) // 3, "accumulate_grad_batches": accumulate}
    options["max_epochs"] = 1
    summed = {"loss": {"name": "cross_entropy", "reduction": "sum", "scale": 0.03}}
    for kind, settings in ((Tagger, {"lazy": True}), (Counted if accumulate == 1 else Tagger, {}), (Tagger, summed)):
        split = fit(sharded(kind)(3, **settings), lx.Batching(micro_batch=3), **options)
        assert_same_run(split, fit(sharded(kind)(**settings), **options))
    with pytest.raises(ValueError, match="micro_batch is 'auto', but with FSDP"):
        fit(sharded(Tagger)(), auto(), **options)
    with pytest.raises(ValueError, match="normalize='batch'"):
        fit(sharded(Tagger)(normalize="batch"), lx.Batching(micro_batch=3), **options)


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:When using ``NO_SHARD")
def test_the_older_fsdp():
    def run(model, *callbacks):
        strategy = FsdpOnCpu(auto_wrap_policy={nn.Linear})
        options = {"data": sentences(22, rank() + 1), "accumulate_grad_batches": 2}
        return fit(model, *callbacks, make=ddp, strategy=strategy, **options).logger.rows

    assert run(Tagger(3), lx.Batching(micro_batch=3)) == pytest.approx(run(Tagger()), rel=1e-5)
    with pytest.raises(ValueError, match="FSDPStrategy can't keep apart"):
        run(Penalized(), lx.Batching(micro_batch=3))


@pytest.mark.two_ranks
def test_tensor_parallelism():
    class Parallel(Penalized):
        def configure_model(self):
            plan = {"body.1": ColwiseParallel(), "body.2": RowwiseParallel()}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    def run(*callbacks):
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        model = Parallel(layers=lambda: [nn.Linear(6, 8), nn.Linear(8, 6)])
        return fit(model, *callbacks, make=ddp, strategy=strategy, max_epochs=1)

    assert_same_run(run(lx.Batching(samples_per_update=8, micro_batch=3)), run())


@pytest.mark.two_ranks
def test_ranks_that_would_wait_for_each_other_are_refused():
    with pytest.raises(ValueError, match="static_graph"):
        fit(Tagger(), auto(), make=ddp, strategy=DDPStrategy(static_graph=True))
    with pytest.raises(ValueError, match="micro_batch is 'auto', but with SyncBatchNorm"):
        model = Tagger(layers=lambda: [nn.SyncBatchNorm(6)])
        ddp(callbacks=auto()).validate(model, DataLoader(sentences(), 8))


@pytest.mark.parametrize("method", ["training_step", "validation_step", "compute_loss"])
def test_a_step_of_the_users_own_is_refused(method):
    own = type("Own", (Tagger,), {method: lambda self, *given, **more: getattr(Tagger, method)(self, *given, **more)})
    with pytest.raises(ValueError, match=f"micro_batch is 'auto', .* Own has its own {method}"):
        fit(model := own(), auto())
    assert not model.sizes


def test_a_loss_of_a_submodule_is_refused():
    class Inner(lx.LossMixin, L.LightningModule):
        pass

    class Outer(Tagger):
        def terms(self, squares, x):
            return {"inner": self.inner.compute_loss(squares, torch.zeros_like(squares))}

    (model := Outer()).inner = Inner()
    model.inner.set_loss("mse")
    with pytest.raises(ValueError, match="a loss that a submodule computes"):
        fit(model, auto())


def test_what_else_can_not_be_taken_in_parts():
    with pytest.raises(ValueError, match="micro_batch is 2, .* Configured has its own training_step"):
        make_trainer(max_steps=1, callbacks=lx.Batching(micro_batch=2)).fit(Configured("sgd"), loader())
    with pytest.raises(ValueError, match="would change the loss 'dice', which looks across"):
        fit(Tagger(loss={"name": "dice", "class_dim": -1, "ignore_index": -100, "from_logits": True}), auto())
    (model := Tagger()).training_step = lambda batch, batch_idx: Tagger.training_step(model, batch).sqrt()
    with pytest.raises(ValueError, match="something has changed what this one returns"):
        fit(model, auto())
    second_order = type("Own", (Tagger,), {"backward": lambda self, loss: loss.backward(create_graph=True)})
    with pytest.raises(RuntimeError, match="no graph for second derivatives"), caught():
        fit(second_order(), auto())


@pytest.mark.parametrize(
    ("value", "message"),
    [(0, "0 is too small"), (2.5, "not a whole number"), ("autp", "or 'auto'"), (True, "not a finite number")],
)
def test_bad_sizes(value, message):
    with pytest.raises(ValueError, match=f"Batching: micro_batch: .*{message}"):
        lx.Batching(micro_batch=value)
    assert [lx.Batching(micro_batch=text).micro_batch for text in ("Auto", "4")] == ["auto", 4]
