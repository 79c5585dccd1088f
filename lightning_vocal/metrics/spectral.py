"""Distances between spectrograms, frame by frame."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import Clip, MelSpec, resample
from lightning_vocal.errors import require_choice
from lightning_vocal.metrics.base import Row, ScoreInfo
from lightning_vocal.metrics.cache import ReferenceCache
from lightning_vocal.metrics.dtw import warping_path
from lightning_vocal.metrics.waveforms import Align, Float32Metric, common_length

_RESOLUTIONS = ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))  # n_fft, hop and window, in samples
_BLOCK_FRAMES = 1024


def mel_spec_for(sample_rate: int) -> MelSpec:
    """The default `MelSpec` at 44.1 kHz, and at another rate its nearest like."""
    n_fft = 2 ** round(math.log2(2048 * sample_rate / 44100))
    return MelSpec(sample_rate, n_fft, n_fft, n_fft // 4, f_max=min(16000.0, sample_rate / 2))


class MelDistance(Float32Metric):
    """`mel_l1`: the mean absolute difference of the natural-log mel spectrograms, floored at 1e-5.

    Args:
        mel_spec: The spectrogram, to whose rate clips are resampled; its log base and floor are not used.
            By default 128 bins from 40 Hz to at most 16 kHz, at each clip's own rate.
        align: "none" pairs frames by time; "dtw" by the least distance, so clips of any length are scored.
    """

    score_info: ClassVar = {"mel_l1": ScoreInfo("Mel L1", False)}

    def __init__(self, mel_spec: MelSpec | None = None, align: Align = "none", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mel_spec = mel_spec and replace(mel_spec, log_base="e", floor=1e-5)
        require_choice("align", align, ("dtw", "none"))
        self.align = align
        self._references = ReferenceCache()

    def _score(self, clip: Clip) -> Row:
        samples = None if self.align == "dtw" else common_length(clip, "mel_l1")
        if clip.reference is None or samples == 0:
            return {}
        reference = self._references.get(self._mel, clip.reference[:samples], clip.sample_rate).T
        generated = self._mel(clip.audio[:samples], clip.sample_rate).T
        if not len(generated) or not len(reference):
            return {}
        ours, theirs = warping_path(generated, reference) if self.align == "dtw" else (slice(None),) * 2
        return {"mel_l1": (generated[ours] - reference[theirs]).abs().mean(dtype=torch.float64).item()}

    def _mel(self, audio: Tensor, sample_rate: int) -> Tensor:
        spec = self.mel_spec or mel_spec_for(sample_rate)
        return spec(resample(audio, sample_rate, spec.sample_rate))


class MultiResolutionSTFT(Float32Metric):
    """`mstft`: spectral convergence plus log-magnitude distance, at auraloss's three resolutions."""

    score_info: ClassVar = {"mstft": ScoreInfo("M-STFT", False)}

    def _score(self, clip: Clip) -> Row:
        samples = common_length(clip, "mstft")
        if clip.reference is None or samples <= max(n_fft for n_fft, _, _ in _RESOLUTIONS) // 2:
            return {}
        pair = torch.stack([clip.audio[:samples], clip.reference[:samples]])
        return {"mstft": sum(_stft_distance(pair, *sizes) for sizes in _RESOLUTIONS) / len(_RESOLUTIONS)}


def _stft_distance(pair: Tensor, n_fft: int, hop: int, width: int) -> float:
    """Compare the generated and reference rows of `(2, samples)`, a block of frames at a time."""
    window = torch.hann_window(width, dtype=pair.dtype, device=pair.device)
    frames = F.pad(pair, (width // 2, width // 2), mode="reflect").unfold(-1, width, hop)
    sums = pair.new_zeros(3, dtype=torch.float64)
    for block in frames.split(_BLOCK_FRAMES, dim=1):
        spectrum = torch.fft.rfft(block * window, n_fft)
        generated, reference = (spectrum.real.square() + spectrum.imag.square()).clamp_min(1e-8).sqrt()
        terms = (generated - reference).square(), reference.square(), (generated / reference).log().abs()
        sums += torch.stack([term.sum() for term in terms])
    error, energy, log_error = sums.tolist()
    return math.sqrt(error / energy) + log_error / (frames.shape[1] * (n_fft // 2 + 1))
