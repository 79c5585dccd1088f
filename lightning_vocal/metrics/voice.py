"""Where a voice sings and whose it is, from the segmentation and embedding models."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import Clip, resample
from lightning_vocal.inference import (
    EMBEDDER_SOURCE,
    FRAME_STEP,
    SAMPLE_RATE,
    SEGMENTER_SOURCE,
    WINDOW_SAMPLES,
    Embedder,
    Segmenter,
    speaker_activity,
)
from lightning_vocal.metrics.cache import ReferenceCache, Sound
from lightning_vocal.metrics.models import ModelMetric
from lightning_vocal.metrics.waveforms import Scores, common_length, in_float32

_WINDOW_FRAMES = Segmenter.num_frames(WINDOW_SAMPLES)
_MIN_VOICED_FRAMES = 15  # a quarter of a second: three of the embedder's steps, to take a deviation over
_BATCH_WINDOWS = 16
_CUDA_GRAPH = False  # clips differ in length, so few graphs would ever be replayed


class VoiceActivity(ModelMetric):
    """Where the segmentation model hears a voice.

    `voice_agreement` is the share of frames in which clip and reference agree on whether someone sings.
    `overlap_share` is the share of the clip's sung frames that hold a second voice.

    Args:
        weights: The Segmenter's: a hub name, a file or a folder.
    """

    def __init__(self, weights: str | Path = SEGMENTER_SOURCE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weights = weights
        self._references = ReferenceCache()

    def _build(self, device: torch.device) -> Segmenter:
        return Segmenter.from_pretrained(self.weights, device=device, cuda_graph=_CUDA_GRAPH)

    def unload(self) -> None:
        if self._loaded is not None:
            self._loaded[0].close()
        super().unload()

    @in_float32
    def score(self, clips: Sequence[Clip]) -> Scores:
        generated = self._count_voices([(clip.audio, clip.sample_rate) for clip in clips])
        compared = {
            index: (clip.reference, clip.sample_rate)
            for index, clip in enumerate(clips)
            if clip.reference is not None and common_length(clip, "voice_agreement")
        }
        references = self._references.get_many(self._count_voices, list(compared.values()))
        scores: Scores = [{} for _ in clips]
        for index, theirs in zip(compared, references, strict=True):
            ours = generated[index]
            if frames := min(len(ours), len(theirs)):
                agree = (ours[:frames] > 0) == (theirs[:frames].cpu() > 0)
                scores[index]["voice_agreement"] = int(agree.sum()) / frames
        for row, voices in zip(scores, generated, strict=True):
            if sung := int((voices > 0).sum()):
                row["overlap_share"] = int((voices > 1).sum()) / sung
        return scores

    def _count_voices(self, sounds: list[Sound]) -> list[Tensor]:
        """The number of voices in each frame of each sound, `(frames,)` on the CPU."""
        if not sounds:
            return []
        parts = [[torch.zeros(0, dtype=torch.uint8)] for _ in sounds]
        for windows, voices in _segment(*self._model(sounds[0][0]), sounds):
            for window, row in zip(windows, voices, strict=True):
                parts[window.sound].append(row[window.frames])
        return [torch.cat(rows) for rows in parts]


class SingerSimilarity(ModelMetric):
    """`singer_similarity`: the cosine of a clip's voice embedding and its prompt's, or else its reference's.

    Only the frames in which someone sings are embedded.

    Args:
        weights: The Embedder's: a hub name, a file or a folder.
        segmenter_weights: The Segmenter's, likewise.
    """

    def __init__(
        self,
        weights: str | Path = EMBEDDER_SOURCE,
        segmenter_weights: str | Path = SEGMENTER_SOURCE,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.weights, self.segmenter_weights = weights, segmenter_weights
        self._references = ReferenceCache()

    def _build(self, device: torch.device) -> tuple[Embedder, Segmenter]:
        embedder = Embedder.from_pretrained(self.weights, device=device, cuda_graph=_CUDA_GRAPH)
        return embedder, Segmenter.from_pretrained(
            self.segmenter_weights, device=device, cuda_graph=_CUDA_GRAPH
        )

    def unload(self) -> None:
        for model in self._loaded[0] if self._loaded is not None else ():
            model.close()
        super().unload()

    @in_float32
    def score(self, clips: Sequence[Clip]) -> Scores:
        targets = {
            index: (target, clip.sample_rate)
            for index, clip in enumerate(clips)
            if (target := clip.reference if clip.prompt is None else clip.prompt) is not None
        }
        generated = self._embed([(clips[index].audio, clips[index].sample_rate) for index in targets])
        references = self._references.get_many(self._embed, list(targets.values()))
        scores: Scores = [{} for _ in clips]
        for index, ours, theirs in zip(targets, generated, references, strict=True):
            if ours.any() and theirs.any():
                scores[index]["singer_similarity"] = F.cosine_similarity(ours, theirs.cpu(), dim=0).item()
        return scores

    def _embed(self, sounds: list[Sound]) -> list[Tensor]:
        """Each sound's unit embeddings summed over its windows, weighted by their sung frames. 0 if none."""
        if not sounds:
            return []
        (embedder, segmenter), device = self._model(sounds[0][0])
        sums = [torch.zeros((), dtype=torch.float64) for _ in sounds]
        for windows, voices in _segment(segmenter, device, sounds):
            masks = torch.zeros_like(voices, dtype=torch.float32)
            for mask, window, row in zip(masks, windows, voices, strict=True):
                mask[window.frames] = row[window.frames] > 0
            sung = (masks.sum(1) >= _MIN_VOICED_FRAMES).nonzero()[:, 0].tolist()
            if not sung:
                continue
            audio = torch.stack([windows[index].audio for index in sung])
            embeddings = embedder(embedder.fbank(audio), masks[sung, None].to(device))[:, 0].cpu().double()
            for index, embedding in zip(sung, F.normalize(embeddings, dim=1), strict=True):
                sums[windows[index].sound] = sums[windows[index].sound] + masks[index].sum() * embedding
        return sums


class _Window(NamedTuple):
    sound: int  # which one it is cut from
    audio: Tensor  # (samples,)
    frames: slice  # those that are in no earlier window


def _segment(
    segmenter: Segmenter, device: torch.device, sounds: list[Sound]
) -> Iterator[tuple[list[_Window], Tensor]]:
    """Yield batches of equally long windows, across sounds, and their voice counts `(windows, frames)`."""
    by_length = defaultdict(list)
    for index, (audio, rate) in enumerate(sounds):
        for window in _windows(index, resample(audio, rate, SAMPLE_RATE).to(device)):
            by_length[len(window.audio)].append(window)
    for windows in by_length.values():
        for first in range(0, len(windows), _BATCH_WINDOWS):
            batch = windows[first : first + _BATCH_WINDOWS]
            log_probs = segmenter(torch.stack([window.audio for window in batch]))
            yield batch, speaker_activity(log_probs).sum(-1).byte().cpu()


def _windows(sound: int, audio: Tensor) -> Iterator[_Window]:
    """Cover each frame once. A short sound is one short window, and a long one's last window reaches back.

    Both models normalize over their window: padded with zeros, a solo is heard as nobody, or as two voices.
    """
    frames = Segmenter.num_frames(len(audio))
    samples = min(len(audio), WINDOW_SAMPLES)
    audio = F.pad(audio, (0, FRAME_STEP))  # the last window starts on a frame, so it may overhang by one
    for first in range(0, frames, _WINDOW_FRAMES):
        start = max(0, min(first, frames - _WINDOW_FRAMES))
        yield _Window(sound, audio[start * FRAME_STEP :][:samples], slice(first - start, None))
