import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import average_over_ranks, ddp, own_batches
from tests.support.regression import (
    CLIP,
    CONFIG,
    ByHand,
    Configured,
    assert_same_weights,
    loader,
    loss_of,
    make_batches,
    make_net,
    plain_loop,
    scaler_plugin,
    sparse_case,
    sparse_net,
    sparse_pairs,
    two,
)


def muon(net):
    return [
        (optim.Muon([net[0].weight, net[2].weight], lr=0.02), None, False),
        (optim.AdamW([net[0].bias, net[2].bias], fused=True), None, False),
    ]


def plateau(net):
    body, head = (optim.Adam(layer.parameters(), lr=0.1, fused=True) for layer in net[::2])
    return [(body, schedulers.ReduceLROnPlateau(body, patience=0), True), (head, None, False)]


PLATEAU = {"name": "plateau", "monitor": "flat_epoch", "patience": 0}
OPTIMIZERS = {
    "scheduled": (two, CONFIG),
    "muon": (muon, {"a": {"name": "muon", "lr": 0.02, "params": "*.weight"}, "b": "adamw"}),
    "plateau": (
        plateau,
        {"a": {"name": "adam", "lr": 0.1, "params": "net.0.*", "scheduler": PLATEAU}, "b": {"name": "adam", "lr": 0.1}},
    ),
}
RUNS = {
    "plain": ({}, {}),
    "short last window": ({"accumulate_grad_batches": 3}, {"accumulate": 3}),
    "norm": ({"gradient_clip_val": 0.1}, {"clip": partial(nn.utils.clip_grad_norm_, max_norm=0.1)}),
    "value": (
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        {"clip": partial(nn.utils.clip_grad_value_, clip_value=0.05)},
    ),
    "bf16": (
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
        {"dtype": torch.bfloat16, "clip": partial(nn.utils.clip_grad_norm_, max_norm=0.1)},
    ),
}
both_ways = pytest.mark.parametrize("by_hand", [True, False], ids=["by hand", "config"])


@both_ways
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("optimizers", OPTIMIZERS)
def test_it_equals_a_plain_loop(optimizers, run, by_hand):
    pairs, config = OPTIMIZERS[optimizers]
    model = ByHand(pairs) if by_hand else Configured(config)
    trainer = make_trainer(max_epochs=3, **RUNS[run][0])
    trainer.fit(model, loader())
    net = make_net()
    plain_loop(net, pairs(net), make_batches(), epochs=3, **RUNS[run][1])
    assert_same_weights(model.net, net)
    assert trainer.global_step == (9 if run == "short last window" else 21)


@both_ways
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scaler_skips_all_the_optimizers_together(by_hand):
    model = ByHand(two) if by_hand else Configured(CONFIG)
    make_trainer(max_epochs=2, plugins=scaler_plugin(), gradient_clip_val=0.5).fit(model, loader())
    net, clip = make_net(), partial(nn.utils.clip_grad_norm_, max_norm=0.5)
    skipped = plain_loop(net, two(net), make_batches(), dtype=torch.float16, scaler=scaler_plugin().scaler, clip=clip)
    assert 0 < skipped < 10
    assert_same_weights(model.net, net)


@both_ways
def test_sparse_adam_beside_adam(by_hand):
    model, batches = sparse_case(by_hand)
    make_trainer(max_epochs=2, accumulate_grad_batches=2).fit(model, loader(batches))
    net = sparse_net()
    plain_loop(net, sparse_pairs(net), batches, accumulate=2)
    assert_same_weights(model.net, net)


@both_ways
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_sparse_gradients_works_where_torch_can_or_is_refused_before_an_update(by_hand, algorithm):
    model, batches = sparse_case(by_hand)
    trainer = make_trainer(max_epochs=2, **RUNS[algorithm][0])
    try:
        plain_loop(net := sparse_net(), sparse_pairs(net), batches, **RUNS[algorithm][1])
    except NotImplementedError:
        with pytest.raises(ValueError, match="can't clip sparse gradients"):
            trainer.fit(model, loader(batches))
    else:
        trainer.fit(model, loader(batches))
    assert_same_weights(model.net, net)


