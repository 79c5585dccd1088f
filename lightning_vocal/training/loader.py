"""The training loader, which resumes at any batch."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_vocal.errors import require_readable
from lightning_vocal.training.crops import Crops

FORMAT_VERSION = 1


def require_known_format(state: dict[str, int]) -> None:
    require_readable("The checkpoint's data state", state["format_version"], FORMAT_VERSION)


def start_worker(worker_id: int) -> None:
    """Let only the training process end a worker with SIGTERM.

    Schedulers send it to all of a job's processes, and a worker's death would stop training before it saves.
    """
    if not hasattr(signal, "sigwaitinfo"):  # macOS and Windows
        return
    parent = multiprocessing.parent_process()

    def wait() -> None:
        while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()


class CropLoader:
    """Batches of consecutive crops, shared out among the ranks. Its only state is a count of batches.

    It is not a DataLoader, so that Lightning does not replace its sampler.
    """

    def __init__(
        self, crops: Crops, batch_size: int, batches: int | None, trainer: Trainer | None, **options: Any
    ) -> None:
        ranks = (trainer and trainer.distributed_sampler_kwargs) or {"rank": 0, "num_replicas": 1}
        self._batch_size, self._trainer = batch_size, trainer
        self._offset, self._stride = batch_size * ranks["rank"], batch_size * ranks["num_replicas"]
        self._length = batches or math.ceil(crops.slots / self._stride)
        self._done = 0
        self._positions: list[range] = []  # refilled for each epoch, so that the workers can stay
        self._loader = DataLoader(
            crops,
            batch_sampler=self._positions,  # type: ignore[arg-type]
            generator=torch.Generator(),  # or starting an epoch would draw from the model's random numbers
            persistent_workers=options["num_workers"] > 0,
            **options,
        )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        self._done, left = self._progress()
        starts = (self._offset + batch * self._stride for batch in range(self._done, self._done + left))
        self._positions[:] = [range(start, start + self._batch_size) for start in starts]
        for batch in self._loader:
            self._done += 1
            yield batch

    def _progress(self) -> tuple[int, int]:
        """How many batches have been trained on in all, and how many are left in this epoch.

        The Trainer's counts come first. It does not restore a loader from every kind of checkpoint, and at
        an epoch's end only it knows whether it will close that epoch or open the next. They are settled by
        the time that it asks for a batch, which is when the body of `__iter__` starts.
        """
        if self._trainer is None or not self._trainer.training:
            return self._done, self._length - self._done % self._length
        counts = self._trainer.fit_loop.epoch_loop.batch_progress
        repeats = self._trainer.overfit_batches  # type: ignore[attr-defined]
        done = counts.current.completed if repeats else counts.total.completed
        return done, int(min(self._length, self._trainer.num_training_batches)) - counts.current.completed

    def state_dict(self) -> dict[str, int]:
        return {"format_version": FORMAT_VERSION, "batches": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        require_known_format(state)
        self._done = state["batches"]
