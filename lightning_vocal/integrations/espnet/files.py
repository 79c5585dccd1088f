"""Reading ESPnet's checkpoints, without running any code from them."""

import datetime
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vocal.checkpoints import espnet_state, is_espnet
from lightning_vocal.errors import UsageError
from lightning_vocal.gan import foreign_checkpoint


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of `checkpoint.pth`. Weights alone, or our own checkpoint, give only `model`."""
    try:
        with torch.serialization.safe_globals(_reporter_types()):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        if "optimizers" not in saved:
            saved = {"model": espnet_state(saved) if is_espnet(saved) else saved}
        if not all(isinstance(value, Tensor) for value in saved["model"].values()):
            raise TypeError("The weights are not all tensors.")
    except (OSError, UsageError):
        raise
    except Exception as error:  # the unpickler raises whatever a foreign file's bytes lead it to
        raise UsageError(f"{path} is not an ESPnet checkpoint that loads without running code.") from error
    return saved


def load_weights(model: nn.Module, generator: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Load the whole model or, from a file with no discriminator, at least the whole generator."""
    prefix = next(f"{name}." for name, module in model.named_modules() if module is generator)
    if state.keys() == generator.state_dict().keys():
        state = {prefix + key: value for key, value in state.items()}
    expected = model.state_dict()
    if not any(key.startswith(prefix.removesuffix("generator.") + "discriminator.") for key in state):
        expected = {key: value for key, value in expected.items() if key in state or key.startswith(prefix)}
    theirs, ours = ({(key, value.shape) for key, value in each.items()} for each in (state, expected))
    if different := sorted({key for key, _ in theirs ^ ours}):
        raise UsageError(
            f"{source} is for another model: {len(different)} weights differ, first {different[0]}."
        )
    model.load_state_dict(state, strict=False)


def as_lightning_checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What `fit` would have saved at the end of the same epoch, but for the weights."""
    epochs = saved["reporter"]["epoch"]
    step = int(saved["reporter"]["stats"][epochs]["train"]["total_count"])
    checkpoint = foreign_checkpoint(step, epochs - 1, step // epochs, step, True)  # its first epoch is 1
    checkpoint["optimizer_states"] = saved["optimizers"]
    checkpoint["lr_schedulers"] = [state for state in saved["schedulers"] if state is not None]
    return checkpoint | ({"MixedPrecision": saved["scaler"]} if saved.get("scaler") else {})


def _reporter_types() -> list[Any]:
    """The plain values, besides tensors, in the reporter's part of `checkpoint.pth`."""
    scalar = np.float64().__reduce__()[0]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]  # NumPy 1 and 2
    return [datetime.timedelta, np.dtype, *scalars, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8"))]
