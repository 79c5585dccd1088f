"""The discriminator in a training checkpoint, ours or openvpi's, for a warm start or a resumed run."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vocal.checkpoints import uncompiled
from lightning_vocal.errors import UsageError, require_readable
from lightning_vocal.vocoder.discriminators import SingingDiscriminator
from lightning_vocal.vocoder.formats.description import require_same_arguments
from lightning_vocal.vocoder.formats.openvpi import with_old_names
from lightning_vocal.vocoder.formats.storage import StrPath, deserialize, find_weights, load_checked

DISCRIMINATOR_KEY = "lightning_vocal.discriminator"  # in a checkpoint
FORMAT_VERSION = 1
_UNRECORDED = {"scales": 0, "normalize_input": False}  # what is known of a checkpoint without that key
_FAMILIES = ("periods", "resolutions", "scales")
_OPENVPI_LAYER = re.compile(r"(mpd|msd)\.discriminators\.(\d+)\.(?:convs\.(\d+)|conv_post)\.(\w+)")


def describe_discriminator(discriminator: nn.Module) -> dict[str, Any]:
    """What a checkpoint stores under `DISCRIMINATOR_KEY`. A user's own network has no arguments there."""
    arguments = discriminator.arguments if isinstance(discriminator, SingingDiscriminator) else {}
    return {"format_version": FORMAT_VERSION, "arguments": arguments}


def require_same_discriminator(description: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> None:
    """Refuse to resume a discriminator that would read its weights differently, even if their shapes fit."""
    stored = _arguments(checkpoint, "the checkpoint")
    require_same_arguments(description["arguments"], "the discriminator", stored, "the checkpoint")


def load_discriminator(path: StrPath, given: nn.Module | None, rebuild: bool) -> nn.Module | None:
    """`given` with a file's weights, or None if the file holds a generator alone.

    With `rebuild`, or with none given, a `SingingDiscriminator` is built as the file describes it. What the
    file leaves unsaid is then taken from `given`, or is the default.
    """
    file, prefix = find_weights(path), "discriminator."
    contents = deserialize(file)
    state = {uncompiled(key): value for key, value in contents.get("state_dict", {}).items()}
    weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if weights.keys() <= {"unused"}:  # all that a run without a discriminator stores
        return None
    if DISCRIMINATOR_KEY not in contents and any(map(_OPENVPI_LAYER.match, weights)):
        weights = _from_openvpi(with_old_names(weights))
        arguments = _openvpi_arguments(weights)
    else:
        arguments = _arguments(contents, file)
    if given is None or (rebuild and type(given) is SingingDiscriminator):
        given = SingingDiscriminator(**getattr(given, "arguments", {}) | arguments)
    elif type(given) is SingingDiscriminator:
        _load_shared(given, weights, arguments, file)
        return given
    load_checked(given, weights, file)
    return given


def _load_shared(network: SingingDiscriminator, weights: dict, arguments: dict, file: Path) -> None:
    """Copy the weights. A kind of sub-discriminator that one side lacks is left out, with a warning."""
    ours = [family for family in _FAMILIES if getattr(network, family)]
    theirs = [family for family in _FAMILIES if _count(weights, family)]
    if not (shared := [family for family in ours if family in theirs]):
        raise UsageError(f"The discriminator has {ours}, but the one in {file} has {theirs}.")
    compared = {name: network.arguments[name] for name in (*shared, "normalize_input")}
    require_same_arguments(compared, "the discriminator", arguments, file)
    parts = nn.ModuleDict({family: getattr(network, family) for family in shared})
    load_checked(parts, {key: weights[key] for key in weights if key.partition(".")[0] in shared}, file)
    if ours != theirs:
        warnings.warn(
            f"The discriminator has {ours} and the one in {file} has {theirs}, so only {shared} "
            "were loaded. Give no discriminator to get the file's own.",
            stacklevel=1,
        )


def _arguments(checkpoint: Mapping[str, Any], where: str | Path) -> dict[str, Any]:
    if (description := checkpoint.get(DISCRIMINATOR_KEY)) is None:
        return dict(_UNRECORDED)
    require_readable(f"The discriminator in {where}", description["format_version"], FORMAT_VERSION)
    return dict(description["arguments"])


def _from_openvpi(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their `mpd` and `msd` as our `periods` and `scales`. Any other entry keeps its name, and is refused."""
    ours: dict[str, Tensor] = {}
    for key, value in weights.items():
        if not (match := _OPENVPI_LAYER.fullmatch(key)):
            ours[key] = value
            continue
        family, index, layer, name = match.groups()
        part = f"layers.{layer}" if layer else "score"
        prefix = f"{'periods' if family == 'mpd' else 'scales'}.{index}.{part}"
        ours[f"{prefix}.{name}"] = value.squeeze(3) if value.ndim == 4 else value  # theirs are 2-D, one wide
    # Their first scale has spectral norm. Its present weight becomes a length and a direction.
    for prefix in [key.removesuffix("orig") for key in ours if key.endswith(".weight_orig")]:
        weight, left, right = (ours.pop(prefix + name) for name in ("orig", "u", "v"))
        weight = weight / (left @ weight.flatten(1) @ right)
        ours[f"{prefix}v"] = weight
        ours[f"{prefix}g"] = torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)
    return ours


def _openvpi_arguments(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The arguments that their weights imply. They do not record the periods, so our default stands."""
    arguments = {"resolutions": [], "scales": _count(weights, "scales"), "normalize_input": False}
    for family in ("period", "scale"):
        biases = (weights.get(f"{family}s.0.layers.{index}.bias") for index in range(len(weights)))
        if widths := [len(bias) for bias in biases if bias is not None]:
            arguments[f"{family}_channels"] = widths
    return arguments


def _count(weights: Mapping[str, Tensor], family: str) -> int:
    return len({key.split(".")[1] for key in weights if key.startswith(f"{family}.")})
