"""Counting updates and calling their hooks, which Lightning leaves undone for a raw optimizer."""

import torch
from lightning.pytorch import Trainer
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


def set_last_batch(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def uncount_batch(trainer: Trainer) -> None:
    """Forget a batch that was fetched and will not be run."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.total.ready -= 1
    progress.current.ready -= 1


def scale_each(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors:
        torch._foreach_lerp_(tensors, ends, weight)
