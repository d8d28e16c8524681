"""The manual's code and YAML. Run as a module, this file rewrites the page of names."""

import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from examples.digits import Net
from lightning_extras.config import registry
from lightning_extras.resume import parts
from tests.support import ROOT, make_trainer
from tests.support.names_page import names_page
from tests.support.resuming import At, fit

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
NAMES, HYDRA = ROOT / "docs/names.md", ROOT / "docs/hydra.md"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
through_the_cli = pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.filterwarnings("ignore:AutoResume.*The new optimizer config applies")
def test_the_code_runs(page, scratch_registry, capsys):
    namespace = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    assert len(namespace) > 2
    printed = capsys.readouterr().out
    assert [block for block in blocks(page, "output") if block not in printed] == [], printed


def test_the_contributors_state_part_is_saved_and_restored(monkeypatch, request):
    exec(*blocks(ROOT / "CONTRIBUTING.md", "python"), namespace := {})
    monkeypatch.setattr(parts, "PARTS", [*parts.PARTS, namespace["MatmulPrecision"]])
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    fit("run", crash=3, callbacks=lambda: [At(1, lambda: torch.set_float32_matmul_precision("high"))])
    torch.set_float32_matmul_precision("highest")
    fit("run", max_steps=4)
    assert torch.get_float32_matmul_precision() == "high"


def train(model, trainer):
    """Train on three classes, which the manual's class weights are for. Return the weights and the logged values."""
    torch.manual_seed(0)
    model.net[-1] = nn.Linear(model.net[-1].in_features, 3)
    data = DataLoader(TensorDataset(torch.randn(24, 64), torch.arange(24) % 3), batch_size=8)
    trainer.fit(model, data, data)
    assert trainer.global_step == 3
    logged = {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("val_")}
    assert all(map(math.isfinite, logged.values()))
    return model.state_dict(), logged


def train_without_the_cli(callbacks=(), **settings):
    torch.manual_seed(0)
    return train(Net(**settings), make_trainer(max_epochs=1, callbacks=list(callbacks)))


def check_callbacks(trainer, entries):
    for entry in entries:
        kind = getattr(lx, entry["class_path"].removeprefix("lightning_extras."))
        (callback,) = [callback for callback in trainer.callbacks if type(callback) is kind]
        for name, value in entry.get("init_args", {}).items():
            # One pattern is kept as a sequence of one.
            assert getattr(callback, name) in (value, [value], (value,)), f"{kind.__name__}: {name} was lost"


def check_optimizers(model, specs):
    """Find each labelled spec in the plan's rows: group, optimizer, tensors, parameters, lr, decay, schedule."""
    rows = [row.split(maxsplit=6) for row in model.optimizer_plan().lower().splitlines()[1:]]
    for label, spec in specs.items():
        own = [row for row in rows if row[0].split("/")[0] == label]
        assert {row[1] for row in own} == {spec["name"]}, f"the optimizer {label} was lost"
        if "lr" in spec:
            assert float(spec["lr"]) in {float(row[4]) for row in own}
        if "scheduler" in spec:
            assert all(row[6].startswith(spec["scheduler"]["name"]) for row in own)
        if spec.get("no_decay"):
            assert f"{label}/no_decay" in {row[0] for row in own}


def check_yaml(text, module=Net):
    """Train the demo's module through the CLI, and check that each setting of the block has had its effect."""
    Path("config.yaml").write_text(text, encoding="utf-8")
    quiet = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    cli = LightningCLI(
        module, args=["--config=config.yaml"], run=False, seed_everything_default=0, trainer_defaults=quiet
    )
    weights, logged = train(cli.model, cli.trainer)

    config = yaml.safe_load(text)
    model, trainer = config.pop("model", {}), config.pop("trainer", {})
    assert model or trainer, "the block sets nothing"
    check_callbacks(cli.trainer, entries := trainer.pop("callbacks", []))
    averages = [lx.EMA(**entry["init_args"]) for entry in entries if entry["class_path"].endswith(".EMA")]
    assert config | trainer == {}, "this test has no check for these settings"
    if not {"name", "class_path"} & model.get("optimizer", {}).keys():
        check_optimizers(cli.model, model.get("optimizer", {}))
    if isinstance(model.get("metrics"), dict) and "name" not in model["metrics"]:
        assert {f"val_{label}" for label in model["metrics"]} <= logged.keys(), "a metric was lost"

    expected_weights, expected_logged = train_without_the_cli(averages, **model)
    assert logged == expected_logged, "a setting was lost"
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    for name in model:
        others = {key: value for key, value in model.items() if key != name}
        assert train_without_the_cli(**others)[1] != logged, f"{name} changes nothing"


