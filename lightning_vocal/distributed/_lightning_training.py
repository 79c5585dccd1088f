"""Lightning's private attributes that training needs."""

from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook, _sync_module_states
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer import call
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
