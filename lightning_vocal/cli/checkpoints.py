"""Checkpoints that are whole or absent, and that run no code when they are opened."""

import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path

_DAMAGE = (
    RuntimeError,
    EOFError,
    IndexError,
    KeyError,
    OSError,
)  # what torch.load raises, by where it is cut
_UNTRUSTED = (
    "{} is damaged, or holds objects that could run code when loaded. "
    "If you trust it, add `--weights_only false`."
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own stages a checkpoint in the system's temporary folder and then moves it.

    Between file systems that is a copy, and a kill during it leaves half a file in place of a whole one.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_url(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(
        self,
        path: Any,
        map_location: Callable | None = lambda storage, _: storage,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        try:
            checkpoint = super().load_checkpoint(path, map_location, weights_only is not False)
        except FileNotFoundError:
            raise
        except pickle.UnpicklingError:
            raise UsageError(_UNTRUSTED.format(path)) from None
        except _DAMAGE as error:
            raise UsageError(f"{path} cannot be read as a checkpoint: {error}") from None
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise UsageError(
                f"{path} is not a Lightning checkpoint. For a vocoder's weights, use warm_start."
            )
        return checkpoint


def is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def latest_checkpoint(paths: Sequence[Path], *, weights_only: bool) -> Path:
    """The checkpoint with the most steps that training can go on from."""
    ranked = []
    for path in paths:
        try:
            checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
        except pickle.UnpicklingError:  # passing over it would silently lose its steps
            raise UsageError(_UNTRUSTED.format(path)) from None
        except _DAMAGE:
            rank_zero_warn(f"Passing over {path}, which cannot be read as a checkpoint.")
        else:
            if "optimizer_states" in checkpoint:
                ranked.append((checkpoint["global_step"], path.stat().st_mtime_ns, path))
    if not ranked:
        raise UsageError(
            f"No checkpoint in {paths[0].parent} is whole and has optimizers. Name one with --ckpt_path."
        )
    return max(ranked)[-1]
