"""Changes to a batch's mel, which a generator must learn to undo, and to its sound. None waits for a GPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder import transpose_mel

_MAX_ERROR = 0.1  # the deviation of the noise added to a blurred mel, in its own log units
_FADE_SECONDS = 0.01
_COLOUR = 0.35  # the deviation of each of four ripples over the octaves, in nepers: about 4 dB in all


def transpose_randomly(mel: Tensor, f0: Tensor, spec: MelSpec, prob: float, semitones: float) -> Tensor:
    """With chance `prob`, move the harmonics of each item of `(batch, bins, frames)` by up to `semitones`.

    The generator must then sing the recording from a mel of the wrong pitch, which it can only do by
    following f0. A cycle through the generator itself, as openvpi's, is also satisfied by ignoring f0.
    """
    shift, chance = torch.rand(2, len(mel), device=mel.device)
    moved = transpose_mel(mel, f0, torch.exp2((2 * shift - 1) * semitones / 12), spec)
    return moved.where(chance[:, None, None] < prob, mel)


def blur_randomly(mel: Tensor, prob: float) -> Tensor:
    """Blur each item of `(batch, bins, frames)` with chance `prob`, as an acoustic model's mel is blurred.

    Each axis gets a kernel of its own, from none through a mean of three to a bell of five. A little noise
    follows, or the network would learn to invert the kernel exactly and amplify a real model's errors.
    """
    draws = torch.rand(6, len(mel), 1, 1, device=mel.device)
    blurred = mel
    for near, far in draws[:4].unflatten(0, (2, 2)):
        near = (1.5 * near).clamp(max=1)
        far = near * (far - 0.5).clamp(min=0)
        left2, left, centre, right, right2 = (
            F.pad(blurred, (2, 2), mode="replicate").unfold(-1, 5, 1).unbind(-1)
        )
        blurred = ((centre + near * (left + right) + far * (left2 + right2)) / (1 + 2 * (near + far))).mT
    blurred = blurred + _MAX_ERROR * draws[4] ** 2 * torch.randn_like(mel)
    return blurred.where(draws[5] < prob, mel)


def vary_recordings(
    batch: dict[str, Any], spec: MelSpec, consonant_prob: float, colour_prob: float
) -> dict[str, Any]:
    """The batch with made-up consonants and rests in some crops, and another microphone's colour on some.

    The mel moves by as much as the audio's own, so one that an acoustic model gave keeps its errors.
    """
    audio, f0 = batch["audio"], batch["f0"]
    hertz = torch.fft.rfftfreq(audio.shape[-1], 1 / spec.sample_rate, device=audio.device)
    octaves = hertz.clamp(min=50).log2()
    chance, place, length, centre, width, level, colour = torch.rand(7, len(audio), 1, device=audio.device)

    # A band of noise at 1 to 8 kHz, from as loud as the crop down to silence, for 30 to 200 ms.
    band = (-(((octaves - 10 - 3 * centre) / (0.5 + width)) ** 2)).exp() + 0.02
    noise = F.normalize(_filtered(torch.randn_like(audio), band)) * audio.norm(dim=1, keepdim=True)
    noise = noise * 10 ** (-2.5 * level) * (level < 0.8)
    seconds = torch.arange(audio.shape[-1], device=audio.device) / spec.sample_rate
    inside = 0.015 + 0.085 * length - (seconds - place * seconds[-1]).abs()
    share = (inside / _FADE_SECONDS + 0.5).clamp(0, 1) * (chance < consonant_prob)
    varied = torch.lerp(audio, noise, share)

    ripples = torch.arange(1, 5, device=audio.device)[:, None] * math.pi * (octaves - octaves[0]) / 9
    curve = (torch.randn(len(audio), 4, 1, device=audio.device) * ripples.cos()).sum(1) * _COLOUR
    varied = _filtered(varied, curve.exp()).where(colour < colour_prob, varied)
    varied = varied / varied.abs().amax(1, keepdim=True).clamp(min=1)
    return batch | {
        "audio": varied,
        "mel": batch["mel"] + (spec(varied) - spec(audio)),
        "f0": f0 * (share[:, spec.hop_length // 2 :: spec.hop_length] < 0.9),
    }


def _filtered(audio: Tensor, gains: Tensor) -> Tensor:
    return torch.fft.irfft(torch.fft.rfft(audio) * gains, audio.shape[-1])
