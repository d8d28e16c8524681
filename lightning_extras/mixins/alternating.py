"""`AlternatingMixin`: optimizers that take turns, each on a loss of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_extras._utils.ranks import has_peers
from lightning_extras.config.errors import shown, suggest
from lightning_extras.config.values import checked_list, flag
from lightning_extras.losses.terms import ExtraTerm, GivenTerm, read_extras, require_counts, warn_of_missing_gradient
from lightning_extras.losses.tracker import BatchLoss
from lightning_extras.mixins.base import ScoringMixin, compiler_disabled
from lightning_extras.mixins.optimizer import OptimizerMixin
from lightning_extras.optim.combined import AlternatingOptimizer, Phases
from lightning_extras.optim.inspection import needs_closure, parameters_of, scaler_of
from lightning_extras.optim.to_lightning import for_automatic_optimization
from lightning_extras.outputs.counting import count_samples
from lightning_extras.scoring.stage import StageMetrics, stage_in_step


class AlternatingMixin(OptimizerMixin, ScoringMixin):
    """`OptimizerMixin` for GANs and architecture search. Write `phase_loss`, and the Trainer does the rest.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> class Gan(lx.AlternatingMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.generator, self.critic = nn.Linear(2, 2), nn.Linear(2, 1)
        ...         self.set_optimizer({"critic": {"name": "adam", "params": "critic.*"}, "generator": "adam"})
        ...         self.set_phases(["critic", "generator"])
        ...
        ...     def phase_loss(self, phase, real):
        ...         fake = self.critic(self.generator(torch.randn_like(real))).mean()
        ...         return -fake if phase == "generator" else fake - self.critic(real).mean()
        >>> trainer = L.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Gan(), torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4))
    """

    _lx_normalize = "update"
    _lx_phases: Phases | None = None
    _lx_without_gradient: frozenset[tuple[str, str]] = frozenset()  # the phases and terms that it has warned of

    def set_phases(self, phases: Sequence[str], *, same_batch: bool = False) -> None:
        """Set the order of the turns, as labels of the optimizers.

        Args:
            phases: For example `["critic"] * 5 + ["generator"]`.
            same_batch: Run all the phases on each batch, not one phase a step.
        """
        order = checked_list(phases, "set_phases")
        if isinstance(phases, str) or not order or not all(isinstance(phase, str) for phase in order):
            raise ValueError(f"set_phases: {shown(phases)} is not a list of labels. Write ['critic', 'generator'].")
        self._lx_phases = Phases(tuple(order), flag(same_batch, "set_phases: same_batch"))
        if self._lx_optimizer_setups is not None:
            self._lx_checked_phases()

    def phase_loss(self, phase: str, batch: Any) -> GivenTerm | Mapping[str, GivenTerm] | None:
        """Return the loss that the optimizer labelled `phase` minimizes. Override this.

        It is a mean over the samples, or a pair `(mean, count)`. Named terms of either kind are added up, and each is
        logged as `train_<phase>_<name>`. With None, the batch adds nothing to the phase's update, and a turn that has
        no loss at all makes none.

        Args:
            phase: The label of the optimizer whose turn it is.
            batch: The batch, as `training_step` would get it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method phase_loss(self, phase, batch).")

    def configure_optimizers(self) -> Any:
        """Build the optimizers as one, which Lightning steps once a batch."""
        module = cast(LightningModule, self)
        phases, trainer = self._lx_checked_phases(), module.trainer
        if not module.automatic_optimization:
            raise ValueError("automatic_optimization is False, but AlternatingMixin does the steps. Remove that line.")
        drivers = self._lx_build_for_fit(phases)
        for label, driver in drivers.items():
            if needs_closure(driver.optimizer):
                raise ValueError(
                    f"optimizer.{label}: {type(driver.optimizer).__name__} can't take turns. Use another one."
                )
            if driver.monitor is not None and not driver.on_epoch:
                raise ValueError(f"optimizer.{label}.scheduler: plateau can't follow turns. Use `interval: epoch`.")
        optimizer = AlternatingOptimizer(drivers, phases, scaler_of(trainer))
        return for_automatic_optimization(optimizer, drivers.values(), trainer.check_val_every_n_epoch)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Callable[[], Any]
    ) -> None:
        """Run the updates of this step's phases."""
        trainer = cast(LightningModule, self).trainer
        alternating = cast(AlternatingOptimizer, trainer.optimizers[0])  # `optimizer` is Lightning's wrapper around it
        if batch_idx % trainer.accumulate_grad_batches == 0:
            alternating.reset_accumulation()
        for position in alternating.phases.positions(trainer.global_step):
            alternating.run_phase(position, optimizer.step, optimizer_closure, self._lx_on_any_rank)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the loss of the phase whose turn it is."""
        module = cast(LightningModule, self)
        trainer, optimizer = module.trainer, cast(AlternatingOptimizer, module.trainer.optimizers[0])
        if optimizer.stepping is not None:
            loss = self._lx_phase_loss(optimizer, optimizer.stepping, batch)
            idle = parameters_of(*optimizer.children) if loss is None else optimizer.idle_params(optimizer.stepping)
            loss = self._lx_empty_loss() if loss is None else loss
            if isinstance(trainer.model, DistributedDataParallel):
                # DDP waits for a gradient of every parameter. A sum over no elements gives one, and can't be NaN.
                loss = loss + sum(param.flatten()[:0].sum() for param in idle if param.requires_grad)
            return loss

        # This batch only accumulates. Lightning calls this method once, and runs the last phase's backward pass.
        if batch_idx % trainer.accumulate_grad_batches == 0:
            optimizer.reset_accumulation()
        positions = optimizer.phases.positions(trainer.global_step)
        for position in positions:
            optimizer.switch_gradients(position)
            loss = self._lx_phase_loss(optimizer, position, batch)
            loss = self._lx_empty_loss() if loss is None else loss
            if position != positions[-1]:
                with torch.autocast(module.device.type, enabled=False):
                    trainer.strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)
        return cast(Tensor, loss)

    def _lx_phase_loss(self, optimizer: AlternatingOptimizer, position: int, batch: Any) -> Tensor | None:
        phase = optimizer.phases.order[position]
        loss = self.phase_loss(phase, batch)
        total = self._lx_add_terms(phase, loss, batch)
        optimizer.note_batch(position, has_loss=total is not None)
        return total

    @compiler_disabled
    def _lx_add_terms(self, phase: str, given: Any, batch: Any) -> Tensor | None:
        """Log each term, and return their sum. A term called `loss` has no entry beside that."""
        if (isinstance(given, tuple) and len(given) == 2) or (isinstance(given, Tensor) and given.numel() == 1):
            given = {"loss": given}
        elif not isinstance(given, Mapping | None):
            got = f"shape {tuple(given.shape)}" if isinstance(given, Tensor) else shown(given)
            raise ValueError(
                f"phase_loss: the phase {shown(phase)} returned {got}. Return a tensor with one number, a pair "
                "`(value, count)`, a mapping of names to either, or None."
            )
        if not given:
            return None
        terms = read_extras(given, cast(LightningModule, self).device, f"phase_loss: {phase}")
        if (samples := count_samples(batch)) is None:
            require_counts(terms, f"phase_loss: {phase}")
            samples = 1
        total, stage = sum((term.value for term in terms[1:]), terms[0].value), stage_in_step(self)
        for name, value, lacks_gradient, count, _ in terms:
            if name != "loss":
                self._log_mean(f"{phase}_{name}", value, samples if count is None else count)
            if lacks_gradient and total.requires_grad and (phase, name) not in self._lx_without_gradient:
                self._lx_without_gradient |= {(phase, name)}
                warn_of_missing_gradient(name, f"phase_loss: {phase}")
        if stage is not None:
            self._lx_log_total(stage, f"{phase}_loss", terms, total, samples)
            if stage.updates is not None and total.requires_grad:
                # A bare term may be a result of `compute_loss`, which has its weight already.
                own = [term for term in terms if term.count is not None or not stage.updates.has_loss]
                own = [term._replace(name=f"{phase} {term.name}") for term in own]
                stage.updates.add(self, BatchLoss(total, [], own, samples), None)
        return total

    def _lx_log_total(
        self, stage: StageMetrics, name: str, terms: list[ExtraTerm], total: Tensor, samples: int
    ) -> None:
        """Add each term to the epoch's total as a mean over its own count."""
        stage.step_values[f"{name}_step"] = total.detach()
        means, bare = stage.trackers(self).means, [term.value for term in terms if term.count is None]
        means.add(name, sum(bare, total.new_zeros(())).detach() * samples, samples)
        for term in terms:
            if term.count is not None:
                means.add((name, term.key), term.value.detach() * term.count, term.count)

    @compiler_disabled
    def _lx_empty_loss(self) -> Tensor:
        """Return a zero in place of None, for which Lightning would stop all ranks, or drop the window's gradients."""
        if (stage := stage_in_step(self)) is not None and stage.updates is not None:
            stage.updates.forget_losses()
        return torch.zeros((), device=cast(LightningModule, self).device, requires_grad=True)

    def _lx_on_any_rank(self, is_true: bool) -> bool:
        """Return whether any rank says so. Only a rank that doesn't waits for the device."""
        module = cast(LightningModule, self)
        if module.trainer.world_size == 1 or not has_peers():
            return is_true
        votes = torch.full((1,), int(is_true), device=module.device)
        torch.distributed.all_reduce(votes)
        return is_true or bool(votes)

    def _lx_checked_phases(self) -> Phases:
        if self._lx_phases is None or self._lx_optimizer_setups is None:
            raise ValueError(
                f"{type(self).__name__} needs labelled optimizers and their order. "
                "Call self.set_optimizer({'critic': ..., 'generator': ...}) and self.set_phases([...]) in __init__."
            )
        labels = [label for label in self._lx_optimizer_setups if label]
        for phase in self._lx_phases.order:
            if phase not in labels:
                raise ValueError(f"set_phases: no optimizer has the label {shown(phase)}. {suggest(phase, labels)}")
        if unused := [label for label in labels if label not in self._lx_phases.order]:
            raise ValueError(f"set_phases: the optimizer {unused[0]!r} has no turn, so it would never train. Add it.")
        return self._lx_phases