def lbfgs(net):
    body, head = optim.LBFGS(net[0].parameters(), lr=0.1, max_iter=3), optim.SGD(net[2].parameters(), fused=True)
    return [(body, None, False), (head, None, False)]


def lbfgs_model(by_hand):
    config = {"a": {"name": "lbfgs", "lr": 0.1, "max_iter": 3, "params": "net.0.*"}, "b": "sgd"}
    return ByHand(lbfgs) if by_hand else Configured(config)


@both_ways
def test_lbfgs_reevaluates_the_loss(by_hand):
    model = lbfgs_model(by_hand)
    make_trainer(max_epochs=1).fit(model, loader())
    net, looped = make_net(), make_net()
    (body, _, _), (head, _, _) = lbfgs(net)
    multi = lx.MultiOptim(lx.OptimSched(*triple) for triple in lbfgs(looped))

    def evaluate(net, batch):
        net.zero_grad()
        (loss := loss_of(net, batch)).backward()
        return loss

    for batch in make_batches():
        body.step(partial(evaluate, net, batch))
        head.step()
        multi.step(partial(evaluate, looped, batch))
    assert_same_weights(model.net, net)
    assert_same_weights(looped, net)


@both_ways
@pytest.mark.parametrize("setting", ["precision", "accumulate_grad_batches"])
def test_what_lbfgs_cannot_do_is_refused_before_an_update(by_hand, setting):
    options = {"plugins": scaler_plugin(1.0)} if setting == "precision" else {setting: 2}
    model = lbfgs_model(by_hand)
    with pytest.raises(ValueError, match=f"{setting}: LBFGS evaluates the loss several times"):
        make_trainer(max_epochs=1, **options).fit(model, loader())
    assert_same_weights(model.net, make_net())


@both_ways
@pytest.mark.parametrize("optimizers", OPTIMIZERS)
def test_a_resume_equals_the_plain_loop(optimizers, by_hand):
    pairs, config = OPTIMIZERS[optimizers]
    first, second = (ByHand(pairs) if by_hand else Configured(config) for _ in range(2))
    trainer = make_trainer(max_epochs=2)
    trainer.fit(first, loader())
    trainer.save_checkpoint("half.ckpt")
    make_trainer(max_epochs=4).fit(second, loader(), ckpt_path="half.ckpt", weights_only=True)
    net = make_net()
    plain_loop(net, pairs(net), make_batches(), epochs=4)
    assert_same_weights(second.net, net)


def test_a_checkpoint_of_other_optimizers_is_refused():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(ByHand(two), loader())
    trainer.save_checkpoint("two.ckpt")
    with pytest.raises(ValueError, match=r"optimizer 0 \(Adam\): the saved state lacks"):
        make_trainer(max_epochs=2).fit(ByHand(plateau), loader(), ckpt_path="two.ckpt")


def test_max_steps_counts_one_for_each_update():
    model = ByHand(two)
    make_trainer(max_steps=10).fit(model, loader())
    assert len(model.rates) == 10


def test_the_joint_optimizer_has_live_state_and_survives_pickling():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model := ByHand(two), loader())
    joint = trainer.optimizers[0]
    joint.load_state_dict(copy.deepcopy(joint.state_dict()))
    assert joint.state[model.net[2].bias] is joint.children[1].state[model.net[2].bias]
    assert joint.param_groups[1] is joint.children[1].param_groups[0]
    torch.testing.assert_close(pickle.loads(pickle.dumps(joint)).state_dict()["state"], joint.state_dict()["state"])


def test_assigning_the_joint_state_reaches_the_children():
    multi = make_multi(net := make_net())
    run_epoch(multi, net)
    (joint,), _ = multi.to_lightning()
    joint.state = {net[2].bias: joint.state[net[2].bias]}
    assert [len(pair.optim.state) for pair in multi] == [0, 1]


