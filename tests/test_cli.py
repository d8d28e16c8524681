"""Configs through the stock `LightningCLI`, with the demo's module and YAML."""

import re
from pathlib import Path

import jsonargparse
import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_extras as lx
from examples.digits import Net
from lightning_extras.config.specs import plain
from tests.support import ROOT

DEMO = (ROOT / "examples/digits.yaml").read_text(encoding="utf-8")
SGD = (
    "{name: sgd, lr: 2, momentum: 0.9, options: {dampening: 0.1, maximize: true}, scheduler: {name: cosine, warmup: 3}}"
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_arguments"),
    pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning"),
]


def build(*arguments, text=None):
    if text is not None:
        Path("config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = ("--config=config.yaml", *arguments)
    return LightningCLI(Net, args=list(arguments), run=False, seed_everything_default=0)


def optimizers(*arguments, **options):
    return build(*arguments, **options).model._lx_optimizer_config


def refusal(capsys, *arguments, **options):
    with pytest.raises((SystemExit, ValueError)) as caught:
        build(*arguments, **options)
    return f"{caught.value} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("override", "path", "value"),
    [
        ("hidden.lr=0.1", ("hidden", "lr"), 0.1),
        ("hidden.scheduler.warmup=2 epochs", ("hidden", "scheduler", "warmup"), "2 epochs"),
        ("rest.name=adam", ("rest", "name"), "adam"),
        ("rest.options={amsgrad: true}", ("rest", "amsgrad"), True),
        ("rest.scheduler.options={step_size: 3, gamma: 0.5}", ("rest", "scheduler", "step_size"), 3),
    ],
)
def test_an_override_under_a_label_changes_one_value(override, path, value):
    expected = place = optimizers(text=DEMO)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    assert optimizers(f"--model.optimizer.{override}", text=DEMO) == expected


def test_overrides_of_a_lone_spec_keep_their_siblings():
    expected = optimizers(f"--model.optimizer={SGD}")[""]
    overrides = [f"--model.optimizer.{item}" for item in ("lr=1e-3", "options.dampening=0.2", "scheduler.warmup=5%")]
    assert optimizers(f"--model.optimizer={SGD}", *overrides)[""] == expected | {
        "lr": 0.001,
        "dampening": 0.2,
        "scheduler": expected["scheduler"] | {"warmup": "5%"},
    }
    assert optimizers("--model.optimizer.lr=0.01") == {"": {"name": "adamw", "lr": 0.01}}


def test_a_whole_spec_replaces_the_earlier_one():
    assert optimizers(f"--model.optimizer={SGD}", "--model.optimizer={name: adam}") == {"": {"name": "adam"}}
    assert optimizers("--model.optimizer=sgd", text=DEMO) == {"": {"name": "sgd"}}
    assert optimizers("--model.optimizer.rest={name: sgd, lr: 1}", text=DEMO)["rest"] == {"name": "sgd", "lr": 1}
    assert optimizers("--model.optimizer.rest=sgd", text=DEMO)["rest"] == {"name": "sgd"}


RECIPE = """
model:
  optimizer:
    matrices: {name: muon, lr: 0.02, params: "net.*", ndim: 2, exclude: net.3.*, clip_norm: 1.0,
               schedules: {momentum: {name: linear, start: 0.85, end: 0.95, total: 300}}}
    rest: {name: adamw, lr: 1e-3, no_decay: auto, layer_decay: 0.75,
           groups: {head: {params: "net.3.*", ndim: [1, 2], lr_scale: 10}},
           scheduler: {name: cosine, warmup: 5%, options: {min_lr: 1e-6}}}
"""


def test_a_recipe_in_yaml_equals_its_mapping_and_survives_print_config(capsys):
    expected = Net(optimizer=yaml.safe_load(RECIPE)["model"]["optimizer"])
    assert build(text=RECIPE).model.optimizer_plan() == expected.optimizer_plan()
    with pytest.raises(SystemExit):
        build("--print_config", text=RECIPE)
    assert optimizers(text=capsys.readouterr().out) == expected._lx_optimizer_config


def test_each_field_of_a_recipe_can_be_overridden():
    changes = {
        "matrices.ndim=[2, 4]": {"ndim": [2, 4]},
        "matrices.exclude=net.4.*": {"exclude": ["net.4.*"]},
        "matrices.clip_norm=2e-1": {"clip_norm": 0.2},
        "matrices.schedules={momentum: {end: 0.9}}": {
            "schedules": {"momentum": {"name": "linear", "start": 0.85, "end": 0.9, "total": "300 steps"}}
        },
        "rest.layer_decay=0.9": {"layer_decay": 0.9},
        "rest.layers=net": {"layers": ["net"]},
        "rest.clip_value=3": {"clip_value": 3},
        "rest.no_decay=[true, net.3.weight]": {"no_decay": [True, "net.3.weight"]},
        "rest.groups={head: {ndim: 1, lr_scale: 2}}": {
            "groups": {"head": {"params": ["net.3.*"], "ndim": [1], "lr_scale": 2}}
        },
    }
    expected = optimizers(text=RECIPE)
    for override, change in changes.items():
        expected[override.partition(".")[0]] |= change
    assert optimizers(*(f"--model.optimizer.{item}" for item in changes), text=RECIPE) == expected


