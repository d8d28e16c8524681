"""Each of Lightning's callbacks and precisions, and modules that change themselves, through every kind of resume."""

import inspect
import typing
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.fabric.plugins.precision.precision import _PRECISION_INPUT_STR
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import Observer, make_trainer
from tests.support.resuming import (
    Augmented,
    Plain,
    Records,
    Supervised,
    assert_same,
    fit,
    noise,
    shuffled,
    validation,
    weights,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty"),
    pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch"),
    pytest.mark.filterwarnings("ignore:Found .* in eval mode at the start of training"),
]


class Backboned(Plain):
    """Three batches an epoch, from a loader of its own, whose batch size a tuner can set."""

    flops_per_batch = 1

    def __init__(self, optimizer=torch.optim.AdamW):
        super().__init__()
        self.optimizer, self.batch_size = optimizer, 4

    @property
    def backbone(self):
        return self.net[0]

    def train_dataloader(self):
        return shuffled(3 * self.batch_size, self.batch_size)

    def val_dataloader(self):
        return validation()

    def configure_optimizers(self):
        trainable = [param for param in self.parameters() if param.requires_grad]
        return self.optimizer(trainable, lr=self.lr, eps=1e-3)


class Unfreeze(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer, lr=0.02)


class EachEpoch(stock.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class Writer(stock.BasePredictionWriter):
    def write_on_batch_end(self, *_):
        raise AssertionError


class Bar(stock.ProgressBar):
    def disable(self):
        pass


def train(folder, callbacks=list, model=Backboned, plugins=list, **options):
    """A whole program. It is `check_resume`'s function if `folder` is a list of callbacks."""
    L.seed_everything(0, verbose=False)
    callbacks = callbacks()
    trainer = make_trainer(
        callbacks=[*callbacks, *(folder if isinstance(folder, list) else [lx.AutoResume(folder, every=1000)])],
        plugins=plugins(),
        enable_progress_bar=any(isinstance(one, stock.ProgressBar) for one in callbacks),
        enable_checkpointing=any(isinstance(one, stock.Checkpoint) for one in callbacks),
        **{"logger": Records(), "max_epochs": 3, **options},
    )
    trainer.fit(model())
    return trainer


def assert_resumes(**recipe):
    """Interrupt inside an epoch and between two, and then finish a shorter run, run it again, and make it longer."""
    lx.check_resume(lambda callbacks: train(callbacks, **recipe), steps=[4, 6])
    short = train("longer", **recipe, max_epochs=2)
    assert_same(weights(train("longer", **recipe, max_epochs=2)), weights(short))
    longer = train("longer", **recipe)
    assert longer.ckpt_path
    assert_same(weights(longer), weights(train("straight", **recipe, default_root_dir="straight")))


EXACT = {
    "BackboneFinetuning": lambda: stock.BackboneFinetuning(1, lambda epoch: 1.5),
    "BaseFinetuning": Unfreeze,
    "BatchSizeFinder": lambda: stock.BatchSizeFinder(steps_per_trial=1, max_trials=1),
    "EMAWeightAveraging": lambda: stock.EMAWeightAveraging(decay=0.8),
    "GradientAccumulationScheduler": lambda: stock.GradientAccumulationScheduler({0: 1, 2: 2}),
    "LearningRateFinder": lambda: stock.LearningRateFinder(num_training_steps=14, early_stop_threshold=None),
    "ModelPruning": lambda: stock.ModelPruning("l1_unstructured", amount=0.2),
    "OnExceptionCheckpoint": lambda: stock.OnExceptionCheckpoint("."),
    "RichProgressBar": stock.RichProgressBar,
    "SpikeDetection": lambda: stock.SpikeDetection(window=3, rtol=0.9),
    "StochasticWeightAveraging": lambda: stock.StochasticWeightAveraging(0.01, 2, annealing_epochs=3),
    "TQDMProgressBar": stock.TQDMProgressBar,
    "WeightAveraging": EachEpoch,
}
# These change nothing that a step computes, so one run serves them all.
WATCHING = {
    "BasePredictionWriter": Writer,
    "Callback": stock.Callback,
    "Checkpoint": stock.Checkpoint,
    "DeviceStatsMonitor": stock.DeviceStatsMonitor,
    "EarlyStopping": lambda: stock.EarlyStopping("val_loss", patience=9),
    "LambdaCallback": lambda: stock.LambdaCallback(on_train_epoch_start=lambda *_: noise()),
    "LearningRateMonitor": stock.LearningRateMonitor,
    "ModelCheckpoint": lambda: stock.ModelCheckpoint(monitor="val_loss", save_last=True),
    "ModelSummary": stock.ModelSummary,
    "ProgressBar": Bar,
    "RichModelSummary": stock.RichModelSummary,
    "ThroughputMonitor": lambda: stock.ThroughputMonitor(lambda batch: len(batch[1])),
    "Timer": lambda: stock.Timer(timedelta(hours=1)),
}


def test_every_callback_that_lightning_ships_is_listed():
    shipped = {name for name, one in vars(stock).items() if inspect.isclass(one) and issubclass(one, stock.Callback)}
    assert shipped == {*EXACT, *WATCHING}


@pytest.mark.filterwarnings("ignore:.*ckpt_path=.*")  # from OnExceptionCheckpoint, at every start
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")  # from the tuners
@pytest.mark.parametrize("name", EXACT)
def test_a_callback_resumes_exactly(name):
    assert_resumes(callbacks=lambda: [EXACT[name]()])


def test_the_callbacks_that_only_watch_resume_exactly():
    assert_resumes(callbacks=lambda: [make() for make in WATCHING.values()])


PRECISIONS = {
    **{name: {"precision": name} for name in ("64-true", "32-true", "16-true", "bf16-true", "bf16-mixed")},
    # Lightning gives the CPU no scaler by itself.
    "16-mixed": {
        "plugins": lambda: [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))]
    },
}


