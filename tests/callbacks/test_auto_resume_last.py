"""Outside of `fit`, `ckpt_path="last"` finds the files of `AutoResume` too."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.resuming import Plain, Supervised, assert_same, fit, validation, weights


@pytest.mark.parametrize("job", ["validate", "test", "predict"])
def test_last_means_the_runs_newest_checkpoint(job):
    trained, fresh = fit("run", model=Supervised, max_epochs=1), Supervised()
    getattr(make_trainer(callbacks=[lx.AutoResume("run")]), job)(fresh, validation(), ckpt_path="last")
    assert_same(fresh.state_dict(), weights(trained))


def test_last_is_a_later_file_of_model_checkpoint_only_if_the_run_has_written_it():
    def last_step(folder):
        trainer = make_trainer(callbacks=[*saving(), lx.AutoResume(folder)], enable_checkpointing=True)
        trainer.validate(Plain(), validation(), ckpt_path="last", verbose=False)
        return torch.load(trainer.ckpt_path)["global_step"]

    def saving():
        return [ModelCheckpoint("files", every_n_train_steps=1, save_last=True)]

    fit("other", max_steps=2)
    fit("run", callbacks=saving, enable_checkpointing=True, resume={"every": 3}, crash=6)
    assert (last_step("run"), last_step("other"), last_step("empty")) == (5, 2, 5)
