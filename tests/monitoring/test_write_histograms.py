import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import lightning_extras as lx
from lightning_extras.monitoring import summaries
from tests.support.distributions import TENSORS, check_statistics_and_quantiles, with_outlier, written
from tests.support.event_files import assert_statistics, drawn_bars, histograms
from tests.support.upstream import renamed


@pytest.mark.parametrize("max_samples", [65536, None])
@pytest.mark.parametrize("name", TENSORS)
def test_statistics_are_exact_and_quantiles_true(name, max_samples):
    check_statistics_and_quantiles(TENSORS[name](), max_samples)


def test_without_sampling_the_bars_count_every_value():
    tensor = torch.randn(300_000)
    histogram = written(tensor, max_samples=None)
    expected, _ = np.histogram(tensor.double().numpy(), [histogram.min, *histogram.bucket_limit])
    assert histogram.bucket == pytest.approx(expected.tolist(), abs=1)  # a value on an edge may round across it


def test_an_outlier_that_the_sample_misses_stretches_no_bar():
    written(with_outlier(torch.randn(1_000_000)), max_samples=1000)
    left, _, counts = drawn_bars("run", "Holder/value")[-1]
    assert left < 5
    assert counts == 1


@pytest.mark.parametrize("seed", range(40))
def test_small_tensors_with_ties_keep_their_mass_in_place(seed):
    rng = random.Random(seed)
    pool = [rng.choice([0, 1, 1 + 2**-23, -1, 1e-9, rng.gauss(0, 1)]) for _ in range(rng.randint(1, 5))]
    tensor = torch.tensor([float(rng.choice(pool)) for _ in range(rng.choice([1, 2, 3, 50]))])
    assert_statistics(written(tensor), tensor)
    left, right, counts = drawn_bars("run", "Holder/value").T
    assert (right > left).all() or tensor.min() == tensor.max()
    spread = max(float(tensor.max() - tensor.min()), 1e-5)
    assert ((left + right) / 2) @ counts / len(tensor) == pytest.approx(
        tensor.double().mean().item(), abs=0.02 * spread
    )


@pytest.mark.parametrize("finite", [0, 1, 100_000])
def test_nan_and_infinity_are_left_out_with_a_warning(finite):
    tensor = torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat(70_000)
    tensor[7 : 7 + finite] = torch.randn(finite)
    with pytest.warns(UserWarning, match="left out of the histogram of Holder/value"):
        histogram = written(tensor)
    if finite:
        assert_statistics(histogram, tensor)
    else:
        assert histogram is None


def test_an_empty_tensor_is_passed_over():
    assert written(torch.empty(0, 3)) is None


def test_tags_choices_and_a_closed_writer():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    model(torch.ones(2)).sum().backward()
    state = torch.get_rng_state()
    (writer := SummaryWriter("run")).close()
    lx.write_histograms(writer, torch.compile(model, backend="eager"), 0, params="*.weight")
    lx.write_histograms(writer, model, 1, weights=False)
    writer.close()
    assert torch.equal(state, torch.get_rng_state())
    assert {tag: list(steps) for tag, steps in histograms("run").items()} == {
        "Sequential/0/weight": [0],
        "Sequential/0/weight/grad": [0, 1],
        "Sequential/0/bias/grad": [1],
        "Sequential/1/weight": [0],
    }


@pytest.mark.parametrize("max_samples", [65536, None])
def test_a_reduction_reads_no_value_back_from_the_device(max_samples):
    """The meta device has no values, so anything that would wait for a GPU raises there."""
    counted = summaries._count_bins(torch.empty(5000, 1000, device="meta"), max_samples, finite_only=False)
    row = summaries._quantiles(*(part[None] for part in counted))[0]
    assert (row.device.type, row.numel() < 400) == ("meta", True)


@pytest.mark.parametrize("max_samples", [65536, None])
@pytest.mark.slow
def test_no_allocation_grows_with_the_tensor(max_samples):
    tensor = torch.randn(64, 64, 32, 32).to(memory_format=torch.channels_last)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        summaries.summarize([tensor], max_samples)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 2**21 <= tensor.nbytes / 8


def test_the_faster_checksum_writes_the_same_bytes():
    with SummaryWriter("run") as writer:
        lx.write_histograms(writer, nn.Linear(30, 30), 0)
        assert "write" in vars(writer.file_writer.event_writer._async_writer._writer)
        writer.add_scalar("later", 1.0, 1)
    (path,) = Path("run").iterdir()
    again = RecordWriter(io.BytesIO())
    records = list(RawEventFileLoader(str(path)).Load())
    for record in records:
        again.write(record)
    assert (len(records), again._writer.getvalue()) == (3, path.read_bytes())


def test_without_the_writers_private_names_the_histograms_are_written_all_the_same():
    with SummaryWriter("run") as writer, renamed(writer, "file_writer.event_writer._async_writer"):
        lx.write_histograms(writer, nn.Linear(3, 3), 0)
    assert sorted(histograms("run")) == ["Linear/bias", "Linear/weight"]
