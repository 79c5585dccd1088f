"""Pitch curves as vocoders take them: one value for each mel frame, with or without unvoiced gaps."""

import torch
from torch import Tensor

from lightning_vocal.audio.mel import MelSpec
from lightning_vocal.audio.pitch import track_pitch

F0_RANGE = (65.0, 1400.0)


def frame_pitch(audio: Tensor, mel_spec: MelSpec, f0_range: tuple[float, float] = F0_RANGE) -> Tensor:
    """The f0 that goes with `mel_spec(audio)`: `(..., samples)` to `(..., frames)`, 0 where unvoiced."""
    rate, hop = mel_spec.sample_rate, mel_spec.hop_length
    f0 = track_pitch(audio, rate, hop / rate, f_min=f0_range[0], f_max=f0_range[1])
    return f0[..., : audio.shape[-1] // hop]


def fill_unvoiced(f0: Tensor) -> Tensor:
    """Carry the pitch `(batch, frames)` through its zeros, along straight lines in log frequency.

    DiffSinger and the community's vocoders work with such curves. A row with no pitch becomes A3.
    """
    frames = f0.shape[-1]
    position = torch.arange(frames, device=f0.device).expand_as(f0)
    before = position.where(f0 > 0, -1).cummax(-1).values
    after = position.where(f0 > 0, frames).flip(-1).cummin(-1).values.flip(-1)
    before, after = before.where(before >= 0, after), after.where(after < frames, before)
    left, right = (f0.gather(-1, index.clamp(0, frames - 1)) for index in (before, after))
    share = (position - before) / (after - before).clamp(min=1)
    return (left * (right / left) ** share).where(left > 0, 220.0)
