"""Writing a generator in each format, over nothing but an earlier export."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

import safetensors.torch
from torch import Tensor

from lightning_vocal.checkpoints import espnet_state, is_espnet
from lightning_vocal.errors import UsageError, require, require_choice
from lightning_vocal.outputs import Outputs, is_sharded
from lightning_vocal.vocoder.formats import onnx, openutau, openvpi
from lightning_vocal.vocoder.formats.description import DESCRIPTION_KEY, describe
from lightning_vocal.vocoder.formats.safety import check_quiet_input
from lightning_vocal.vocoder.formats.storage import deserialize
from lightning_vocal.vocoder.generators.base import Generator

Format = Literal["safetensors", "openvpi", "onnx", "openutau", "dsvocoder"]
_SUFFIXES: dict[Format, str] = {"safetensors": ".safetensors", "onnx": ".onnx", "openutau": ".oudep"}
_FOLDERS = {"openvpi": ("model.ckpt", "config.json"), "dsvocoder": (openutau.MODEL, openutau.CONFIG)}


def export_vocoder(
    generator: Generator,
    path: str | os.PathLike[str],
    *,
    format: Format | None = None,
    overwrite: bool = False,
) -> None:
    """Write a generator and its mel specification alone, for `load_vocoder` or other tools.

    A generator that turns silence or a quiet, flat mel into a blast is refused.
    "onnx", "openutau" and "dsvocoder" need the `onnx` extra. Their graph draws noise if
    `generator.stochastic` is true, and is written only if ONNX Runtime gives the same waveform as PyTorch.

    Args:
        generator: Any `Generator`; for "openvpi", an `NSFHiFiGAN`.
        path: A `.safetensors`, `.onnx` or `.oudep` file, or a folder for "openvpi" and "dsvocoder".
            OpenUtau knows a package by its file's name.
        format: Ours, the one that DiffSinger and its relatives read, an ONNX graph, OpenUtau's package, or
            a voicebank's own folder. By default the file's extension tells.
        overwrite: Replace an earlier export. Any other file is never replaced.

    Examples:
        >>> from lightning_vocal.vocoder import SourceFilter, load_vocoder
        >>> export_vocoder(SourceFilter(channels=8), "mine.safetensors")
        >>> load_vocoder("mine.safetensors").arguments["channels"]
        8
    """
    path = Path(path).expanduser()
    format, outputs = check_export(path, format, overwrite)
    check_quiet_input(generator)
    if format == "openvpi":
        config = json.dumps(openvpi.make_config(generator), indent=1) + "\n"
        with outputs.writing(path / "config.json") as new_config:  # renamed only once the weights are
            new_config.write_text(config)
            outputs.write(path / "model.ckpt", {"generator": _weights(generator)})
    elif format == "dsvocoder":
        folder = path.resolve()
        files = openutau.files(generator, folder.parent.name if folder.name == "dsvocoder" else folder.name)
        with outputs.writing(path / openutau.CONFIG) as new_config:
            new_config.write_bytes(files[openutau.CONFIG])
            outputs.write(path / openutau.MODEL, files[openutau.MODEL])
    elif format == "safetensors":
        metadata = {DESCRIPTION_KEY: json.dumps(describe(generator))}
        outputs.write(path, safetensors.torch.save(_weights(generator), metadata))
    else:
        outputs.write(
            path, onnx.convert(generator) if format == "onnx" else openutau.package(generator, path.stem)
        )


def check_export(
    path: Path, format: Format | None, overwrite: bool, inputs: Iterable[Path] = ()
) -> tuple[Format, Outputs]:
    """Return the format and the folder's record, or refuse a path that does not suit or must stay."""
    require_choice("format", format, (*get_args(Format), None))
    suffix = path.suffix.lower()
    suited = [name for name, its in _SUFFIXES.items() if its == suffix]
    hint = f" For a {suffix} file, the format is {suited[0]}." if suited else ""
    if format is None and not suited:
        raise UsageError(
            f"{path} must end in {', '.join(_SUFFIXES.values())}, or the format must be openvpi or dsvocoder."
        )
    format = format or suited[0]
    if names := _FOLDERS.get(format, ()):
        if path.is_file() or suited or suffix == ".ckpt":
            raise UsageError(f"{path} must be a folder: {format}'s format is {' beside '.join(names)}.{hint}")
    elif suffix != _SUFFIXES[format]:
        raise UsageError(f"{path} must end in {_SUFFIXES[format]}, as the format is {format}.{hint}")
    files = [path / name for name in names] or [path]
    outputs = Outputs(files[0].parent, "export", overwrite=overwrite, inputs=inputs)
    outputs.check(files)
    return format, outputs


def export_checkpoint(checkpoint: Path, path: Path, overwrite: bool, for_espnet: bool) -> None:
    """Write a checkpoint as one ordinary file; or only its model, with the average, as ESPnet loads it."""
    if for_espnet:
        require("The file for ESPnet", str(path), path.suffix.lower() == ".pth", "a name that ends in .pth")
    else:
        require("The checkpoint", str(checkpoint), is_sharded(checkpoint), "a sharded one, which is a folder")
    outputs = Outputs(path.parent, "export", overwrite=overwrite, inputs=[checkpoint])
    outputs.check([path])
    contents = deserialize(checkpoint, optimizers=not for_espnet)
    if for_espnet:
        if not is_espnet(contents):
            raise UsageError(
                f"A .pth file is for ESPnet, and {checkpoint} is not an ESPnetGANModule's checkpoint."
            )
        contents = {key: value.clone() for key, value in espnet_state(contents).items()}
    outputs.write(path, contents)


def _weights(generator: Generator) -> dict[str, Tensor]:
    return {key: value.detach().cpu().contiguous() for key, value in generator.state_dict().items()}
