"""The adapter for Lightning's loops: the table of calls that the package intercepts, and the private state it uses."""

import contextlib
import copy
import enum
import functools
import operator
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torchmetrics import SumMetric

from lightning_extras._compat.packages import modules_named
from lightning_extras._compat.patching import has_name, intercept, is_instance_of, is_interceptor, require_names


class Point(enum.Enum):
    """The calls that the package intercepts, as paths from the Trainer. No public hook runs at any of these points."""

    # Loading and saving
    RESTORE = "_checkpoint_connector._restore_modules_and_callbacks"  # takes the path, which no hook can change
    READ = "_checkpoint_connector.resume_start"  # after it, `pending_checkpoint` holds what nothing has loaded yet
    LOAD_FILE = "strategy.load_checkpoint"
    LOAD_WEIGHTS = "strategy.load_model_state_dict"  # after the module's `on_load_checkpoint`
    LOAD_OPTIMIZERS = "strategy.load_optimizer_state_dict"
    OPTIMIZER_STATE = "strategy.optimizer_state"
    SETUP_OPTIMIZERS = "strategy.setup_optimizers"  # by `on_fit_start`, other callbacks may have changed them
    DUMP = "_checkpoint_connector.dump_checkpoint"  # no callback's hook runs for a checkpoint of only weights

    # Training. Each of these comes ahead of its hooks, and of the fetch of any batch.
    TRAIN = "fit_loop.run"  # after the load and the sanity check, up to the last `on_train_end`
    EPOCH_START = "fit_loop.on_advance_start"
    BATCH = "fit_loop.epoch_loop.advance"
    EPOCH_END = "fit_loop.on_advance_end"  # also of an epoch that a limit has cut short
    TRAIN_END = "fit_loop.on_run_end"
    VALIDATION = "fit_loop.epoch_loop.val_loop.run"
    VALIDATION_BATCH = "fit_loop.epoch_loop.val_loop._evaluation_step"
    VALIDATION_EPOCH_END = "fit_loop.epoch_loop.val_loop._on_evaluation_epoch_end"  # all hooks of that name
    VALIDATION_END = "fit_loop.epoch_loop.val_loop.on_run_end"

    # The steps themselves, after every `on_*_batch_start`
    TRAINING_STEP = "strategy.training_step"
    VALIDATION_STEP = "strategy.validation_step"
    TEST_STEP = "strategy.test_step"
    PREDICT_STEP = "strategy.predict_step"

    BACKWARD = "strategy.backward"  # all of it, under manual optimization too
    NO_SYNC = "strategy.block_backward_sync"  # around each batch that only accumulates
    CLIP = "strategy.precision_plugin._clip_gradients"  # with the module's own `configure_gradient_clipping`
    CONVERT_BATCH = "strategy.precision_plugin.convert_input"  # before any hook has seen the batch
    WRAP_IN_DDP = "strategy.configure_ddp"

    # The results of `validate` and `test`, as they are printed and returned
    PRINT_VALIDATE = "validate_loop._print_results"
    PRINT_TEST = "test_loop._print_results"
    VALIDATE_END = "validate_loop.on_run_end"
    TEST_END = "test_loop.on_run_end"

    # Loaders
    PREPARE_LOADER = "_data_connector._prepare_dataloader"  # takes the user's own, and adds a distributed sampler
    PROCESS_LOADER = "strategy.process_dataloader"
    SETUP_DATA = "fit_loop.setup_data"
    SETUP_VAL_DATA = "fit_loop.epoch_loop.val_loop.setup_data"
    LOAD_LOADER_STATES = "fit_loop._load_combined_loader_states"  # just before the loaders' first iteration

    # In a resumed epoch only
    RESET_EPOCH = "fit_loop.epoch_loop.reset"
    START_BATCHES = "fit_loop.epoch_loop.on_run_start"
    SHOULD_VALIDATE = "fit_loop.epoch_loop._should_check_val_fx"
    UPDATE_LOGGED = "fit_loop.epoch_loop._results.update_metrics"

    # Signals and errors
    SIGTERM = "_signal_connector._sigterm_notifier_fn"
    SIGTERM_BROADCAST = "fit_loop.epoch_loop._broadcast_sigterm_tensor"  # older releases have none
    EXCEPTION = "strategy.on_exception"  # after every callback's `on_exception`, in which Lightning's may still save


