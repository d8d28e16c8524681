"""`Histograms(activations=)`, read back with TensorBoard's reader and compared with the outputs themselves."""

import itertools

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_extras as lx
from lightning_extras.monitoring.summaries import merge, summarize
from tests.support import make_trainer
from tests.support.batching import OUT_OF_MEMORY, Tagger, fit, sentences, sharded
from tests.support.event_files import assert_statistics, histograms
from tests.support.monitored import Manual
from tests.support.ranks import ddp, fsdp, rank
from tests.support.regression import assert_same_weights, loader
from tests.support.resuming import At, expect_crash

X = sentences().tensors[0]
_FOLDERS = itertools.count()


def watch(model, *callbacks, every=2, activations=("body", "head"), **options):
    """Train, and return the histograms of outputs by module and step."""
    logger = TensorBoardLogger("logs", "", next(_FOLDERS))
    monitor = lx.Histograms(every, weights=False, gradients=False, activations=list(activations))
    fit(model, monitor, *callbacks, logger=logger, **options)
    found = histograms(logger.log_dir) if logger.experiment.log_dir and not int(model.global_rank) else {}
    return {tag.split("/", 1)[1].removesuffix("/output"): steps for tag, steps in found.items()}


def still(model):
    model.set_optimizer({"name": "sgd", "lr": 0.0})
    return model


def assert_close_statistics(histogram, tensor):
    assert histogram.num == tensor.numel() == sum(histogram.bucket)
    found = [histogram.min, histogram.max, histogram.sum, histogram.sum_squares]
    expected = [one.item() for one in (tensor.min(), tensor.max(), tensor.sum(), tensor.square().sum())]
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_the_outputs_are_those_of_the_due_step_and_no_hook_stays():
    model, outputs, hooks = Tagger(layers=lambda: [nn.Dropout(), nn.ReLU(inplace=True)]), {}, []

    def note(layer, inputs, output):
        if layer.training:
            outputs[model.global_step + 1] = output.detach().clone()
        hooks.append((layer.training and model.global_step % 2 == 1, len(model.body[1]._forward_hooks) - 1))

    model.body[1].register_forward_hook(note)
    found = watch(model, activations=["body.1"])
    assert list(found) == ["body/1"] and list(found["body/1"]) == [2, 4, 6]
    for step, histogram in found["body/1"].items():
        assert_statistics(histogram, outputs[step])
    assert all(count == is_due for is_due, count in hooks)


@pytest.mark.filterwarnings(OUT_OF_MEMORY)
@pytest.mark.parametrize("every", [2, "1 epoch"])
@pytest.mark.parametrize("head", ["plain", "lazy", "capped"])
def test_all_batches_and_parts_of_an_update_count_once(every, head):
    model = still(Tagger(99, "backward", lazy={"plain": False, "lazy": True, "capped": torch.tanh}[head]))
    shrink = At(4, lambda: setattr(model, "room", 2))
    options = {"size": 4, "accumulate_grad_batches": 3, "max_epochs": 1}
    found = watch(model, lx.Batching(micro_batch="auto"), shrink, every=every, **options)
    assert list(found["body"]) == list(found["head"]) == [2] and model.sizes[4:6] == [4, 2]
    assert_close_statistics(found["body"][2], model.body(X[12:]))
    assert_close_statistics(found["head"][2], model.head(model.body(X[12:])))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("kind", ["plain", "lazy", "parts", "bf16", "compiled layer", "compiled"])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_training_stays_bit_equal(kind):
    def run(train):
        torch.compiler.reset()
        model = Tagger(
            lazy=kind == "lazy", layers=lambda: [Checkpointed(nn.Dropout(), nn.Linear(6, 6)), nn.BatchNorm1d(6)]
        )
        model.body = torch.compile(model.body, backend="eager") if kind == "compiled layer" else model.body
        model = torch.compile(model, backend="eager") if kind == "compiled" else model
        callbacks = [lx.Batching(micro_batch=4)] * (kind == "parts")
        options = {"precision": "bf16-mixed"} if kind == "bf16" else {}
        return model, train(model, *callbacks, data=sentences(16), validates=False, **options)

    watched, found = run(lambda *given, **options: watch(*given, activations=["*"], **options))
    assert_same_weights(watched, run(fit)[0])
    assert {name: [one.num for one in steps.values()] for name, steps in found.items()} == {
        name: [8 * 6 * (16 if name == "head" else 6)] * 2
        for name in ("body", "body/0", "body/1", "body/1/0", "body/1/1", "body/2", "body/3", "head")
    }


