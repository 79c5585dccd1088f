"""HiFi-GAN's losses, summed over the judges, in float32 whatever precision the networks ran in."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Judgements = Sequence[Sequence[Tensor]]  # for each judge its feature maps, of which the last is its scores


def least_squares(judgements: Judgements, target: float) -> Tensor:
    """How far the scores are from `target`: 1 for real, 0 for generated."""
    return torch.stack([(maps[-1].float() - target).square().mean() for maps in judgements]).sum()


def feature_matching(fake: Judgements, real: Judgements) -> Tensor:
    """The L1 distance between the two signals in every layer of every judge."""
    distances = [
        F.l1_loss(fake_map.float(), real_map.float())
        for fake_maps, real_maps in zip(fake, real, strict=True)
        for fake_map, real_map in zip(fake_maps, real_maps, strict=True)
    ]
    return torch.stack(distances).sum()