STEPS = (Point.TRAINING_STEP, Point.VALIDATION_STEP, Point.TEST_STEP)
EXACT_NAMES = (Point.LOAD_LOADER_STATES.value,)
SKIP_NAMES = (Point.CLIP.value, "fit_loop.epoch_loop._results.items")
EMA_NAMES = (Point.DUMP.value, Point.VALIDATION_EPOCH_END.value)
BATCHING_NAMES = (Point.SETUP_DATA.value, "fit_loop._combined_loader")
METRIC_NAMES = ("_computed", "_update_count")
# What `AutoResume` needs. The loops' classes are private, so their members are listed too.
TRAINER_NAMES = (
    *(
        point.value
        for point in Point
        if point.value.startswith(("_", "fit_loop"))
        and point not in (Point.LOAD_LOADER_STATES, Point.SIGTERM_BROADCAST, Point.VALIDATION_EPOCH_END)
    ),
    "_accelerator_connector.use_distributed_sampler",
    "_checkpoint_connector.__class__._hpc_resume_path",  # on the class, since reading it would list a folder
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._parse_ckpt_path",
    "_logger_connector._first_loop_iter",
    "fit_loop.__class__.done",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.__class__._should_reload_train_dl",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop.__class__._should_reload_val_dl",
    "strategy._lightning_optimizers",
    "strategy._optimizers",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.log",
    "fit_loop.epoch_loop.batch_progress.current.increment_by",
    "fit_loop.epoch_loop.batch_progress.total.ready",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader",
    "fit_loop.epoch_progress.total.processed",
    "fit_loop.on_iteration_done",
)


