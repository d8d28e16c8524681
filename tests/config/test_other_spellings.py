"""Configs in other containers than dicts and lists, and in the spellings of other tools."""

import re
from collections import UserDict, UserList, deque
from types import MappingProxyType

import hydra
import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.loggers import TensorBoardLogger
from omegaconf import OmegaConf
from torch import nn, optim
from torch.nn import functional as F
from torchmetrics.functional import cohen_kappa

import lightning_extras as lx
from tests.support import make_trainer, resuming
from tests.support.event_files import histograms
from tests.support.ranks import ddp, own_batches
from tests.support.regression import Configured, assert_same_weights, loader, make_batches, make_net, plain_loop

CONFIG = {
    "optimizer": {
        "body": {"name": "sgd", "lr": 0.1, "params": ["net.0.*"], "ndim": [1, 2]},
        "rest": {
            "name": "adamw",
            "betas": [0.8, 0.9],
            "no_decay": [True, "net.2.weight"],
            "groups": {"head": {"params": ["net.2.bias"], "betas": [0.5, 0.6]}},
            "scheduler": {"name": "multistep", "interval": "step", "options": {"milestones": [2, 9]}},
        },
    },
    "init": {"name": "he_normal", "params": ["0.*"], "seed": 0},
    "loss": {"config": ["mse", {"name": "ce", "weight": [1, 3]}], "weights": [1, 2], "output_names": ["a", "b"]},
    "metrics": {
        "config": [["mae"], [{"name": "recall", "average": "none"}]],
        "from_logits": [False, True],
        "class_names": {"b": ["no", "yes"]},
        "stages": ["train", "val"],
    },
    "patterns": ["net.0.*", "*.bias"],
}


def in_containers(mapping, sequence, value):
    if isinstance(value, dict):
        return mapping({key: in_containers(mapping, sequence, item) for key, item in value.items()})
    return sequence([in_containers(mapping, sequence, item) for item in value]) if isinstance(value, list) else value


class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.net = self.initialize(make_net(), config["init"])
        self.set_optimizer(config["optimizer"])
        self.set_loss(**config["loss"])
        self.set_metrics(**config["metrics"])

    def forward(self, x):
        return UserList([self.net(x)] * 2)

    def unpack_batch(self, batch):
        return deque([batch[0], deque([batch[1], (batch[1][:, 0] > 0).long()])])


def fit(config, *callbacks, name="run", **options):
    callbacks = [lx.Histograms(params=config["patterns"]), *callbacks]
    trainer = make_trainer(max_epochs=2, callbacks=callbacks, logger=TensorBoardLogger(".", name, ""), **options)
    trainer.fit(model := Net(config), loader(), loader())
    return model, {key: value.item() for key, value in trainer.callback_metrics.items()}, set(histograms(name))


@pytest.mark.parametrize(
    "config",
    [
        OmegaConf.create(CONFIG),
        in_containers(UserDict, UserList, CONFIG),
        in_containers(MappingProxyType, deque, CONFIG),
    ],
    ids=["OmegaConf", "UserDict", "deque"],
)
def test_any_mapping_and_sequence_train_and_resume_as_dicts_and_lists_do(config):
    expected = fit(CONFIG, name="plain")
    with pytest.raises(resuming.Crash):
        fit(config, lx.AutoResume("run", 3), resuming.At(5))
    model, *records = fit(config, lx.AutoResume("run", 3))
    assert_same_weights(model, expected[0])
    assert records == list(expected[1:])
    assert "val_b_recall_yes" in records[0]


def test_interpolations_are_resolved():
    config = OmegaConf.create({"rate": 0.3, "optimizer": {"name": "sgd", "lr": "${rate}"}})
    assert lx.build_optimizer(make_net(), config.optimizer).defaults["lr"] == 0.3


def test_torchs_groups_and_keywords_may_be_any_containers():
    net, betas = make_net(), OmegaConf.create([0.5, 0.6])
    groups = [UserDict(params=net[0].parameters(), betas=betas), {"params": net[2].parameters()}]
    torch.save(lx.build_optimizer(groups, "adam", betas=deque([0.7, 0.8])).state_dict(), "state.pt")
    assert [list(group["betas"]) for group in torch.load("state.pt")["param_groups"]] == [[0.5, 0.6], [0.7, 0.8]]


STEP_LR = "torch.optim.lr_scheduler.StepLR"
ADAMS = {
    "class_path": {
        "class_path": "torch.optim.Adam",
        "init_args": {"lr": "1e-2", "betas": [0.8, 0.9]},
        "dict_kwargs": {"amsgrad": True},
        "scheduler": {"class_path": STEP_LR, "init_args": {"step_size": 2, "gamma": 0.9}, "interval": "step"},
    },
    "a short class_path": {
        "class_path": "Adam",
        "init_args": {"lr": 1e-2, "betas": [0.8, 0.9], "amsgrad": True},
        "scheduler": {"name": "step", "step_size": 2, "gamma": 0.9, "interval": "step"},
    },
    "_target_": OmegaConf.create(
        {
            "_target_": "torch.optim.Adam",
            "_partial_": True,
            "_convert_": "all",
            "lr": 1e-2,
            "betas": [0.8, 0.9],
            "amsgrad": True,
            "scheduler": {"_target_": STEP_LR, "_partial_": True, "step_size": 2, "gamma": 0.9, "interval": "step"},
        }
    ),
}


