"""`Batching(samples_per_update=)`: the same updates on any number of ranks, and with any batch size."""

import os
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, StochasticWeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, Sampler, TensorDataset, WeightedRandomSampler

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.batching import Tagger, assert_same_run, fit, sentences, sharded
from tests.support.children import on_ranks
from tests.support.monitored import Manual
from tests.support.phases import Gan
from tests.support.ranks import fsdp
from tests.support.regression import loader
from tests.support.resuming import At, Augmented, Stream, assert_exact, caught, expect_crash


class Stock(L.LightningModule):
    """Has none of the mixins."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(16, 4), nn.Flatten(), nn.Linear(24, 16))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1][:, 0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.5)
        self.steps = self.trainer.estimated_stepping_batches
        falling = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, self.steps)
        return [optimizer], [{"scheduler": falling, "interval": "step"}]


class OneByOne(Sampler):
    """Draws each index only when it is asked for."""

    def __init__(self, data):
        self.size = len(data)

    def __len__(self):
        return self.size

    def __iter__(self):
        return (int(torch.randint(self.size, ())) for _ in range(self.size))


def scheduled():
    (model := Tagger()).set_optimizer({"name": "sgd", "lr": 0.5, "momentum": 0.5, "scheduler": "cosine"})
    return model


# The model, the rows, and the loader's options. An update has 12 samples.
RUNS = {
    "shuffled": (scheduled, 36, lambda data: {"shuffle": True}),
    "in order, one left": (scheduled, 25, lambda data: {}),
    "odd": (scheduled, 31, lambda data: {"shuffle": True, "generator": torch.Generator().manual_seed(os.getpid())}),
    "dropped": (scheduled, 35, lambda data: {"shuffle": True, "drop_last": True}),
    "weighted": (scheduled, 29, lambda data: {"sampler": WeightedRandomSampler(range(1, 30), 29)}),
    "more draws": (scheduled, 20, lambda data: {"sampler": RandomSampler(data, True, 30)}),
    "own sampler": (scheduled, 28, lambda data: {"sampler": OneByOne(data)}),
    "stock": (Stock, 31, lambda data: {"shuffle": True}),
    "stock, one left": (Stock, 25, lambda data: {"shuffle": True}),
}


def run(name, folder, size, ranks, crash):
    """Return the weights and the last epoch's values."""
    L.seed_everything(0, verbose=False)
    make, rows, options = RUNS[name]
    options = options(data := sentences(rows))
    if "generator" in options and os.environ.get("LOCAL_RANK", "0") == "0":  # the other ranks' seeds must not matter
        options["generator"].manual_seed(5)
    crashes = [At(crash * 12 // (size * ranks) + 1)] if crash else []
    callbacks = [lx.Batching(samples_per_update=12), lx.AutoResume(f"{folder}/{name}", every=1), *crashes]
    trainer = make_trainer(
        max_epochs=2, callbacks=callbacks, **{"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    )
    with expect_crash(crashes), caught() as said:
        trainer.fit(model := make(), DataLoader(data, size, **options))
    assert not any("skipped" in text for text in said), said
    return model.state_dict(), {key: one for key, one in trainer.callback_metrics.items() if "step" not in key}


def run_all(names, folder, size, ranks=1, crash=None):
    return {name: run(name, folder, size, ranks, crash) for name in names}


def on_two_ranks():
    return run_all(RUNS, "from one", 2, 2), run_all(["odd", "weighted"], "to one", 2, 2, crash=1)


@pytest.mark.slow
def test_any_layout_and_any_move_make_the_same_model():
    expected = run_all(RUNS, "whole", 4)
    run_all(RUNS, "from one", 4, crash=1)
    from_one, begun = on_ranks(on_two_ranks)[0]
    on_three = on_ranks(run_all, ["in order, one left", "dropped", "own sampler", "stock"], "three", 4, 3, ranks=3)[0]
    for found in (from_one, run_all(begun, "to one", 3), on_three):
        torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make", [Stock, Tagger])
def test_each_update_is_the_mean_over_its_samples_in_the_loaders_order(make):
    model, plain, data = make(), make(), sentences(31)
    callbacks = [lx.Batching(samples_per_update=12), lx.AutoResume("run")]
    trainer = make_trainer(max_epochs=1, callbacks=callbacks)
    trainer.fit(model, DataLoader(data, 4))
    make_trainer(max_epochs=1).fit(plain, DataLoader(data, 12))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert (trainer.global_step, trainer.accumulate_grad_batches) == (3, 3)


def test_each_epoch_has_each_sample_once_in_an_order_that_follows_the_seed():
    def orders(seed, folder):
        seed()
        data, callbacks = Augmented(22), [lx.Batching(samples_per_update=8), lx.AutoResume(folder)]
        model = Stock()
        model.training_step = lambda batch: model.net[2].bias.sum()
        seed()
        make_trainer(max_epochs=2, callbacks=callbacks).fit(model, DataLoader(data, 4, shuffle=True))
        assert sorted(data.loaded[:22]) == sorted(data.loaded[22:]) == list(range(22))
        assert data.loaded[:22] != data.loaded[22:]
        return data.loaded

    os.environ.pop("PL_GLOBAL_SEED", None)
    seeds = [
        partial(torch.manual_seed, 1),
        partial(torch.manual_seed, 2),
        *[partial(L.seed_everything, n) for n in (1, 2)],
    ]
    assert len({tuple(orders(seed, f"run{index}")) for index, seed in enumerate(seeds)}) == 4


def test_without_auto_resume_it_only_sets_the_accumulation():
    def seeded(*callbacks, **options):
        L.seed_everything(0, verbose=False)
        return fit(Tagger(), *callbacks, data=DataLoader(sentences(), 4, shuffle=True), validates=False, **options)

    expected = seeded(accumulate_grad_batches=3)
    assert_same_run(seeded(lx.Batching(samples_per_update=12)), expected, tolerance=0)
    assert_same_run(seeded(lx.Batching(samples_per_update=12), accumulate_grad_batches=3), expected, tolerance=0)


@pytest.mark.parametrize("stream", [False, True])
def test_it_resumes_exactly(stream):
    options = {"train": lambda: DataLoader(Stream(), 4)} if stream else {}
    trainer = assert_exact(crashes=(3, 6, 3), callbacks=lambda: [lx.Batching(samples_per_update=8)], **options)
    assert trainer.global_step == 9


def test_check_resume_agrees():
    def train(callbacks):
        L.seed_everything(0, verbose=False)
        data, batching = DataLoader(sentences(), 4, shuffle=True), lx.Batching(8, micro_batch=3)
        make_trainer(max_epochs=2, callbacks=[batching, *callbacks]).fit(Tagger(), data)

    lx.check_resume(train, steps=[2])


def test_added_or_removed_in_an_epoch_it_goes_on_at_the_next_sample():
    seen = []
    note = partial(LambdaCallback, on_train_batch_start=lambda _, __, batch, ___: seen.extend(batch[0][:, 0].tolist()))
    data = TensorDataset(*[torch.arange(16).repeat(6, 1).T] * 2)
    for batching, crash in ((None, 3), (4, 3), (None, 0)):
        callbacks = [note(), lx.AutoResume("run", every=1), lx.Batching(batching), *[At(crash)] * bool(crash)]
        trainer = make_trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=callbacks)
        with expect_crash(bool(crash)), caught():
            trainer.fit(Tagger(), DataLoader(data, 2, shuffle=True))
        del seen[len(seen) - 2 * bool(crash) :]
    assert sorted(seen) == list(range(16))


def test_a_reloaded_loader_may_have_another_batch_size():
    class Growing(Tagger):
        def train_dataloader(self):
            return DataLoader(sentences(24), 2 * (1 + self.current_epoch))

    trainer = make_trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1, callbacks=lx.Batching(12))
    trainer.fit(model := Growing())
    torch.testing.assert_close(model.state_dict(), fit(Tagger(), data=sentences(24), size=12).model.state_dict())


def test_a_second_fit_may_have_another_batch_size():
    trainer = fit(Tagger(), lx.Batching(12), size=4, max_epochs=1)
    trainer.fit_loop.max_epochs, trainer.reload_dataloaders_every_n_epochs = 2, 1
    trainer.fit(Tagger(), DataLoader(sentences(), 6))
    assert (trainer.global_step, trainer.accumulate_grad_batches) == (4, 2)


def test_phases_and_swa_follow_it():
    pairs = [tuple(sample) for batch in loader() for sample in zip(*batch, strict=True)]
    models = [Gan(True), Gan(True)]
    for model, options in zip(models, ({"callbacks": lx.Batching(12)}, {"accumulate_grad_batches": 2}), strict=True):
        torch.manual_seed(0)
        make_trainer(max_epochs=1, **options).fit(model, DataLoader(pairs, 6))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    model = Tagger(layers=lambda: [nn.BatchNorm1d(6)])
    callbacks = lx.Batching(8, micro_batch=2), StochasticWeightAveraging(0.1, swa_epoch_start=1)
    assert fit(model, *callbacks, data=sentences(24), size=4, validates=False).current_epoch == 3


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("rows", [27, 25])
def test_fsdp2_in_parts_makes_the_updates_of_one_device(rows):
    callbacks = lx.Batching(samples_per_update=8, micro_batch=1), lx.AutoResume("run")
    options = {"data": sentences(rows), "validates": False}
    whole = fit(Tagger(), size=8, **options)
    split = fit(sharded(Tagger)(1), *callbacks, make=fsdp, size=2, use_distributed_sampler=True, **options)
    for name, weight in split.lightning_module.state_dict().items():
        torch.testing.assert_close(weight.full_tensor(), whole.lightning_module.state_dict()[name])
    torch.testing.assert_close(split.callback_metrics["train_loss"], whole.callback_metrics["train_loss"])


def set_accumulation(trainer, module):
    trainer.accumulate_grad_batches = 5


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (10, {}, "is 10, but batches of 4 don't add up to that. Use 8 or 12, or another batch size"),
        (3, {}, "Use 4, or another"),
        (
            8,
            {"accumulate_grad_batches": 3},
            "takes 2 accumulated batches, and the Trainer has accumulate_grad_batches=3",
        ),
        (8, {"callbacks": [GradientAccumulationScheduler({0: 2})]}, "GradientAccumulationScheduler sets the accum"),
        (8, {"callbacks": [LambdaCallback(on_train_epoch_start=set_accumulation)]}, "has set accumulate_grad_batches"),
        (8, {"data": DataLoader(sentences(), None)}, "the train loader has no batch_size"),
        (8, {"data": DataLoader(sentences(), batch_sampler=[[0, 1], [2]])}, "the train loader has no batch_size"),
        (8, {"data": [DataLoader(sentences(), 4)] * 2}, "a batch comes from 2 train loaders"),
        (24, {"data": DataLoader(sentences(), 4, drop_last=True)}, "an epoch has 22 samples, and drop_last=True"),
        (8, {"model": Manual}, "manual optimization accumulates none"),
        (8, {"optimizer": "lbfgs"}, "LBFGS would see only an update's last batch"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_first_step(samples, options, message):
    options = dict(options)
    model, data = options.pop("model", Tagger)(), options.pop("data", DataLoader(sentences(), 4))
    if "optimizer" in options:
        model.set_optimizer(options.pop("optimizer"))
    callbacks = [lx.Batching(samples), lx.AutoResume("run"), *options.pop("callbacks", [])]
    trainer = make_trainer(max_epochs=1, callbacks=callbacks, **options)
    with pytest.raises(ValueError, match=f"^Batching: .*{message}"):
        trainer.fit(model, data)
    assert trainer.global_step == 0 and not getattr(model, "sizes", None)


def test_a_size_of_zero():
    with pytest.raises(ValueError, match="Batching: samples_per_update: 0 is too small. Use 1 or more"):
        lx.Batching(samples_per_update=0)
