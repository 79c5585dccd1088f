"""Lightning's training loop: counting updates, calling their hooks, and placing the loop to resume."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.compile import to_uncompiled
from torch import Tensor
from torch.optim import Optimizer


def undo_compile(module: LightningModule) -> bool:
    """Whether the Trainer was given `torch.compile(module)`. Its compiled steps are put back."""
    if compiled := module._compiler_ctx is not None:
        to_uncompiled(module)
    return compiled


def count_update(trainer: Trainer) -> None:
    """Add one to `global_step`, which stepping a raw optimizer does not."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def logger_step(trainer: Trainer) -> int:
    """The step at which the loggers get scalars, which is not always `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logger_step(trainer: Trainer, step: int) -> None:
    """Set the loggers' step. Under manual optimization, Lightning counts batches there and not updates."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def call_before_optimizer_step(trainer: Trainer, optimizer: Optimizer) -> None:
    call._call_callback_hooks(trainer, "on_before_optimizer_step", optimizer)
    call._call_lightning_module_hook(trainer, "on_before_optimizer_step", optimizer)


def has_optimizer_hook(trainer: Any) -> bool:
    """Whether the module or a callback defines `on_before_optimizer_step`."""
    owners = trainer.lightning_module, *trainer.callbacks
    empty = LightningModule.on_before_optimizer_step, Callback.on_before_optimizer_step
    return any(getattr(each.on_before_optimizer_step, "__func__", None) not in empty for each in owners)


def step_scheduler(scheduler: Any) -> None:
    """Step a scheduler without PyTorch's warning that its optimizer has not stepped, which may be meant."""
    scheduler.optimizer._opt_called = True
    scheduler.step()


def was_stopped(trainer: Trainer) -> bool:
    """Whether `max_steps` or `should_stop` is what ended the epoch."""
    return trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step


def missed_validation(trainer: Trainer) -> bool:
    """Whether the epoch's loader has run out before the batch that its validation was to follow."""
    loop = trainer.fit_loop.epoch_loop
    fell_short = 0 < loop.batch_progress.current.completed < (trainer.val_check_batch or 0) < math.inf
    is_due = trainer.check_val_every_n_epoch and loop._should_check_val_epoch()
    return bool(fell_short and is_due and not was_stopped(trainer))


def scale_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors:
        torch._foreach_lerp_(tensors, ends, weight)


def save_by_the_clock(trainer: Any) -> None:
    """Run each `ModelCheckpoint(train_time_interval=...)`, which does nothing under manual optimization.

    It is shown a module that optimizes automatically, and then goes by rank 0's clock on all ranks.
    """
    if not hasattr(trainer, "_val_check_time_interval"):  # before Lightning 2.6, it runs by itself
        return
    automatic: Any = SimpleNamespace(automatic_optimization=True)
    for saver in trainer.callbacks:
        if isinstance(saver, ModelCheckpoint) and saver._train_time_interval is not None:
            ModelCheckpoint.on_train_batch_end(
                saver, trainer, automatic, None, None, trainer.fit_loop.batch_idx
            )


def save_and_requeue(trainer: Any) -> None:
    """Run Lightning's own handler of SLURM's signal, which saves `hpc_ckpt_N.ckpt` and calls `scontrol`."""
    connector, environment = trainer._signal_connector, trainer._accelerator_connector.cluster_environment
    type(connector)._slurm_sigusr_handler_fn(connector, environment.requeue_signal, None)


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
    missed = trainer.is_last_batch and missed_validation(trainer)
    if missed or (fetcher is not None and loop._should_check_val_fx(fetcher)):
        validate_now(trainer)


def validate_now(trainer: Trainer) -> None:
    """Run the fit's validation loop, from a hook between two batches."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def loops_at_step(step: int) -> dict[str, Any]:
    """A checkpoint's `loops` after `step` updates, for `write_loop_position` to complete."""
    steps = {"ready": step, "completed": step}
    fit_loop = {
        "epoch_loop.manual_optimization.optim_step_progress": {"total": steps, "current": steps},
        "epoch_progress": {},
        "epoch_loop.batch_progress": {},
        "epoch_loop.val_loop.batch_progress": {"is_last_batch": False},
    }
    return {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}


def resume_from(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """From `setup`, have `fit` resume from a checkpoint made in memory, unless it was given a `ckpt_path`."""
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint


def leave_resumed_epoch(trainer: Trainer) -> None:
    """Close the epoch that was resumed, so that the next starts as it does in an unbroken run."""
    loop = trainer.fit_loop
    loop.epoch_progress.increment_processed()
    loop.epoch_progress.increment_completed()
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each._restarting = False
        if hasattr(each, "on_iteration_done"):  # from Lightning 2.5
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