@through_the_cli
@pytest.mark.parametrize(
    "text", [text for page in PAGES if page != HYDRA for text in blocks(page, "yaml")], ids=lambda text: text[:30]
)
@pytest.mark.slow
def test_the_yaml_builds_a_run(text, no_arguments):
    check_yaml(text)


@through_the_cli
@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("model: {loss: {name: cross_entropy, options: {weight: [1, 10]}}}", ValueError, "weight"),
        ("model: {loss: {name: cross_entropy}}", AssertionError, "loss changes nothing"),
        ("model: {}", AssertionError, "sets nothing"),
        ("trainer: {max_time: '00:01:00:00'}", AssertionError, "no check"),
        (
            "trainer: {callbacks: [{class_path: lightning_extras.Histograms, init_args: {params: body.*}}]}",
            ValueError,
            "body",
        ),
    ],
    ids=["too few weights", "no effect", "empty", "unchecked", "unmatched pattern"],
)
@pytest.mark.slow
def test_a_wrong_block_fails(text, error, words, no_arguments):
    with pytest.raises(error, match=words):
        check_yaml(text)


class Forgetful(Net):
    def __init__(
        self, optimizer: lx.OptimizerConfig = "adamw", loss: lx.LossConfig = "ce", metrics: lx.MetricsConfig = "acc"
    ):
        super().__init__()


@through_the_cli
@pytest.mark.parametrize(
    "setting",
    ["optimizer: {all: {name: sgd, lr: 0.1}}", "loss: {name: ce, scale: 2}", "metrics: {top1: {name: accuracy}}"],
)
def test_a_block_that_does_not_reach_the_model_fails(setting, no_arguments):
    with pytest.raises(AssertionError, match="was lost"):
        check_yaml(f"model: {{{setting}}}", Forgetful)


@pytest.mark.parametrize("text", blocks(HYDRA, "yaml"), ids=lambda text: text[:30])
def test_hydras_yaml_is_that_of_the_app_which_the_tests_run(text):
    assert text in (ROOT / "examples/hydra_app/conf/config.yaml").read_text(encoding="utf-8")


def test_a_callback_with_other_arguments_than_the_blocks_fails():
    entry = {"class_path": "lightning_extras.HealthMonitor", "init_args": {"on_nonfinite": "skip"}}
    with pytest.raises(AssertionError, match="on_nonfinite was lost"):
        check_callbacks(make_trainer(callbacks=lx.HealthMonitor()), [entry])


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@every_page
def test_links_lead_somewhere(page):
    """As GitHub reads them. `make docs` checks them as the site does."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", [page for page in MANUAL if "limits" in anchors(page)], ids=lambda page: page.name)
def test_a_page_ends_with_its_limits(page):
    assert anchors(page)[-1] == "limits"


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = re.findall(r"^(?:\.\. (?:autoclass|autofunction|data)::| {9}) (\w+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(lx.__all__)


def test_the_recipes_lead_to_every_example():
    text = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    paths = [path.relative_to(ROOT).as_posix() for path in (ROOT / "examples").rglob("*.py")]
    assert paths
    assert [path for path in paths if f"(../{path})" not in text] == []


@pytest.mark.parametrize("kind", registry.KINDS)
def test_the_page_of_names_has_each_name_once(kind):
    sections = dict(zip(registry.KINDS, names_page().split("\n## ")[1:], strict=True))
    listed = re.findall(r"`(\w+)`", sections[kind].split("\n|")[0])  # in the note above the table
    for group, cell in re.findall(r"^\| (.+) \| (`.+) \|$", sections[kind], re.MULTILINE):
        prefixes = re.findall(r"`(\w+)`", group) or [""]
        listed += [prefix + name for prefix in prefixes for name in re.findall(r"`(\w+)`", cell)]
    losses = set(lx.names("loss")) if kind == "metric" else set()  # the page lists those above
    assert len(listed) == len(set(listed))
    assert set(listed) - losses == set(lx.names(kind)) - losses


@pytest.mark.skipif(
    f"torch=={torch.__version__.split('+')[0]}\n" not in (ROOT / "constraints.txt").read_text(),
    reason="the page lists the pinned torch's classes",
)
def test_the_page_of_names_is_current():
    assert NAMES.read_text(encoding="utf-8") == names_page(), "Run `python -m tests.test_docs`."


if __name__ == "__main__":
    NAMES.write_text(names_page(), encoding="utf-8")
