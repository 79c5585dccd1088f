"""Every use of Lightning's private attributes: first training's, then validation's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook, _sync_module_states
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def put_callback_first(trainer: Any, callback: Callback) -> None:
    """Add a callback unless its class is there. The list is replaced, as a hook may be going through it."""
    if not any(isinstance(each, type(callback)) for each in trainer.callbacks):
        trainer.callbacks = [callback, *trainer.callbacks]


def drop_callback(trainer: Any, callback: Callback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def count_update(trainer: Trainer) -> None:
    """Add one to `global_step`, which stepping a raw optimizer does not."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(1)


def set_logger_step(trainer: Trainer, step: int) -> None:
    """Choose the step that loggers are given; under manual optimization Lightning counts batches."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def call_before_optimizer_step(trainer: Trainer, optimizer: Optimizer) -> None:
    call._call_callback_hooks(trainer, "on_before_optimizer_step", optimizer)
    call._call_lightning_module_hook(trainer, "on_before_optimizer_step", optimizer)


def saves_by_the_clock(callback: object) -> bool:
    """Whether this is a ModelCheckpoint with a `train_time_interval`."""
    return getattr(callback, "_train_time_interval", None) is not None


def set_last_batch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def uncount_batch(trainer: Trainer) -> None:
    """Forget a batch that was fetched and will not be run."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.total.ready -= 1
    progress.current.ready -= 1


