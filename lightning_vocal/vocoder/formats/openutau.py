"""A DiffSinger vocoder for OpenUtau: the ONNX graph and its YAML file, in a folder or in a package."""

import io
import re
import warnings
import zipfile

import yaml

from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.formats import onnx, openvpi
from lightning_vocal.vocoder.generators.base import Generator

MODEL, CONFIG = "model.onnx", "vocoder.yaml"
MEL_KEYS = {  # from their names to ours
    "sample_rate": "sample_rate",
    "hop_size": "hop_length",
    "win_size": "win_length",
    "fft_size": "n_fft",
    "num_mel_bins": "n_mels",
    "mel_fmin": "f_min",
    "mel_fmax": "f_max",
    "mel_scale": "mel_scale",
}


def package(generator: Generator, name: str) -> bytes:
    """The `.oudep` that OpenUtau installs as `name`."""
    # OpenUtau empties the folder of this name, on any system, before it unpacks into it.
    if not re.fullmatch(r"\w([\w .+-]*\w)?", name):
        raise UsageError(
            f"OpenUtau names a folder after the package, and {name!r} is not safe for that. "
            "Use letters and digits, with spaces or any of _ . + - between them."
        )
    spec = generator.mel_spec
    summary = f"{type(generator).__name__} vocoder, {spec.sample_rate} Hz, {spec.n_mels} bins"
    dependency = {"id": name, "version": "1.0.0", "description": summary, "class": "vocoder"}
    dependency["name"] = name  # what `id` was called in older versions of OpenUtau

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, data in (files(generator, name) | {"oudep.yaml": _yaml(dependency)}).items():
            archive.writestr(file, data)
    return content.getvalue()


def files(generator: Generator, name: str) -> dict[str, bytes]:
    """What a `dsvocoder` folder holds, or a refusal if OpenUtau would feed the generator wrongly."""
    spec = generator.mel_spec
    openvpi.require_their_mel(spec, "OpenUtau", stated=("log_base", "mel_scale"))
    if not generator.continuous_f0:
        warnings.warn(
            f"OpenUtau gives a pitch in every frame, but a {type(generator).__name__} learns consonants and "
            "breaths where f0 is 0, so those may buzz. `fit --recipe light` trains one that takes both.",
            stacklevel=3,
        )
    vocoder = {
        "name": name,
        "model": MODEL,
        **{key: getattr(spec, ours) for key, ours in MEL_KEYS.items()},
        "mel_base": str(spec.log_base),
        "pitch_controllable": bool(generator.arguments.get("pitch_controllable")),
    }
    return {MODEL: onnx.convert(generator), CONFIG: _yaml(vocoder)}


def _yaml(values: dict) -> bytes:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode()
