"""Distances between spectrograms, frame by frame."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import Clip, MelSpec, resample
from lightning_vocal.errors import require_choice
from lightning_vocal.metrics.base import ScoreInfo
from lightning_vocal.metrics.dtw import aligned
from lightning_vocal.metrics.waveforms import Align, FeatureMetric, Float32Metric, Pending, paired

_RESOLUTIONS = ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))  # n_fft, hop and window, in samples
_BLOCK_SAMPLES = 2**17  # of frames, on the CPU, where they should stay in its cache


class MelDistance(FeatureMetric):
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

    def _choose(self, clip: Clip) -> list[Tensor]:
        return paired(clip, "mel_l1", self.align)

    def _analyse(self, audio: Tensor, rate: int) -> Tensor:
        n_fft = 2 ** round(math.log2(2048 * rate / 44100))  # the default `MelSpec`'s, or its nearest like
        spec = self.mel_spec or MelSpec(rate, n_fft, n_fft, n_fft // 4, f_max=min(16000.0, rate / 2))
        return spec(self._sent(resample(audio, rate, spec.sample_rate))).T

    def _score(self, clip: Clip, ours: Tensor, theirs: Tensor) -> Pending:
        if not len(ours) or not len(theirs):
            return {}
        return {"mel_l1": torch.sub(*aligned(ours, theirs, self.align)).abs().mean(dtype=torch.float64)}


class MultiResolutionSTFT(Float32Metric):
    """`mstft`: spectral convergence plus log-magnitude distance, at auraloss's three resolutions."""

    score_info: ClassVar = {"mstft": ScoreInfo("M-STFT", False)}

    def _score(self, clip: Clip) -> Pending:
        waveforms = paired(clip, "mstft")
        if not waveforms or len(waveforms[0]) <= max(n_fft for n_fft, _, _ in _RESOLUTIONS) // 2:
            return {}
        pair = self._sent(torch.stack(waveforms))
        return {"mstft": sum(_stft_distance(pair, *sizes) for sizes in _RESOLUTIONS) / len(_RESOLUTIONS)}


def _stft_distance(pair: Tensor, n_fft: int, hop: int, width: int) -> Tensor:
    """Compare the generated and reference rows of `(2, samples)`, a block of frames at a time."""
    window = F.pad(torch.hann_window(width, dtype=pair.dtype, device=pair.device), (0, n_fft - width))
    frames = F.pad(F.pad(pair, (width // 2,) * 2, mode="reflect"), (0, n_fft - width)).unfold(-1, n_fft, hop)
    sums: list[Tensor] = []
    for block in frames.split(_BLOCK_SAMPLES * (1 if pair.is_cpu else 256) // n_fft, dim=1):
        spectrum = torch.fft.rfft(block * window)
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).clamp_min_(1e-8)
        sums += power[1].sum(), torch.div(*power).log_().abs_().sum()
        sums.append(torch.sub(*power.sqrt_()).square_().sum())
    energy, log_error, error = torch.stack(sums).view(-1, 3).sum(0, dtype=torch.float64)
    return (error / energy).sqrt() + log_error / 2 / (frames.shape[1] * (n_fft // 2 + 1))
