"""The private names of Lightning behind `train_loss_step` still do what `self.log` does."""

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_extras._private_api_objectives import is_logging_step, log_now
from tests.support import make_trainer


class Both(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.log("theirs", batch[0])
        return self.weight * batch[0]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if is_logging_step(self.trainer):
            log_now(self.trainer, {"ours": batch[0]})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("accumulate", [1, 3])
def test_values_reach_the_logger_at_the_steps_of_self_log(accumulate):
    logger = CSVLogger(".")
    rows = []
    logger.log_metrics = lambda metrics, step: rows.append((step, metrics))
    trainer = make_trainer(logger=logger, max_epochs=2, log_every_n_steps=2, accumulate_grad_batches=accumulate)
    trainer.fit(Both(), DataLoader(torch.arange(8.0)))
    ours, theirs = (
        [(step, row[name], row["epoch"]) for step, row in rows if name in row] for name in ("ours", "theirs")
    )
    assert ours == theirs and len(ours) >= 3
