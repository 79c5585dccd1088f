"""The vocoder's losses, in float32 whatever the networks' precision."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

FeatureMaps = Sequence[Sequence[Tensor]]  # for each sub-discriminator; the last map is its scores

_STFT_SIZES = (256, 1024, 2048)
_QUIETEST = 1e-4  # about the magnitude of 16-bit rounding noise


def least_squares(outputs: FeatureMaps, target: float) -> Tensor:
    """How far the scores are from `target`, 1 for real and 0 for generated, over all sub-discriminators."""
    return torch.stack([(maps[-1].float() - target).square().mean() for maps in outputs]).sum()


def feature_matching(fake: FeatureMaps, real: FeatureMaps) -> Tensor:
    """The L1 distance between the two signals in every layer of every sub-discriminator."""
    distances = [
        F.l1_loss(fake_map.float(), real_map.float())
        for fake_maps, real_maps in zip(fake, real, strict=True)
        for fake_map, real_map in zip(fake_maps, real_maps, strict=True)
    ]
    return torch.stack(distances).sum()


def multi_resolution_stft(fake: Tensor, real: Tensor) -> Tensor:
    """Parallel WaveGAN's loss between two `(batch, samples)`, averaged over three sizes of Hann window.

    At each it is spectral convergence plus the mean distance of the log magnitudes. Convergence is taken
    crop by crop, so that a quiet one counts as much as a loud one and the loss is a mean over the batch.
    """
    terms = []
    for size in _STFT_SIZES:
        window = torch.hann_window(size, dtype=torch.float32, device=fake.device)
        ours, theirs = (
            torch.stft(audio.float(), size, window=window, pad_mode="constant", return_complex=True)
            .abs()
            .clamp(min=_QUIETEST)
            for audio in (fake, real)
        )
        # Against silence the ratio has no bound, so its divisor is at least the norm of noise at -60 dBFS.
        norm = theirs.norm(dim=(1, 2)).clamp(min=1e-3 * (theirs[0].numel() * size * 3 / 8) ** 0.5)
        terms.append(((ours - theirs).norm(dim=(1, 2)) / norm).mean() + F.l1_loss(ours.log(), theirs.log()))
    return torch.stack(terms).mean()
