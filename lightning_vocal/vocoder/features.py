"""A generator's input, from a recording, an `.npz` file or DiffSinger's `.mel.pt`."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_vocal.audio import (
    AudioReader,
    Framewise,
    MelSpec,
    PitchTracker,
    Recording,
    checked_features,
    fill_unvoiced,
    read_npz,
    stream_pitch,
)
from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.generators.base import Generator

MelLayout = Literal["bins-first", "frames-first"]
MelBase = Literal["e", "10"]

SEGMENTS_SUFFIX = ".mel.pt"

_MAX_OFFSET = 6 * 3600  # seconds
_NATS = {"e": 1.0, "10": math.log(10)}
# A natural-log mel of singing dips far below this in its highest bins. A log10 mel has its floor above it.
_LOG10_LOWEST = -6.05


class Features(NamedTuple):
    """The pitch of a whole song, and its mel on demand."""

    read_mel: Callable[[slice], Tensor]  # (bins, frames); no slice may start before the last one
    f0: Tensor  # (frames,), as the generator takes it
    voiced: Tensor  # (frames,)
    samples: int
    start: int = 0  # the sample of the song at which they begin


@contextmanager
def open_recording(
    source: Path | Recording, generator: Generator, tracker: PitchTracker
) -> Iterator[Features]:
    """Read a recording once for its pitch, and again, a slice at a time, for its mel."""
    spec, hop = generator.mel_spec, generator.mel_spec.hop_length
    with AudioReader(source, spec.sample_rate) as reader:
        f0, samples = stream_pitch(reader.read, spec, tracker)
    tracker.warn_at_range_edge(f0, str(source))
    with AudioReader(source, spec.sample_rate) as reader:
        read_mel = Framewise(reader.read, hop, spec, math.ceil(max(spec.margins) / hop) + 1)
        yield Features(read_mel, fill_unvoiced(f0) if generator.continuous_f0 else f0, f0 > 0, samples)


def open_npz(path: Path, generator: Generator, layout: MelLayout | None, base: MelBase | None) -> Features:
    """The `mel`, `f0` and optional `uv` in a file. Without `layout`, the mel's shape tells it."""
    mel, f0, voiced, listing = read_npz(path, generator.mel_spec.sample_rate)
    if mel is None or f0 is None or voiced is None:
        raise UsageError(f"{path} must hold `mel` and `f0`, but holds {listing}.")
    return _given(path, generator, layout, base, mel, f0, voiced)


def open_segments(path: Path, generator: Generator, base: MelBase | None) -> list[Features]:
    """The segments that DiffSinger's `infer.py acoustic --mel` saved, in order. No code in them is run."""
    rate = generator.mel_spec.sample_rate
    with path.open("rb") as file:
        try:
            stored = [
                (float(each.get("offset", 0)), each["mel"].float(), each["f0"].float())
                for each in torch.load(file, map_location="cpu", weights_only=True)
            ]
        except Exception:  # a damaged pickle can raise anything
            stored = []
    if not stored:
        raise UsageError(f"{path} must hold a list of segments, each with only its offset, mel and f0.")
    segments = []
    for offset, mel, f0 in sorted(stored, key=lambda each: each[0]):
        if not abs(offset) <= _MAX_OFFSET:
            raise UsageError(f"{path} has the offset {offset:g}. It must be in seconds, up to {_MAX_OFFSET}.")
        features = _given(path, generator, "frames-first", base, *checked_features(path, rate, mel, f0))
        segments.append(features._replace(start=round(offset * rate)))
    for first, second in pairwise(segments):
        if second.start + second.samples < first.start + first.samples:
            raise UsageError(f"{path} has one segment inside another, at {second.start / rate:.2f} s.")
    return segments


def _given(
    path: Path,
    generator: Generator,
    layout: MelLayout | None,
    base: MelBase | None,
    mel: Tensor,
    f0: Tensor,
    voiced: Tensor,
) -> Features:
    spec = generator.mel_spec
    mel = _bins_first(mel, spec.n_mels, len(f0), layout, path)
    if base is None:
        warn_of_wrong_scale(mel, spec, str(path), "Pass --mel-base 10 or --mel-base e to say which it is.")
    else:
        mel = mel * (_NATS[base] / _NATS[str(spec.log_base)])
    f0 = f0 if generator.continuous_f0 else f0 * voiced
    return Features(lambda frames: mel[:, frames], f0, voiced, len(f0) * spec.hop_length)


def _bins_first(mel: Tensor, bins: int, frames: int, layout: MelLayout | None, path: Path) -> Tensor:
    shapes = {"bins-first": (bins, frames), "frames-first": (frames, bins)}
    allowed = {name: shape for name, shape in shapes.items() if layout in (None, name)}
    fitting = [name for name, shape in allowed.items() if mel.shape == shape]
    if not fitting or not frames:
        raise UsageError(
            f"{path} has a mel of {tuple(mel.shape)}. With this vocoder's {bins} bins and the file's "
            f"{frames} frames of f0, it must be {' or '.join(map(str, allowed.values()))} and not empty."
        )
    if len(fitting) > 1:
        raise UsageError(f"{path} has as many frames as bins. Say which come first with --mel-layout.")
    return mel if fitting == ["bins-first"] else mel.T


def warn_of_wrong_scale(mel: Tensor, spec: MelSpec, subject: str, advice: str = "Convert it.") -> None:
    """Warn if the range of a mel's values shows that it is not on `spec`'s logarithmic scale."""
    low, high = mel.amin().item(), mel.amax().item()
    nats = _NATS[str(spec.log_base)] / spec.power  # of magnitude
    floor10, floor = math.log10(spec.floor), math.log(spec.floor)
    is_usual = spec.normalize and spec.power == 1 and floor < 1.5 * _LOG10_LOWEST
    if low * nats < min(-30, 2 * floor) or high * nats > 15 or 0 <= low < 0.01 * high:
        looks, advice = "decibels or plain magnitudes", "Convert it."
    elif spec.log_base == "e" and (abs(low - floor10) < 1e-3 or (is_usual and low > _LOG10_LOWEST)):
        looks = "log10"
    elif spec.log_base == 10 and low < min(floor10 - 1, _LOG10_LOWEST):
        looks = "the natural log"
    else:
        return
    warnings.warn(
        f"The mel in {subject} runs from {low:.3g} to {high:.3g}, which looks like {looks}, but this "
        f"vocoder's log_base is {spec.log_base!r}. {advice}",
        stacklevel=2,
    )
