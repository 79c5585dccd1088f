"""Checkpoints that are whole or absent, that replace no file of the user's, and that run no code."""

import os
import pickle
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path
from lightning_vocal.outputs.run import DAMAGE, UNTRUSTED, RunFolder


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint beside its place and renames it, so that a kill never leaves half of one.

    Lightning's own writes to the system's temporary folder, and moving between file systems is a copy.

    Attributes:
        run: Its record gets each checkpoint that is saved in one of its folders.
        weights_only: Refuse to load objects that could run code. Only Lightning 2.6 has an argument for it.
    """

    run: RunFolder | None = None
    weights_only = True

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_url(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        run = self._run_of(path)
        path = run.free_path(Path(path)) if run else path
        with run.writing(path, step=checkpoint.get("global_step")) if run else atomic_path(path) as temporary:
            try:
                with temporary.open("wb") as file:
                    torch.save(checkpoint, file)
            except RuntimeError as error:  # on a full disk, closing the archive fails too
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def remove_checkpoint(self, path: Any) -> None:
        run = self._run_of(path)
        if run is None or Path(path).is_symlink() or run.owns(Path(path)):
            super().remove_checkpoint(path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            with fsspec.open(path, "rb", expand=False) if is_url(path) else Path(path).open("rb") as file:
                checkpoint = torch.load(file, "cpu", weights_only=self.weights_only)
        except FileNotFoundError:
            raise
        except pickle.UnpicklingError:
            raise UsageError(UNTRUSTED.format(path)) from None
        except DAMAGE as error:
            raise UsageError(f"{path} cannot be read as a checkpoint: {error}") from None
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise UsageError(
                f"{path} is not a Lightning checkpoint. For a vocoder's weights, use warm_start."
            )
        return checkpoint

    def _run_of(self, path: Any) -> RunFolder | None:
        if self.run is None or is_url(path):
            return None
        parents = Path(path).resolve().parents
        return self.run if any(home in parents for home in (self.run.folder, *self.run.homes)) else None


def is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)
