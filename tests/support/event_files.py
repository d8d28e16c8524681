"""A run as TensorBoard's own reader sees it."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as PluginAccumulator
from tensorboard.util.tensor_util import make_ndarray


def histograms(folder):
    """Return {tag: {step: histogram}}."""
    reader = EventAccumulator(str(folder), {"histograms": 0}).Reload()
    return {
        tag: {event.step: event.histogram_value for event in reader.Histograms(tag)}
        for tag in reader.Tags()["histograms"]
    }


def scalars(folder):
    """Return {tag: {step: value}}."""
    reader = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in reader.Scalars(tag)} for tag in reader.Tags()["scalars"]}


def drawn_bars(folder, tag):
    """Return the (left, right, count) rows that TensorBoard's page gets."""
    return make_ndarray(PluginAccumulator(str(folder)).Reload().Tensors(tag)[-1].tensor_proto).astype(np.float64)


def assert_statistics(histogram, tensor):
    values = tensor.detach().to_dense().double().cpu().numpy().ravel()
    values = values[np.isfinite(values)]
    assert (histogram.num, histogram.min, histogram.max) == (values.size, values.min(), values.max())
    assert histogram.sum == pytest.approx(values.sum(), rel=0, abs=1e-6 * abs(values).sum())
    assert histogram.sum_squares == pytest.approx((values**2).sum(), rel=1e-5, abs=0)
    assert sum(histogram.bucket) == values.size
    assert min(histogram.bucket) >= 0
