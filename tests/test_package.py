"""The package as a whole: what it promises to keep, how it is layered, and how it installs. Run as a module, this file
rewrites the pinned signatures; a released one may only gain optional arguments."""

import ast
import dataclasses
import doctest
import inspect
import zipfile
from importlib import metadata
from pathlib import Path

import docstring_parser
import pytest
import pytorch_lightning as pl
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lightning_extras as lx
from lightning_extras import candle
from tests.support import ROOT, make_trainer, run_python
from tests.support.event_files import histograms
from tests.support.regression import assert_same_weights, loader, supervised

SIGNATURES = ROOT / "tests/signatures.txt"
SOURCES = sorted((ROOT / "lightning_extras").rglob("*.py"))
# A part may import only from those in later sets, and from itself.
LAYERS = [
    {"__init__", "candle"},
    {"mixins"},
    {"callbacks"},
    {"monitoring", "scoring", "resume", "_migrate.groups"},
    {"optim", "metrics", "layers", "helpers", "_migrate.checkpoints"},
    {"schedules", "losses", "checkpoints"},
    {"outputs", "timing"},
    {"config"},
    {"_utils"},
    {"_compat", "_migrate"},
]


def part_of(module):
    return next((name for name in ("_migrate.checkpoints", "_migrate.groups") if name in module), module.split(".")[1])


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def public_signatures():
    lines = []
    for module in (lx, candle):
        for name in sorted(module.__all__):
            item, title = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(item):
                lines.append(title + (signature(item) if inspect.isfunction(item) else ""))
                continue
            lines.append(title + signature(item))
            ours = [base for base in item.__mro__ if base.__module__.startswith("lightning_extras")]
            inherited = {key for base in item.__mro__ if base not in ours for key in vars(base)}
            for key in sorted({key for base in ours for key in vars(base) if key[0] != "_"} - inherited):
                member = getattr(item, key)
                if callable(member) or not dataclasses.is_dataclass(item):
                    lines.append(f"{title}.{key}{signature(member) if callable(member) else ''}")
    return lines


def test_the_public_signatures_are_pinned():
    assert public_signatures() == SIGNATURES.read_text(encoding="utf-8").splitlines()


PUBLIC = [getattr(module, name) for module in (lx, candle) for name in module.__all__]


@pytest.mark.parametrize(
    "item",
    [item for item in PUBLIC if inspect.isclass(item) or inspect.isfunction(item)],
    ids=lambda item: item.__name__,
)
def test_a_public_docstring_describes_each_argument_and_has_an_example(item):
    """pytest runs the examples. The parser is the one behind the CLI's `--help`."""
    described = [param.arg_name.lstrip("*") for param in docstring_parser.parse(item.__doc__).params]
    assert described == list(inspect.signature(item).parameters)
    assert any(item.__name__ in example.source for example in doctest.DocTestParser().get_examples(item.__doc__))


def imports(path, *, top_only=False):
    tree = ast.parse(path.read_bytes())
    for node in tree.body if top_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    depth = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    for path in SOURCES:
        own = part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        used = {part_of(name) for name in imports(path) if name.startswith("lightning_extras.")}
        assert [part for part in used - {own, own.partition(".")[0]} if depth[part] <= depth[own]] == [], path


def test_no_module_begins_by_importing_what_windows_lacks():
    unix = {"fcntl", "resource", "pwd", "grp", "termios", "posix", "syslog", "tty", "pty"}
    names = {name for path in SOURCES for name in imports(path, top_only=True)}
    assert [name for name in names if name.split(".")[0] in unix or name.startswith(("os.", "signal."))] == []


def declared_distributions():
    """Return the names of everything that a plain install brings."""
    found, waiting = set(), [("lightning-extras", "")]
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            for requirement in map(Requirement, metadata.requires(item[0]) or []):
                if requirement.marker is None or requirement.marker.evaluate({"extra": item[1]}):
                    waiting += [(canonicalize_name(requirement.name), extra) for extra in ("", *requirement.extras)]
    return {name for name, _ in found}


STRANGER = """
import gc, logging, os, random, signal, sys, warnings
import lightning as L, numpy, torch

def state():
    root = logging.getLogger()
    return (
        random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), dict(os.environ),
        list(warnings.filters), root.level, list(root.handlers), signal.getsignal(signal.SIGTERM),
        gc.isenabled(), torch.get_num_threads(), torch.get_default_dtype(), set(torch.serialization.get_safe_globals()),
    )

before = state()
import lightning_extras as lx
assert state() == before and "tensorboard" not in sys.modules
assert os.path.samefile(lx.__path__[0], "site/lightning_extras")

class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = self.initialize(torch.nn.Linear(2, 2), "he_normal")
        self.set_optimizer("adamw")
        self.set_loss("cross_entropy")
        self.set_metrics("accuracy")

    def forward_batch(self, inputs):
        return self.net(inputs)

data = torch.utils.data.DataLoader([(torch.randn(2), 1)] * 4, batch_size=2)
for epochs in (1, 2):
    callbacks = [lx.AutoResume("run"), lx.Histograms(), lx.HealthMonitor(), lx.RunLog("run"), lx.StepDecay()]
    L.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks).fit(Net(), data)
"""


@pytest.mark.slow
def test_the_wheel_trains_and_resumes_with_only_the_declared_dependencies_and_its_import_changes_nothing():
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", ROOT)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert "lightning_extras/py.typed" in wheel.namelist()
        wheel.extractall("site")
    for distribution in map(metadata.distribution, declared_distributions() - {"lightning-extras"}):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not Path("site", top).exists():
                Path("site", top).symlink_to(distribution.locate_file(top))
    run_python("-S", "-c", STRANGER, env={"PYTHONPATH": "site"})  # -S: nothing else that is installed
    assert "from epoch 1, step 2" in Path("run/log.txt").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_mixins_and_callbacks_work_with_the_package_pytorch_lightning():
    import lightning.pytorch as unified

    models = []
    for package in (pl, unified):
        callbacks = [lx.StepDecay(every=1), lx.Histograms(), lx.HealthMonitor(), lx.RunLog()]
        logger = package.loggers.TensorBoardLogger(".", package.__name__, "")
        trainer = make_trainer(package, max_epochs=2, callbacks=callbacks, logger=logger)
        trainer.fit(model := supervised(package.LightningModule), loader(), loader())
        trainer.test(model, loader(), verbose=False)
        models.append((model, trainer.callback_metrics["test_mae"]))
        assert list(histograms(package.__name__)["Net/net/0/weight/grad"]) == [7, 14]
    assert_same_weights(models[0][0], models[1][0])
    assert torch.equal(models[0][1], models[1][1])


if __name__ == "__main__":
    SIGNATURES.write_text("\n".join(public_signatures()) + "\n", encoding="utf-8")
