"""An object store, played by moto on the loopback address."""

import uuid

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from moto.server import ThreadedMotoServer

import lightning_extras as lx
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from tests.support.resuming import assert_same, fit, outcome

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow")]


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    monkeypatch.setitem(fsspec.config.conf, "s3", {**settings, "client_kwargs": {"region_name": "eu-west-1"}})
    name = f"bucket-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


def other_client():
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


def test_a_run_is_resumed_exactly_and_pruned(bucket):
    options = {"resume": {"every": 4, "keep": 2}}
    parts = [fit(f"{bucket}/runs/a", crash=crash, **options) for crash in (6, 7, None)]
    assert parts[2].ckpt_path == f"{bucket}/runs/a/step_8_epoch_1.pt"
    assert_same(outcome(*parts), outcome(fit("local", **options)))
    assert [key.rpartition("/")[2] for key in other_client().find(bucket)] == [
        "step_16_epoch_2.pt",
        "step_18_epoch_3.pt",
    ]


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")
def test_milestones_and_the_best_file_come_through_a_rerun(bucket):
    options = {"resume": {"every": 4, "keep": 1, "keep_every": 8}, "max_epochs": 2, "enable_checkpointing": True}
    for crash in (7, None):
        fit(
            f"{bucket}/run",
            crash=crash,
            callbacks=lambda: [ModelCheckpoint(f"{bucket}/best", save_top_k=-1)],
            **options,
        )
    found = [key.rpartition("/")[2] for key in other_client().find(bucket)]
    assert found == ["epoch=0-step=6.ckpt", "epoch=1-step=12.ckpt", "step_12_epoch_2.pt", "step_8_epoch_1.pt"]


def test_discovery_sees_what_another_client_did_and_falls_back(bucket):
    assert lx.latest_checkpoint(f"{bucket}/run") is None
    plugin, state = lx.SafeCheckpointIO(background=True), {"weights": torch.arange(2e6)}
    plugin.save_checkpoint(state, f"{bucket}/run/step_1_epoch_0.pt")
    assert lx.find_latest_epoch_and_step(f"{bucket}/run") == (1, 0)
    data = other_client().cat(f"{bucket}/run/step_1_epoch_0.pt")
    other_client().pipe(f"{bucket}/run/step_2_epoch_0.pt", data[:1000] + b"x" + data[1001:])
    with pytest.warns(UserWarning, match="step_2_epoch_0.pt .its checksum"):
        found = lx.latest_checkpoint(f"{bucket}/run/")
    assert_same(plugin.load_checkpoint(found), state)
    other_client().pipe(found, data[:-100])
    with pytest.raises(DamagedCheckpointError, match=bucket):
        lx.latest_checkpoint(f"{bucket}/run")


def test_a_failed_save_leaves_no_object_under_the_name(bucket):
    plugin = lx.SafeCheckpointIO()
    plugin.save_checkpoint({"step": 1}, f"{bucket}/last.ckpt")
    with pytest.raises(TypeError, match="pickle"):
        plugin.save_checkpoint({"step": (step for step in range(2))}, f"{bucket}/last.ckpt")
    assert plugin.load_checkpoint(f"{bucket}/last.ckpt") == {"step": 1}
    assert len(other_client().find(bucket)) == 1
