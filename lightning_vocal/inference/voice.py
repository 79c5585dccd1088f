"""Where someone sings: the segmentation model joined with pitch and level.

The model was trained on speech, so it finds consonants and breathy sounds but misses long notes. The pitch
tracker finds those notes. The level adds the quiet start and end of a phrase, and tells hum from a note.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import Framewise, PitchTracker, Read, running
from lightning_vocal.inference.windows import FRAME_SECONDS, FRAME_STEP, SAMPLE_RATE, WINDOW_SAMPLES

_BLOCK_FRAMES = 16_000  # four and a half minutes
_EMPHASIS = 0.97  # of the level, towards consonants and away from rumble
_SILENCE_DB = -120.0
# Times are in seconds.
_SHORTEST_NOTE = 0.08
_FLOOR_REACH, _FLOOR_SPAN = 5.0, 0.1  # the floor is the quietest span within this reach
_OVER_FLOOR_DB, _UNDER_VOICE_DB = 6.0, 45.0  # between these, a sound can be part of a phrase
_VOICE_REACH = 0.5
_ONSET, _RELEASE = 0.3, 0.1  # how long before and after a voice such a sound is
_LEAD, _TRAIL = 0.1, 0.03  # kept around a note however quiet: a stop consonant begins in silence
# Notes that stay so far under the loudest within this reach, for this span, are what a separator left behind.
_BLEED_DB, _BLEED_REACH, _BLEED_SPAN = 44.0, 60.0, 2.0
_HUM_HERTZ, _HUM_TOLERANCE, _HUM_SPAN = (50.0, 60.0, 100.0, 120.0, 150.0, 180.0), 0.01, 0.5


class Activity(NamedTuple):
    """What `Segmenter.activity` returns. Frame `i` is the 270 samples from `270 * i`, at 16 kHz.

    Attributes:
        voice: `(frames,)`, true where someone sings or speaks.
        overlap: `(frames,)`, true where the model hears two voices at once.
    """

    voice: Tensor
    overlap: Tensor


class Evidence(NamedTuple):
    """What the voice detector decides from. Each tensor is `(frames,)`, on the CPU."""

    voices: Tensor  # the model's count, averaged over its windows
    f0: Tensor
    level: Tensor  # in dB
    samples: int


def gather_evidence(read: Read, count_voices: Callable[[Tensor], Tensor], tracker: PitchTracker) -> Evidence:
    """Measure the voices, pitch and level of a recording at 16 kHz, a block at a time."""

    def analyse(audio: Tensor) -> Tensor:
        frames = len(audio) // FRAME_STEP
        centred = audio[FRAME_STEP // 2 :]
        f0 = tracker(centred, SAMPLE_RATE, FRAME_SECONDS)
        emphasised = audio - _EMPHASIS * torch.cat([audio[:1], audio[:-1]])
        level = 10 * emphasised.view(frames, FRAME_STEP).var(1).log10()
        rows = count_voices(audio), F.pad(f0, (0, frames - len(f0))), level.clamp_min(_SILENCE_DB)
        return torch.stack([row.cpu() for row in rows])

    framewise = Framewise(read, FRAME_STEP, analyse, ceil(WINDOW_SAMPLES / FRAME_STEP))
    voices, f0, level = framewise.whole(_BLOCK_FRAMES)[:, : ceil(framewise.samples / FRAME_STEP)]
    return Evidence(voices, f0, level, framewise.samples)


def detect(evidence: Evidence) -> Activity:
    voices, f0, level, _ = evidence
    if not len(level):
        return Activity(level.bool(), level.bool())
    floor = _least(_most(level, _FLOOR_SPAN / 2), _FLOOR_REACH)
    over_floor = level > floor + _OVER_FLOOR_DB
    at_mains = torch.stack([(f0 / hertz - 1).abs() < _HUM_TOLERANCE for hertz in _HUM_HERTZ]).any(0)
    hum = _most(_least(at_mains, _HUM_SPAN / 2), _FLOOR_REACH) & at_mains & ~over_floor
    notes = _most(_least((f0 > 0) & ~hum, _SHORTEST_NOTE / 2), _SHORTEST_NOTE / 2)
    pitched = _least(level, _SHORTEST_NOTE / 2).where(notes, _SILENCE_DB)
    faint = pitched < _most(pitched, _BLEED_REACH) - _BLEED_DB
    notes &= ~_most(_least(faint, _BLEED_SPAN / 2), _BLEED_SPAN / 2)
    audible = over_floor & (level > _most(level, _VOICE_REACH) - _UNDER_VOICE_DB)
    joined = _reaching(notes, audible, _RELEASE) | _reaching(notes.flip(0), audible.flip(0), _ONSET).flip(0)
    padded = running(torch.maximum, notes, _frames(_TRAIL), _frames(_LEAD), dim=0)
    return Activity(joined | padded | (voices > 0.5), voices > 1.5)


def _reaching(start: Tensor, through: Tensor, seconds: float) -> Tensor:
    """Extend each run of `start` by up to `seconds`, for as long as `through` stays true."""
    place = torch.arange(len(start))
    latest, broken = (place.where(mask, -1).cummax(0).values for mask in (start, ~(start | through)))
    return (latest > broken) & (place - latest <= _frames(seconds))


def _most(x: Tensor, seconds: float) -> Tensor:
    return running(torch.maximum, x, _frames(seconds), _frames(seconds), dim=0)


def _least(x: Tensor, seconds: float) -> Tensor:
    return running(torch.minimum, x, _frames(seconds), _frames(seconds), dim=0)


def _frames(seconds: float) -> int:
    return round(seconds / FRAME_SECONDS)
