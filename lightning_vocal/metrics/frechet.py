"""The distance between the generated set and the real one, as two Gaussians of embeddings."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from lightning_vocal.audio import Clip
from lightning_vocal.errors import HookError
from lightning_vocal.metrics.base import ClipMetric, ScoreInfo
from lightning_vocal.metrics.cache import Sound
from lightning_vocal.metrics.models import ModelMetric
from lightning_vocal.metrics.waveforms import on_host
from lightning_vocal.metrics.whisper import WHISPER_SOURCE, load_whisper

Embed = Callable[[Tensor, int], Any]


class FrechetDistance(ModelMetric):
    """`fad`: the Fréchet distance between the embeddings of all clips and of all references.

    It has one value for the whole set, and none for a clip. It falls as the set grows, so compare it only on
    the same clips. With no more frames than the embedding has dimensions, it warns.

    Args:
        embedder: The hub name or folder of a Whisper model, whose encoder gives 50 frames a second and needs
            the `lyrics` extra; or any `embedder(audio, sample_rate)` that maps `(samples,)` to
            `(frames, dimensions)`. Of a `Module`, a copy is moved to the device and put in eval mode.
    """

    score_info: ClassVar = {"fad": ScoreInfo("FAD", False)}

    higher_is_better = False
    embedder: str | Path | Embed
    _moments: list[Tensor]
    score = ClipMetric.score

    def __init__(self, embedder: str | Path | Embed = WHISPER_SOURCE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        object.__setattr__(self, "embedder", embedder)  # past Module, which would make it a submodule
        self.add_state("_moments", [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._moments = [_pack(None).to(self.device)]  # a rank with no clips must still send the right type

    def _build(self, device: torch.device) -> Callable[[list[Sound]], list[Tensor]]:
        if isinstance(self.embedder, str | Path):
            return load_whisper(self.embedder, device).embed
        is_module = isinstance(self.embedder, torch.nn.Module)
        embedder: Any = self.embedder
        return partial(self._embed, copy.deepcopy(embedder).to(device).eval() if is_module else embedder)

    def _embed(self, embedder: Embed, sounds: list[Sound]) -> list[Tensor]:
        found = [torch.as_tensor(embedder(self._sent(sound.audio), sound.sample_rate)) for sound in sounds]
        if shapes := [tuple(frames.shape) for frames in found if frames.ndim != 2]:
            raise HookError(f"The embedder must give (frames, dimensions), not shape {shapes[0]}.")
        return on_host(found)

    def update(self, clips: Sequence[Clip]) -> None:
        """Add the frames of the clips, and of their references, to the two sets."""
        if not clips:
            return
        with self._scoring(clips) as clips:
            generated = self._loaded([Sound(clip.audio, clip.sample_rate) for clip in clips])
            sounds = [Sound(c.reference, c.sample_rate, True) for c in clips if c.reference is not None]
            real = self._references.analysed(self._loaded, sounds) or [generated[0][:0]]
            moments = torch.stack([_moments(generated), _moments(real)])
        earlier = _unpack(self._moments)
        self._moments = [_pack(moments if earlier is None else earlier + moments).to(self.device)]

    def compute(self) -> dict[str, Tensor]:
        """Return `fad`, or nothing while either set has fewer than two frames."""
        moments = _unpack(self._moments)
        if moments is None or (frames := int(moments[:, 0, 0].min())) < 2:
            return {}
        if frames <= (dimensions := moments.shape[1] - 1):
            warnings.warn(
                f"fad is unreliable: {frames} frames are too few for a covariance of {dimensions} "
                "dimensions. Score more audio.",
                stacklevel=2,
            )
        (mean, root), (real_mean, real_root) = map(_gaussian, moments)
        spread = (
            root.square().sum()
            + real_root.square().sum()
            - 2 * torch.linalg.svdvals(root.T @ real_root).sum()
        )
        return self._as_tensors({"fad": max(0.0, ((mean - real_mean).square().sum() + spread).item())})


def _moments(embeddings: list[Tensor]) -> Tensor:
    """Σ [1, x]ᵀ [1, x] over the frames x: their count, their sum and their products in one matrix."""
    frames = F.pad(torch.cat(embeddings).double(), (1, 0), value=1)
    if not frames.isfinite().all():
        raise ValueError("The embedder gave NaN or infinity.")
    return frames.T @ frames


def _gaussian(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and a matrix R with R Rᵀ the covariance. Tr √(C₁ C₂) sums R₁ᵀ R₂'s singular values."""
    count, mean = moments[0, 0], moments[0, 1:] / moments[0, 0]
    values, vectors = torch.linalg.eigh((moments[1:, 1:] - count * mean.outer(mean)) / (count - 1))
    return mean, vectors * values.where(values > 1e-12 * values.max(), 0).sqrt()  # the rest is rounding


# The state holds the bits of float64 as integers, which any device takes and no cast of a model rounds. Each
# record starts with the size of its matrices, and the records of several ranks are simply joined.
def _pack(moments: Tensor | None) -> Tensor:
    if moments is None:
        return torch.zeros(0, dtype=torch.int64)
    return F.pad(moments.flatten().view(torch.int64), (1, 0), value=moments.shape[1])


def _unpack(state: list[Tensor] | Tensor) -> Tensor | None:
    records = dim_zero_cat(state).cpu()
    if not len(records):
        return None
    size = int(records[0])
    return records.view(-1, 1 + 2 * size**2)[:, 1:].view(torch.float64).sum(0).view(2, size, size)
