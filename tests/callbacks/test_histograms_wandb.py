"""`Histograms` with the real wandb, offline, and with several loggers."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import distributed, nn

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.event_files import histograms
from tests.support.ranks import ddp, own_batches
from tests.support.regression import Configured, loader, supervised
from tests.support.resuming import At, Crash
from tests.support.wandb_files import offline_logger, wandb_histograms


def assert_agrees_with_numpy(histogram, tensor):
    """The summary knows the distribution at every percent, so no more than that share is in another bar."""
    (counts, edges), values = histogram, tensor.detach().cpu().double().numpy().ravel()
    assert (sum(counts), edges[0], edges[-1]) == (values.size, values.min(), values.max())
    assert min(counts) >= 0
    assert np.allclose(np.diff(edges), edges[1] - edges[0])
    expected = np.histogram(values, edges)[0]
    assert np.abs(np.cumsum(counts) - np.cumsum(expected)).max() <= max(1, 0.01 * values.size)


@pytest.mark.in_child
def test_each_logger_that_takes_histograms_gets_them_through_a_resume():
    def fit(*callbacks):
        model = Configured("sgd")
        shapes = {"normal": torch.randn(200_000), "skewed": torch.randn(5000).exp(), "ones": torch.ones(7)}
        shapes["two peaks"] = torch.randn(3000) + 50 * (torch.arange(3000) % 2)
        model.fixed = nn.ParameterDict({name: nn.Parameter(values, False) for name, values in shapes.items()})
        boards = [TensorBoardLogger(".", name, "") for name in ("one", "other")]
        loggers = [CSVLogger("."), offline_logger(pytest.MonkeyPatch()), *boards]
        callbacks = [lx.Histograms(), lx.AutoResume("run"), *callbacks]
        make_trainer(max_epochs=2, logger=loggers, callbacks=callbacks).fit(model, loader())
        return model

    with pytest.raises(Crash):
        fit(At(9))
    wandb_histograms()
    model, found = fit(), wandb_histograms()
    steps = {tag: sorted(by_step) for tag, by_step in found.items()}
    for board in ("one", "other"):
        assert steps == {tag: list(by_step) for tag, by_step in histograms(board).items()}
    assert steps["Configured/net/0/weight"] == [7, 14]
    for name, param in model.named_parameters():
        tag = f"Configured/{name.replace('.', '/')}"
        assert_agrees_with_numpy(found[tag][14], param)
        if param.requires_grad:
            assert_agrees_with_numpy(found[f"{tag}/grad"][14], param.grad)


@pytest.mark.two_ranks
def test_under_ddp_one_run_gets_them():
    logger = offline_logger(pytest.MonkeyPatch(), prefix="lx")
    ddp(callbacks=[lx.Histograms()], logger=logger).fit(model := Configured("sgd"), loader(own_batches()))
    if distributed.get_rank() == 0:
        assert_agrees_with_numpy(wandb_histograms()["lx-Configured/net/0/weight/grad"][14], model.net[0].weight.grad)


@pytest.mark.in_child
def test_on_the_simulated_accelerator():
    install("mps")
    trainer = make_device_trainer(max_steps=1, callbacks=[lx.Histograms()], logger=offline_logger(pytest.MonkeyPatch()))
    trainer.fit(model := supervised(L.LightningModule), loader())
    assert_agrees_with_numpy(wandb_histograms()["Net/net/0/weight"][1], model.net[0].weight)
