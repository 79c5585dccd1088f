"""How far a run has come, and the base of the callbacks that a GANModule brings along."""

from dataclasses import dataclass, field

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_vocal import compat


@dataclass
class Progress:
    """Where the last update left the run. The module and its callbacks share one, and checkpoints hold it."""

    epoch: int = 0
    batch: int = 0  # batches complete in this epoch
    batches: int = 0  # and in all
    epoch_done: bool = False
    validated_at: int = 0  # the batches fetched before the last validation
    finite_at: dict[str, int] = field(default_factory=dict)  # by network, the last epoch with a finite turn
    skipped_steps: dict[str, int] = field(default_factory=dict)

    def set_to(self, other: "Progress") -> None:
        vars(self).update(vars(other))

    def record_update(self, trainer: Trainer) -> None:
        loop = trainer.fit_loop
        self.epoch, self.epoch_done = trainer.current_epoch, False
        self.batch, self.batches = loop.batch_idx + 1, loop.total_batch_idx + 1


class ModuleCallback(Callback):
    """Work that is kept out of the module's hooks, so that a subclass can override those without `super()`.

    Lightning calls these callbacks after the user's and before ModelCheckpoint.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not any(value is self for value in vars(pl_module).values()):
            compat.drop_callback(trainer, self)  # the Trainer has gone on to another module
        elif stage == "fit":
            self.setup_fit(trainer)

    def setup_fit(self, trainer: Trainer) -> None:
        """Called at the start of each `fit`, before a checkpoint is loaded."""
