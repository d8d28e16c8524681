"""Compute a batch's losses inside the graph of `torch.compile`.

This code reads only the settings, and notes nothing, so that no later batch finds a changed state and compiles again.
The tracker then adds the results to its sums outside of the graph, and computes there whatever is missing here.
"""

from typing import Any, NamedTuple

from lightning_extras.losses.base import Loss, LossResult
from lightning_extras.losses.settings import LossSettings
from lightning_extras.outputs.structure import OutputBatch, OutputStructure, flatten, is_spec


class CompiledLosses(NamedTuple):
    """The result, or None, of each term of these `settings`, in the order of `LossSettings.match`."""

    settings: LossSettings
    results: list[LossResult | None]


def evaluate_in_graph(
    settings: LossSettings, outputs: Any, targets: Any, weight: Any, mask: Any
) -> CompiledLosses | None:
    """Return the results of the package's own losses, or None where the tracker must look at the batch first."""
    if settings.is_empty:
        return None
    try:
        structure = OutputStructure(flatten(outputs), settings.output_names)
        losses: list[Loss | None] = structure.per_output(settings.built, "loss", is_spec)
        if any(term.whole for loss in losses if loss is not None for _, _, term in loss.terms()):
            return None
        used = [index for index, loss in enumerate(losses) if loss is not None]
        batch = structure.split_batch(outputs, targets, weight, mask, used)
        results: list[LossResult | None] = []
        for index, loss in enumerate(losses):
            if loss is not None:
                results += [_evaluate(term, batch.get(index)) for _, _, term in loss.terms()]
    except ValueError:  # the tracker raises it with its place, or knows more, such as the class axis of earlier batches
        return None
    return CompiledLosses(settings, results)


def _evaluate(term: Loss, batch: OutputBatch | None) -> LossResult | None:
    if batch is None or not term.can_compile or any(item.device != batch.outputs.device for item in term.buffers()):
        return None
    return term.evaluate(*batch)
