"""The loss, metrics and supervised mixins under a real Trainer."""

import copy
import pickle
import re
import runpy

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from sklearn import metrics as sk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import lightning_extras as lx
from lightning_extras.config.types import TermSpec
from tests.support import ROOT, make_trainer
from tests.support.classification import METRICS, Net, Parts, data, expected, loader, logged

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no `val_dataloader`")


def test_training_equals_a_plain_loop():
    model, (x, y) = Net(optimizer={"name": "sgd", "lr": 0.1}), data(33)
    plain = copy.deepcopy(model.net)
    make_trainer(max_epochs=2).fit(model, loader(x, y))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for inputs, labels in [*loader(x, y)] * 2:
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), labels).backward()
        optimizer.step()
    assert_close(model.state_dict(), {f"net.{key}": value for key, value in plain.state_dict().items()})


@pytest.mark.parametrize(
    "options", [{}, {"num_sanity_val_steps": 1, "val_check_interval": 2, "accumulate_grad_batches": 3}]
)
def test_epoch_values_are_those_of_the_whole_data_and_nothing_leaks(options):
    model, train, val = Net(), data(33), data(17, seed=1)  # each ends in a batch of one
    trainer = make_trainer(max_epochs=2, **options)
    trainer.fit(model, loader(*train), loader(*val))
    assert logged(trainer) == expected(model, *train, "train") | expected(model, *val, "val")
    assert trainer.test(model, loader(*train), verbose=False) == [expected(model, *train, "test")]


def test_each_epoch_starts_from_nothing():
    class Growing(Net):
        def extra_losses(self, outputs, batch):
            return {"age": 0 * outputs.sum() + self.current_epoch}

    trainer = make_trainer(max_epochs=3)
    trainer.fit(Growing(), loader(*data(16)), loader(*data(16)))
    assert trainer.callback_metrics["train_age"] == trainer.callback_metrics["val_age"] == 2


def test_several_loaders_get_lightnings_suffixes_and_their_own_results():
    model, sets = Net(), [data(17), data(30, seed=1)]
    trainer = make_trainer(max_epochs=1, num_sanity_val_steps=2)
    trainer.fit(model, loader(*sets[0]), [loader(*item) for item in sets])
    first, second = (expected(model, *item, "val", f"/dataloader_idx_{index}") for index, item in enumerate(sets))
    assert logged(trainer) == expected(model, *sets[0], "train") | first | second
    assert trainer.validate(model, [loader(*item) for item in sets], verbose=False) == [first, second]
    trainer.validate(model, [iter(list(loader(*item))) for item in sets], verbose=False)  # of unknown length
    assert logged(trainer) == first | second


@pytest.mark.parametrize("method", ["validate", "test"])
def test_the_printed_table_has_each_value_in_its_loaders_column(method, capsys):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*data(9, seed=3), strict=True)

    first, second = getattr(make_trainer(), method)(Net(metrics=None), [loader(*data(20)), DataLoader(Stream(), 4)])
    ((own,), (other,)), table = (first.values(), second.values()), capsys.readouterr().out
    assert [float(text) for text in re.findall(r"\d\.\d{5,}", table)] == [own, other] and own != other


