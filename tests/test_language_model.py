"""The language model example against Hugging Face's Trainer. Run as a module, it compares the two on distilgpt2."""

import copy
import itertools
import math
import os
import tempfile
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import ROOT, make_trainer

CONFIG = f"--config={ROOT / 'examples/language_model.yaml'}"
NO_DROPOUT = "--model.overrides={attn_pdrop: 0.0, embd_pdrop: 0.0, resid_pdrop: 0.0}"
TINY = ["--model.pretrained=tiny", "--data.tokenizer=tiny", "--trainer.accelerator=cpu"]
UPDATES, ACCUMULATE = 20, 4
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_arguments", "tiny_model"),
    pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning"),
]


@pytest.fixture
def tiny_model():
    """Save a GPT-2 of one layer, whose tokens are letters, in the folder `tiny`."""
    import transformers

    tokens = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz"]
    transformers.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained("tiny")
    sizes = {"vocab_size": len(tokens), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")


class Losses(L.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.by_step[batch_idx // ACCUMULATE] = trainer.callback_metrics["train_loss_step"].item()


def our_losses(module, batches):
    losses = Losses()
    options = {"accumulate_grad_batches": ACCUMULATE, "gradient_clip_val": 1.0, "callbacks": [losses]}
    make_trainer(max_steps=UPDATES, **options).fit(module, DataLoader(batches, batch_size=None))
    return torch.tensor(list(losses.by_step.values()))


def their_losses(model, batches):
    """Train with the settings of the example's YAML, as Hugging Face spells them."""
    import transformers

    settings = transformers.TrainingArguments(
        max_steps=UPDATES,
        gradient_accumulation_steps=ACCUMULATE,
        learning_rate=2e-3,
        weight_decay=0.01,
        max_grad_norm=1.0,
        lr_scheduler_type="linear",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )

    class SameBatches(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(batches, batch_size=None)

    trainer = SameBatches(model, settings)
    trainer.train()
    return torch.tensor([row["loss"] for row in trainer.state.log_history if "loss" in row])


def differences(*options):
    """Return how far each update's loss is from Hugging Face's, by default and with `normalize="batch"`."""
    from examples import language_model

    cli = language_model.main([CONFIG, NO_DROPOUT, *options], run=False)
    batches = list(itertools.islice(cli.datamodule.train_dataloader(), UPDATES * ACCUMULATE))
    by_batch = copy.deepcopy(cli.model)
    by_batch.set_loss(cli.model.hparams.loss, normalize="batch")
    theirs = their_losses(copy.deepcopy(cli.model.model), batches)
    return [(our_losses(module, batches) - theirs).abs() for module in (cli.model, by_batch)]


def test_the_losses_are_those_of_hugging_faces_trainer():
    by_update, by_batch = differences(*TINY)
    assert len(by_update) == UPDATES
    assert by_update.max() < 1e-5
    assert by_batch.max() > 1e-3


def test_it_trains_on_a_file_and_its_checkpoint_of_the_adapter_gives_the_same_perplexity():
    from examples import language_model

    Path("book.txt").write_text("\n\n".join("the cat sat " * words for words in range(1, 41)), encoding="utf-8")
    options = [CONFIG, *TINY, "--data.path=book.txt", "--trainer.log_every_n_steps=1"]
    logged = language_model.main(["fit", *options]).trainer.callback_metrics
    assert logged["val_perplexity"] == pytest.approx(math.exp(logged["val_loss"]), rel=1e-5)
    assert "train_perplexity_step" in logged

    path = lx.latest_checkpoint("runs/language_model")
    assert {"lora_" in name for name in torch.load(path, weights_only=True)["state_dict"]} == {True}
    validated = language_model.main(["validate", *options, f"--ckpt_path={path}"]).trainer.callback_metrics
    assert validated["val_perplexity"] == logged["val_perplexity"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for normalize, gaps in zip(("update", "batch"), differences(), strict=True):
            print(f"normalize={normalize}: the largest difference in {len(gaps)} updates is {gaps.max():.1e}")