def test_merged_quantiles_are_as_close_as_those_of_one_tensor():
    generator = torch.Generator().manual_seed(0)
    parts = [
        torch.randn(size, generator=generator) * scale + shift for size, scale, shift in [(5000, 1, 0), (900, 3, 4)]
    ]
    parts += [parts[0].relu(), torch.full((700,), 2.0), torch.full((3,), torch.nan)]
    merged, values = merge(summarize(parts, None)), torch.cat(parts[:-1]).numpy()
    assert (merged.count, merged.nonfinite, merged.minimum, merged.maximum) == (
        len(values),
        3,
        values.min(),
        values.max(),
    )
    shares = np.linspace(0.1, 0.9, 33)
    found = np.interp(shares * merged.count, np.sort(merged.below), np.sort(merged.edges))
    assert abs(found - np.quantile(values, shares)).max() < 0.03 * values.std()


def test_a_tuple_of_outputs_a_layer_that_is_called_often_and_nan():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.root = nn.LSTMCell(6, 6), nn.Identity()

        def forward(self, x):
            self.root(x.detach().sqrt())
            return torch.stack([self.cell(x[:, index % 6])[0] for index in range(42)][:6], 1)

    model = still(Tagger(layers=lambda: [Recurrent()]))
    with pytest.warns(UserWarning, match="NaN or infinity is left out of the histogram of .*root/output"):
        found = watch(model, activations=["body.1.*"], max_epochs=1)
    assert_close_statistics(found["body/1/cell"][2], model.body[1](model.body[0](X[8:16])).repeat(7, 1, 1))


def test_manual_optimization_with_two_steps_in_a_batch():
    class Twice(Manual):
        def training_step(self, batch, batch_idx):
            for _ in range(2):
                super().training_step(batch, 1)

    logger = TensorBoardLogger("logs", "", "")
    make_trainer(max_epochs=1, logger=logger, callbacks=lx.Histograms(4, activations="net.0")).fit(Twice(), loader())
    found = histograms("logs")
    assert list(found["Twice/net/0/output"]) == list(found["Twice/net/0/weight"]) == [4, 8, 12]


def test_a_resume_writes_the_same_histograms():
    def run(folder, *crash):
        callbacks = lx.Histograms(2, activations="head"), lx.AutoResume(folder, every=1), *crash
        with expect_crash(crash):
            fit(Tagger(), *callbacks, logger=TensorBoardLogger(folder, "", "logs"))
        return histograms(f"{folder}/logs")["Tagger/head/output"]

    run("run", At(4))
    assert run("run") == run("whole")


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_on_two_ranks_they_are_those_of_the_first():
    data = sentences(16, rank() + 1)
    for kind, make in ((Tagger, ddp), (sharded(Tagger), fsdp)):
        found = watch(still(kind(lazy=True)), data=data, make=make, max_epochs=1)
        if not rank():
            assert_close_statistics(found["head"][2], (model := Tagger()).head(model.body(data.tensors[0][8:])))


def test_patterns_and_modules_that_give_nothing():
    with pytest.raises(ValueError, match="activations: pattern 'haed' matches no module. Did you mean 'head'"):
        watch(model := Tagger(), activations=["haed"])
    assert not model.sizes
    (model := Tagger()).unused = nn.ModuleList()
    with pytest.warns(UserWarning, match="no float output was seen for .*unused") as said:
        watch(model, activations=["unused"])
    assert sum("no float" in str(one.message) for one in said) == 1


def test_a_compiled_layer_in_a_step_that_can_not_be_repeated_is_refused():
    (model := Manual()).net.compile(backend="eager")
    trainer = make_trainer(max_epochs=1, logger=TensorBoardLogger("logs"), callbacks=lx.Histograms(activations="net.0"))
    with pytest.raises(ValueError, match="names a compiled layer"):
        trainer.fit(model, loader())
