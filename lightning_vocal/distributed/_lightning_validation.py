"""The private parts of Lightning that validation needs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage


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
