"""Each check of the simulated accelerator can fail, and passes what real devices allow."""

import lightning as L
import pytest
import torch
from torch import distributed, nn

from tests.support.accelerator import install, make_device_trainer, no_waits
from tests.support.classification import data, loader


@pytest.mark.in_child
def test_mixed_devices_fail():
    here, on_cpu = torch.ones(3, device=install()), torch.ones(3)
    for mix in (
        torch.add,
        torch.dot,
        lambda *both: torch.stack(both),
        lambda a, b: b.add_(a[0]),
        lambda a, b: b[a > 0],
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix(here, on_cpu)
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()
    assert (here * on_cpu.sum()).tolist() == [3, 3, 3]


@pytest.mark.in_child
def test_what_mps_lacks_fails():
    here = torch.ones(3, device=install("mps"))
    with pytest.raises(TypeError, match="float64"):
        here.double()
    with pytest.raises(TypeError, match="float64"):
        torch.ones(3, dtype=torch.float64).to(here.device)
    with pytest.raises(NotImplementedError, match="MPS"):
        torch.mode(here)
    assert here.cpu().double().sum() == 3


@pytest.mark.in_child
def test_each_kind_of_wait_fails():
    here = torch.ones(3, device=install())
    waits = [
        lambda: here.sum().item(),
        lambda: bool(here.all()),
        lambda: here.tolist(),
        lambda: here.cpu(),
        lambda: here[here > 0],
        lambda: here.nonzero(),
        lambda: here.unique(),
        lambda: here.long().bincount(),
        lambda: torch.tensor([1.0], device=here.device),
    ]
    for wait in waits:
        with no_waits(), pytest.raises(AssertionError, match="waits for the device"):
            wait()
    with no_waits():
        total = here.where(here > 0, 0).sum()
    assert total.item() == 3


@pytest.mark.in_child
def test_the_device_has_its_own_generator():
    device, before = install(), torch.get_rng_state()
    assert not torch.rand(4, device=device).equal(torch.rand(4, device=device))
    assert torch.get_rng_state().equal(before)


class Reading(L.LightningModule):
    """Reads its loss on the host in the second step of one stage."""

    def __init__(self, stage):
        super().__init__()
        self.net, self.stage = nn.Linear(4, 3), stage

    def training_step(self, batch, batch_idx):
        loss = self.net(batch[0]).sum()
        if batch_idx == 1 and self.trainer.state.stage == self.stage:
            loss.item()
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.in_child
def test_a_trainer_fails_on_a_wait_in_any_stage():
    install()

    def run(stage):
        trainer, model = make_device_trainer(max_epochs=1), Reading(stage)
        trainer.fit(model, loader(*data(32)), loader(*data(32)))
        trainer.test(model, loader(*data(32)), verbose=False)

    run(None)
    for stage in ("train", "validate", "test"):
        with pytest.raises(AssertionError, match="waits for the device"):
            run(stage)


@pytest.mark.two_ranks
def test_a_cpu_tensor_in_a_collective_fails():
    here = torch.ones(3, device=install())
    distributed.init_process_group("gloo", rank=make_device_trainer(ranks=2).local_rank, world_size=2)
    with pytest.raises(RuntimeError, match="device type cpu"):
        distributed.all_reduce(torch.ones(3))
    with pytest.raises(RuntimeError, match="pickles a tensor on the device"):
        distributed.all_gather_object([None, None], here)
    distributed.all_reduce(here)
    assert here.tolist() == [2, 2, 2]
