"""Telling voiced frames from the mel, for an f0 that is carried through consonants and breaths."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.vocoder.generators.mel_matching import interpolation

_GROUPS, _LOWEST_HERTZ, _HIGHEST_HERTZ = 12, 100, 8000  # above that, recordings differ more than sounds do
_CHANNELS = 32
_PRIOR = 3.0  # untrained, it takes every frame for voiced


class Voicing(nn.Module):
    """A small network that gives each frame's log odds of being voiced, whatever the level."""

    def __init__(self, hertz: Tensor) -> None:
        super().__init__()
        centres = torch.linspace(_LOWEST_HERTZ**0.25, _HIGHEST_HERTZ**0.25, _GROUPS) ** 4
        groups = interpolation(centres, hertz) * (hertz < 1.25 * _HIGHEST_HERTZ)
        self.groups = nn.Buffer(F.normalize(groups, p=1).T.contiguous(), persistent=False)
        self.hertz = nn.Buffer(hertz, persistent=False)
        self.first = nn.Conv1d(3 * _GROUPS + 2, _CHANNELS, 3, padding=1)
        self.last = nn.Conv1d(_CHANNELS, 1, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, levels: Tensor, envelope: Tensor, f0: Tensor) -> Tensor:
        """Map a mel's levels and their envelope, `(batch, frames, bands)`, and f0 to `(batch, frames)`."""
        coarse, ripple, pitch = envelope @ self.groups, levels - envelope, f0.where(f0 > 1, 220.0)[..., None]
        loudness = coarse.logsumexp(-1, keepdim=True)
        comb = torch.cos(2 * math.pi * self.hertz / pitch)
        features = [
            (coarse - loudness + 4).clamp(min=-5) / 2,
            3 * ripple.abs().clamp(max=2) @ self.groups - 1,
            3 * ((ripple.exp() - 1) * comb) @ self.groups,  # whether the peaks are this pitch's harmonics
            (loudness - torch.cat([loudness[:, :1], loudness[:, :-1]], dim=1)).tanh(),
            torch.log2(pitch / 220) / 2,
        ]
        return _PRIOR + 4 * self.last(F.silu(self.first(torch.cat(features, dim=-1).mT)))[:, 0]
