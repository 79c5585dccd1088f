"""SIGTERM, which a scheduler sends before it takes a machine away: save a checkpoint, and exit with 143."""

import signal
import sys
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

TERMINATED = 128 + signal.SIGTERM
_BATCHES_A_POLL = 10  # on several ranks, where asking is a collective


class SaveOnSigterm(Callback):
    """Saves and exits after the current batch. Lightning's handler would run a collective in mid-step."""

    def __init__(self, home: Path | None) -> None:
        self.home, self.received, self.batches = home, False, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._receive)  # the Trainer puts the original back when it ends

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.batches += 1
        if trainer.world_size > 1 and self.batches % _BATCHES_A_POLL:
            return
        if trainer.strategy.reduce_boolean_decision(self.received, all=False):
            path = Path(self.home or trainer.default_root_dir, "interrupted.ckpt")
            trainer.save_checkpoint(path)
            if trainer.is_global_zero:
                print(f"Terminated at step {trainer.global_step}, which is saved in {path}.", file=sys.stderr)
            # Lightning kills the process that the user started as soon as one of its children fails.
            raise SystemExit(0 if trainer.local_rank else TERMINATED)

    def _receive(self, *_: Any) -> None:
        self.received = True
