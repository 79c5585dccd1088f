"""Counting updates and calling their hooks, which Lightning leaves undone for a raw optimizer."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer import call
from torch import Tensor
from torch.optim import Optimizer


def count_update(trainer: Trainer) -> None:
    """Add one to `global_step`, which stepping a raw optimizer does not."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(1)


def logger_step(trainer: Trainer) -> int:
    """The step at which the loggers get scalars, which is not always `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logger_step(trainer: Trainer, step: int) -> None:
    """Guarantee that the loggers' step counts updates; under manual optimization Lightning counts batches."""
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
    """Step it without PyTorch's warning that its optimizer has not stepped, which may be meant."""
    scheduler.optimizer._opt_called = True
    scheduler.step()


def set_last_batch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def uncount_batch(trainer: Trainer) -> None:
    """Forget a batch that was fetched and will not be run."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.total.ready -= 1
    progress.current.ready -= 1


def scale_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors:
        torch._foreach_lerp_(tensors, ends, weight)
