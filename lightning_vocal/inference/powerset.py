"""From the Segmenter's seven classes to its three speakers."""

import torch
from torch import Tensor

# Nobody; each speaker alone; each pair.
_SPEAKERS = ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1))


def speaker_activity(log_probs: Tensor) -> Tensor:
    """`(..., frames, 7)` to `(..., frames, 3)`: 1 where the likeliest class has that speaker, else 0.

    Speakers are numbered afresh in every window.
    """
    return torch.tensor(_SPEAKERS, dtype=torch.float32, device=log_probs.device)[log_probs.argmax(-1)]
