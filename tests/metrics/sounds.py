"""Sounds with known answers."""

import math

import torch

from lightning_vocal.metrics import mcd


def sing(midi, seconds=0.3, rate=16000, *, vibrato=0.3, seed=0):
    """One note of `seconds` for each pitch in `midi` (None is a rest), each on a vowel of its own."""
    samples = round(seconds * rate)
    time = torch.arange(samples, dtype=torch.float64) / rate
    notes = []
    for index, pitch in enumerate(midi):
        if pitch is None:
            notes.append(torch.zeros_like(time))
            continue
        f0 = hertz(pitch + vibrato * (2 * math.pi * 5.5 * time).sin())
        harmonics = torch.arange(1, int(min(rate / 2.2, 6000) / hertz(pitch)) + 1)[:, None]
        formant = 600 + 700 * (index % 4)
        gains = (0.3 + 2 * (-(((harmonics * f0 - formant) / 400) ** 2)).exp()) / harmonics
        notes.append((gains * (harmonics * 2 * math.pi * f0.cumsum(0) / rate).sin()).sum(0))
    noise = torch.randn(samples * len(midi), generator=torch.Generator().manual_seed(seed))
    return 0.2 * torch.cat(notes).float() + 3e-4 * noise


def hertz(midi):
    return 440 * 2 ** ((midi - 69) / 12)


def mel_cepstra(audio, rate):
    return mcd.mel_cepstra([audio], rate, audio.device)[0]
