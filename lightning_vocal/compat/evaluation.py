"""Lightning's evaluation loops and their loaders.

Three of the loops' methods are patched here. Each patch names the guarantee that no public hook can give.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader

from lightning_vocal.errors import UsageError


@contextmanager
def overriding(instance: object, name: str, replacement: Any) -> Iterator[None]:
    """Shadow one instance's method for the length of the block."""
    setattr(instance, name, replacement)
    try:
        yield
    finally:
        vars(instance).pop(name, None)


def validating_together(trainer: Any) -> AbstractContextManager[None]:
    """Guarantee that all ranks validate after the same batch.

    With a `val_check_interval` that is a time, Lightning lets each rank go by its own clock, and they hang.
    It reads the clock after the last hook of a batch, so no hook can settle the answer for it.
    """
    loop = trainer.fit_loop.epoch_loop
    arranged = "_should_check_val_fx" in vars(loop)  # the callback and the strategy may both ask
    if arranged or trainer._val_check_time_interval is None or trainer.world_size == 1:
        return nullcontext()
    is_due = loop._should_check_val_fx

    def on_any_rank(fetcher: Any) -> bool:
        return trainer.strategy.reduce_boolean_decision(is_due(fetcher), all=False)

    return overriding(loop, "_should_check_val_fx", on_any_rank)


def preparing_eval_loaders(trainer: Trainer, prepare: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Guarantee that each item is validated once, in the same batch, on any number of ranks.

    `prepare` gets each validation and test loader as the user made it; None leaves it to Lightning. The
    public `Strategy.process_dataloader` comes too late: by then the sampler is padded or the loader refused.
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
    """Guarantee that validation leaves training's random numbers alone.

    Starting a loader's iterator draws a seed, and that precedes every callback hook of the run. So the start
    is put in `context`.
    """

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
        raise UsageError(
            'SVSValidation takes one loader at a time: give the CombinedLoader mode="sequential".'
        )
    return list(zip(loop._combined_loader.flattened, loop.max_batches, strict=True))


def batch_to_device(trainer: Trainer, batch: Any, loader_index: int) -> Any:
    """Do to `batch` all that the loop does before a step, the user's transfer hooks included."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def loader_with(loader: DataLoader, **attributes: Any) -> DataLoader:
    """A copy of `loader`, of any subclass, with attributes that it refuses to have set."""
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed
