"""Placing Lightning's loops so that a resumed run neither drops nor repeats a batch or a validation."""

from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Trainer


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
        validate_now(trainer)


def validate_now(trainer: Trainer) -> None:
    """Run the fit's validation loop, from a hook between two batches."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def resume_from(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """From `setup`, have `fit` resume from a checkpoint made in memory, unless it was given a `ckpt_path`."""
    loop = trainer.fit_loop.state_dict()
    steps = dict.fromkeys(("ready", "completed"), checkpoint["global_step"])
    loop["epoch_loop.manual_optimization.optim_step_progress"].update(total=steps, current=steps)
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint | {"loops": {"fit_loop": loop}}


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