def write_loop_position(checkpoint: dict[str, Any], epoch: int, batch: int, batches: int, last: bool) -> None:
    """Make a checkpoint say: inside `epoch`, `batch` of its batches and `batches` in all are complete.

    Lightning resumes differently from each hook that can save, and from some it drops or repeats work.
    """

    def counts(begun: int, finished: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": finished, "completed": finished}

    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"].update(total=counts(epoch + 1, epoch), current=counts(epoch + 1, epoch))
    loop["epoch_loop.batch_progress"].update(
        total=counts(batches, batches), current=counts(batch, batch), is_last_batch=last
    )
    loop["epoch_loop.val_loop.batch_progress"].update(total=counts(0, 0), current=counts(0, 0))


def validate_if_due(trainer: Trainer) -> None:
    """Run the validation that follows the batch just completed, if one does."""
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    if fetcher is not None and loop._should_check_val_fx(fetcher):
        trainer.validating = True
        loop.val_loop.run()
        trainer.training = True


def leave_resumed_epoch(trainer: Trainer) -> None:
    """Close the epoch that was resumed, so that the next starts as it does in an unbroken run."""
    loop = trainer.fit_loop
    loop.epoch_progress.increment_processed()
    loop.epoch_progress.increment_completed()
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def restart_train_loaders(trainer: Trainer) -> None:
    """Iterate afresh, in the current epoch; on resuming, Lightning tells samplers the epoch too late."""
    for loader in train_loaders(trainer):
        _set_sampler_epoch(loader, trainer.current_epoch)
    if trainer.fit_loop._data_fetcher is not None:
        iter(trainer.fit_loop._data_fetcher)


def ddp_options(strategy: DDPStrategy) -> dict[str, Any]:
    """The arguments that the strategy will give DistributedDataParallel; edits take effect."""
    return strategy._ddp_kwargs


def wrap_in_ddp(strategy: DDPStrategy, module: nn.Module) -> DistributedDataParallel:
    """Wrap one of several networks, with the strategy's options and communication hook."""
    if strategy._ddp_comm_state is not None:  # PowerSGD's, for one, is keyed by the index of the bucket
        raise ValueError("One ddp_comm_state cannot serve two networks. Use Lightning's DDPStrategy for it.")
    wrapper = strategy._setup_model(module)
    _register_ddp_comm_hook(wrapper, None, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper)
    return wrapper


def copy_state_from_rank_zero(module: nn.Module) -> None:
    _sync_module_states(module)


def convert_batch_norms(strategy: Strategy, module: nn.Module) -> None:
    """Honour `Trainer(sync_batchnorm=True)`."""
    if layer_sync := getattr(strategy, "_layer_sync", None):
        layer_sync.apply(module)


def materialize(strategy: Strategy, module: nn.Module) -> None:
    """Allocate and initialize what was built on the meta device."""
    _materialize_distributed_module(module, strategy.root_device)


def set_data_parallel_size(strategy: Any, size: int) -> None:
    strategy._data_parallel_size = size


class EarlyCallback(Callback):
    """A callback that meets the module before the Trainer checks which steps it has."""

    def _on_attach(self, module: LightningModule) -> None:
        """Called before `setup`, and before every other hook."""

    def __setattr__(self, name: str, value: Any) -> None:
        # No hook runs that early, but the Trainer does lend each callback the module's `log`.
        super().__setattr__(name, value)
        if name == "log" and isinstance(module := getattr(value, "__self__", None), LightningModule):
            self._on_attach(module)


@contextmanager
def overriding(instance: object, name: str, replacement: Any) -> Iterator[None]:
    """Shadow one instance's method for the length of the block."""
    setattr(instance, name, replacement)
    try:
        yield
    finally:
        vars(instance).pop(name, None)


def validating_together(trainer: Any) -> AbstractContextManager[None]:
    """With a `val_check_interval` that is a time, Lightning lets each rank go by its own clock, and hang."""
    loop = trainer.fit_loop.epoch_loop
    arranged = "_should_check_val_fx" in vars(loop)  # the callback and the strategy may both ask
    if arranged or trainer._val_check_time_interval is None or trainer.world_size == 1:
        return nullcontext()
    is_due = loop._should_check_val_fx

    def on_any_rank(fetcher: Any) -> bool:
        return trainer.strategy.reduce_boolean_decision(is_due(fetcher), all=False)

    return overriding(loop, "_should_check_val_fx", on_any_rank)


def preparing_eval_loaders(trainer: Trainer, prepare: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Offer `prepare` each validation and test loader, as the user made it. None leaves it to Lightning.

    `Strategy.process_dataloader` comes too late: by then the sampler is padded or the loader refused.
    """
    original = trainer._data_connector._prepare_dataloader

    def replacement(dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        prepared = prepare(dataloader) if mode.evaluating else None
        return original(dataloader, shuffle, mode) if prepared is None else prepared

    return overriding(trainer._data_connector, "_prepare_dataloader", replacement)


@contextmanager
def opening_eval_loaders_in(
    trainer: Trainer, context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Put in `context` the start of the loaders' iterators, which precedes `on_validation_start`."""

    def within(reset: Callable[[], None]) -> Callable[[], None]:
        def replacement() -> None:
            with context():
                reset()

        return replacement

    with ExitStack() as stack:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            stack.enter_context(overriding(loop, "reset", within(loop.reset)))
        yield


def splits_loaders(trainer: Trainer) -> bool:
    """The Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def eval_loaders(trainer: Trainer) -> list[tuple[Any, float]]:
    """The running loop's loaders, each with the most batches that a rank will take from it."""
    loop = trainer._evaluation_loop
    assert loop._combined_loader is not None
    if not loop._is_sequential:
        raise ValueError(
            'SVSValidation takes one loader at a time: give the CombinedLoader mode="sequential".'
        )
    return list(zip(loop._combined_loader.flattened, loop.max_batches, strict=True))


def batch_to_device(trainer: Trainer, batch: Any, loader_index: int) -> Any:
    """Do to `batch` all that the loop does before a step, the user's transfer hooks included."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def log_reduced(trainer: Trainer, name: str, value: float) -> None:
    """Log, in float64, a value that all ranks already agree on.

    `self.log` would either advise `sync_dist=True` or, given it, run a collective whenever the value is
    first read, which hangs a hook that reads `callback_metrics` on rank 0 alone.
    """
    results, hook = trainer._results, trainer.lightning_module._current_fx_name
    assert results is not None and hook is not None
    tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
    results.log(hook, name, tensor, batch_size=1, add_dataloader_idx=False, sync_dist=True)


def logger_step(trainer: Trainer) -> int:
    """The step at which the loggers get scalars, which is not always `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
