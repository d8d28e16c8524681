"""Tests share code through `tests/support/` alone."""

import ast
import importlib.util

import pytest

from tests.support import ROOT

TESTS = ROOT / "tests"
FILES = sorted(TESTS.rglob("*.py"))


def imports_from_outside_support(source, package):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.split(".")[0] == "tests" and name.split(".")[:2] != ["tests", "support"]]


def test_of_the_tests_only_support_is_imported():
    found = {
        path.relative_to(ROOT).as_posix(): names
        for path in FILES
        if (names := imports_from_outside_support(path.read_bytes(), ".".join(path.parent.relative_to(ROOT).parts)))
    }
    assert found == {}, "Move what they share into tests/support/."


def test_support_holds_no_tests_and_the_other_folders_nothing_else():
    files = [path for path in FILES if path.name not in ("__init__.py", "conftest.py")]
    assert [path for path in files if path.name.startswith("test_") == path.is_relative_to(TESTS / "support")] == []


@pytest.mark.parametrize(
    "source",
    [
        "from tests.optim.test_schedules import cosine",
        "from tests import test_cli",
        "import tests.optim.test_schedules",
        "from . import test_schedules",
        "from ..conftest import isolated",
        "def test():\n    from tests.supportive import thing",
    ],
)
def test_each_way_to_import_another_test_is_found(source):
    assert len(imports_from_outside_support(source, "tests.optim")) == 1
