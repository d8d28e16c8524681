"""Optimization and monitoring on a CUDA device."""

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import lightning_extras as lx
from lightning_extras.monitoring import summaries
from tests.support import batching, make_trainer, resuming
from tests.support.distributions import TENSORS, check_statistics_and_quantiles
from tests.support.event_files import histograms
from tests.support.monitored import marked, plant
from tests.support.regression import (
    CONFIG,
    Configured,
    assert_same_weights,
    loader,
    loss_of,
    make_batches,
    make_net,
    plain_loop,
    two,
)

pytestmark = pytest.mark.gpu


def fit(model, batches=None, **options):
    trainer = make_trainer(accelerator="cuda", devices=1, max_epochs=2, **options)
    trainer.fit(model, loader(batches))
    return trainer


def cuda_batches():
    return [(x.cuda(), y.cuda()) for x, y in make_batches()]


def test_fused_optimizers_equal_a_plain_loop():
    model = Configured(CONFIG)
    assert fit(model).optimizers[0].children[1].defaults["fused"]
    net = make_net().cuda()
    plain_loop(net, two(net), cuda_batches())
    assert_same_weights(model.net, net.cpu())


def test_fp16_with_clipping_equals_a_plain_loop_and_the_monitors_stay_silent():
    callbacks, logger = [lx.Histograms(), lx.HealthMonitor(every=1)], TensorBoardLogger(".", "run", "")
    fit(model := Configured("adamw"), precision="16-mixed", gradient_clip_val=0.1, callbacks=callbacks, logger=logger)
    net, scaler = make_net().cuda(), torch.amp.GradScaler("cuda")
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)  # as ours is; CUDA's other kernel rounds otherwise
    for batch in cuda_batches() * 2:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(net, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(model.net, net.cpu())
    assert histograms("run")["Configured/net/0/weight/grad"][14].max < 10


@pytest.mark.parametrize("name", TENSORS)
def test_histograms_are_true(name):
    check_statistics_and_quantiles(TENSORS[name]().cuda(), 65536)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_tensor_is_reduced_without_waiting_for_the_device():
    tensor = torch.randn(5000, 1000, device="cuda")

    def reduce():
        return summaries._quantiles(*(part[None] for part in summaries._count_bins(tensor, 65536, False)))

    expected = reduce()  # the first call sends a table of constants
    torch.cuda.set_sync_debug_mode("error")
    try:
        row = reduce()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert row.is_cuda
    assert torch.equal(row, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["accuracy", "f1", "auc", "iou", "cross_entropy"])
def test_a_metric_is_updated_without_waiting_for_the_device(name):
    outputs, targets = torch.randn(64, 5), torch.arange(64) % 5
    on_cpu, on_gpu = (lx.build_metric(name, from_logits=True) for _ in range(2))
    batch = outputs.cuda(), targets.cuda()
    try:
        for mode in ("default", "error", "error"):  # the first batch is checked on the host
            on_cpu.update(outputs, targets)
            torch.cuda.set_sync_debug_mode(mode)
            on_gpu.update(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(on_gpu.compute().cpu(), on_cpu.compute())


def test_a_fault_is_located():
    with pytest.raises(FloatingPointError, match=r"backward pass of 'net\.2'"):
        fit(plant(Configured("adam"), "backward"), marked(2), callbacks=lx.HealthMonitor())


def test_a_recurrent_layer_with_dropout_resumes_exactly():
    class Recurrent(resuming.Plain):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(4, 4, num_layers=2, dropout=0.5)

        def loss(self, batch):
            return super().loss((self.rnn(batch[0])[0], batch[1]))

    resuming.assert_exact(model=Recurrent, accelerator="cuda", devices=1)


@pytest.mark.in_child
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_batch_is_halved_under_a_real_cap_on_memory(where, precision):
    class Hungry(batching.Penalized):
        def claim(self, samples):
            if self.room:
                torch.empty(samples, self.room, dtype=torch.uint8, device="cuda")

    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "accumulate_grad_batches": 2}
    whole = batching.fit(Hungry(0, where), **options)
    torch.cuda.set_per_process_memory_fraction((3 << 28) / torch.cuda.get_device_properties(0).total_memory)
    with pytest.warns(UserWarning, match="out of memory"):
        split = batching.fit(model := Hungry(1 << 28, where), lx.Batching(micro_batch="auto"), **options)
    assert model.sizes[:3] == [8, 4, 2]
    batching.assert_same_run(split, whole, 1e-4 if precision == "32-true" else 2e-2)