def test_one_value_deep_in_a_lone_recipe_can_be_overridden():
    text = """model: {optimizer: {name: sgd, weight_decay: 1, groups: {head: {params: net.3.*, lr_scale: 2}},
        schedules: {weight_decay: {name: linear, end: 0.5}}, scheduler: {name: plateau}}}"""
    overrides = ["groups.head.lr_scale=3", "schedules.weight_decay.end=0.1", "scheduler.interval=validation"]
    config = optimizers(*(f"--model.optimizer.{item}" for item in overrides), text=text)[""]
    assert config["groups"] == {"head": {"params": ["net.3.*"], "lr_scale": 3}}
    assert config["schedules"] == {"weight_decay": {"name": "linear", "end": 0.1}}
    assert config["scheduler"]["interval"] == "validation"


def test_a_class_as_an_option():
    import pytorch_optimizer

    text = "model: {optimizer: {name: pytorch_optimizer.SAM, lr: 0.1, options: {base_optimizer: torch.optim.SGD}}}"
    assert pytorch_optimizer.SAM.__name__ in build(text=text).model.optimizer_plan()


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ("scheduler: {name: cosine, min_lr: 1e-6}", "write `options: {min_lr: 1e-06}`"),
        ("scheduler: {name: cosine, warmup_ratio: 0.1}", "Write `warmup: 10%`"),
        ("groups: {head: {params: net.3.*, scheduler: cosine}}", "A group follows its optimizer's"),
        ("schedules: {beta1: {name: linear, ende: 0.5}}", "Did you mean 'end'"),
    ],
)
def test_other_tools_words_get_the_same_advice_in_yaml(capsys, fields, advice):
    message = " ".join(refusal(capsys, text=f"model: {{optimizer: {{name: adamw, {fields}}}}}").split())
    assert advice in message
    assert "Did you mean 'scheduler'" not in message


def test_labels_take_bare_names():
    text = "model: {optimizer: {g: {name: adam, params: net.0.*}, d: sgd}}"
    assert optimizers(text=text) == {"g": {"name": "adam", "params": ["net.0.*"]}, "d": {"name": "sgd"}}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optimizer.hidden.name=muonn"], "optimizer.hidden: unknown name 'muonn'. Did you mean 'muon'"),
        (["optimizer.hidden.lrr=0.1"], "hidden.lrr: no such field (given '0.1'). Did you mean 'lr'"),
        (["optimizer.rest.options={amsgard: true}"], "no option 'amsgard' (given True). Did you mean 'amsgrad'"),
        (["optimizer.rest.scheduler.options.step_size=3"], "can be set only as a whole"),
        (["optimizer.lr=0.1"], "optimizer.lr: '0.1' belongs to no optimizer, since they are labelled"),
        (["optimizer.name=sgd"], "sgd has no option 'hidden'"),
        (["optimizer=adam", "optimizer.lr=0.1"], "has no 'name'"),
        (["optimizer.rest=adam", "optimizer.rest.lr=0.1"], "its spec is a bare name"),
        (["optimizer={a: {name: adam, lrr: 1}}"], "optimizer.a: adam has no option 'lrr' (given 1). Did you mean 'lr'"),
        (["loss.name=cross_entrpy"], "unknown name 'cross_entrpy'. Did you mean 'cross_entropy'"),
        (["loss.options.label_smothing=0.2"], "Did you mean 'label_smoothing'"),
        (["metrics=[acuracy]"], "unknown name 'acuracy'. Did you mean 'accuracy'"),
        (["init=he_nromal"], "Did you mean 'he_normal'"),
    ],
)
def test_a_bad_override_stops_the_run_and_says_why(arguments, words, capsys):
    assert words in refusal(capsys, *(f"--model.{item}" for item in arguments), text=DEMO)


def summary(cli):
    callbacks = {type(item).__name__: item for item in cli.trainer.callbacks}
    return cli.model.optimizer_plan(), cli.model._lx_optimizer_config, str(callbacks["AutoResume"].dirpath)


