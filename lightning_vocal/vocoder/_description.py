"""What is stored beside a generator's weights, so that it is never rebuilt or fed wrongly."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

import torch

from lightning_vocal._formats import require_readable
from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder._generator import Generator
from lightning_vocal.vocoder._harmonic_noise import HarmonicNoise
from lightning_vocal.vocoder._nsf_hifigan import NSFHiFiGAN

ENTRY = "lightning_vocal.vocoder"  # the description's key in a checkpoint and in an export's metadata
FORMAT_VERSION = 1
_ARCHITECTURES: dict[str, type[Generator]] = {"NSFHiFiGAN": NSFHiFiGAN, "HarmonicNoise": HarmonicNoise}
_FREE_TO_CHANGE = ("hidden_noise", "pitch_controllable")


class Description(TypedDict):
    format_version: int
    architecture: str
    mel_spec: dict[str, Any]
    arguments: dict[str, Any]


def make_description(architecture: str, mel_spec: MelSpec, arguments: dict[str, Any]) -> Description:
    return Description(
        format_version=FORMAT_VERSION,
        architecture=architecture,
        mel_spec=asdict(mel_spec),
        arguments=arguments,
    )


def describe(generator: Any) -> Description:
    """Describe any module that has a `mel_spec`. Only a bundled one can be built from the result."""
    kind = type(generator)
    if kind in _ARCHITECTURES.values():
        return make_description(kind.__name__, generator.mel_spec, generator.arguments)
    return make_description(f"{kind.__module__}.{kind.__qualname__}", generator.mel_spec, {})


def build(description: Description, where: Path) -> Generator:
    """An untrained generator as described. The random state is left as it was."""
    mel_spec, architecture = stored_mel(description, where), description["architecture"]
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"{where} holds a {architecture}, which is not a bundled generator. "
            "Build it yourself and give the file as `warm_start` to a SingingVocoder."
        )
    try:
        with torch.random.fork_rng(devices=[]):
            return _ARCHITECTURES[architecture](mel_spec, **description["arguments"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} describes a network that cannot be built. {error}") from None


def stored_mel(description: Description, where: str | Path) -> MelSpec:
    """The mel specification in a description, unless a later release wrote it."""
    require_readable(f"The vocoder in {where}", description["format_version"], FORMAT_VERSION)
    return MelSpec(**description["mel_spec"])


def require_same_generator(ours: Description, stored: Description, where: str | Path) -> None:
    """Refuse weights that were trained for another mel or network, even if their shapes fit."""
    require_same_mel(MelSpec(**ours["mel_spec"]), "the generator", stored_mel(stored, where), where)
    for name, value in ours["arguments"].items():
        if name not in _FREE_TO_CHANGE and stored["arguments"].get(name, value) != value:
            raise ValueError(
                f"{name} is {value!r} in the generator but {stored['arguments'][name]!r} in {where}."
            )


def require_same_mel(first: MelSpec, first_owner: str, second: MelSpec, second_owner: str | Path) -> None:
    """Refuse two specifications that differ, naming each field that does."""
    differences = [
        f"{field} is {value!r} in {first_owner} but {getattr(second, field)!r} in {second_owner}"
        for field, value in asdict(first).items()
        if value != getattr(second, field)
    ]
    if differences:
        raise ValueError(f"The mel specifications disagree: {'; '.join(differences)}.")