@pytest.mark.two_ranks
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_logits_that_are_sharded_over_the_classes_train_as_whole_ones(options):
    class Tagger(lx.SupervisedMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.head = nn.Linear(4, 6)
            self.set_optimizer({"name": "sgd", "lr": 0.5})
            self.set_loss({"name": "ce", **options})
            self.set_metrics(["accuracy", "perplexity"])

        def forward(self, x):
            return self.head(x)

        def configure_model(self):
            if self.device_mesh is not None:
                plan = {"head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
                parallelize_module(self, self.device_mesh["tensor_parallel"], plan)

    batches = DataLoader(list(zip(torch.randn(6, 5, 4), torch.randint(6, (6, 5)), strict=True)), 2)
    for index, (_, labels) in enumerate(batches.dataset):
        labels[index + 1 :] = -100
    (whole := make_trainer(max_epochs=1)).fit(Tagger(), batches)
    sharded = make_trainer(strategy=ModelParallelStrategy(1, 2), devices=2, max_epochs=1, use_distributed_sampler=False)
    with loss_parallel():
        sharded.fit(Tagger(), batches)
    assert_close(sharded.lightning_module.head.weight.full_tensor(), whole.lightning_module.head.weight)
    assert_close(sharded.callback_metrics, whole.callback_metrics)


def test_hooks_that_skip_super_lose_nothing_and_see_the_values():
    seen = []

    class Selfish(Net):
        def configure_callbacks(self):
            return [
                L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: seen.append(logged(trainer)))
            ]

        def on_validation_epoch_end(self):
            assert self.trainer.callback_metrics["val_loss"] > 0  # in the sanity check too

        def setup(self, stage): ...
        def on_train_epoch_start(self): ...
        def on_train_epoch_end(self): ...
        def on_save_checkpoint(self, checkpoint): ...

    model, both = Selfish(), data(20)
    make_trainer(max_epochs=1, num_sanity_val_steps=1).fit(model, loader(*both), loader(*both))
    assert seen == [expected(model, *both, "train") | expected(model, *both, "val")]


@pytest.mark.parametrize("name", ["val_loss", "val_f1_score", "train_accuracy", "train_loss", "train_loss_step"])
def test_checkpoints_early_stopping_and_plateau_monitor_any_logged_name(name):
    plateau = {"name": "plateau", "monitor": name, "options": {"patience": 0, "factor": 0.5}}
    model = Net(
        optimizer={"name": "sgd", "lr": 1e-12, "scheduler": {**plateau, "options": {**plateau["options"], "eps": 0}}}
    )
    best = ModelCheckpoint(monitor=name)
    trainer = make_trainer(max_epochs=9, callbacks=[best, EarlyStopping(name, patience=2)], enable_checkpointing=True)
    trainer.fit(model, loader(*data(20)), loader(*data(20, seed=1)))
    assert trainer.current_epoch == 3
    assert best.best_model_score == trainer.callback_metrics[name]
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-12 / 4, abs=0)


def test_tensorboard_gets_steps_and_epochs_and_the_bar_shows_the_loss(capsys):
    model, (x, y), logger = Net(), data(40), TensorBoardLogger(".")
    bar = L.pytorch.callbacks.TQDMProgressBar()
    trainer = make_trainer(max_epochs=2, logger=logger, log_every_n_steps=3, enable_progress_bar=True, callbacks=[bar])
    trainer.fit(model, loader(x, y), loader(x, y))
    events = EventAccumulator(logger.log_dir).Reload()
    batches = [F.cross_entropy(model(inputs), labels).item() for inputs, labels in loader(x, y)] * 2
    steps = {event.step: event.value for event in events.Scalars("train_loss_step")}
    assert steps == pytest.approx({step: batches[step] for step in (2, 5, 8)})
    for name, value in (expected(model, x, y, "train") | expected(model, x, y, "val")).items():
        assert [(event.step, event.value) for event in events.Scalars(name)] == [(4, value), (9, value)]
    shown = capsys.readouterr().out
    assert all(f"{name}=" in shown for name in ("train_loss_step", "train_loss", "val_loss"))