@pytest.mark.parametrize(
    "text",
    [
        DEMO.replace("\n", "\r\n"),
        DEMO.encode("utf-8-sig"),
        DEMO.replace("muon", "Muon")
        .replace("adamw", "ADAM_W")
        .replace("cosine", "Cosine")
        .replace("val: epoch", "val: Epoch"),
        DEMO.replace("cross_entropy", "Cross Entropy")
        .replace("he_normal", "HeNormal")
        .replace("[accuracy]", "Accuracy"),
        DEMO.replace("1e-3", '"1e-3"').replace("2e-2", "0.02").replace("step_size: 10", "step_size: '10'"),
        DEMO.replace("5%", "5 %").replace("every: 1 epoch", "every: 10 min"),
        DEMO.replace("[net.0.weight]", "net.0.weight"),
    ],
    ids=["crlf", "bom", "case", "spelling", "numbers", "spaces", "one pattern"],
)
def test_the_demos_file_as_people_save_and_type_it(text):
    assert text != DEMO
    assert summary(build(text=text)) == summary(build(text=DEMO))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lr: 1e-3", "lr: -1e-3", "optimizer.rest.lr: -0.001 is too small"),
        ("lr: 1e-3", "lr: 0,001", "0,001"),
        ("warmup: 5%", "warmup: 105%", "warmup: '105%' is longer than the run"),
        ("warmup: 5%", "warmpu: 5%", "hidden.scheduler.warmpu: no such field (given '5%'). Did you mean 'warmup'"),
        ("every: 1 epoch", "every: 0", "every: 0 must be more than zero"),
        ("gamma: 0.5", "gamma: " + "[" * 20 + "]" * 20, "optimizer: the spec is nested more than 16 levels"),
    ],
)
def test_a_bad_value_in_the_file_is_refused_by_name(old, new, words, capsys):
    assert words in refusal(capsys, text=DEMO.replace(old, new))


def test_the_printed_config_gives_the_same_run(capsys):
    with pytest.raises(SystemExit):
        build("--model.optimizer.hidden.lr=0.1", "--print_config", text=DEMO)
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["model"]["optimizer"]["hidden"]["lr"] == 0.1
    assert summary(build(text=printed)) == summary(build("--model.optimizer.hidden.lr=0.1", text=DEMO))


def test_losses_and_metrics_by_output_pass_through_unchanged():
    model = {
        "loss": {"a": "mse", "b": {"name": "sum", "terms": {"ce": "ce", "dice": {"name": "dice", "scale": 0.5}}}},
        "metrics": {"a": ["mae", {"name": "f1_score", "options": {"average": "macro"}}], "b": "accuracy"},
    }
    cli = build(text=yaml.safe_dump({"model": model}))
    assert {key: without_none(plain(cli.model.hparams[key], key)) for key in model} == model


def without_none(value):
    if isinstance(value, dict):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return [without_none(item) for item in value] if isinstance(value, list) else value


def test_a_list_can_be_added_to():
    assert build("--model.metrics+=mae", text=DEMO).model.hparams["metrics"] == ["accuracy", "mae"]


def test_a_groups_patterns_can_be_added_to():
    given = "--model.optimizer={name: sgd, groups: {head: {params: [%s]}}}"
    added = optimizers(given % "net.3.*", "--model.optimizer.groups.head.params+=net.0.bias")
    assert added == optimizers(given % "net.3.*, net.0.bias")


def test_a_list_that_cannot_be_added_to_says_so(capsys):
    message = refusal(capsys, "--model.optimizer={name: sgd, no_decay: [a]}", "--model.optimizer.no_decay+=b")
    assert "Assign the whole list" in message.strip().splitlines()[-1]


@pytest.mark.parametrize(
    ("override", "line"),
    [
        ("optimizer.hidden.lrr=0.1", "hidden.lrr: no such field (given '0.1'). Did you mean 'lr'?"),
        ("optimizer.hidden.scheduler.warmpu=3", "Did you mean 'warmup'?"),
        ("optimizer.rest.learning_rate=0.1", "Write `lr: 0.1` in the optimizer."),
        ("optimizer.rest.lr=fast", "rest.lr: 'fast' has the wrong type"),
        ("optimizer={type: SGD, lr: 0.1}", "write {'name': 'SGD', 'lr': 0.1}."),
    ],
)
def test_a_faulty_override_ends_with_its_one_line(override, line, capsys):
    with pytest.raises(SystemExit, match="2"):
        build(f"--model.{override}", text=DEMO)
    *usage, last = capsys.readouterr().err.splitlines()
    assert line in last
    assert "Union" not in "".join(usage)


def test_a_parser_that_does_not_exit_still_raises_its_own_error():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Net, "model")
    with pytest.raises(jsonargparse.ArgumentError, match="Did you mean 'lr'"):
        parser.parse_args(["--model.optimizer={a: {name: sgd, lr: 1}}", "--model.optimizer.a.lrr=2"])


