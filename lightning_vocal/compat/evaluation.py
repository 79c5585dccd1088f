"""Lightning's evaluation loops, their loaders and their logged results."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

_HOOK = "lightning_vocal"  # Lightning files a value under its hook's name, and refuses a key twice there


def log_agreed(trainer: Any, key: str, value: Tensor) -> None:
    """Log a value that all ranks already agree on, with no collective and no change of type.

    `self.log` would either advise `sync_dist=True` or, given it, run a collective whenever the value is
    first read, which hangs a hook that reads `callback_metrics` on rank 0 alone.
    """
    trainer._results.log(_HOOK, key, value, batch_size=1, add_dataloader_idx=False, sync_dist=True)


def logged_by_others(trainer: Any) -> set[str]:
    """The keys that the module or its callbacks have logged in the running loop."""
    return {result.meta.name for result in trainer._results.values() if result.meta.fx != _HOOK}


def has_curves(trainer: Any) -> bool:
    """Whether the module or its callbacks have sent anything to the loggers through `self.log`."""
    results = *trainer.fit_loop.epoch_loop._results.values(), *trainer._results.values()
    return any(result.meta.logger and result.meta.fx != _HOOK for result in results)


def count_items_in_floats(trainer: Any) -> None:
    """Keep `self.log(sync_dist=True)` right for ranks with unequal counts, whose mean it rounds down."""
    for result in trainer._results.values():
        if hasattr(result, "cumulated_batch_size"):
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)


def is_sequential(trainer: Trainer) -> bool:
    """Whether the running loop takes its loaders one after another."""
    return trainer._evaluation_loop._is_sequential


def splits_loaders(trainer: Trainer) -> bool:
    """The Trainer's `use_distributed_sampler`."""
    return trainer._accelerator_connector.use_distributed_sampler


def eval_loaders(trainer: Trainer) -> list[tuple[Any, float]]:
    """The running loop's loaders, each with the most batches that a rank will take from it."""
    loop = trainer._evaluation_loop
    assert loop._combined_loader is not None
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
