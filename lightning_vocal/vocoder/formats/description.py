"""What is stored beside a generator's weights, so that it is never rebuilt or fed wrongly."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

import torch

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import UsageError, require_readable
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.generators.harmonic_noise import HarmonicNoise
from lightning_vocal.vocoder.generators.nsf_hifigan import NSFHiFiGAN
from lightning_vocal.vocoder.generators.source_filter import SourceFilter

DESCRIPTION_KEY = "lightning_vocal.vocoder"  # in a checkpoint and in an export's metadata
FORMAT_VERSION = 2  # which added the mel's `epsilon` and its padding "window"
_BUNDLED = (NSFHiFiGAN, SourceFilter, HarmonicNoise)
_FREE_TO_CHANGE = ("hidden_noise", "pitch_controllable")


class Description(TypedDict):
    format_version: int
    architecture: str
    mel_spec: dict[str, Any]
    arguments: dict[str, Any]


def make_description(architecture: str, mel_spec: MelSpec, arguments: dict[str, Any]) -> Description:
    """A description in the oldest format that can hold it, so that older releases open what they can."""
    mel = asdict(mel_spec)
    if is_old := not mel_spec.epsilon and mel_spec.padding != "window":
        del mel["epsilon"]
    return Description(
        format_version=1 if is_old else 2, architecture=architecture, mel_spec=mel, arguments=arguments
    )


def describe(generator: Any) -> Description:
    """Describe any module that has a `mel_spec`. Only a `Generator` can be built from the result."""
    kind = type(generator)
    if kind in _BUNDLED:
        return make_description(kind.__name__, generator.mel_spec, generator.arguments)
    arguments = _constructor_arguments(generator) if isinstance(generator, Generator) else {}
    return make_description(f"{kind.__module__}.{kind.__qualname__}", generator.mel_spec, arguments)


def _constructor_arguments(generator: Generator) -> dict[str, Any]:
    signature = inspect.signature(type(generator)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.values())
    found = {name: value for name, value in vars(generator).items() if name in signature}
    found |= {name: value for name, value in generator.arguments.items() if takes_any or name in signature}
    return {name: json.loads(json.dumps(value)) for name, value in found.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


def build(description: Description, where: Path, architectures: Sequence[type[Generator]]) -> Generator:
    """An untrained generator as described. Nothing is imported, and the random state is left as it was."""
    mel_spec, name = stored_mel(description, where), description["architecture"]
    # A user's class goes by its own name, as its module is `__main__` in one script and not in the next.
    known: dict[str, Any] = {kind.__name__: kind for kind in (architectures if "." in name else _BUNDLED)}
    if (kind := known.get(name.rpartition(".")[2])) is None:
        raise UsageError(
            f"{where} holds a {name}, which is not a bundled generator. Name its class with "
            "`load_vocoder(path, architectures=[...])`, or give the file as `warm_start` to a SingingVocoder."
        )
    mel = {"mel_spec": mel_spec} if _takes_mel_spec(kind) else {}
    try:
        with torch.random.fork_rng(devices=[]):
            generator = kind(**mel, **description["arguments"])
    except (TypeError, ValueError) as error:
        raise UsageError(f"{where} describes a network that cannot be built. {error}") from None
    require_same_mel(generator.mel_spec, kind.__name__, mel_spec, where)
    return generator


def _takes_mel_spec(kind: type) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(each.name == "mel_spec" or each.kind is each.VAR_KEYWORD for each in parameters)


def stored_mel(description: Description, where: str | Path) -> MelSpec:
    """The mel specification in a description, unless a later release wrote it."""
    require_readable(f"The vocoder in {where}", description["format_version"], FORMAT_VERSION)
    return MelSpec(**description["mel_spec"])


def require_same_generator(ours: Description, stored: Description, where: str | Path) -> None:
    """Refuse weights that were trained for another mel or network, even if their shapes fit."""
    require_same_mel(MelSpec(**ours["mel_spec"]), "the generator", stored_mel(stored, where), where)
    fixed = {name: value for name, value in ours["arguments"].items() if name not in _FREE_TO_CHANGE}
    require_same_arguments(fixed, "the generator", stored["arguments"], where)


def require_same_arguments(ours: dict, owner: str, stored: dict, where: str | Path) -> None:
    """Refuse an argument for which a file states another value."""
    for name, value in ours.items():
        if stored.get(name, value) != value:
            raise UsageError(f"{name} is {value!r} in {owner} but {stored[name]!r} in {where}.")


def require_same_mel(first: MelSpec, first_owner: str, second: MelSpec, second_owner: str | Path) -> None:
    """Refuse two specifications that differ, naming each field that does."""
    differences = [
        f"{field} is {value!r} in {first_owner} but {getattr(second, field)!r} in {second_owner}"
        for field, value in asdict(first).items()
        if value != getattr(second, field) and (field != "padding" or first.margins != second.margins)
    ]
    if differences:
        raise UsageError(f"The mel specifications disagree: {'; '.join(differences)}.")
