"""Changing the pitch of a generator's input while its vowels stay as they are."""

import torch
from torch import Tensor

from lightning_vocal.audio import MelSpec


def transpose_mel(mel: Tensor, f0: Tensor, ratio: float, spec: MelSpec) -> Tensor:
    """The mel `(bins, frames)` with the harmonics of `f0` `(frames,)` moved to those of `f0 * ratio`.

    A mel shows the low harmonics, and a vocoder that is given another f0 alone keeps singing them. So
    the ripple is slid along frequency, under an envelope drawn through the harmonics' peaks.
    """
    hertz, levels, pitch = bin_centres(spec), mel.T, f0[:, None].clamp(min=1)
    harmonic = (hertz / pitch).clamp(min=1)
    below, above = (_level_at((harmonic.floor() + step) * pitch, levels, hertz) for step in (0, 1))
    envelope = torch.lerp(below, above, harmonic.frac())
    ripple = _level_at((hertz / ratio).expand_as(levels), levels - envelope, hertz)
    return (envelope + ripple).T.clamp(min=mel.min()).where(f0 > 0, mel)


def bin_centres(spec: MelSpec) -> Tensor:
    """Each mel bin's mean frequency in Hz, `(bins,)`. A bin too narrow to hold any takes the one before."""
    filters = spec.filters()
    hertz = torch.fft.rfftfreq(spec.n_fft, 1 / spec.sample_rate, device=filters.device)
    return (filters @ hertz / filters.sum(1).clamp(min=1e-12)).cummax(0).values


def _level_at(wanted: Tensor, levels: Tensor, hertz: Tensor) -> Tensor:
    """Interpolate `levels` `(frames, bins)`, which are at `hertz`, to each frame's `wanted` frequencies."""
    right = torch.bucketize(wanted.contiguous(), hertz).clamp(1, len(hertz) - 1)
    share = (wanted - hertz[right - 1]) / (hertz[right] - hertz[right - 1]).clamp(min=1e-3)
    return torch.lerp(levels.gather(1, right - 1), levels.gather(1, right), share.clamp(0, 1))