def help_text(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        build(*arguments)
    return " ".join(capsys.readouterr().out.split())


def test_help_has_readable_types_and_the_descriptions(capsys):
    text = help_text(capsys, "--help")
    types = re.findall(r"--model\.(?:optimizer|metrics\+) [A-Z]+ (.*?)\(type: (.*?), default", text)
    assert [re.findall(r"\w+", found.removeprefix("Union")) for _, found in types] == [
        ["str", "OptimizerSpec", "dict", "str", "OptimizerSpec"],
        ["str", "list", "MetricSpec", "MetricSpec", "dict", "str", "MetricSpec"],
    ]
    assert all(description for description, _ in types)
    assert "lightning_extras.config" not in text
    assert "The learning rate." in help_text(capsys, "--model.optimizer.help=OptimizerSpec")
    assert "How often to save" in help_text(capsys, "--trainer.callbacks.help=lightning_extras.AutoResume")


LIGHTNINGS = """
model:
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 1e-4, betas: [0.8, 0.9], amsgrad: true}
    scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 2}, interval: epoch}
  loss: {class_path: torch.nn.CrossEntropyLoss, init_args: {label_smoothing: 0.1}}
  metrics: [accuracy, {class_path: torchmetrics.classification.MulticlassF1Score, init_args: {num_classes: 10}}]
"""
HYDRAS = """
model:
  optimizer:
    {_target_: torch.optim.Adam, _partial_: true, lr: 1e-4, betas: [0.8, 0.9], amsgrad: true,
     scheduler: {_target_: torch.optim.lr_scheduler.StepLR, step_size: 2, interval: epoch}}
  loss: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  metrics: [accuracy, {_target_: torchmetrics.classification.MulticlassF1Score, num_classes: 10}]
"""


@pytest.mark.parametrize("text", [LIGHTNINGS, HYDRAS], ids=["class_path", "_target_"])
def test_a_class_by_its_path_can_be_overridden_and_printed(text, capsys):
    scheduler = {"name": "StepLR", "interval": "epoch", "step_size": 2}
    expected = {"name": "Adam", "lr": 1e-4, "betas": [0.8, 0.9], "amsgrad": True, "scheduler": scheduler}
    model = build(text=text).model
    assert model._lx_optimizer_config == {"": expected}
    assert model.hparams["loss"] == {"name": "torch.nn.CrossEntropyLoss", "options": {"label_smoothing": 0.1}}
    assert optimizers("--model.optimizer.init_args.lr=0.5", text=text) == {"": expected | {"lr": 0.5}}
    with pytest.raises(SystemExit):
        build("--print_config", text=text)
    assert optimizers(text=capsys.readouterr().out) == {"": expected}


@pytest.mark.parametrize(
    "model",
    [
        "optimizer: {class_path: X}",
        "optimizer: {a: {class_path: X}}",
        "metrics: [[{class_path: X}]]",
        "loss: {_target_: X}",
    ],
)
def test_the_cli_imports_nothing_for_a_path(model, capsys, monkeypatch):
    Path("stranger.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    assert "Add `import stranger`" in refusal(capsys, text=f"model: {{{model.replace('X', 'stranger.Thing')}}}")
    assert not Path("imported").exists()


def test_a_default_may_be_a_class_path_and_the_annotation_optional():
    class Own(Net):
        def __init__(self, optimizer: lx.OptimizerConfig | None = {"class_path": "torch.optim.SGD"}):
            super().__init__(optimizer=optimizer)

    for arguments, expected in [([], {"name": "SGD"}), (["--model.optimizer=null"], {"name": "adamw"})]:
        cli = LightningCLI(Own, args=arguments, run=False, seed_everything_default=0)
        assert cli.model._lx_optimizer_config == {"": expected}


def test_other_tools_words_still_name_outputs():
    loss = {"class_name": "ce", "config": {"name": "mse"}, "type": "mae"}
    assert without_none(plain(build(text=yaml.safe_dump({"model": {"loss": loss}})).model.hparams["loss"], "")) == loss


def test_a_model_that_is_chosen_by_its_own_class_path(capsys):
    expected = optimizers("--model.optimizer.lr=0.5", text=LIGHTNINGS)
    config = {"class_path": "examples.digits.Net", "init_args": yaml.safe_load(LIGHTNINGS)["model"]}
    Path("config.yaml").write_text(yaml.safe_dump({"model": config}))
    arguments = ["--config=config.yaml", "--model.optimizer.lr=0.5"]
    cli = LightningCLI(args=arguments, run=False, seed_everything_default=0)
    assert cli.model._lx_optimizer_config == expected
    with pytest.raises(SystemExit):
        LightningCLI(args=[*arguments, "--model.optimizer.scheduler.warmpu=3"], run=False, seed_everything_default=0)
    assert "Did you mean 'warmup'" in capsys.readouterr().err
