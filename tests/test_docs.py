"""The manual's code and YAML. Run as a module, this file rewrites the table of names."""

import re
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import lightning_extras as lx
from examples.digits import Net
from lightning_extras.config import registry
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = ROOT / "docs/names.md"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def names_page():
    head, marker, _ = NAMES.read_text(encoding="utf-8").partition("test_docs`. -->\n")
    rows = [f"| {kind} | {', '.join(f'`{name}`' for name in lx.names(kind))} |\n" for kind in registry.KINDS]
    return "".join([head, marker, "\n| Kind | Names |\n|---|---|\n", *rows])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_the_code_runs(page, scratch_registry):
    namespace = {"__name__": "manual"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "yaml")], ids=lambda text: text[:30])
@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_the_yaml_builds_a_run(text, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(text, encoding="utf-8")
    cli = LightningCLI(Net, args=["--config=config.yaml"], run=False, seed_everything_default=0)
    assert "parameters" in cli.model.optimizer_plan()


@every_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_mentions_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in lx.__all__ if name not in text] == []


@pytest.mark.skipif(
    f"torch=={torch.__version__.split('+')[0]}\n" not in (ROOT / "constraints.txt").read_text(),
    reason="the table lists the pinned torch's classes",
)
def test_the_table_of_names_is_current():
    assert NAMES.read_text(encoding="utf-8") == names_page(), "Run `python -m tests.test_docs`."


if __name__ == "__main__":
    NAMES.write_text(names_page(), encoding="utf-8")
