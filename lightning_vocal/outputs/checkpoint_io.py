"""Checkpoints that are whole or absent, that replace no file of the user's, and that run no code."""

import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path
from lightning_vocal.outputs.record import delete, is_sharded, main_file, save_tensors
from lightning_vocal.outputs.run import DAMAGE, UNTRUSTED, RunFolder
from lightning_vocal.outputs.sharded import SHARDS_KEY, atomic_index, read_shards


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint beside its place and renames it, so that a kill never leaves half of one.

    Lightning's own writes to the system's temporary folder, and moving between file systems is a copy.

    Attributes:
        run: Its record gets each checkpoint that is saved in one of its folders.
        weights_only: Refuse to load objects that could run code. Only Lightning 2.6 has an argument for it.
        empty_shard: Makes an empty sharded tensor. With it, no rank is to hold a whole checkpoint.
    """

    run: RunFolder | None = None
    weights_only = True
    empty_shard: Callable[..., torch.Tensor] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_url(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        self.write(checkpoint, Path(path))

    def write(self, checkpoint: dict[str, Any], path: Path, shards: Path | None = None) -> None:
        """Write a whole checkpoint, or the index of `shards`."""
        run = self._run_of(path)
        path = run.free_path(path) if run else path
        with atomic_index(path, shards) if shards else atomic_path(path) as temporary:
            save_tensors(checkpoint, temporary)
            if run:
                run.add(path, temporary, step=checkpoint.get("global_step"))
            if is_sharded(path) and not shards:
                delete(path)

    def remove_checkpoint(self, path: Any) -> None:
        run = self._run_of(path)
        if run is None or Path(path).is_symlink() or run.owns(Path(path)):
            super().remove_checkpoint(path)

    def load_checkpoint(self, path: Any, *_: Any, weights_only: bool | None = None, **__: Any) -> Any:
        weights_only = self.weights_only if weights_only is None else weights_only
        try:
            if is_url(path):
                with fsspec.open(path, "rb", expand=False) as file:
                    checkpoint = torch.load(file, "cpu", weights_only=weights_only)
            else:
                mapped = bool(self.empty_shard) and zipfile.is_zipfile(path)
                checkpoint = torch.load(main_file(Path(path)), "cpu", weights_only=weights_only, mmap=mapped)
            if isinstance(checkpoint, dict) and SHARDS_KEY in checkpoint:
                checkpoint = read_shards(Path(path), checkpoint, self.empty_shard or torch.empty)
        except (FileNotFoundError, UsageError):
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
