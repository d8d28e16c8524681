"""No setting takes unbounded time or memory, and no error prints one in full."""

import dataclasses
import inspect
from collections import OrderedDict

import lightning as L
import pytest
import torch
import yaml
from torch import nn

import lightning_extras as lx
from lightning_extras.config import values
from lightning_extras.config.errors import shown
from tests.support import make_trainer
from tests.support.regression import Configured, loader, make_net, supervised

ALIASES = "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))
BOMB = yaml.safe_load(f"a0: &a0 [x]\n{ALIASES}")["a11"]
ENDLESS = []
ENDLESS.append(ENDLESS)
LONG = "x" * 100_000
HUGE = {
    "aliases": BOMB,
    "aliases in a mapping": OrderedDict(key=BOMB),
    "a list in itself": ENDLESS,
    "a long range": range(10**12),
    "a long list": [LONG] * 1000,
    "long text": LONG,
    "a long path": f"{LONG}.{LONG}",
    "many digits": "9" * 100_000,
    "a long key": {LONG: 1},
    "many keys": {f"key{index}": index for index in range(1000)},
    "a huge number": -(10**5000),
}
every_huge_value = pytest.mark.parametrize("value", HUGE.values(), ids=HUGE)
CALLBACKS = [
    lx.AutoResume,
    lx.Batching,
    lx.EMA,
    lx.HealthMonitor,
    lx.Histograms,
    lx.RunLog,
    lx.StepDecay,
    lx.SafeCheckpointIO,
]


@pytest.fixture
def lower_limit(monkeypatch):
    """Reach the limit on values in a millisecond, since these tests do so hundreds of times."""
    monkeypatch.setattr(values, "MAX_VALUES", 3000)


def test_a_spec_past_the_limits_is_refused():
    endless = {"name": "adam"}
    endless["options"] = endless
    with pytest.raises(ValueError, match="optimizer: the spec is nested more than 16 levels"):
        Configured(endless)
    wide = [0] * 100
    with pytest.raises(ValueError, match="optimizer: the spec holds more than 1,000,000 values"):
        Configured({"name": "adam", "betas": [[[[wide] * 100] * 100] * 100]})
    with pytest.raises(ValueError, match="Histograms: params: the spec holds more than 1,000,000 values"):
        lx.Histograms(params=["net.*"] * 1_000_001)


def test_every_callback_is_listed():
    public = [getattr(lx, name) for name in lx.__all__]
    assert {item for item in public if isinstance(item, type) and issubclass(item, L.Callback)} <= set(CALLBACKS)


@every_huge_value
@pytest.mark.parametrize("kind", CALLBACKS)
def test_each_argument_of_a_callback_refuses_it_by_name(kind, value, lower_limit):
    for name in inspect.signature(kind).parameters:
        with pytest.raises(ValueError, match=f"^{kind.__name__}: {name}") as caught:
            callback = kind(**({"dirpath": "run"} if kind is lx.AutoResume else {}) | {name: value})
            make_trainer(max_steps=1, callbacks=callback, logger=True).fit(Configured("sgd"), loader())  # for patterns
        assert len(str(caught.value)) < 500


def fields(spec):
    return [field.name for field in dataclasses.fields(spec)]


def calls(value):
    """Yield functions that each give `value` to one argument or field of the package."""
    module, data = supervised(L.LightningModule), torch.ones(2, 2)

    def plan(config):
        return lambda: lx.MultiOptim.from_config(make_net(), config, total_steps=10)

    yield plan(value)
    for key in [*fields(lx.OptimizerSpec), "amsgrad", "learning_rate", "unknown", "type", "class_name", "_target_"]:
        yield plan({"name": "adam", key: value})
        yield plan({key: value, "lr": 1})
    for key in fields(lx.GroupSpec):
        yield plan({"name": "adam", "groups": {"a": {"params": "0.*", key: value}}})
    for name in ("cosine", "wsd", "plateau", "one_cycle"):
        for key in [*fields(lx.SchedulerSpec), "final", "min_lr", "mode", "shape", "anneal_strategy"]:
            yield plan({"name": "adam", "scheduler": {"name": name, key: value}})
    for key in ("name", "start", "end", "total"):
        yield plan({"name": "adamw", "schedules": {"eps": {"name": "linear", "end": 1, key: value}}})
    for name in ("ce", "sum", "focal", "dice", "quantile", "MSELoss"):
        for key in [*fields(lx.LossSpec), "weight", "reduction", "alpha", "axis", "quantile", "ignore_index", "shift"]:
            yield lambda name=name, key=key: lx.build_loss({"name": name, key: value})(data, data)
    for name in ("f1_score", "top_k_accuracy", "auc", "psnr", "minkowski_distance"):
        for key in ("name", "average", "threshold", "k", "num_classes", "task", "data_range", "p"):
            yield lambda name=name, key=key: lx.build_metric({"name": name, key: value})(data, data)
    for key in [*fields(lx.InitializerSpec), "stddev"]:
        yield lambda key=key: lx.initialize(nn.LSTM(2, 2), {"name": "normal", key: value})
    methods = [module.set_loss, module.set_metrics, lx.LossesContainer, lx.MetricsContainer]
    for method in methods:
        first, *others = inspect.signature(method).parameters
        for key in [first, *others]:
            yield lambda method=method, first=first, key=key: method(**{first: "mse", key: value})
    yield lambda: lx.build_activation(value)
    yield lambda: lx.build_activation(nn.ReLU(), inplace=value)
    yield lambda: lx.names(value)
    yield lambda: lx.register("loss", "new", value)
    yield lambda: lx.AlternatingMixin().set_phases(value)
    yield lambda: lx.OptimSched(value)
    yield lambda: lx.check_resume(value)
    yield lambda: lx.check_resume(lambda callbacks: None, value)
    yield lambda: lx.latest_checkpoint(value)
    yield lambda: lx.setup_logging(value)
    yield lambda: lx.split_indices(10, value)


@every_huge_value
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_no_error_prints_it_in_full(value, lower_limit):
    messages = []
    for call in calls(value):
        try:
            call()
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            messages.append(str(error))
    assert len(messages) > 200
    assert [message[:100] for message in messages if len(message) > 1200] == []


@pytest.mark.parametrize("value", [{"a": [1, "2", (3.5, None)], "b": {}}, [], "it's", torch.optim.SGD])
def test_a_small_value_is_shown_as_python_shows_it(value):
    assert shown(value) == repr(value)
