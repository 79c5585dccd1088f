"""OpenUtau's package for a DiffSinger vocoder: a zip of the ONNX graph and two YAML files."""

import io
import re
import warnings
import zipfile

import yaml

from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.formats import onnx, openvpi
from lightning_vocal.vocoder.generators.base import Generator

_MODEL = "model.onnx"


def package(generator: Generator, name: str) -> bytes:
    """The `.oudep` that OpenUtau installs as `name`, or a refusal if it would feed the generator wrongly."""
    # OpenUtau empties the folder of this name, on any system, before it unpacks into it.
    if not re.fullmatch(r"\w([\w .+-]*\w)?", name):
        raise UsageError(
            f"OpenUtau names a folder after the package, and {name!r} is not safe for that. "
            "Use letters and digits, with spaces or any of _ . + - between them."
        )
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
        "model": _MODEL,
        "sample_rate": spec.sample_rate,
        "hop_size": spec.hop_length,
        "win_size": spec.win_length,
        "fft_size": spec.n_fft,
        "num_mel_bins": spec.n_mels,
        "mel_fmin": spec.f_min,
        "mel_fmax": spec.f_max,
        "mel_base": str(spec.log_base),
        "mel_scale": spec.mel_scale,
        "pitch_controllable": bool(generator.arguments.get("pitch_controllable")),
    }
    summary = f"{type(generator).__name__} vocoder, {spec.sample_rate} Hz, {spec.n_mels} bins"
    dependency = {"id": name, "version": "1.0.0", "description": summary, "class": "vocoder"}
    dependency["name"] = name  # what `id` was called in older versions of OpenUtau

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MODEL, onnx.convert(generator))
        for file, values in {"vocoder.yaml": vocoder, "oudep.yaml": dependency}.items():
            archive.writestr(file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
    return content.getvalue()