class Waits(TorchDispatchMode, L.Callback):
    """Records the operations that would wait for a GPU, in the steps after the first."""

    NAMES = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "unique", "is_nonzero", "equal")

    def __init__(self):
        super().__init__()
        self.seen, self.found = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += 1
        name = func.__name__.split(".")[0]
        by_mask = name == "index" and any(getattr(index, "dtype", None) is torch.bool for index in args[1])
        if by_mask or name in self.NAMES:
            self.found.append(name)
        return func(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx:
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx:
            self.__exit__(None, None, None)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_ordinary_step_never_waits_for_the_device(weighted):
    class Weighted(Net):
        def unpack_batch(self, batch):
            return (*batch, batch[0][:, 0].abs(), batch[0][:, 1] > -1) if weighted else batch

    loss = {"name": "sum", "terms": {"ce": {"name": "ce", "weight": [1, 2, 3] if weighted else None}, "dice": "dice"}}
    model, waits = Weighted(loss, [*METRICS[:2], "ce", {"name": "top_k_accuracy", "k": 2}]), Waits()
    make_trainer(max_epochs=1, callbacks=[waits], enable_progress_bar=True).fit(model, loader(*data(33)))
    assert waits.seen > 100 and waits.found == []


@pytest.mark.slow
def test_a_hugging_face_model_with_mapping_batches_and_its_own_loss():
    from transformers import BertConfig, BertForTokenClassification

    class Tagger(lx.SupervisedMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
            self.bert = BertForTokenClassification(BertConfig(vocab_size=20, num_labels=3, **sizes))
            self.set_optimizer("adamw")
            self.set_metrics({"logits": "accuracy"})

        def forward(self, **inputs):
            return self.bert(**inputs)

        def unpack_batch(self, batch):
            return batch, batch["labels"]

        def forward_batch(self, inputs):
            return self(**inputs)

        def extra_losses(self, outputs, batch):
            return {"loss": (outputs.loss, (batch["labels"] != -100).sum())}

    model, words, tags = Tagger(), torch.randint(20, (10, 6)), torch.randint(3, (10, 6))
    tags[:, 4:] = tags[:3, 1:] = -100
    batches = DataLoader([{"input_ids": x, "labels": y} for x, y in zip(words, tags, strict=True)], batch_size=4)
    trainer, before = make_trainer(max_epochs=2), model.bert.classifier.weight.clone()
    trainer.fit(model, batches, batches)
    whole = model.eval()(input_ids=words, labels=tags)
    assert_close(trainer.callback_metrics["val_loss"], whole.loss)
    assert_close(
        trainer.callback_metrics["val_logits_accuracy"], (whole.logits.argmax(-1) == tags)[tags >= 0].float().mean()
    )
    assert not torch.equal(model.bert.classifier.weight, before)


def test_segmentation_with_dice_cross_entropy_and_an_ignored_label():
    loss = yaml.safe_load("""
        name: sum
        terms: {ce: {name: cross_entropy, options: {ignore_index: 255}}, dice: {name: dice, scale: 0.5}}
    """)
    model = Net(loss, ["accuracy", "iou"], net=nn.Conv2d(2, 3, 1))
    images, labels = torch.randn(9, 2, 5, 6), torch.randint(3, (9, 5, 6), dtype=torch.uint8)
    labels[torch.rand(9, 5, 6) < 0.3] = labels[-1] = 255
    (found,) = make_trainer().validate(model, loader(images, labels, batch_size=4), verbose=False)

    logits, truth = model(images).detach().movedim(1, -1)[labels != 255], labels[labels != 255].long()
    ce, dice = (
        F.cross_entropy(logits, truth).item(),
        1 - (logits.softmax(1) * F.one_hot(truth)).sum().item() / len(truth),
    )
    accuracy, iou = (
        sk.accuracy_score(truth, logits.argmax(1)),
        sk.jaccard_score(truth, logits.argmax(1), average="macro"),
    )
    values = {"loss": ce + dice / 2, "ce_loss": ce, "dice_loss": dice, "accuracy": accuracy, "iou": iou}
    assert found == pytest.approx({f"val_{name}": value for name, value in values.items()}, rel=1e-5)


def test_a_vaes_kl_term():
    class VAE(lx.SupervisedMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(2, 4)
            self.set_optimizer("adam")
            self.set_loss({"image": "mse"})

        def forward(self, x):
            mean, log_variance = self.encoder(x).chunk(2, -1)
            code = mean + self.training * torch.randn_like(mean) * (log_variance / 2).exp()
            return {
                "image": self.decoder(code),
                "posterior": torch.distributions.Normal(mean, (log_variance / 2).exp()),
            }

        def extra_losses(self, outputs, batch):
            return {
                "kl": torch.distributions.kl_divergence(outputs["posterior"], torch.distributions.Normal(0, 1)).mean()
            }

    model, x, trainer = VAE(), data(21)[0], make_trainer(max_epochs=2)
    trainer.fit(model, loader(x, x), loader(x, x))
    outputs = model.eval()(x)
    error, kl = F.mse_loss(outputs["image"], x), model.extra_losses(outputs, None)["kl"]
    assert_close(
        [trainer.callback_metrics[f"val_{name}"] for name in ("image_loss", "kl", "loss")], [error, kl, error + kl]
    )


def test_class_weights_from_a_yaml():
    model, (x, y) = Net(yaml.safe_load("{name: cross_entropy, options: {weight: [1, 1e1, 0.5]}}")), data(21)
    trainer = make_trainer(max_epochs=1, precision="64-true")
    trainer.validate(model, loader(x, y), verbose=False)  # inference mode must not spoil the weights for training
    trainer.fit(model, loader(x, y))
    whole = F.cross_entropy(model(x.double()), y, torch.tensor([1, 10, 0.5]).double())
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(whole.item())
    assert list(model.state_dict()) == ["net.weight", "net.bias"]


def test_the_clis_spec_classes_train_and_reload():
    class Configured(Net):
        def __init__(self, loss: lx.LossConfig = "mse", metrics: lx.MetricsConfig = "mae"):
            super().__init__(loss, metrics)
            self.save_hyperparameters()

    loss = lx.LossSpec("sum", terms={"a": "ce", "b": TermSpec("dice", scale=0.5)})
    model = Configured(loss, {"top2": lx.MetricSpec("top_k_accuracy", {"k": 2}), "top1": "accuracy"})
    trainer, batches = make_trainer(max_epochs=1), loader(*data(20))
    trainer.fit(model, batches)
    trainer.save_checkpoint("model.ckpt")
    (found,) = trainer.test(Configured.load_from_checkpoint("model.ckpt", weights_only=True), batches, verbose=False)
    assert set(found) == {"test_loss", "test_a_loss", "test_b_loss", "test_top1", "test_top2"}
    assert [found] == trainer.test(model, batches, verbose=False)


def test_an_output_counts_as_logits_when_its_loss_takes_them():
    scores, answers = torch.tensor([0.3, 0.4, 0.2, 0.7]), torch.ones(4)
    for loss, accuracy in [("bce_with_logits", 1), (nn.BCEWithLogitsLoss(), 1), ("ce", 1), ("bce", 0.25)]:
        (found,) = make_trainer().test(Net(loss, "accuracy", net=nn.Identity()), loader(scores, answers), verbose=False)
        assert found["test_accuracy"] == accuracy


def test_softmax_before_a_loss_of_logits_warns_once_in_a_run():
    model = Net(metrics=[*METRICS, "ce"], net=nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1)))
    with pytest.warns(UserWarning, match="softmax would be applied twice") as caught:
        make_trainer(max_epochs=2, num_sanity_val_steps=1).fit(model, loader(*data(20)), loader(*data(20)))
    assert sum("softmax" in str(warning.message) for warning in caught) == 1


def test_the_mixins_work_alone_with_weights_and_shared_output_names():
    class Own(lx.MetricsMixin, lx.LossMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            self.set_metrics({"b": "mae"}, weighted={"b": "mae"})
            self.set_loss("mae", weights={"a": 2}, output_names=["a", "b"])

        def test_step(self, batch):
            self.update_metrics((batch[0], batch[0]), 0 * batch[0], sample_weight=batch[1])
            self.compute_loss((batch[0], batch[0]), 0 * batch[0], sample_weight={"b": batch[1]})

    class OnlyMetrics(lx.MetricsMixin, L.LightningModule):
        def test_step(self, batch):
            self.update_metrics(batch[0], batch[1] > 2)

    batches, only = loader(torch.tensor([1.0, 3.0]), torch.tensor([3.0, 1.0]), batch_size=1), OnlyMetrics()
    values = {"loss": 7, "a_loss": 2, "b_loss": 3, "b_mae": 2, "b_weighted_mae": 1.5}
    assert make_trainer().test(Own(), batches, verbose=False) == [
        {f"test_{key}": value for key, value in values.items()}
    ]
    with pytest.raises(ValueError, match="set_metrics"):
        make_trainer().test(only, batches)
    only.set_metrics("accuracy", from_logits=True)
    assert make_trainer().test(only, batches, verbose=False) == [{"test_accuracy": 0.5}]


def test_a_loss_with_parameters_must_be_an_attribute():
    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, outputs, targets):
            return F.cross_entropy(outputs / self.temperature, targets)

    model = Net(optimizer="adam")
    with pytest.raises(ValueError, match="Make it an attribute first"):
        model.set_loss(Learned())
    model.criterion = Learned()
    model.set_loss({"name": model.criterion, "from_logits": True})
    twin = copy.deepcopy(model)
    make_trainer(max_epochs=1).fit(twin, loader(*data(20)))
    assert twin.criterion.temperature != 1 and model.criterion.temperature == 1


@pytest.mark.slow
def test_steps_run_without_a_trainer_and_the_module_survives_copies_and_compilation():
    model, (x, y) = Net(), data(20)
    assert_close(model.training_step((x, y), 0), F.cross_entropy(model(x), y))
    make_trainer(max_epochs=1).fit(model, loader(x, y))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager")):
        trainer = make_trainer(max_epochs=1)
        trainer.fit(twin, loader(x, y))
        assert logged(trainer) == expected(model, x, y, "train")


def test_a_pytorch_lightning_module_with_its_trainer():
    class Legacy(Parts, pl.LightningModule):
        pass

    model, both = Legacy(), data(20)
    trainer = make_trainer(pl, max_epochs=1, callbacks=[pl.callbacks.EarlyStopping("val_auc")])
    trainer.fit(model, loader(*both), loader(*both))
    assert logged(trainer) == expected(model, *both, "train") | expected(model, *both, "val")


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {"precision": "bf16-true"}, {"fast_dev_run": 9}])
def test_other_precisions_and_modes(options):
    model, both = Net(), data(20)
    loss = expected(model, *both, "val")["val_loss"].expected
    trainer = make_trainer(max_epochs=1, **options)
    trainer.fit(model, loader(*both), loader(*both))
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(loss, rel=0.01)


