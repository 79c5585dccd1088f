"""HiFi-GAN's losses, summed over the sub-discriminators, in float32 whatever the networks' precision."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

FeatureMaps = Sequence[Sequence[Tensor]]  # for each sub-discriminator; the last map is its scores


def least_squares(outputs: FeatureMaps, target: float) -> Tensor:
    """How far the scores are from `target`: 1 for real, 0 for generated."""
    return torch.stack([(maps[-1].float() - target).square().mean() for maps in outputs]).sum()


def feature_matching(fake: FeatureMaps, real: FeatureMaps) -> Tensor:
    """The L1 distance between the two signals in every layer of every sub-discriminator."""
    distances = [
        F.l1_loss(fake_map.float(), real_map.float())
        for fake_maps, real_maps in zip(fake, real, strict=True)
        for fake_map, real_map in zip(fake_maps, real_maps, strict=True)
    ]
    return torch.stack(distances).sum()
