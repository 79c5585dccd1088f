"""Singing made from nothing, for the demo and for tests: a breath, then a melody on vowels."""

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor

_CONTROL_RATE = 200  # pitch, loudness and formants are set this many times a second
_TOP_HARMONIC_HERTZ = 9000
_SCALE = (0, 2, 4, 5, 7, 9, 11, 12)
_VOWELS = (  # four formants each of a, e, i, o and u, in Hz
    (750, 1200, 2700, 3500),
    (480, 1900, 2600, 3500),
    (310, 2200, 2900, 3600),
    (480, 850, 2700, 3400),
    (340, 720, 2500, 3300),
)
_BANDWIDTHS = (90, 110, 170, 250)


def sing_phrase(seed: int, sample_rate: int = 44100, seconds: float = 4.0) -> tuple[Tensor, Tensor]:
    """One phrase by one made-up singer: the waveform and its pitch in Hz (0 unvoiced), both `(samples,)`.

    It leaves the global random state alone.
    """
    choose, samples = random.Random(seed), round(seconds * sample_rate)
    pitch, formants, loudness, breath = _perform(choose, math.ceil(seconds * _CONTROL_RATE))

    def at_every_sample(curve: Tensor) -> Tensor:
        return F.interpolate(curve[None, None], samples, mode="linear")[0, 0]

    f0 = at_every_sample(pitch)
    angle = (2 * math.pi * (f0.double().cumsum(0) / sample_rate).frac()).float()
    top = min(_TOP_HARMONIC_HERTZ, 0.45 * sample_rate)
    voice = torch.zeros(samples)
    for harmonic in range(1, int(top / pitch.min()) + 1):
        hertz = harmonic * pitch
        level = loudness * _resonance(hertz, formants) * (1 - hertz / top).clamp(min=0) / harmonic
        voice += at_every_sample(level) * torch.sin(harmonic * angle)
    voice *= choose.uniform(0.25, 0.6) / voice.abs().max().clamp(min=1e-6)

    white = torch.randn(samples, generator=torch.Generator().manual_seed(seed))
    hertz = torch.fft.rfftfreq(samples, 1 / sample_rate)
    air = torch.fft.irfft(torch.fft.rfft(white) * hertz / (1500 + hertz**2 / 1500), samples)
    air *= at_every_sample(0.04 * breath + choose.uniform(0.004, 0.012) * loudness)
    return voice + air + 1e-4 * white, f0 * (at_every_sample(loudness) > 0.02)


def _perform(choose: random.Random, steps: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The controls: pitch in Hz `(steps,)`, formants `(4, steps)`, and the voice's and breath's loudness."""
    tonic, degree = choose.randint(46, 65), choose.randrange(len(_SCALE))
    rows: list[tuple[float, ...]] = []
    while len(rows) < steps:
        degree = min(max(degree + choose.choice((-2, -1, -1, 1, 1, 2)), 0), len(_SCALE) - 1)
        vowel, loudness = choose.choice(_VOWELS), choose.uniform(0.5, 1.0)
        for step in range(round(choose.choice((0.25, 0.25, 0.5, 0.9)) * _CONTROL_RATE)):
            growth = min(step / (0.4 * _CONTROL_RATE), 1.0)  # vibrato grows as a note is held
            rows.append((tonic + _SCALE[degree], growth, loudness, *vowel))
    controls = torch.tensor(rows[:steps], dtype=torch.float32).T
    controls = F.avg_pool1d(controls, 13, stride=1, padding=6, count_include_pad=False)  # legato
    note, depth, level, formants = controls[0], controls[1], controls[2], controls[3:]

    time = torch.arange(steps) / _CONTROL_RATE
    vibrato = choose.uniform(0.2, 0.5) * depth * torch.sin(2 * math.pi * choose.uniform(5, 6.5) * time)
    onset, end = min(0.45, 0.2 * steps / _CONTROL_RATE), 0.97 * steps / _CONTROL_RATE
    singing = ((time - onset) / 0.06).clamp(0, 1) * ((end - time) / 0.12).clamp(0, 1)
    breath = torch.sin(math.pi * (time / (0.85 * onset)).clamp(max=1)).square()
    vocal_tract = 0.92 + (tonic - 46) / 90  # higher voices have higher formants
    return 440 * 2 ** ((note + vibrato - 69) / 12), formants * vocal_tract, level * singing, breath


def _resonance(hertz: Tensor, formants: Tensor) -> Tensor:
    """The gain at `hertz` of one resonator a formant, in series, over a floor that stands for higher ones."""
    bandwidths = torch.tensor(_BANDWIDTHS)[:, None]
    return (formants**2 / torch.hypot(formants**2 - hertz**2, bandwidths * hertz)).prod(0) + 0.02
