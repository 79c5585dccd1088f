"""Whether a clip is a tone where its reference is a tone, and noise where that is noise."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, Clip, PitchTracker, Tracker, fill_unvoiced
from lightning_vocal.metrics.base import ScoreInfo
from lightning_vocal.metrics.waveforms import FeatureMetric, Pending, paired

_BANDS = ((50, 1000), (1000, 3000), (3000, 6000), (6000, 10000))  # in Hz
_HOP_SECONDS, _WINDOW_SECONDS = 0.01, 0.04
_FRAME_DB, _BAND_DB = 50, 60  # what counts: a frame this near the loudest, and a band this near its frame
_NO_PITCH = 220.0  # the period to look at where nothing is voiced
_BLOCK_FRAMES = 1024


class Periodicity(FeatureMetric):
    """Compares how periodic a clip and its reference are, in four bands up to 10 kHz and every 10 ms.

    A band's periodicity is its correlation with itself one period later: near 0 for noise and 1 for a tone.
    `periodicity_error` is the mean absolute difference. `unvoiced_buzz` is how much more periodic the clip is
    where the reference is unvoiced, as when "sh" is sung as a tone.

    Args:
        tracker: As for `PitchAccuracy`. A function must give a pitch every 10 ms.
        f0_range: The lowest and highest pitch that a named tracker looks for, in Hz.

    Examples:
        >>> buzz = (torch.arange(16000) % 80 == 0).float()
        >>> Periodicity().score([Clip(buzz, 16000, reference=torch.randn(16000))])[0]["unvoiced_buzz"] > 0.6
        True
    """

    score_info: ClassVar = {
        "periodicity_error": ScoreInfo("Periodicity error", False),
        "unvoiced_buzz": ScoreInfo("Unvoiced buzz", False),
    }
    higher_is_better = False

    def __init__(
        self, tracker: Tracker = None, *, f0_range: tuple[float, float] = F0_RANGE, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._tracker = PitchTracker(tracker, f0_range)

    def _choose(self, clip: Clip) -> list[Tensor]:
        return paired(clip, "the periodicity scores")

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        return self._tracker(audio, sample_rate, _HOP_SECONDS, self._where)

    def _score(self, clip: Clip, *tracks: Tensor) -> Pending:
        # Both are tried at both pitches: a clip may be out of tune, or buzz at a pitch of its own.
        f0 = self._sent(torch.stack(tracks))
        measure = partial(band_periodicity, sample_rate=clip.sample_rate, pitches=fill_unvoiced(f0))
        (ours, _), (theirs, power) = (measure(self._sent(audio)) for audio in self._choose(clip))
        total = power.sum(1, keepdim=True)
        heard = (total >= total.max() * 10 ** (-_FRAME_DB / 10)) & (power >= total * 10 ** (-_BAND_DB / 10))
        excess = (ours - theirs).where(heard, math.nan)
        buzz = excess.where(f0[1, :, None] == 0, math.nan).nanmean().relu()
        return {"periodicity_error": excess.abs().nanmean(), "unvoiced_buzz": buzz}


def band_periodicity(
    audio: Tensor, sample_rate: int, pitches: Tensor, bands: tuple[tuple[int, int], ...] = _BANDS
) -> tuple[Tensor, Tensor]:
    """The periodicity at the best of `pitches` `(curves, frames)`, and the power. Both are `(frames, bands)`.

    It is the envelope of the autocorrelation, which a small error in the period barely changes.
    """
    width = round(_WINDOW_SECONDS * sample_rate)
    size = 2 ** math.ceil(math.log2(1.5 * width))
    window = torch.hann_window(width, dtype=audio.dtype, device=audio.device)
    hertz = torch.fft.rfftfreq(size, 1 / sample_rate, dtype=audio.dtype, device=audio.device)
    members = torch.stack([(low <= hertz) & (hertz < high) for low, high in bands], dim=1).to(audio)
    pieces = F.pad(audio, (width // 2, width)).unfold(0, width, 1)
    centres = torch.arange(pitches.shape[1], device=audio.device).double() * _HOP_SECONDS * sample_rate
    periods = (1 / pitches.where(pitches > 0, _NO_PITCH)).clamp(max=_WINDOW_SECONDS / 2)
    correlations, powers = [], []
    for at, period in zip(centres.split(_BLOCK_FRAMES), periods.split(_BLOCK_FRAMES, 1), strict=True):
        energy = torch.fft.rfft(pieces[at.round().long().clamp(max=len(audio))] * window, size).abs().square()
        angle, turn = 2 * math.pi * period[..., None] * hertz, 2 * math.pi * period / _WINDOW_SECONDS
        # The Hann window's own autocorrelation, from Boersma (1993).
        taper = (1 - turn / (2 * math.pi)) * (2 + turn.cos()) / 3 + turn.sin() / (2 * math.pi)
        envelope = torch.hypot((energy * angle.cos()) @ members, (energy * angle.sin()) @ members)
        correlations.append((envelope / taper[..., None]).amax(0))
        powers.append(energy @ members)
    power = torch.cat(powers)
    return (torch.cat(correlations) / power.clamp(min=1e-30)).clamp(max=1), power