def test_every_precision_is_listed():
    needs_a_gpu = {"transformer-engine", "transformer-engine-float16"}
    assert set(typing.get_args(_PRECISION_INPUT_STR)) == {*PRECISIONS, *needs_a_gpu}


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_precision_resumes_exactly(name):
    # NAdam keeps a float32 number beside each parameter's moments.
    averaging = lambda: [stock.EMAWeightAveraging(decay=0.8)]  # noqa: E731
    assert_resumes(model=lambda: Backboned(torch.optim.NAdam), callbacks=averaging, **PRECISIONS[name])


class Changing(Backboned):
    def __init__(self, change):
        super().__init__()
        self.change, self.factor = change, 1.0

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.change(self)

    def loss(self, batch):
        return super().loss(batch) * self.factor


class Thawing(Changing):
    def on_train_start(self):
        self.net[:2].requires_grad_(False).eval()


CHANGES = {
    "freezes": lambda: Changing(lambda module: module.net[0].requires_grad_(False)),
    "eval": lambda: Changing(lambda module: module.net[1:4].eval()),
    "thaws and trains": lambda: Thawing(lambda module: module.requires_grad_(True).train()),
    "norm flags": lambda: Changing(lambda module: vars(module.net[1]).update(track_running_stats=False, eps=0.1)),
    "norm momentum": lambda: Changing(lambda module: setattr(module.net[1], "momentum", None)),
    "own attribute": lambda: Changing(lambda module: setattr(module, "factor", 0.01)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_module_that_changes_itself_resumes_exactly(name):
    assert_resumes(model=CHANGES[name])


def test_a_flag_that_the_run_has_not_changed_follows_the_program():
    def model(dropout):
        module = CHANGES["freezes"]()
        module.net[3].p = dropout
        return module

    train("run", model=lambda: model(0.3), max_epochs=2)
    with pytest.warns(UserWarning, match="net.3.p was 0.3 and is 0.1"):
        resumed = train([lx.AutoResume("run", on_change="apply")], model=lambda: model(0.1)).lightning_module
    assert resumed.net[3].p == 0.1 and not resumed.net[0].weight.requires_grad


class Curriculum(Augmented):
    level = 0

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * (1 + self.level), y


class Teaching(Backboned):
    def train_dataloader(self):
        return DataLoader(Curriculum(12), 4, shuffle=True)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.level += 1


def test_what_a_hook_sets_in_the_dataset_is_kept():
    assert_resumes(model=Teaching)


def test_a_dataset_that_a_hook_grows_is_no_change():
    class Growing(Teaching):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.size += 1

    assert_resumes(model=Growing)


@pytest.mark.parametrize("scheduler", [{"name": "cosine", "warmup": 3, "total": 24}, None])
def test_swa_takes_over_from_a_schedule_at_any_step(scheduler):
    def run(callbacks):
        L.seed_everything(0, verbose=False)
        swa = stock.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)
        model = Supervised({"name": "sgd", "lr": 0.1, "scheduler": scheduler})
        make_trainer(max_epochs=3, callbacks=[swa, *callbacks]).fit(model, shuffled(8))

    lx.check_resume(run, steps=range(1, 7))


def test_swa_stays_exact_when_it_is_interrupted_in_its_last_epoch_and_then_made_longer():
    options = {"callbacks": lambda: [EXACT["StochasticWeightAveraging"]()], "resume": {"every": "1 epoch"}}
    for crash in (14, None):
        fit("run", max_epochs=2, crash=crash, **options)
    assert_same(weights(fit("run", max_epochs=4, **options)), weights(fit("straight", max_epochs=4, **options)))


def test_swa_that_would_begin_later_in_a_longer_run_says_so():
    options = {"callbacks": lambda: [stock.StochasticWeightAveraging(0.01, 0.5)], "resume": {"every": 1000}}
    fit("run", max_epochs=2, **options)
    with pytest.warns(UserWarning, match="not exactly: SWA began in epoch 0, and would now in 1"):
        fit("run", max_epochs=4, **options)


class Ending(Plain):
    """Changes its weights at the end of each epoch, and of the run."""

    def on_train_epoch_end(self):
        self.net[0].bias.data += noise()

    def on_train_end(self):
        self.net[4].weight.data.round_()


class Stopwatch(Observer, stock.Timer):
    notes = ("batches",)

    def time_elapsed(self, stage="train"):
        return self._offset + self.batches

    batches = 0

    def on_train_batch_start(self, *_):
        self.batches += 1


@pytest.mark.parametrize(
    "limit",
    [
        lambda steps: {"max_steps": steps, "callbacks": lambda: [EachEpoch()]},
        lambda steps: {"max_epochs": 9, "callbacks": lambda: [Stopwatch(timedelta(seconds=steps))]},
    ],
    ids=["max_steps", "max_time"],
)
def test_a_run_that_a_limit_cut_short_goes_on_as_if_it_had_never_ended(limit):
    options = {"model": Ending, "resume": {"every": 1000}}
    parts = [fit("run", **options, **limit(steps)) for steps in (8, 8, 15)]
    assert [part.global_step for part in parts] == [8, 8, 15]
    assert_same(weights(parts[1]), weights(parts[0]))
    assert_same(weights(parts[2]), weights(fit("straight", **options, **limit(15))))


def test_a_module_that_packs_its_checkpoint_itself_can_be_made_longer():
    class Packing(Ending):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["packed"] = checkpoint.pop("state_dict")

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = checkpoint.pop("packed")

    options = {"model": Packing, "resume": {"every": 1000}}
    fit("run", max_steps=2, **options)
    assert_same(weights(fit("run", max_steps=4, **options)), weights(fit("straight", max_steps=4, **options)))


def test_a_finished_average_is_in_the_file_as_stock_lightning_has_it():
    class Raw(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.weights = {name: value.clone() for name, value in module.state_dict().items()}

    raw = Raw()
    trainer = fit("run", max_epochs=1, callbacks=lambda: [raw, stock.EMAWeightAveraging(decay=0.8)])
    average = {name: value.clone() for name, value in weights(trainer).items()}
    checkpoint = torch.load(lx.latest_checkpoint("run"), weights_only=True)
    assert_same(checkpoint["state_dict"], average)
    assert_same(checkpoint["current_model_state"], raw.weights)
    assert not raw.weights["net.0.weight"].equal(average["net.0.weight"])
    trainer.validate(dataloaders=validation(), ckpt_path=lx.latest_checkpoint("run"), verbose=False)
    assert_same(weights(trainer), average)


@pytest.mark.two_ranks
def test_on_two_ranks():
    def model():
        module = CHANGES["norm flags"]()
        module.net[3] = nn.Dropout(0.5)
        return module

    def others():  # each rank has a temporary folder of its own, and all must agree that the best file is in rank 0's
        return [stock.EMAWeightAveraging(decay=0.8), stock.ModelCheckpoint("resume", monitor="val_loss")]

    lx.check_resume(lambda callbacks: train(callbacks, others, model, strategy="ddp", devices=2), steps=[3, 5])
