"""Keep the running losses and metrics of a stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import gather
from lightning_extras.config.errors import list_some
from lightning_extras.losses.epoch import share_of_sums
from lightning_extras.losses.tracker import BatchLoss, LossTracker
from lightning_extras.metrics.tracker import MetricTracker
from lightning_extras.outputs.sums import Means, merge_sums
from lightning_extras.scoring.names import LogNames
from lightning_extras.scoring.settings import ScoredModule, losses_of, metrics_of
from lightning_extras.scoring.unrounded import Unrounded
from lightning_extras.scoring.update_weights import UpdateWeights

STEP_LOSS = "loss_step"
_IN_STEP: ContextVar[StageMetrics | None] = ContextVar("stage_metrics", default=None)


class Trackers(NamedTuple):
    """The running sums of one module. `means` has the values of `_log_mean`."""

    losses: LossTracker
    means: Means
    metrics: MetricTracker


class StageMetrics:
    """Keeps the running losses and metrics of one stage and dataloader, for a `LightningModule` and its submodules.

    The mixins reach it through `stage_in_step`, which returns it only while `run_step` runs a step for it.
    """

    def __init__(self, root: Any, stage: str, dataloader_idx: int | None = None) -> None:
        self.root, self.stage, self.dataloader_idx = root, stage, dataloader_idx
        self.names = LogNames.of(root)
        self.unrounded: Unrounded | None = None  # this step's batch, if the Trainer's precision has rounded it
        self.step_values: dict[str, Tensor] = {}  # the latest batch's losses, by their names without the stage
        self.recent: StageMetrics | None = None  # in training, the metrics since the last logged step
        self.updates: UpdateWeights | None = None  # in training under automatic optimization
        self.part_losses: list[tuple[object, BatchLoss]] | None = None  # while a step has a part of a batch
        self._trackers: dict[str, Trackers] = {}  # by the module's path under `root`
        self._paths = {id(root): ""}
        self._restored: dict[str, Any] = {}  # saved states that no tracker has loaded yet

    def trackers(self, module: ScoredModule) -> Trackers:
        """Return the module's trackers, configured with the settings that it has now."""
        if id(module) not in self._paths:  # a module that is not under `root` shares root's path
            self._paths = {id(module): ""} | {id(item): path for path, item in self.root.named_modules()}
        path = self._paths[id(module)]
        trackers = self._trackers.get(path)
        if trackers is None:
            return self._create(path, module)
        losses, metrics = losses_of(module, self.stage), metrics_of(module, self.stage)
        if trackers.losses.settings is not losses or trackers.metrics.settings is not metrics:
            trackers.losses.configure(losses)
            trackers.metrics.configure(metrics, losses, losses_of(module, "train"))
        return trackers

    def _create(self, path: str, module: ScoredModule) -> Trackers:
        """Create a module's trackers. A saved state is loaded only now, after the hooks that may change settings."""
        losses, metrics = losses_of(module, self.stage), metrics_of(module, self.stage)
        means = Means(self._restored.pop(f"{path}:means", None))
        trackers = self._trackers[path] = Trackers(LossTracker(losses), means, MetricTracker(metrics, clone=True))
        trackers.metrics.configure(metrics, losses, losses_of(module, "train"))
        if state := self._restored.pop(f"{path}:losses", None):
            trackers.losses.load_state_dict(state)
        state = self._restored.pop(f"{path}:metrics", {})
        trackers.metrics.load_share(state.get("ranks", [state]), state.get("own", range(1)), self.root.device)
        return trackers

    def add_loss(self, module: object, loss: BatchLoss) -> None:
        """Offer a module's loss to the step's log and to the update's weights, or hold it if it is only a part's."""
        value = self.step_values[STEP_LOSS] = loss.total.detach()
        if self.part_losses is not None:
            self.part_losses.append((module, loss))
        elif self.updates is not None and loss.total.requires_grad:
            self.updates.add(module, loss, value)

    def compute(self, *, for_step: bool = False) -> dict[str, Tensor]:
        """Return the values over all ranks, or `for_step` only the metrics. Every rank must call it."""
        paths = [*self._trackers, *(key.rpartition(":")[0] for key in self._restored)]
        values: dict[str, Tensor] = {}
        for path in sorted({path for rank in gather(paths) for path in rank}):
            # Only another rank, or the run before a resume, may have had a batch for this module.
            module = None if path in self._trackers else dict(self.root.named_modules()).get(path)
            if isinstance(module, ScoredModule):
                self.trackers(module)
            losses, means, metrics = self._trackers.get(path) or self._create(path, ScoredModule())
            parts = [] if for_step else [losses.sums.compute(), means.compute()]
            for computed in (*parts, metrics.compute(for_step=for_step)):
                if twice := computed.keys() & values.keys():
                    name = self.names.key(self.stage, min(twice))
                    raise ValueError(f"Two values would be logged as {name!r}. Rename a metric or a term.")
                values |= computed
        return values

    def higher_is_better(self, name: str) -> bool | None:
        """Return the direction of a metric that `compute` has given, or None if it is unknown or no metric."""
        known = [trackers.metrics.higher_is_better for trackers in self._trackers.values()]
        return next((directions[name] for directions in known if name in directions), None)

    def has_targets(self) -> dict[str, bool]:
        """Return for the logged name of each loss and metric whether its output has had a target on this rank."""
        found: dict[str, bool] = {}
        for losses, _, metrics in self._trackers.values():
            found |= losses.has_targets() | metrics.has_targets()
        return {self.names.key(self.stage, name): has_target for name, has_target in found.items()}

    def reset(self) -> None:
        """Forget the sums, but keep what the metrics learned from their first batch."""
        self._restored = {}
        for losses, means, metrics in self._trackers.values():
            losses.sums.reset()
            means.pairs.clear()
            metrics.reset()

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all batches from now on."""
        trackers, restored = dict(self._trackers), dict(self._restored)
        marks = [
            mark for one in trackers.values() for mark in (one.losses.sums.mark(), one.means.mark(), one.metrics.mark())
        ]
        if self.recent is not None:
            marks.append(self.recent.mark())

        def undo() -> None:
            self._trackers, self._restored = dict(trackers), dict(restored)
            for mark in marks:
                mark()

        return undo

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums, under the keys `<module path>:<field of Trackers>`."""
        for key in [key for key, saved in self._restored.items() if "own" in saved and key.endswith(":metrics")]:
            if isinstance(module := dict(self.root.named_modules()).get(key.rpartition(":")[0]), ScoredModule):
                self.trackers(module)  # which merges the states of other ranks
            self._restored.pop(key, None)
        state = dict(self._restored)
        for path, trackers in self._trackers.items():
            state |= {f"{path}:{kind}": tracker.state_dict() for kind, tracker in trackers._asdict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the sums with saved ones. Each module's trackers load them when they are next needed."""
        self._trackers, self._restored = {}, dict(state)

    def load_share(self, states: Sequence[Mapping[str, Any]], own: range) -> None:
        """Take over the sums of the `own` ranks among all that have saved them."""
        shares: dict[str, Any] = {}
        for key in {key: None for state in states for key in state}:
            saved = [state.get(key, {}) for state in states]
            if key.endswith(":means"):
                shares[key] = merge_sums(saved[rank] for rank in own)
            elif key.endswith(":losses"):
                shares[key] = share_of_sums(saved, own)
            else:  # only the metrics themselves can merge theirs
                shares[key] = {"ranks": saved, "own": own}
        self.load_state_dict(shares)


def run_step(stage: StageMetrics | None, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call `step`, and let the mixins add to `stage` until it returns."""
    token = _IN_STEP.set(stage)
    try:
        return step(*arguments, **keywords)
    finally:
        _IN_STEP.reset(token)


def stage_in_step(module: Any) -> StageMetrics | None:
    """Return the stage whose step is running, if `module` is attached to that stage's Trainer."""
    stage = _IN_STEP.get()
    if stage is None or module is stage.root:
        return stage
    try:
        return stage if module.trainer is stage.root.trainer else None
    except (RuntimeError, AttributeError):  # it has no Trainer
        return None


class TargetCheck:
    """Remembers which losses and metrics have had a target, and warns once of each that has not."""

    def __init__(self) -> None:
        self._is_settled: dict[str, bool] = {}  # by name: whether it has had a target or a warning

    def note(self, has_targets: Mapping[str, bool]) -> None:
        """Take in what each rank has seen. Every rank must call it."""
        for rank in gather(dict(has_targets)):
            for name, has_target in rank.items():
                self._is_settled[name] = self._is_settled.get(name, False) or has_target

    def warn(self) -> None:
        missing = [name for name, is_settled in self._is_settled.items() if not is_settled]
        self._is_settled |= dict.fromkeys(missing, True)
        if missing:
            warn(
                f"{list_some(missing)}: never computed, since its output or target was None or missing in every batch. "
                "Check the targets, or set it only where it has some."
            )