def by_hand(batches):
    net = make_net()
    adam = optim.Adam(net.parameters(), 1e-2, (0.8, 0.9), amsgrad=True, fused=True)
    plain_loop(net, [(adam, optim.lr_scheduler.StepLR(adam, 2, 0.9), False)], batches)
    return net


@pytest.mark.parametrize("config", [*ADAMS.values(), {"all": ADAMS["_target_"]}], ids=[*ADAMS, "labelled"])
def test_a_class_by_its_path_trains_as_in_a_plain_loop(config):
    make_trainer(max_epochs=2).fit(model := Configured(config), loader())
    assert_same_weights(model.net, by_hand(make_batches()))


def test_a_run_resumes_in_the_other_spelling():
    with pytest.raises(resuming.Crash):
        callbacks = [lx.AutoResume("run", 3), resuming.At(5)]
        make_trainer(max_epochs=2, callbacks=callbacks).fit(Configured(ADAMS["class_path"]), loader())
    make_trainer(max_epochs=2, callbacks=lx.AutoResume("run", 3)).fit(model := Configured(ADAMS["_target_"]), loader())
    assert_same_weights(model.net, by_hand(make_batches()))


@pytest.mark.two_ranks
def test_on_two_ranks():
    models = [Configured(config) for config in (ADAMS["_target_"], ADAMS["a short class_path"])]
    for model in models:
        ddp().fit(model, loader(own_batches()))
    assert_same_weights(*models)


def test_losses_metrics_and_activations_by_path_equal_those_that_hydra_builds():
    outputs, targets = torch.randn(8, 3), torch.arange(8) % 3
    loss = {"_target_": "torch.nn.L1Loss", "reduction": "sum"}
    assert lx.LossesContainer(loss)(outputs, outputs + 1) == hydra.utils.instantiate(loss)(outputs, outputs + 1)
    term = {"class_path": "torch.nn.CrossEntropyLoss", "init_args": {"label_smoothing": 0.1}, "scale": 2}
    total = lx.build_loss("sum", terms={"ce": term})(outputs, targets)
    torch.testing.assert_close(total, 2 * F.cross_entropy(outputs, targets, label_smoothing=0.1))
    metric = {"_target_": "torchmetrics.Accuracy", "task": "multiclass", "num_classes": 3, "average": "macro"}
    metrics = lx.MetricsContainer([metric, {"class_path": "torchmetrics.CohenKappa"}], from_logits=True)
    metrics.update(outputs, targets)
    expected = (
        hydra.utils.instantiate(metric)(outputs, targets),
        cohen_kappa(outputs, targets, "multiclass", num_classes=3),
    )
    torch.testing.assert_close(metrics.compute(), dict(zip(["accuracy", "cohen_kappa"], expected, strict=True)))
    assert lx.build_activation({"_target_": "torch.nn.LeakyReLU", "negative_slope": 0.3}).negative_slope == 0.3


def test_the_plateau_of_lightnings_cli():
    scheduler = {"class_path": "lightning.pytorch.cli.ReduceLROnPlateau", "init_args": {"monitor": "flat_epoch"}}
    scheduler["init_args"] |= {"patience": 0, "factor": 0.5}
    make_trainer(max_epochs=3).fit(model := Configured({"name": "sgd", "lr": 0.1, "scheduler": scheduler}), loader())
    assert model.first_rates[::7] == [0.1, 0.1, 0.05]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"_target_": "stranger.Optimizer"}, "Add `import stranger`"),
        ({"class_path": "stranger.Optimizer", "init_args": {"lr": 1}}, "Add `import stranger`"),
        ({"_target_": "os.system", "command": "true"}, "'os.system' is not a loaded Optimizer class"),
        ({"_target_": "torch.optim.SGD", "_args_": [0.1]}, r"_args_: \[0.1\] have no names"),
        ({"class_path": "torch.optim.SGD", "init_args": {"lrr": 1}}, "no option 'lrr'.*Did you mean 'lr'"),
        ({"class_path": "torch.optim.SGD", "init_args": 3}, "init_args: 3 is not a mapping"),
        ({"class_path": "torch.optim.SGD", "init_args": {"lr": 1}, "lr": 2}, "'lr' is given twice"),
    ],
)
def test_a_bad_path_is_refused_and_imports_nothing(config, words, tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=words):
        Configured(config)


def advised(build, config):
    """Return the spec that the error for `config` shows."""
    with pytest.raises(ValueError, match="spelling. Here, write") as caught:
        build(config)
    assert not re.search(r"\.(type|class_name)\b", str(caught.value))
    return yaml.safe_load(str(caught.value).partition("Here, write ")[2].removesuffix("."))