def test_hooks_on_the_joint_optimizer_run():
    (joint,), _ = make_multi(make_net()).to_lightning()
    calls = []
    joint.register_step_pre_hook(lambda *_: calls.append("before"))
    joint.register_step_post_hook(lambda *_: calls.append("after"))
    joint.step(lambda: calls.append("closure"))
    assert calls == ["before", "closure", "after"]


def make_multi(net, pairs=two):
    return lx.MultiOptim(lx.OptimSched(*triple) for triple in pairs(net))


def run_epoch(multi, net):
    for batch in make_batches():
        multi.zero_grad()
        loss_of(net, batch).backward()
        multi.step()
    multi.epoch(metric=1.0)


@pytest.mark.parametrize("optimizers", OPTIMIZERS)
@both_ways
def test_in_a_plain_loop_with_a_save_and_load(optimizers, by_hand):
    pairs, config = OPTIMIZERS[optimizers]
    net, expected, state = make_net(), make_net(), None
    for _ in range(3):
        multi = make_multi(net, pairs) if by_hand else lx.MultiOptim.from_config(nn.ModuleDict({"net": net}), config)
        if state:
            multi.load_state_dict(torch.load(state, weights_only=True))
        run_epoch(multi, net)
        torch.save(multi.state_dict(), state := "state.pt")
    plain_loop(expected, pairs(expected), make_batches(), epochs=3)
    assert_same_weights(net, expected)


def test_the_interface():
    multi = make_multi(net := make_net(), plateau)
    assert len(multi) == 2
    assert list(multi) == [multi[0], multi[1]]
    assert multi.get_lr(1, 0) == 0.1
    assert set(multi.state_dict()) == {"optim_states", "sched_states"}
    assert multi.state_dict()["sched_states"][1] is None
    with pytest.raises(ValueError, match="Pass metric="):
        multi.epoch()
    with pytest.raises(ValueError, match="Pass monitor="):
        multi.to_lightning()
    with pytest.raises(ValueError, match="optimizers 0 and 2 share 2 parameters"):
        multi.append(lx.OptimSched(optim.SGD(net.parameters())))
    with pytest.raises(ValueError, match="doesn't schedule this Adam"):
        lx.OptimSched(multi[1].optim, multi[0].sched)


def test_epoch_with_a_number_moves_the_schedulers_there():
    multi = make_multi(net := make_net())
    run_epoch(multi, net)
    multi.epoch(3)
    assert multi.get_lr(1, 0) == pytest.approx(0.01 * 0.1**3)
    with pytest.raises(ValueError, match="past epoch 1"):
        multi.epoch(1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state["optim_states"].pop(), "'optim_states' has 1"),
        (lambda state: state["sched_states"].__setitem__(1, None), "the saved one None"),
        (lambda state: state["sched_states"].reverse(), "same schedulers"),
        (lambda state: state["optim_states"].__setitem__(1, state["optim_states"][0]), "lacks AdamW's"),
        (lambda state: state["optim_states"][1]["state"][0].update(exp_avg=torch.zeros(3)), r"shape \(2, 8\)"),
    ],
)
def test_a_mismatch_raises_before_anything_changes(spoil, message):
    trained = make_multi(net := make_net())
    run_epoch(trained, net)
    spoil(state := trained.state_dict())
    fresh = make_multi(make_net())
    with pytest.raises(ValueError, match=message):
        fresh.load_state_dict(state)
    assert not fresh[0].optim.state
    assert fresh.get_lr(0, 0) == 0.1


@pytest.mark.two_ranks
@both_ways
def test_under_ddp_it_equals_a_plain_loop(by_hand):
    model = ByHand(two) if by_hand else Configured(CONFIG)
    ddp(accumulate_grad_batches=3, gradient_clip_val=0.3).fit(model, loader(own_batches()))
    net = make_net()
    plain_loop(net, two(net), own_batches(), accumulate=3, clip=CLIP, reduce=average_over_ranks)
    assert_same_weights(model.net, net)
