"""What a GANModule adds to a checkpoint, and reading the generator out of one.

`checkpoint["gan"]` holds `format_version`; `generator_prefix`, the start of the generator's keys in
`state_dict`; `step`; and `ema`, the generator's averaged parameters by their own names, if there are any.
Unless only weights were saved, it also holds `progress` (see gan/resume.py) and `ranks`, for each rank its
`random` generators' and resumable `loaders`' states; and `optimizers` (see gan/optimization.py).
"""

import os
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_vocal.errors import require_readable

GAN_KEY = "gan"
FORMAT_VERSION = 1
_ESPNET_PREFIX = "model."


def read_entry(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Our entry of a checkpoint; empty if something else wrote the checkpoint."""
    entry = checkpoint.get(GAN_KEY, {})
    if entry:
        require_readable("The checkpoint's GAN state", entry["format_version"], FORMAT_VERSION)
    return entry


def generator_state(checkpoint: Mapping[str, Any], ema: bool = True) -> dict[str, Tensor]:
    """The generator's own `state_dict` from a checkpoint: with `ema`, its average, if the run kept one."""
    entry = read_entry(checkpoint)
    prefix = entry.get("generator_prefix", "generator.")
    weights = {uncompiled(key): value for key, value in checkpoint["state_dict"].items()}
    state = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    return state | entry.get("ema", {}) if ema else state


def is_espnet(checkpoint: Mapping[str, Any]) -> bool:
    """Whether an ESPnetGANModule wrote the checkpoint."""
    return read_entry(checkpoint).get("generator_prefix", "").startswith(_ESPNET_PREFIX)


def espnet_state(checkpoint: Mapping[str, Any], ema: bool = True) -> dict[str, Tensor]:
    """The whole model of an ESPnetGANModule's checkpoint, under the keys that ESPnet loads."""
    prefix = read_entry(checkpoint)["generator_prefix"]
    weights = {uncompiled(key): value for key, value in checkpoint["state_dict"].items()}
    weights |= {prefix + key: value for key, value in generator_state(checkpoint, ema).items()}
    return {k.removeprefix(_ESPNET_PREFIX): v for k, v in weights.items() if k.startswith(_ESPNET_PREFIX)}


def uncompiled(name: str) -> str:
    """A parameter's name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class _Ignored:
    """Stands in for every class and function that a checkpoint names, so that none is imported or called."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_ignoring_objects(path: str | os.PathLike[str]) -> Any:
    """The tensors and plain values in someone else's checkpoint. Any other object becomes an empty one."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(type("Ignored", (_Ignored,), {}), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)
