"""Which checkpoint a run stands at."""

import warnings
from pathlib import Path

import torch


def current_checkpoint(folder: Path) -> Path | None:
    """The checkpoint that `fit --resume` would go on from, or None if `folder` is no run's or has none."""
    ranked = []
    for path in (folder if folder.name == "checkpoints" else folder / "checkpoints").glob("*.ckpt"):
        try:
            checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        except Exception:  # a damaged pickle can raise anything
            warnings.warn(f"Passing over {path}, which cannot be read as a checkpoint.", stacklevel=1)
        else:
            if "optimizer_states" in checkpoint:
                ranked.append((checkpoint["global_step"], path.stat().st_mtime_ns, path))
    return max(ranked)[-1] if ranked else None