@pytest.mark.parametrize("build", [Configured, lambda config: lx.build_optimizer(make_net(), config)])
@pytest.mark.parametrize(
    ("config", "kind", "values"),
    [
        ({"type": "SGD", "lr": 0.1, "momentum": 0.9, "nesterov": True}, optim.SGD, {"lr": 0.1, "nesterov": True}),
        ({"type": "SGD", "lr": "1e-2"}, optim.SGD, {"lr": 0.01}),
        ({"type": "OptimWrapper", "optimizer": {"type": "AdamW", "lr": 0.2}}, optim.AdamW, {"lr": 0.2}),
        ({"type": "Adam", "params": {"lr": 0.3, "betas": [0.5, 0.6]}}, optim.Adam, {"lr": 0.3, "betas": (0.5, 0.6)}),
        ({"type": "Adam", "params": {"weight_decay": 0.3}}, optim.AdamW, {"weight_decay": 0.3}),
        ({"class_name": "Adam", "config": {"name": "Adam", "learning_rate": 1e-4}}, optim.Adam, {"lr": 1e-4}),
    ],
)
def test_the_error_for_a_type_shows_the_same_optimizer(build, config, kind, values):
    optimizer = lx.build_optimizer(make_net(), advised(build, config))
    assert type(optimizer) is kind
    assert values.items() <= optimizer.defaults.items()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_what_keras_itself_serializes_gets_advice_that_works():
    import keras

    config = keras.saving.serialize_keras_object(keras.optimizers.Adam(0.25, beta_1=0.5, amsgrad=True))
    defaults = lx.build_optimizer(make_net(), advised(Configured, config)).defaults
    assert {"lr": 0.25, "betas": (0.5, 0.999), "eps": 1e-7, "amsgrad": True}.items() <= defaults.items()
    outputs, targets = torch.randn(8, 3), torch.eye(3)[torch.arange(8) % 3]
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    ours = lx.build_loss(advised(lx.LossesContainer, keras.saving.serialize_keras_object(loss)))
    torch.testing.assert_close(ours(outputs, targets), loss(targets, outputs))
    metric = keras.saving.serialize_keras_object(keras.metrics.TopKCategoricalAccuracy(2))
    assert advised(lx.MetricsContainer, [metric]) == {"name": "TopKCategoricalAccuracy", "options": {"k": 2}}


def test_a_type_is_found_wherever_a_spec_stands():
    sgd = {"type": "SGD", "lr": 0.1}
    assert advised(Configured, {"a": sgd}) == {"name": "SGD", "lr": 0.1}
    assert advised(Configured, {"name": "sgd", "scheduler": {"type": "StepLR"}}) == {"name": "StepLR"}
    assert advised(lx.LossesContainer, {"a": {"type": "L1Loss", "loss_weight": 2}}) == {"name": "L1Loss", "scale": 2}
    assert advised(lx.build_activation, {"type": "GELU"}) == {"name": "GELU"}
    assert advised(lambda spec: lx.initialize(make_net(), spec), {"type": "constant", "value": 1})["name"] == "constant"
    with pytest.raises(ValueError, match="no output 'type'.*write `name` in its place"):
        lx.LossesContainer({"type": "L1Loss"})(torch.ones(2), torch.ones(2))


def test_a_misspelling_among_such_labels_is_still_named_first():
    with pytest.raises(ValueError, match=r"^loss.size: unknown name 'msee'. Did you mean 'mse'"):
        lx.LossesContainer({"type": "ce", "size": "msee"})


@pytest.mark.parametrize("label", ["type", "class_name"])
@pytest.mark.parametrize("other", ["config", "init_args", "params", "size"])
@pytest.mark.parametrize("spec", ["mse", "torch.nn.MSELoss", nn.MSELoss, {"name": "mse"}], ids=str)
def test_those_words_can_name_outputs(label, other, spec):
    outputs, config = (
        {label: torch.full((2,), 2.0), other: torch.full((2,), 3.0)},
        {label: spec, other: {"name": "mae"}},
    )
    assert lx.LossesContainer(config)(outputs, torch.zeros(2)) == 4 + 3


@pytest.mark.parametrize("label", ["type", "class_name"])
def test_those_words_can_label_metrics(label):
    for config in ({label: "mse"}, {label: "torchmetrics.MeanSquaredError", "config": "mse"}):
        metrics = lx.MetricsContainer(config)
        metrics.update(torch.full((2,), 2.0), torch.zeros(2))
        assert metrics.compute() == dict.fromkeys(config, 4)


@pytest.mark.parametrize("label", ["type", "class_name"])
def test_those_words_can_label_optimizers(label):
    for config in ({label: "adam"}, {label: "torch.optim.Adam", "config": {"name": "sgd", "params": "net.0.*"}}):
        assert re.search(rf"^{label} +Adam ", Configured(config).optimizer_plan(), re.MULTILINE)


@pytest.mark.parametrize("word", ["class_path", "_target_"])
def test_class_path_and_target_are_labels_only_over_a_mapping(word):
    assert re.search(rf"^{word} +Adam ", Configured({word: {"name": "adam"}}).optimizer_plan(), re.MULTILINE)
    with pytest.raises(ValueError, match="adam has no option 'rest'"):
        Configured({word: "adam", "rest": "sgd"})
