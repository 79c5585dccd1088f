"""Acting on a scheduler's signals between two batches, on all ranks at once."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_vocal import compat


class SaveOnSignal(Callback):
    """Saves after the batch in which any rank got SIGTERM or SLURM's requeue signal, then stops or requeues.

    Lightning does that inside the signal's handler, which tears the step and joins the wrong collective.
    SIGTERM's checkpoint goes to `folder`, or else beside the Trainer's others, if it saves any.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._patches = folder, compat.Patches()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._received, self._requeued = set[str](), False
        self._patches.apply("put off SIGTERM", trainer, partial(self._receive, "stop"))
        self._patches.apply("put off a requeue", trainer, partial(self._receive, "requeue"))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        asked = [name in self._received for name in ("requeue", "stop")]
        if trainer.world_size > 1:
            counts = torch.tensor(asked, dtype=torch.int32, device=pl_module.device)
            asked = trainer.strategy.reduce(counts, reduce_op="sum").tolist()
        requeue, stop = asked
        if requeue and not self._requeued:  # the signal may reach another rank a batch later
            self._requeued = True
            compat.save_and_requeue(trainer)
        if stop:
            if folder := self._folder or getattr(trainer.checkpoint_callback, "dirpath", None):
                trainer.save_checkpoint(path := f"{folder}/interrupted.ckpt")
                if trainer.is_global_zero:
                    print(f"Terminated at step {trainer.global_step}, saved in {path}.", file=sys.stderr)
            raise SIGTERMException

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._patches.undo()
        compat.drop_callback(trainer, self)

    on_exception = teardown

    def _receive(self, request: str) -> None:
        self._received.add(request)