def test_the_tuners_trial_runs_leak_into_nothing():
    class Tuned(Net):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    model, both, trainer = Tuned(), data(20), make_trainer(max_epochs=1)
    Tuner(trainer).lr_find(model, loader(*data(64, seed=1)), num_training=25, max_lr=1e-2)
    trainer.fit(model, loader(*both))
    assert logged(trainer) == expected(model, *both, "train")


def test_predict_takes_pairs_and_bare_inputs():
    model, (x, y) = Net(), data(10)
    for batches in (loader(x, y), loader(x), DataLoader(x, batch_size=2)):
        assert_close(torch.cat(make_trainer().predict(model, batches)), model(x))


def test_mistakes_name_their_fix():
    x, y = data(8)
    for batch in [(x, y, y), {"x": x, "y": y}, x[:2]]:
        with pytest.raises(ValueError, match="Override unpack_batch"):
            Net().training_step(batch, 0)
    with pytest.raises(ValueError, match="no loss is set"):
        Net(loss=None).training_step((x, y), 0)
    with pytest.raises(ValueError, match="metrics\\[0\\]: unknown name 'acuracy'"):
        Net(metrics=["acuracy"])
    for mixin in (lx.LossMixin, lx.MetricsMixin, lx.SupervisedMixin):
        with pytest.raises(TypeError, match=f"lx.{mixin.__name__}, LightningModule"):
            type("Wrong", (L.LightningModule, mixin), {})

    class Clash(Net):
        def extra_losses(self, outputs, batch):
            return {"accuracy": outputs.mean()}

    with pytest.raises(ValueError, match="Two values would be logged as 'val_accuracy'"):
        make_trainer().validate(Clash(), loader(x, y))


@pytest.mark.slow
def test_the_multi_task_example_learns_all_three_tasks():
    main = runpy.run_path(str(ROOT / "examples" / "multitask.py"))["main"]
    found = main(max_epochs=12, accelerator="cpu", enable_progress_bar=False)
    assert found["val_digit_accuracy"] > 0.85 and found["val_odd_auc"] > 0.97 and found["val_pixels_mae"] < 0.2


@pytest.mark.gpu
def test_weights_and_sums_follow_the_gpu_under_fp16():
    model, (x, y) = Net({"name": "ce", "weight": [1, 1, 1]}), data(33)
    trainer = make_trainer(max_epochs=1, accelerator="gpu", devices=1, precision="16-mixed")
    trainer.fit(model, loader(x, y), loader(x, y))
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(F.cross_entropy(model(x), y).item(), rel=0.01)
