"""A phase's loss as named terms, or None for no update."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.ranks import ddp, rank
from tests.support.regression import loader, make_batches, scaler_plugin
from tests.support.resuming import At, expect_crash

ADAMW = {"name": "adamw", "lr": 0.05, "weight_decay": 0.5, "eps": 1e-2}  # a step on zero gradients would show


class Halves(lx.AlternatingMixin, lx.LossMixin, L.LightningModule):
    """Two layers that each fit the targets. The second has no loss in the batches numbered in `skipped`."""

    def __init__(self, skipped=()):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.skipped = nn.Linear(4, 2), nn.Linear(4, 2), skipped
        self.set_optimizer({label: ADAMW | {"params": f"{label}.*"} for label in ("first", "second")})
        self.set_phases(["second", "first"], same_batch=True)
        self.set_loss("mse")

    def on_train_batch_start(self, batch, batch_idx):
        self.is_skipped = batch_idx in self.skipped

    def phase_loss(self, phase, batch):
        with torch.autocast("cpu", enabled=False):
            outputs = getattr(self, phase)(batch[0])
        if phase == "first":
            return {"error": (outputs - batch[1]).square().mean(), "size": outputs.abs().mean(), "loss": 0}
        return None if self.is_skipped else self.compute_loss(outputs, batch[1])


def plain_run(skipped_by_rank, accumulate):
    """Return the weights after an epoch of six batches, and the mean of each of the first layer's terms."""
    model, ranks, terms = Halves(), len(skipped_by_rank), []
    options = {key: value for key, value in ADAMW.items() if key != "name"}
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    data = [make_batches(6, seed) for seed in range(ranks)]
    for start in range(0, 6, accumulate):
        places = [(r, index) for r in range(ranks) for index in range(start, start + accumulate)]
        optimizer.zero_grad()
        x, y = map(torch.cat, zip(*(data[r][index] for r, index in places), strict=True))
        terms.append(torch.stack([F.mse_loss(model.first(x), y), model.first(x).abs().mean()]))
        terms[-1].sum().backward()
        if kept := [data[r][index] for r, index in places if index not in skipped_by_rank[r]]:
            x, y = map(torch.cat, zip(*kept, strict=True))
            F.mse_loss(model.second(x), y).backward()
        optimizer.step()
    return model.state_dict(), torch.stack(terms).mean(0).tolist()


def check(skipped_by_rank, accumulate, make=make_trainer, *, resume=False, **options):
    own = rank() if len(skipped_by_rank) > 1 else 0
    for crashes in ([At(3)], []) if resume else [[]]:
        callbacks = [lx.AutoResume(f"run{accumulate}", every=1), *crashes] if resume else []
        trainer = make(max_epochs=1, accumulate_grad_batches=accumulate, callbacks=callbacks, **options)
        with expect_crash(callbacks):
            trainer.fit(model := Halves(skipped_by_rank[own]), loader(make_batches(6, own)))
    weights, (error, size) = plain_run(skipped_by_rank, accumulate)
    torch.testing.assert_close(model.state_dict(), weights)
    logged = [trainer.callback_metrics[f"train_first_{name}"].item() for name in ("error", "size", "loss")]
    assert logged == pytest.approx([error, size, error + size], rel=1e-5)
    assert trainer.global_step == 6 // accumulate


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("variant", ["plain", "scaler", "resume", "clip by value"])
def test_named_terms_are_added_and_a_turn_without_a_loss_makes_no_update(accumulate, variant):
    options = {
        "scaler": {"plugins": scaler_plugin(2.0**8, growth_interval=1)},
        "resume": {"resume": True},
        "clip by value": {"gradient_clip_val": 100, "gradient_clip_algorithm": "value"},
    }
    check([(1, 2, 3, 4)], accumulate, **options.get(variant, {}))


@pytest.mark.two_ranks
def test_a_turn_updates_if_any_rank_has_a_loss():
    for accumulate in (1, 2):
        check([(1, 2, 3, 4), (2, 3, 5)], accumulate, ddp)
    install()
    check([(), ()], 2, make_device_trainer, ranks=2, use_distributed_sampler=False)


def test_a_term_without_a_gradient_is_named_once_and_one_with_several_numbers_is_refused():
    model = Halves()
    model.phase_loss = lambda phase, batch: {"fit": getattr(model, phase)(batch[0]).mean(), "accuracy": 0.5}
    with pytest.warns(UserWarning, match="the term 'accuracy' has no gradient") as caught:
        make_trainer(max_epochs=1).fit(model, loader())
    assert sum("no gradient" in str(warning.message) for warning in caught) == 2
    model.phase_loss = lambda phase, batch: {"fit": model.first(batch[0])}
    with pytest.raises(ValueError, match=r"phase_loss: second: the added term 'fit' has shape \(6, 2\)"):
        make_trainer(max_epochs=1).fit(model, loader())
