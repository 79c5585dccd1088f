"""Changing the pitch of a generator's input while its vowels and its level stay as they are."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from lightning_vocal.audio import MelSpec


def transpose_mel(mel: Tensor, f0: Tensor, ratio: float | Tensor, spec: MelSpec) -> Tensor:
    """The mel `(..., bins, frames)` with the harmonics of `f0` `(..., frames)` moved to `f0 * ratio`.

    A mel shows the low harmonics, and a vocoder that is given another f0 alone keeps singing them. So
    each peak is slid along frequency, under an envelope drawn through all of the peaks. Each frame
    keeps its energy, and one whose f0 is 0 is left as it is. `ratio` is a number or `(...)`.
    """
    hertz, log_weights = _bins(spec, mel.device)
    levels, pitch = mel.mT, f0[..., None].clamp(min=1)
    harmonic = (hertz / pitch).clamp(min=1)
    below, above = (_level_at((harmonic.floor() + step) * pitch, levels, hertz) for step in (0, 1))
    envelope = torch.lerp(below, above, harmonic.frac())
    target = pitch * (ratio[..., None, None] if isinstance(ratio, Tensor) else ratio)
    nearest = (hertz / target).round()
    offset = (hertz - nearest * target).clamp(-pitch / 2, pitch / 2)  # the window sets a peak's width
    moved = envelope + _level_at(nearest * pitch + offset, levels - envelope, hertz)

    to_energy = 2 / spec.power * (1 if spec.log_base == "e" else math.log(10))
    before, after = ((to_energy * x + log_weights).logsumexp(-1, keepdim=True) for x in (levels, moved))
    moved = (moved + (before - after) / to_energy).maximum(levels.amin(-1, keepdim=True))
    return moved.mT.where(f0[..., None, :] > 0, mel)


def bin_centres(spec: MelSpec) -> Tensor:
    """Each mel bin's mean frequency in Hz, `(bins,)`. A bin too narrow to hold any takes the one before."""
    filters = spec.filters()
    hertz = torch.fft.rfftfreq(spec.n_fft, 1 / spec.sample_rate, device=filters.device)
    return ((filters * hertz).sum(1) / filters.sum(1).clamp(min=1e-12)).cummax(0).values


@lru_cache(maxsize=16)
def _bins(spec: MelSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each bin's centre, and the log of the factor from its squared magnitude to the energy that it spans."""
    with torch.inference_mode(False):
        hertz, areas = bin_centres(spec), spec.filters().sum(1)
        weights = (torch.gradient(hertz)[0] / areas ** (2 / spec.power)).where(areas > 0, 0)
        return hertz.to(device), weights.log().to(device)


def _level_at(wanted: Tensor, levels: Tensor, hertz: Tensor) -> Tensor:
    """Interpolate `levels` `(..., bins)`, which are at `hertz`, to each frame's `wanted` frequencies."""
    right = torch.bucketize(wanted.contiguous(), hertz).clamp(1, len(hertz) - 1)
    share = (wanted - hertz[right - 1]) / (hertz[right] - hertz[right - 1]).clamp(min=1e-3)
    return torch.lerp(levels.gather(-1, right - 1), levels.gather(-1, right), share.clamp(0, 1))
