"""Writing a generator in each format, over nothing but an earlier export."""

import io
import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

import safetensors.torch
import torch
from torch import Tensor

from lightning_vocal.checkpoints import espnet_state, is_espnet
from lightning_vocal.errors import UsageError, require, require_choice
from lightning_vocal.files import atomic_path
from lightning_vocal.outputs import Outputs, check_output
from lightning_vocal.vocoder.formats import onnx, openutau, openvpi
from lightning_vocal.vocoder.formats.description import DESCRIPTION_KEY, describe
from lightning_vocal.vocoder.formats.safety import check_quiet_input
from lightning_vocal.vocoder.formats.storage import deserialize
from lightning_vocal.vocoder.generators.base import Generator

Format = Literal["safetensors", "openvpi", "onnx", "openutau"]
_SUFFIXES: dict[Format, str] = {"safetensors": ".safetensors", "onnx": ".onnx", "openutau": ".oudep"}
_OPENVPI_FILES = ("model.ckpt", "config.json")


def export_vocoder(
    generator: Generator,
    path: str | os.PathLike[str],
    *,
    format: Format | None = None,
    overwrite: bool = False,
) -> None:
    """Write a generator and its mel specification alone, for `load_vocoder` or other tools.

    A generator that turns silence or a quiet, flat mel into a blast is refused.
    "onnx" and "openutau" need the `onnx` extra. Their graph draws noise if `generator.stochastic` is true,
    and is written only if ONNX Runtime gives the same waveform with it as PyTorch does.

    Args:
        generator: Any `Generator`; for "openvpi", an `NSFHiFiGAN`.
        path: A `.safetensors`, `.onnx` or `.oudep` file or, for "openvpi", a folder that gets `model.ckpt`
            and `config.json`. OpenUtau knows a package by its file's name.
        format: Ours, the one that DiffSinger and its relatives read, an ONNX graph, or OpenUtau's package.
            By default the file's extension tells.
        overwrite: Replace an earlier export. Any other file is never replaced.
    """
    path = Path(path).expanduser()
    format = check_export(path, format, overwrite)
    check_quiet_input(generator)
    if format == "openvpi":
        _write_openvpi(generator, path)
        return
    if format == "safetensors":
        content = safetensors.torch.save(
            _weights(generator), {DESCRIPTION_KEY: json.dumps(describe(generator))}
        )
    else:
        content = onnx.convert(generator) if format == "onnx" else openutau.package(generator, path.stem)
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def check_export(path: Path, format: Format | None, overwrite: bool, inputs: Iterable[Path] = ()) -> Format:
    """Return the format, unless the path does not suit it, cannot be written, or must stay as it is."""
    require_choice("format", format, (*get_args(Format), None))
    suffix = path.suffix.lower()
    suited = [name for name, its in _SUFFIXES.items() if its == suffix]
    hint = f" For a {suffix} file, the format is {suited[0]}." if suited else ""
    if format is None and not suited:
        raise UsageError(
            f"{path} must end in {', '.join(_SUFFIXES.values())}, or the format must be openvpi."
        )
    format = format or suited[0]
    if format == "openvpi":
        if path.is_file() or suited or suffix == ".ckpt":
            raise UsageError(
                f"{path} must be a folder: openvpi's format is model.ckpt beside config.json.{hint}"
            )
        outputs = Outputs(
            path, "export", overwrite=overwrite, inputs=inputs, recognize=openvpi.is_from_first_release
        )
        outputs.check(path / name for name in _OPENVPI_FILES)
    elif suffix != _SUFFIXES[format]:
        raise UsageError(f"{path} must end in {_SUFFIXES[format]}, as the format is {format}.{hint}")
    else:
        check_output(path, overwrite=overwrite, inputs=inputs, recognize=_is_export)
    return format


def export_espnet(checkpoint: Path, path: Path, overwrite: bool) -> None:
    """Write the model in an `ESPnetGANModule`'s checkpoint, with its moving average, as ESPnet loads it."""
    require("The file for ESPnet", str(path), path.suffix.lower() == ".pth", "a name that ends in .pth")
    outputs = Outputs(path.parent, "export", overwrite=overwrite, inputs=[checkpoint])
    outputs.check([path])
    if not is_espnet(contents := deserialize(checkpoint)):
        raise UsageError(
            f"A .pth file is for ESPnet, and {checkpoint} is not an ESPnetGANModule's checkpoint."
        )
    with atomic_path(path) as temporary:
        _save({key: value.clone() for key, value in espnet_state(contents).items()}, temporary)
        outputs.add(path, temporary)


def _is_export(path: Path) -> bool:
    """Each of our single files has our key: in its metadata, or as the archive's comment."""
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return DESCRIPTION_KEY in (file.metadata() or {})
        if path.suffix.lower() == ".oudep":
            with zipfile.ZipFile(path) as archive:
                return archive.comment == DESCRIPTION_KEY.encode()
    except (safetensors.SafetensorError, zipfile.BadZipFile):
        return False
    return onnx.is_ours(path)


def _write_openvpi(generator: Generator, folder: Path) -> None:
    config, outputs = openvpi.make_config(generator), Outputs(folder, "export")
    model_path, config_path = (folder / name for name in _OPENVPI_FILES)
    with atomic_path(model_path) as new_model, atomic_path(config_path) as new_config:
        _save({"generator": _weights(generator)}, new_model)
        new_config.write_text(json.dumps(config, indent=1) + "\n")
        outputs.add(model_path, new_model)
        outputs.add(config_path, new_config)


def _save(contents: dict, path: Path) -> None:
    """Through memory, because `torch.save` reports a full disk as a failed assertion of its own."""
    torch.save(contents, buffer := io.BytesIO())
    path.write_bytes(buffer.getbuffer())


def _weights(generator: Generator) -> dict[str, Tensor]:
    return {key: value.detach().cpu().contiguous() for key, value in generator.state_dict().items()}
