"""The `config.json` that openvpi's tools keep beside a vocoder's weights."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.generators.nsf_hifigan import NSFHiFiGAN

# From their names to ours.
_MEL_KEYS = {
    "sampling_rate": "sample_rate",
    "num_mels": "n_mels",
    "hop_size": "hop_length",
    "n_fft": "n_fft",
    "win_size": "win_length",
    "fmin": "f_min",
    "fmax": "f_max",
}
_NETWORK_KEYS = {
    "upsample_initial_channel": "channels",
    "upsample_rates": "upsample_rates",
    "upsample_kernel_sizes": "upsample_kernels",
    "resblock_kernel_sizes": "block_kernels",
    "resblock_dilation_sizes": "block_dilations",
}
_DILATIONS = {1: 3, 2: 2}  # by block type: they read this many of each list, whatever its length
# Release 0.1.0 wrote just these keys, in this order, which neither openvpi nor a later release does.
_FIRST_RELEASE = [*_MEL_KEYS, *_NETWORK_KEYS, "resblock", "mini_nsf", "pc_aug", "noise_sigma"]


def read_config(path: Path) -> tuple[MelSpec, dict[str, Any]]:
    """The mel specification and `NSFHiFiGAN`'s other arguments. Keys about training are ignored."""
    try:
        config = json.loads(path.read_bytes())
        if missing := [key for key in (*_MEL_KEYS, *_NETWORK_KEYS, "resblock") if key not in config]:
            raise UsageError(f"it lacks {', '.join(missing)}")
        config["fmax"] = config["fmax"] or config["sampling_rate"] / 2  # null is librosa's "all of it"
        mel_spec = MelSpec(**{ours: _numbers(config[key], key) for key, ours in _MEL_KEYS.items()})
        if mel_spec.win_length < mel_spec.n_fft and list(config) != _FIRST_RELEASE:  # which padded "same"
            mel_spec = replace(mel_spec, padding="window")
        arguments = {ours: _numbers(config[key], key) for key, ours in _NETWORK_KEYS.items()}
        block_type = int(config["resblock"])
        return mel_spec, arguments | {
            "block_type": block_type,
            "block_dilations": [row[: _DILATIONS.get(block_type)] for row in arguments["block_dilations"]],
            # Releases before 2025 have none of these three.
            "source": "mini" if _flag(config, "mini_nsf") else "standard",
            "pitch_controllable": _flag(config, "pc_aug"),
            "hidden_noise": _numbers(config.get("noise_sigma") or 0, "noise_sigma"),
        }
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not the config of an NSF-HiFiGAN: {error}") from None


def make_config(generator: Generator) -> dict[str, Any]:
    """The config for `generator`, or a refusal if openvpi's tools would run it wrongly."""
    if not isinstance(generator, NSFHiFiGAN):
        raise UsageError(f"openvpi's format holds only an NSFHiFiGAN, not a {type(generator).__name__}.")
    require_their_mel(generator.mel_spec, "openvpi's format")
    arguments = generator.arguments
    count = _DILATIONS[arguments["block_type"]]
    if any(len(row) != count for row in arguments["block_dilations"]):
        raise UsageError(f"openvpi's format needs {count} dilations in each list of block_dilations.")
    return {
        **{key: arguments[ours] for key, ours in _NETWORK_KEYS.items()},
        "resblock": str(arguments["block_type"]),
        "mini_nsf": arguments["source"] == "mini",
        "pc_aug": arguments["pitch_controllable"],
        "noise_sigma": arguments["hidden_noise"],
        **{key: getattr(generator.mel_spec, ours) for key, ours in _MEL_KEYS.items()},
    }


def require_their_mel(spec: MelSpec, reader: str, stated: Sequence[str] = ()) -> None:
    """Refuse a mel that DiffSinger would not make. `stated` are further fields that `reader` can be told."""
    free = {field: getattr(spec, field) for field in (*_MEL_KEYS.values(), *stated)}
    theirs = MelSpec(**free, padding="window")
    for field, value in asdict(theirs).items():
        if (ours := getattr(spec, field)) != value and (field != "padding" or spec.margins != theirs.margins):
            raise UsageError(f"{reader} needs the mel's {field} to be {value!r}, not {ours!r}.")


def with_old_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of PyTorch's newer `weight_norm`, which some forks store, to the old names."""
    new = "parametrizations.weight.original"
    return {
        key.replace(f"{new}0", "weight_g").replace(f"{new}1", "weight_v"): weights[key] for key in weights
    }


def _numbers(value: Any, key: str) -> Any:
    """A number or nested lists of them, with 512.0 as 512."""
    if isinstance(value, list):
        return [_numbers(item, key) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise UsageError(f"{key} must be a finite number, not {value!r}")
    return int(value) if float(value).is_integer() else value


def _flag(config: dict[str, Any], key: str) -> bool:
    if config.get(key) not in (True, False, None):
        raise UsageError(f"{key} must be true or false, not {config[key]!r}")
    return bool(config.get(key))
