"""Changes to a batch's mel, which a generator must learn to undo. They never wait for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder import transpose_mel

_MAX_ERROR = 0.1  # the deviation of the noise added to a blurred mel, in its own log units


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
