"""An optimizer that we fuse gives what torch's default one gives, up to rounding, whatever is done to it."""

import copy
import random

import pytest
import torch
from torch import nn

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.regression import (
    CLIP,
    Configured,
    Recording,
    loader,
    make_batches,
    make_net,
    plain_loop,
    scaler_plugin,
)

KINDS = [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad]
every_kind = pytest.mark.parametrize("kind", KINDS)


def twins(kind, dtype=torch.float32, **options):
    """Return our optimizer and torch's own, each with a copy of the same parameters."""
    params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((4, 3, 5, 5), (33, 33), (7,), (0,), ())]
    return lx.build_optimizer(params, kind, lr=0.1, **options), kind(copy.deepcopy(params), lr=0.1, **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizers, change=lambda grad: grad, closure=False):
    grads = [change(torch.randn(param.shape, dtype=param.dtype)) for param in params_of(optimizers[0])]
    for optimizer in optimizers:

        def assign(optimizer=optimizer):
            for param, grad in zip(params_of(optimizer), grads, strict=True):
                param.grad = None if grad is None else grad.clone()

        optimizer.step(assign) if closure else (assign(), optimizer.step())


def is_fused(optimizer):
    return all(group["fused"] for group in optimizer.param_groups)


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def assert_close(ours, theirs, **tolerances):
    torch.testing.assert_close(params_of(ours), params_of(theirs), **tolerances)


@pytest.mark.parametrize("seed", range(40))
def test_random_options(seed):
    draw = random.Random(seed)
    kind = draw.choice(KINDS)
    choices = {"weight_decay": 0.1, "maximize": True, "amsgrad": True, "eps": 0.01, "betas": (0.5, 0.6)}
    choices |= {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "decoupled_weight_decay": True, "dampening": 0.5}
    accepted = kind.__init__.__code__.co_varnames
    options = {key: value for key, value in choices.items() if key in accepted and draw.random() < 0.5}
    ours, theirs = twins(kind, draw.choice([torch.float32, torch.float64]), **options)
    for _ in range(4):
        step([ours, theirs], lambda grad: grad if draw.random() < 0.7 else None, closure=draw.random() < 0.5)
    assert is_fused(ours)
    assert_close(ours, theirs)


@every_kind
@pytest.mark.parametrize("closure", [False, True])
def test_gradients_in_another_layout(kind, closure):
    ours, theirs = twins(kind)
    step([ours, theirs])
    step([ours, theirs], transposed, closure)
    step([ours, theirs])
    assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_gradients(kind):
    ours, theirs = twins(kind)
    step([ours, theirs])
    step([ours, theirs], lambda grad: grad.relu().to_sparse(1) if grad.ndim == 2 else grad)
    assert_close(ours, theirs)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_other_types_are_bit_equal(kind, dtype):
    ours, theirs = twins(kind, dtype)
    for _ in range(3):
        step([ours, theirs])
    assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_momentum_that_a_scheduler_turns_on_and_a_gradient_that_comes_late():
    ours, theirs = twins(torch.optim.SGD)
    for optimizer in (ours, theirs):
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    step([ours, theirs], lambda grad: grad if grad.ndim == 2 else None)
    step([ours, theirs])
    assert_close(ours, theirs, rtol=0, atol=0)


@every_kind
@pytest.mark.parametrize("saved_fused", [None, True])
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_a_loaded_state_under_a_scaler(kind, saved_fused, layout):
    ours, theirs = twins(kind)
    step([ours, theirs])
    saved = copy.deepcopy(theirs.state_dict())
    saved["param_groups"][0]["fused"] = saved_fused
    saved["state"] = {key: {name: layout(item) for name, item in own.items()} for key, own in saved["state"].items()}
    ours.load_state_dict(saved)
    for optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in params_of(optimizer))).backward()
        scaler.step(optimizer)
    assert_close(ours, theirs)


@every_kind
def test_parameters_that_change_their_layout_in_mid_run(kind):
    ours, theirs = twins(kind)
    step([ours, theirs])
    for optimizer in (ours, theirs):
        weight = params_of(optimizer)[0]
        weight.data = weight.data.to(memory_format=torch.channels_last)
    step([ours, theirs], lambda grad: grad.to(memory_format=torch.channels_last) if grad.ndim == 4 else grad)
    assert_close(ours, theirs)


def test_a_state_for_other_shapes_raises_as_it_does_unfused():
    other = lx.build_optimizer([nn.Parameter(torch.ones(2))], "adam")
    step([other])
    ours = lx.build_optimizer([nn.Parameter(torch.ones(64))], "adam")
    ours.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="size of tensor"):
        step([ours])


@every_kind
def test_a_group_that_is_added_later_is_checked_too(kind):
    if kind is torch.optim.Adagrad and torch.__version__ < "2.13":
        pytest.skip("this torch's Adagrad makes no state for such a group")
    ours, theirs = twins(kind)
    for optimizer in (ours, theirs):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(40, dtype=torch.bfloat16))]})
    step([ours, theirs])
    assert [group["fused"] for group in ours.param_groups] == [True, None]
    assert_close(ours, theirs)


@every_kind
def test_autograd_notices_a_step_between_the_forward_and_the_backward_pass(kind):
    for optimizer in twins(kind):
        loss = params_of(optimizer)[1].square().sum()
        step([optimizer])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@every_kind
def test_float64_as_the_default_type(kind):
    torch.set_default_dtype(torch.float64)
    try:
        ours, theirs = twins(kind, torch.float64)
        step([ours, theirs])
        step([ours, theirs], transposed)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step():
    ours, theirs = twins(torch.optim.AdamW)
    ours.step = torch.compile(ours.step, backend="eager")
    step([ours, theirs])
    step([ours, theirs], transposed)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [{"foreach": False}, {"fused": False}, {"differentiable": True}, {"lr": torch.tensor(0.1)}],
    ids=lambda options: next(iter(options)),
)
def test_the_users_choice_of_a_kernel_stands(options):
    assert not is_fused(lx.build_optimizer(make_net(), "adam", **options))
    assert not is_fused(lx.build_optimizer([{"params": make_net().parameters(), **options}], "adam"))


class Built(Recording):
    def configure_optimizers(self):
        return lx.build_optimizer(self, "adamw")


@pytest.mark.parametrize("make", [Built, lambda: Configured("adamw")], ids=["build_optimizer", "mixin"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_clipping_under_mixed_precision_equals_a_plain_loop(make, dtype):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19) if dtype is torch.float16 else None
    options = {"plugins": scaler_plugin()} if scaler else {"precision": "bf16-mixed"}
    trainer = make_trainer(max_epochs=2, gradient_clip_val=0.3, **options)
    trainer.fit(model := make(), loader())
    net = make_net()
    pairs = [(torch.optim.AdamW(net.parameters()), None, False)]
    skipped = plain_loop(net, pairs, make_batches(), clip=CLIP, dtype=dtype, scaler=scaler)
    assert is_fused(trainer.optimizers[0]) and bool(skipped) == bool(scaler)
    torch.testing.assert_close(model.net.state_dict(), net.state_dict())
