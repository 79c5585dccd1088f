"""Where a voice sings and whose it is, from the voice detector and the embedding model."""

from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, Clip, PitchTracker, Tracker, resample
from lightning_vocal.inference import (
    EMBEDDER_SOURCE,
    FRAME_STEP,
    SAMPLE_RATE,
    SEGMENTER_SOURCE,
    WINDOW_SAMPLES,
    Activity,
    Embedder,
    Segmenter,
    window_starts,
)
from lightning_vocal.metrics.base import Row, ScoreInfo
from lightning_vocal.metrics.models import ModelMetric
from lightning_vocal.metrics.waveforms import FeatureMetric, paired

_MIN_FRAMES = 4  # the Segmenter hears nothing in less
_MIN_VOICED_FRAMES = 15  # a quarter of a second: three of the embedder's steps, to take a deviation over
_CUDA_GRAPH = False  # clips differ in length, so few graphs would ever be replayed


class _VoiceMetric(ModelMetric, FeatureMetric):
    """A metric that finds the voice first. Its model is a tuple that starts with the Segmenter."""

    def __init__(self, tracker: PitchTracker, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._tracker = tracker

    def unload(self) -> None:
        for model in self._loaded or ():
            model.close()
        super().unload()

    def _hear(self, audio: Tensor, sample_rate: int) -> tuple[Tensor, Activity]:
        """The audio at the models' rate and on their device, and where it is sung."""
        segmenter, audio = self._loaded[0], self._sent(resample(audio, sample_rate, SAMPLE_RATE))
        return audio, segmenter.activity(audio, tracker=self._tracker.method, f0_range=self._tracker.f0_range)


class VoiceActivity(_VoiceMetric):
    """Where someone sings, as `Segmenter.activity` hears it.

    `voice_agreement` is the share of frames in which clip and reference agree on whether someone sings.
    `overlap_share` is the share of the clip's sung frames that hold a second voice.

    Args:
        weights: The Segmenter's: a hub name, a file or a folder.
        tracker: As for `Segmenter.activity`.
        f0_range: The lowest and highest pitch to look for, in Hz.
    """

    score_info: ClassVar = {
        "voice_agreement": ScoreInfo("Voice agreement", True),
        "overlap_share": ScoreInfo("Overlap share", False),
    }

    def __init__(
        self,
        weights: str | Path = SEGMENTER_SOURCE,
        *,
        tracker: Tracker = None,
        f0_range: tuple[float, float] = F0_RANGE,
        **kwargs: Any,
    ) -> None:
        super().__init__(PitchTracker(tracker, f0_range), **kwargs)
        self.weights = weights

    def _build(self, device: torch.device) -> tuple[Segmenter]:
        return (Segmenter.from_pretrained(self.weights, device=device, cuda_graph=_CUDA_GRAPH),)

    def _choose(self, clip: Clip) -> list[Tensor]:
        return super()._choose(clip) if paired(clip, "voice_agreement") else [clip.audio]

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        return torch.stack(self._hear(audio, sample_rate)[1])

    def _score(self, clip: Clip, ours: Tensor, theirs: Tensor | None = None) -> Row:
        row, (voice, overlap) = {}, ours
        if theirs is not None and (frames := min(len(voice), len(theirs[0]))) >= _MIN_FRAMES:
            row["voice_agreement"] = int((voice[:frames] == theirs[0, :frames]).sum()) / frames
        if sung := int(voice.sum()):
            row["overlap_share"] = int(overlap.sum()) / sung
        return row


class SingerSimilarity(_VoiceMetric):
    """`singer_similarity`: the cosine of a clip's voice embedding and its prompt's, or else its reference's.

    Only the frames in which someone sings are embedded.

    Args:
        weights: The Embedder's: a hub name, a file or a folder.
        segmenter_weights: The Segmenter's, likewise.
        tracker: As for `Segmenter.activity`.
        f0_range: The lowest and highest pitch to look for, in Hz.
    """

    score_info: ClassVar = {"singer_similarity": ScoreInfo("Singer similarity", True)}

    def __init__(
        self,
        weights: str | Path = EMBEDDER_SOURCE,
        segmenter_weights: str | Path = SEGMENTER_SOURCE,
        *,
        tracker: Tracker = None,
        f0_range: tuple[float, float] = F0_RANGE,
        **kwargs: Any,
    ) -> None:
        super().__init__(PitchTracker(tracker, f0_range), **kwargs)
        self.weights, self.segmenter_weights = weights, segmenter_weights

    def _build(self, device: torch.device) -> tuple[Segmenter, Embedder]:
        embedder = Embedder.from_pretrained(self.weights, device=device, cuda_graph=_CUDA_GRAPH)
        segmenter = Segmenter.from_pretrained(self.segmenter_weights, device=device, cuda_graph=_CUDA_GRAPH)
        return segmenter, embedder

    def _choose(self, clip: Clip) -> list[Tensor]:
        target = clip.reference if clip.prompt is None else clip.prompt
        return [] if target is None else [clip.audio, target]

    def _score(self, clip: Clip, ours: Tensor, theirs: Tensor) -> Row:
        if not (ours.any() and theirs.any()):
            return {}
        return {"singer_similarity": F.cosine_similarity(ours, theirs, dim=0).item()}

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        """The unit embeddings of a sound's windows, summed by their sung frames. 0 if there are none."""
        embedder = self._loaded[1]
        audio, (voice, _) = self._hear(audio, sample_rate)
        total, unused = torch.zeros((), dtype=torch.float64), voice.float()
        for start in window_starts(len(audio), WINDOW_SAMPLES):
            frames = slice(start // FRAME_STEP, (start + WINDOW_SAMPLES) // FRAME_STEP)
            mask, unused[frames] = unused[frames].clone(), 0  # the last window reaches back
            if mask.sum() >= _MIN_VOICED_FRAMES:
                fbank = embedder.fbank(audio[None, start : start + WINDOW_SAMPLES])
                embedding = embedder(fbank, self._sent(mask[None, None]))[0, 0].cpu().double()
                total = total + mask.sum() * F.normalize(embedding, dim=0)
        return total
