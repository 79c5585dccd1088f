"""Reading a generator: from a training checkpoint, our export or openvpi's."""

import json
import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.checkpoints import generator_state, is_espnet
from lightning_vocal.errors import UsageError, is_out_of_memory
from lightning_vocal.outputs import current_checkpoint, is_sharded, main_file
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


def load_weights_into(generator: nn.Module, path: StrPath) -> None:
    """Copy stored weights into `generator`, if all that the file says of itself agrees with it.

    Whether it is `pitch_controllable` is a property of the weights, so that comes with them.
    """
    stored = _read(path)
    if (theirs := stored.description) is not None:
        ours = describe(generator)
        if (ours["mel_spec"]["padding"], theirs["mel_spec"]["padding"]) == ("same", "window"):
            warnings.warn(  # not refused, because release 0.1.0 began such runs, and they must resume
                f"{stored.path} was trained on a mel with padding='window', but this generator has 'same'. "
                "It starts out of step with the audio, and openvpi's tools will not take it.",
                stacklevel=2,
            )
            theirs["mel_spec"]["padding"] = "same"
        require_same_generator(ours, theirs, stored.path)
        if isinstance(generator, Generator) and "pitch_controllable" in generator.arguments:
            generator.arguments["pitch_controllable"] = theirs["arguments"].get("pitch_controllable", False)
    _load_weights(generator, stored)


@dataclass
class _Stored:
    path: Path
    weights: dict[str, Tensor]
    description: Description | None


def _read(given: StrPath) -> _Stored:
    path = find_weights(given)
    contents = deserialize(path)
    if is_espnet(contents):
        raise UsageError(f"{path} holds an ESPnet model, not a vocoder. `export` writes it to a .pth file.")
    weights = _generator_weights(contents)
    if not weights:
        raise UsageError(f"{path} holds no generator: it is neither a vocoder's checkpoint nor an export.")
    description = contents.get(DESCRIPTION_KEY)
    if description is None and (config := path.with_name("config.json")).exists():
        description = make_description("NSFHiFiGAN", *openvpi.read_config(config))
    return _Stored(path, weights, description)  # openvpi's checkpoints for fine-tuning come with none


def find_weights(given: StrPath) -> Path:
    """`path`, a run's current checkpoint, or the one file of weights in a folder or an unpacked archive."""
    path = Path(given).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if main_file(path).is_file():
        return find_weights(path.parent) if path.name == "config.json" else path
    if checkpoint := current_checkpoint(path):
        return checkpoint
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    files, folders = [e for e in entries if main_file(e).is_file()], [e for e in entries if e.is_dir()]
    found = [file for file in files if file.name.lower() in ("model", "model.ckpt")] or [
        file
        for file in files
        if file.suffix.lower() in (".ckpt", ".pt", ".pth", ".safetensors") or file.name.startswith("g_")
    ]
    if len(found) > 1:
        raise UsageError(f"{path} holds several models; name one of {', '.join(f.name for f in found)}.")
    inner = [folder for folder in folders if folder.name == "checkpoints" or len(folders) == 1]
    if not found and inner:
        return find_weights(inner[0])
    if not found:
        raise UsageError(f"{path} holds no PyTorch weights (model.ckpt, model, *.ckpt, *.pt, *.safetensors).")
    return found[0]


def deserialize(path: Path, optimizers: bool = False) -> dict[str, Any]:
    """What a file of weights holds, read without running any code in it. The optimizers may be left out."""
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {}).get(DESCRIPTION_KEY, "null"))
            return {DESCRIPTION_KEY: description, "generator": safetensors.torch.load_file(path)}
        if is_sharded(path):
            from lightning_vocal.outputs.sharded import read_shards  # here, as it is slow to import

            index = deserialize(main_file(path))
            return read_shards(path, index if optimizers else index | {"optimizer_states": []})
        # Mapped, because most of a checkpoint is the discriminator and the optimizers.
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, PermissionError | UsageError) or is_out_of_memory(error):
            raise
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
            f"The weights in {where} do not fit this {type(network).__name__}: {'; '.join(faults[:3])}{more}."
        )
    network.load_state_dict(weights)
