"""A generator on disk: in a training checkpoint, in our export, or in openvpi's."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.checkpoints import generator_state, uncompiled
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path
from lightning_vocal.runs import current_checkpoint
from lightning_vocal.vocoder.formats import openvpi
from lightning_vocal.vocoder.formats.description import (
    DESCRIPTION_KEY,
    Description,
    build,
    describe,
    make_description,
    require_same_generator,
    require_same_mel,
    stored_mel,
)
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.generators.nsf_hifigan import NSFHiFiGAN

StrPath = str | os.PathLike[str]


def load_vocoder(
    path: StrPath, *, mel_spec: MelSpec | None = None, architectures: Sequence[type[Generator]] = ()
) -> Generator:
    """Open a vocoder's generator, on the CPU and in eval mode. No code in the file is run.

    Args:
        path: A `SingingVocoder` checkpoint (its moving average, if it kept one), a safetensors export,
            or an openvpi folder or the weights in it.
        mel_spec: The mel that you will feed it. If given, a vocoder that expects another is refused.
        architectures: Your own subclasses of `Generator`, one of which the file may hold.
    """
    stored = _read(path)
    if stored.description is None:
        raise UsageError(
            f"{stored.path} has no config.json beside it to say what network and mel it is for. "
            "Add one, or give it as `warm_start` to a SingingVocoder along with a `generator`."
        )
    if mel_spec is not None:
        require_same_mel(mel_spec, "the one given", stored_mel(stored.description, stored.path), stored.path)
    generator = build(stored.description, stored.path, architectures)
    _load_weights(generator, stored)
    return generator.eval()


def export_vocoder(
    generator: Generator,
    path: StrPath,
    *,
    format: Literal["safetensors", "openvpi"] = "safetensors",
    overwrite: bool = False,
) -> None:
    """Write a generator and its mel specification alone, for `load_vocoder` or other tools.

    Args:
        generator: A bundled generator, or for the safetensors format any subclass of `Generator`.
        path: A `.safetensors` file or, for "openvpi", a folder that gets `model.ckpt` and `config.json`.
        format: Ours, or the one that DiffSinger and its relatives read.
        overwrite: Replace an earlier export.
    """
    path = Path(path).expanduser()
    weights = {key: value.detach().cpu().contiguous() for key, value in generator.state_dict().items()}
    if format == "safetensors":
        if path.suffix.lower() != ".safetensors":
            raise UsageError(f"{path} must end in .safetensors, or the format must be openvpi.")
        files = [path]
    elif format == "openvpi":
        if path.is_file() or path.suffix.lower() in (".ckpt", ".safetensors"):
            raise UsageError(f"{path} must be a folder: openvpi's format is model.ckpt beside config.json.")
        config, files = openvpi.make_config(generator), [path / "model.ckpt", path / "config.json"]
    else:
        raise UsageError(f"format must be 'safetensors' or 'openvpi', not {format!r}.")
    for file in files:
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} exists. Choose another path, or ask to overwrite (--overwrite).")
    with atomic_path(files[0]) as temporary:
        if format == "safetensors":
            metadata = {DESCRIPTION_KEY: json.dumps(describe(generator))}
            temporary.write_bytes(safetensors.torch.save(weights, metadata))
        else:
            torch.save({"generator": weights}, temporary)
            with atomic_path(files[1]) as temporary_config:
                temporary_config.write_text(json.dumps(config, indent=1) + "\n")


def load_weights_into(generator: nn.Module, path: StrPath) -> None:
    """Copy stored weights into `generator`, if all that the file says of itself agrees with it."""
    stored = _read(path)
    if stored.description is not None:
        require_same_generator(describe(generator), stored.description, stored.path)
    _load_weights(generator, stored)


def read_discriminator(path: StrPath) -> dict[str, Tensor]:
    """The discriminator's weights in a training checkpoint, ours or openvpi's; empty in any other file."""
    state = _deserialize(_find_weights(Path(path).expanduser())).get("state_dict", {})
    named, prefix = {uncompiled(key): value for key, value in state.items()}, "discriminator."
    return openvpi.with_old_names({k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)})


@dataclass
class _Stored:
    path: Path
    weights: dict[str, Tensor]
    description: Description | None


def _read(given: StrPath) -> _Stored:
    path = _find_weights(Path(given).expanduser())
    contents = _deserialize(path)
    weights = _generator_weights(contents)
    if not weights:
        raise UsageError(f"{path} holds no generator: it is neither a vocoder's checkpoint nor an export.")
    description = contents.get(DESCRIPTION_KEY)
    if description is None and (config := path.with_name("config.json")).exists():
        description = make_description("NSFHiFiGAN", *openvpi.read_config(config))
    return _Stored(path, weights, description)  # openvpi's checkpoints for fine-tuning come with none


def _find_weights(path: Path) -> Path:
    """`path`, a run's current checkpoint, or the one file of weights in a folder or an unpacked archive."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file():
        return _find_weights(path.parent) if path.name == "config.json" else path
    if checkpoint := current_checkpoint(path):
        return checkpoint
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    files, folders = [e for e in entries if e.is_file()], [e for e in entries if e.is_dir()]
    found = [file for file in files if file.name.lower() in ("model", "model.ckpt")] or [
        file
        for file in files
        if file.suffix.lower() in (".ckpt", ".pt", ".pth", ".safetensors") or file.name.startswith("g_")
    ]
    if len(found) > 1:
        raise UsageError(f"{path} holds several models; name one of {', '.join(f.name for f in found)}.")
    inner = [folder for folder in folders if folder.name == "checkpoints" or len(folders) == 1]
    if not found and inner:
        return _find_weights(inner[0])
    if not found:
        raise UsageError(f"{path} holds no PyTorch weights (model.ckpt, model, *.ckpt, *.pt, *.safetensors).")
    return found[0]


def _deserialize(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {}).get(DESCRIPTION_KEY, "null"))
            return {DESCRIPTION_KEY: description, "generator": safetensors.torch.load_file(path)}
        # Mapped, because most of a checkpoint is the discriminator and the optimizers.
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UsageError(
            f"{path} cannot be read as weights: it is cut short, of another format (ONNX, an archive), "
            "or holds Python objects, which are never loaded."
        ) from error


def _generator_weights(contents: Mapping[str, Any]) -> dict[str, Tensor]:
    if isinstance(contents.get("generator"), Mapping):
        return dict(contents["generator"])
    return generator_state(contents, ema=True) if "state_dict" in contents else {}


def _load_weights(generator: nn.Module, stored: _Stored) -> None:
    weights = openvpi.with_old_names(stored.weights) if isinstance(generator, NSFHiFiGAN) else stored.weights
    load_checked(generator, weights, stored.path)


def load_checked(network: nn.Module, weights: Mapping[str, Tensor], where: StrPath) -> None:
    """Load a state dict that was read from `where`, or name the entries that do not fit."""
    wanted = network.state_dict()
    faults = [
        *(f"{key} is missing" for key in wanted if key not in weights),
        *(f"{key} is not expected" for key in weights if key not in wanted),
        *(
            f"{key} has the shape {tuple(weights[key].shape)}, not {tuple(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ),
        *(f"{key} holds NaN or infinity" for key, value in weights.items() if not value.isfinite().all()),
    ]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UsageError(
            f"The weights in {where} do not fit this {type(network).__name__}: "
            f"{'; '.join(faults[:3])}{more}."
        )
    network.load_state_dict(weights)
