"""A GANModule's validation: running the loss hooks, and logging their means when no SVSValidation does."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_vocal.compat import ValidationLog, callbacks_of
from lightning_vocal.distributed import LossTally, Ranks, count_items, loss_values
from lightning_vocal.gan.losses import map_tensors
from lightning_vocal.gan.progress import ModuleCallback

T = TypeVar("T")

TOTALS = ("generator/total", "discriminator/total")


def without_gradients_if_possible(run: Callable[[Any], T], batch: Any) -> T:
    """A loss that is itself made of gradients, such as R1, gets a second try with them on."""
    try:
        with torch.no_grad():
            return run(batch)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    with torch.inference_mode(False), torch.enable_grad():
        return run(map_tensors(batch, lambda tensor: tensor.detach().clone()))  # none made in inference mode


class ValidationLosses(ModuleCallback):
    """Takes the batches as Lightning shares them out, so on many ranks a few items may count twice."""

    def __init__(self) -> None:
        self._tallies: dict[int, LossTally] = defaultdict(LossTally)  # by loader
        self._wanted = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self in callbacks_of(trainer):
            ValidationLog.of(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tallies.clear()
        taken = any(getattr(callback, "reduces_losses", False) for callback in callbacks_of(trainer))
        self._wanted = not taken and not trainer.sanity_checking

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # A subclass may have a step of its own, which returns anything.
        if self._wanted and isinstance(outputs, Mapping) and f"loss/{TOTALS[0]}" in outputs:
            self._tallies[dataloader_idx].add(outputs, count_items(batch), f"batch {batch_idx}")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._wanted:
            parts = Ranks.of(trainer).share(self._tallies)
            loaders = range(1 + max((index for part in parts for index in part), default=-1))
            by_loader = [[part[index] for part in parts] for index in loaders]
            pooled = loss_values([tally for tallies in by_loader for tally in tallies], {}, TOTALS)
            ValidationLog.of(trainer).record(pooled, [loss_values(each, {}, TOTALS) for each in by_loader])

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
