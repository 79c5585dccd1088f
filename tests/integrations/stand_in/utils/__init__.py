from pathlib import Path

import torch


def last_checkpoint(folder):
    return max(Path(folder).glob("*.ckpt"), key=lambda path: int(path.stem.split("_")[-1]), default=None)


def load_ckpt(model, folder, ckpt_steps=None, device="cpu"):
    path = Path(folder, f"model_ckpt_steps_{ckpt_steps}.ckpt") if ckpt_steps else last_checkpoint(folder)
    weights = torch.load(path, device)["state_dict"]
    model.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