def around(trainer: Trainer, point: Point, call: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside this block, have Lightning run `call(original, ...)` at that point."""
    path, _, name = point.value.rpartition(".")
    return intercept(operator.attrgetter(path)(trainer) if path else trainer, name, call)


def is_intercepted(trainer: Trainer, point: Point) -> bool:
    """Return whether a block of `around` is open for that point."""
    return is_interceptor(operator.attrgetter(point.value)(trainer))


def before(trainer: Trainer, point: Point, call: Callable[[], None]) -> AbstractContextManager[None]:
    """Inside this block, have Lightning run `call()` just before that point."""

    def call_first(original: Callable[..., Any], *arguments: Any) -> Any:
        call()
        return original(*arguments)

    return around(trainer, point, call_first)


def check_names(trainer: Trainer, *, exact: bool) -> None:
    """Raise if this release of Lightning or torchmetrics lacks a name that is used below."""
    require_names("AutoResume", "lightning", trainer, TRAINER_NAMES)
    require_names("AutoResume", "torchmetrics", SumMetric(), METRIC_NAMES)
    if exact:
        require_names("AutoResume's exact=True", "lightning", trainer, EXACT_NAMES)


def check_validation_names(trainer: Trainer, feature: str) -> None:
    """Raise if this release of Lightning lacks a name that `validates_only_to_stop` uses."""
    require_names(feature, "lightning", trainer, ["fit_loop._data_fetcher", Point.SHOULD_VALIDATE.value])


@contextlib.contextmanager
def instead_of_sigterm_handler(trainer: Trainer, handle: Callable[[], None]) -> Iterator[None]:
    """Replace the part of Lightning's SIGTERM handler that ends the run. SLURM's part and the user's handler stay.

    Lightning's flag is then never set, so its broadcast, for which the ranks wait at every step, is skipped too.
    """
    with around(trainer, Point.SIGTERM, lambda *_: handle()), contextlib.ExitStack() as patches:
        if has_name(trainer, Point.SIGTERM_BROADCAST.value):
            patches.enter_context(around(trainer, Point.SIGTERM_BROADCAST, lambda _: None))
        yield


@contextlib.contextmanager
def not_done(trainer: Trainer) -> Iterator[None]:
    """Keep the loop from ending at a limit, as if an epoch were left to train."""
    loop, own_class = trainer.fit_loop, type(trainer.fit_loop)
    loop.__class__ = type(own_class.__name__, (own_class,), {"done": False})
    try:
        yield
    finally:
        loop.__class__ = own_class


def validating_first(trainer: Trainer, prepare: Callable[[], None], *, is_due: bool) -> AbstractContextManager[None]:
    """Have a resumed epoch call `prepare`, and go on with what follows its last batch: a validation, if one is due."""
    loop = trainer.fit_loop.epoch_loop
    answers = [True] if is_due else []  # one that was due by the clock would not be now

    def is_due_now(ask: Callable[..., bool], fetcher: Any) -> bool:
        return answers.pop() if answers else ask(fetcher)

    def start(on_run_start: Callable[..., None], fetcher: Any) -> None:
        on_run_start(fetcher)
        prepare()
        with around(trainer, Point.SHOULD_VALIDATE, is_due_now):
            loop.on_advance_end(fetcher)

    return around(trainer, Point.START_BATCHES, start)


def validates_only_to_stop(trainer: Trainer) -> bool:
    """Return whether the validation that begins now is not due, and runs because `trainer.should_stop` is set."""
    if not trainer.should_stop:
        return False
    loop: Any = trainer.fit_loop
    trainer.should_stop = False
    is_due = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
    trainer.should_stop = True
    return not is_due


@contextlib.contextmanager
def train_loaders_replaced(trainer: Trainer, replace: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    """Have the loop fetch from `replace(loaders)`, while `trainer.train_dataloader` stays what the user gave."""
    loop: Any = trainer.fit_loop
    originals: list[list[Any]] = []

    def before_first_iteration(load_states: Callable[[], None]) -> None:
        load_states()
        originals.append(loop._combined_loader.flattened)
        loop._combined_loader.flattened = replace(originals[-1])

    def set_up(setup_data: Callable[[], None]) -> None:
        setup_data()
        if originals:
            loop._data_fetcher.setup(copy.copy(loop._combined_loader))
            loop._combined_loader.flattened = originals.pop()

    loop._combined_loader = None  # a `LearningRateFinder` has built it already
    with around(trainer, Point.LOAD_LOADER_STATES, before_first_iteration), around(trainer, Point.SETUP_DATA, set_up):
        yield


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return what `trainer.save_checkpoint` would write. Every rank must call it."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def pending_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that is being restored, which is empty if there is none."""
    return trainer._checkpoint_connector._loaded_checkpoint


def set_pending_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Set the checkpoint from which the loops and optimizers will be restored."""
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint


def requeue_checkpoint(trainer: Trainer) -> str | None:
    """Return the newest file that Lightning has saved for a SLURM requeue."""
    return trainer._checkpoint_connector._hpc_resume_path


def batches_done(trainer: Trainer) -> int:
    """Return the batches of this epoch that have been trained on."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def batches_started(trainer: Trainer) -> int:
    """Return the batches of the whole run that have been fetched to be trained on."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def epoch_is_complete(trainer: Trainer) -> bool:
    """Return whether the latest epoch has reached its last batch."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def epochs_trained(trainer: Trainer) -> int:
    """Return the epochs whose last batch is done, and whose schedulers have so stepped, even if they have not ended."""
    epochs: Any = trainer.fit_loop.epoch_progress.total
    return trainer.current_epoch + int(epochs.started > epochs.processed and trainer.is_last_batch)


def set_batches_done(trainer: Trainer, count: int) -> None:
    """Move the loop to another batch of this epoch."""
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.increment_by(count - current.ready)


@contextlib.contextmanager
def epoch_continued(trainer: Trainer) -> Iterator[None]:
    """Keep Lightning from resetting the restored counters and sums of an epoch that is under way."""
    trainer._logger_connector._first_loop_iter = False
    with around(trainer, Point.RESET_EPOCH, lambda _: None):
        yield


def forget_restart(trainer: Trainer) -> None:
    """Clear the loops' restart flags, with which they would skip a plateau step, a validation or a shuffle."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop.on_iteration_done()


def start_fetching(trainer: Trainer) -> None:
    """Start a new iteration of the train loaders, counted from the current batch."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    iter(fetcher)
    fetcher.fetched += batches_done(trainer)


def first_batch_of_epoch(trainer: Trainer) -> int:
    """Return the `total_batch_idx` of this epoch's first batch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return int(progress.total.ready - progress.current.ready)


def train_loaders(trainer: Trainer) -> list[Any]:
    """Return the train loaders as a flat list, after building them if Lightning has not yet."""
    if trainer.fit_loop._combined_loader is None:
        trainer.fit_loop.setup_data()
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def built_loaders(trainer: Trainer, stage: str) -> list[Any]:
    """Return a fit's loaders for "train" or "val" as a flat list, which is empty until Lightning has built them."""
    combined = _loop_of(trainer, stage)._combined_loader
    return [] if combined is None else list(combined.flattened)


def forget_loaders(trainer: Trainer, stage: str) -> None:
    """Have Lightning build a stage's loaders anew."""
    _loop_of(trainer, stage)._combined_loader = None


def _loop_of(trainer: Trainer, stage: str) -> Any:
    return trainer.fit_loop if stage == "train" else trainer.fit_loop.epoch_loop.val_loop


def build_val_loaders(trainer: Trainer) -> None:
    """Have Lightning build the validation loaders, which it does at the start only if that epoch needs them."""
    if not built_loaders(trainer, "val"):
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.training = True


def is_reload_due(trainer: Trainer, stage: str) -> bool:
    """Return whether Lightning builds a stage's loaders again when it next sets them up."""
    return bool(getattr(_loop_of(trainer, stage), f"_should_reload_{stage}_dl"))


@contextlib.contextmanager
def in_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    """Have `trainer.current_epoch` give this epoch inside the block."""
    progress: Any = trainer.fit_loop.epoch_progress.current
    progress.completed, now = epoch, progress.completed
    try:
        yield
    finally:
        progress.completed = now


@contextlib.contextmanager
def without_optimizers(trainer: Trainer) -> Iterator[None]:
    """Have a strategy load a checkpoint as it does for a test: without the optimizers' states."""
    optimizers, stage = trainer.strategy._optimizers, trainer.state.fn
    trainer.strategy._optimizers, trainer.state.fn = [], TrainerFn.TESTING
    try:
        yield
    finally:
        trainer.strategy._optimizers, trainer.state.fn = optimizers, stage


def lightning_optimizers(trainer: Trainer) -> list[Any]:
    """Return the wrappers that `self.optimizers()` gives."""
    return list(trainer.strategy._lightning_optimizers)


def adds_distributed_sampler(trainer: Trainer) -> bool:
    """Return the Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def last_reload(trainer: Trainer) -> float:
    """Return the epoch in which the train loaders were last built."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_last_reload(trainer: Trainer, epoch: float) -> None:
    """Set the epoch from which `reload_dataloaders_every_n_epochs` counts."""
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def validation_log_steps(trainer: Trainer) -> dict[int, int]:
    """Return the live table of the steps at which each validation loader logs next."""
    return trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader


def let_ranks_exit(trainer: Trainer) -> None:
    """Keep Lightning's launcher from killing rank 0 because another rank has exited with 143 ahead of it."""
    launcher: Any = trainer.strategy.launcher
    if watched := getattr(launcher, "procs", None):
        launcher.procs = list(watched)
        watched.clear()  # the list that its watching thread holds


def wrap_requeue_handler(strategy: object, around: Callable[..., Any]) -> None:
    """Run Lightning's handler of SLURM's requeue signal as `around(handler, ...)`. Lightning removes it after a run."""
    environment: Any = getattr(strategy, "cluster_environment", None)
    if not is_instance_of(environment, "SLURMEnvironment"):
        return
    require_names("saving the running sums on SLURM", "lightning", environment, ["auto_requeue", "requeue_signal"])
    number = environment.requeue_signal if environment.auto_requeue else None
    is_main = threading.current_thread() is threading.main_thread()
    if number is not None and is_main and callable(handler := signal.getsignal(number)):
        signal.signal(number, functools.partial(around, handler))


class TrainerWatcher:
    """A mixin that extends `LightningModule.trainer`, so that `_lx_attach` is called with each Trainer.

    The setter runs before the checkpoint is read and, unlike a hook, is nothing that a user would override.
    """

    if not TYPE_CHECKING:

        @property
        def trainer(self):
            return super().trainer

        @trainer.setter
        def trainer(self, trainer):
            inherited = super(TrainerWatcher, type(self))
            require_names("the mixins", "lightning", inherited, ["trainer.fset"])
            inherited.trainer.fset(self, trainer)
            if isinstance(getattr(trainer, "callbacks", None), list):
                self._lx_attach(trainer)


@contextlib.contextmanager
def without_callbacks_and_logging(trainer: Any) -> Iterator[None]:
    """Take the callbacks off the Trainer and turn `self.log` off, so that a step can run again unnoticed."""
    callbacks, trainer.callbacks = trainer.callbacks, []
    try:
        with intercept(trainer.lightning_module, "log", lambda *_, **__: None):
            yield
    finally:
        trainer.callbacks = callbacks


@functools.cache
def offer_last_checkpoint(callback_class: type, find: Callable[[Any, Any], str | None]) -> None:
    """Have `ckpt_path="last"` outside of `fit` mean `find(callback, trainer)` for a Trainer with such a callback.

    Lightning resolves that name before any hook, so its class is patched. `find` may give None to leave the choice.
    """
    for module in modules_named("trainer.connectors.checkpoint_connector"):
        if has_name(module, "_CheckpointConnector._parse_ckpt_path"):  # otherwise `check_names` says so
            connector = module._CheckpointConnector
            connector._parse_ckpt_path = _with_last_checkpoint(connector._parse_ckpt_path, callback_class, find)


def _with_last_checkpoint(original: Callable[..., Any], callback_class: type, find: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def parse(self: Any, state_fn: TrainerFn, ckpt_path: Any, *arguments: Any, **options: Any) -> Any:
        for callback in self.trainer.callbacks if ckpt_path == "last" and state_fn != TrainerFn.FITTING else ():
            if isinstance(callback, callback_class):
                ckpt_path = find(callback, self.trainer) or ckpt_path
        return original(self, state_fn, ckpt_path, *arguments, **options)

    return parse
