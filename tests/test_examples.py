import gzip
import math
import re
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_extras as lx
from examples import digits, gan
from examples.hydra_app import train as hydra_app
from tests.support import ROOT, make_trainer, python_process, run_python
from tests.support.event_files import histograms, scalars

CONFIG = f"--config={ROOT / 'examples/digits.yaml'}"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_arguments"),
    pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning"),
]


def test_the_demo_survives_a_kill_and_its_checkpoint_loads():
    command = (ROOT / "examples/digits.py", "fit", CONFIG, "--trainer.accelerator=cpu")
    with python_process(*command) as process:
        while lx.find_latest_step("runs/digits") < 400:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        process.kill()
    killed_at = lx.find_latest_step("runs/digits")
    assert killed_at < 1200
    output = run_python(*command)
    assert f", step {killed_at}\n" in Path("runs/digits/log.txt").read_text(encoding="utf-8")
    assert float(re.search(r"^val_accuracy: (\S+)", output, re.MULTILINE)[1]) >= 0.96
    assert "train_loss" in output
    assert output.strip().endswith("tensorboard --logdir runs/digits/logs")
    assert {"train_loss_step", "val_loss", "val_accuracy", "lr/hidden"} <= set(scalars("runs/digits/logs"))
    assert all(1200 in histograms("runs/digits/logs")[tag] for tag in ("Net/net/0/weight", "Net/net/0/weight/grad"))

    newest = lx.latest_checkpoint("runs/digits")
    tested = digits.main(["test", CONFIG, f"--ckpt_path={newest}", "--trainer.accelerator=cpu"])
    assert tested.trainer.callback_metrics["test_accuracy"] >= 0.95
    loaded = digits.Net.load_from_checkpoint(newest, weights_only=True)
    assert loaded.optimizer_plan() == tested.model.optimizer_plan()

    whole = digits.main([*map(str, command[1:]), "--trainer.callbacks.dirpath=whole", "--trainer.logger.version=whole"])
    torch.testing.assert_close(loaded.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_the_hydra_app_is_killed_and_goes_on_as_a_job_of_a_sweep():
    command = (ROOT / "examples/hydra_app/train.py", "trainer.accelerator=cpu", "trainer.max_epochs=6")
    folder = "runs/hydra/digits_optimizer={}".format
    with python_process(*command, "optimizer=sgd") as process:
        while lx.find_latest_step(folder("sgd")) == 0:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        process.kill()
    killed_in = lx.latest_checkpoint(folder("sgd"))
    assert lx.find_latest_step(folder("sgd")) < 270
    output = run_python(*command, "optimizer=adamw,sgd,muon", "--multirun")
    assert f"Restored all states from the checkpoint at {killed_in}" in output
    assert "a resume would fail" not in output
    assert [float(value) > 0.9 for value in re.findall(r"^val_accuracy: (\S+)", output, re.MULTILINE)] == [True] * 3
    assert list(histograms(f"{folder('sgd')}/logs")["Net/net/0/weight"]) == list(range(45, 271, 45))

    resumed = hydra_app.Net.load_from_checkpoint(lx.latest_checkpoint(folder("sgd")), weights_only=True)
    L.seed_everything(0)
    whole = hydra_app.Net(**resumed.hparams)
    make_trainer(max_epochs=6, callbacks=lx.AutoResume("whole")).fit(whole, *hydra_app.loaders(32))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_gan_logs_a_picture():
    gan.main(["--epochs=2"])
    assert len(EventAccumulator("runs/gan/version_0").Reload().Images("samples")) == 2
    with Image.open("runs/gan/version_0/samples.png") as picture:
        assert picture.size == (720, 720)


def test_the_fine_tune_on_a_tiny_model_of_the_same_architecture():
    import transformers

    from examples import finetune

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "return", "a"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("tiny")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("tiny")
    options = [
        "--model.pretrained=tiny",
        "--data.tokenizer=tiny",
        "--trainer.max_epochs=2",
        "--trainer.limit_train_batches=10",
    ]
    finetune.main(["fit", f"--config={ROOT / 'examples/finetune.yaml'}", *options, "--trainer.log_every_n_steps=1"])
    logged = scalars("runs/finetune/lightning_logs/version_0")
    assert [logged["lr/head/no_decay"][step] for step in (0, 1, 11)] == pytest.approx([1e-3, 2e-3, 1e-3])
    assert logged["lr/embeddings"][1] == pytest.approx(2e-5)


def test_the_image_fine_tune_on_a_tiny_model_of_the_same_architecture_resumes_exactly(tmp_path, monkeypatch):
    import transformers

    from examples import image_finetune

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("tiny")
    Path("source").mkdir()
    for split in ("train", "t10k"):
        for name, header, size in (("images-idx3", 16, 24 * 784), ("labels-idx1", 8, 24)):
            content = bytes(header) + bytes(torch.randint(10, (size,)).tolist())
            Path(f"source/{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(image_finetune, "URL", (tmp_path / "source").as_uri())
    arguments = [f"--config={ROOT / 'examples/image_finetune.yaml'}", f"--model.pretrained={tmp_path / 'tiny'}"]
    arguments += [f"--data.folder={tmp_path / 'data'}", "--data.train=16", "--data.val=8", "--data.batch_size=4"]
    cli = image_finetune.main(["fit", *arguments, "--trainer.accelerator=cpu"])
    assert {"test_loss", "test_accuracy"} == set(cli.trainer.callback_metrics)
    assert re.search(r"default/before_layers/no_decay +AdamW +4 ", cli.model.optimizer_plan())

    def fit(callbacks):
        torch.manual_seed(0)
        model = image_finetune.Classifier(**cli.config.fit.model.as_dict())
        trainer = make_trainer(max_epochs=2, callbacks=[lx.EMA(0.9), *callbacks])
        trainer.fit(model, cli.datamodule)

    lx.check_resume(fit, steps=[3])


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def test_the_detector_learns_and_resumes_exactly():
    from examples import detection

    assert detection.main(samples=320, max_epochs=5, **QUIET)["val/found_average_precision_mean"] > 0.2
    lx.check_resume(lambda callbacks: detection.main(48, callbacks, max_epochs=2, **QUIET), steps=[2, 5])


def test_the_self_supervised_student_leads_its_teacher_and_resumes_exactly():
    from examples import self_supervised

    seen = []
    note = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, model, *__: seen.append(
            [net[1][0].bias.clone() for net in (model.student, model.teacher)]
        )
    )
    self_supervised.main(192, [note], max_epochs=2, **QUIET)
    share = 0.02 * (1 + math.cos(math.pi * 3 / 6)) / 2
    torch.testing.assert_close(seen[3][1] - seen[2][1], share * (seen[3][0] - seen[2][1]), rtol=0.01, atol=1e-8)
    lx.check_resume(lambda callbacks: self_supervised.main(192, callbacks, max_epochs=2, **QUIET), steps=[2, 3])
