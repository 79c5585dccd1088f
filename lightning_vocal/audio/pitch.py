"""Pitch tracking: peaks of each frame's autocorrelation, joined by the best path through them.

The method is that of Boersma (1993), "Accurate short-term analysis of the fundamental frequency and the
harmonics-to-noise ratio of a sampled sound".
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.errors import UsageError

F0_RANGE = (50.0, 2200.0)
TRACKER_VERSION = 1  # raise it when results change, so that cached pitch is tracked again

_PERIODS_PER_WINDOW = 3  # of f_min
_CANDIDATES = 7  # voiced ones a frame
_VOICING_THRESHOLD = 0.6  # the normalized autocorrelation at which a frame is as likely voiced as not
_QUIET_DB, _SILENT_DB = -30.0, -50.0  # below the loudest frame; between them the threshold rises by 1
_OCTAVE_BONUS = 0.02  # a periodic sound repeats at every multiple of its period: prefer the shortest
_JUMP_COST = 0.5  # an octave, at a hop of 10 ms
_SWITCH_COST = 0.4  # between voiced and unvoiced, at a hop of 10 ms
_BLOCK_FRAMES = 256  # analysed at once on the CPU, where they should stay in its cache


@torch.no_grad()
def track_pitch(
    audio: Tensor,
    sample_rate: int,
    hop_seconds: float = 0.01,
    *,
    f_min: float = F0_RANGE[0],
    f_max: float = F0_RANGE[1],
) -> Tensor:
    """Follow the fundamental frequency of one voice.

    Args:
        audio: `(..., samples)`, on any device. Rows are tracked independently, whatever their gain.
        sample_rate: The rate of `audio`.
        hop_seconds: Frame `i` is centred at `i * hop_seconds`; it need not be a whole number of samples.
        f_min: The lowest pitch to look for, in Hz. The window is three of its periods long.
        f_max: The highest.

    Returns:
        `(..., 1 + samples // hop)` in Hz, float32, with 0 where the sound is unvoiced.
    """
    if not 0 < f_min < f_max <= sample_rate / 2:
        raise UsageError(
            f"track_pitch needs 0 < f_min < f_max <= sample_rate / 2, not {f_min}, {f_max} and {sample_rate}."
        )
    hop, frames = hop_seconds * sample_rate, count_frames(audio, sample_rate, hop_seconds)
    rows = audio.reshape(math.prod(audio.shape[:-1]), audio.shape[-1])
    centres = (torch.arange(frames, dtype=torch.float64) * hop).round().long().to(audio.device)
    half = round(_PERIODS_PER_WINDOW / 2 * sample_rate / f_min)
    windows = F.pad(rows.float(), (half, half + 1)).unfold(-1, 2 * half + 1, 1)
    block = max(1, _BLOCK_FRAMES * (1 if audio.is_cpu else 16) // max(1, len(rows)))
    with torch.autocast(audio.device.type, enabled=False):
        found = [_candidates(windows[:, part], sample_rate, f_min, f_max) for part in centres.split(block)]
        f0, strength, power = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
        return _choose(f0, strength, power, hop_seconds).reshape(*audio.shape[:-1], frames)


def count_frames(audio: Tensor, sample_rate: int, hop_seconds: float) -> int:
    """The number of frames in `(..., samples)`. Refuses what no tracker can follow."""
    hop = hop_seconds * sample_rate
    if not hop >= 1:
        raise UsageError(f"hop_seconds must be at least one sample, not {hop_seconds}.")
    if not audio.isfinite().all():
        raise UsageError("Cannot track the pitch of audio that holds NaN or infinity.")
    return 1 + int(audio.shape[-1] / hop + 1e-6)


def _candidates(
    frames: Tensor, sample_rate: int, f_min: float, f_max: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Map `(rows, frames, window)` to the f0 and strength `(rows, frames, candidates)`, and the power."""
    window = torch.hann_window(frames.shape[-1], periodic=False, dtype=frames.dtype, device=frames.device)
    frames = (frames - frames.mean(-1, keepdim=True)) * window
    cutoff = max(5000.0, 3 * f_max)
    correlation, lag_rate = _autocorrelation(frames, sample_rate, cutoff)
    taper, _ = _autocorrelation(window, sample_rate, cutoff)

    power = correlation[..., 0]
    first, last = int(lag_rate / f_max), math.ceil(lag_rate / f_min)
    span = slice(first - 1, last + 2)
    correlation = correlation[..., span] / power[..., None].clamp_min(1e-30) * (taper[0] / taper[span])
    before, at, after = correlation[..., :-2], correlation[..., 1:-1], correlation[..., 2:]

    # The vertex of the parabola through each peak and its neighbours.
    slope = (after - before) / 2
    shift = (slope / (2 * at - before - after).clamp_min(1e-12)).clamp(-0.5, 0.5)
    f0 = lag_rate / (torch.arange(first, last + 1, device=frames.device) + shift)
    height = at + slope * shift / 2
    height = torch.where(height > 1, 1 / height, height)  # only a changing level exceeds 1
    strength = height + _OCTAVE_BONUS * (f0 / f_max).log2()
    strength = strength.masked_fill(~((at > before) & (at >= after)), -math.inf)
    strength, best = strength.topk(min(_CANDIDATES, strength.shape[-1]))
    return f0.gather(-1, best), strength, power


def _autocorrelation(frames: Tensor, sample_rate: int, cutoff: float) -> tuple[Tensor, float]:
    """Return the autocorrelation of `(..., window)` faded out towards `cutoff` Hz, and its lags a second.

    The lags are spaced by the cutoff, not by the sample rate, so that peaks are as sharp at any rate.
    """
    n_fft = 2 ** math.ceil(math.log2(frames.shape[-1] * (1 + 1.2 / _PERIODS_PER_WINDOW)))
    bins = cutoff * n_fft / sample_rate
    spectrum = torch.fft.rfft(frames, n_fft)[..., : int(bins)]
    fade = (torch.arange(spectrum.shape[-1]).to(frames) * (math.pi / 2 / bins)).cos().square()
    lags = 2 ** math.ceil(math.log2(4 * bins))
    power = (spectrum.real.square() + spectrum.imag.square()) * fade
    return torch.fft.irfft(power, lags), sample_rate * lags / n_fft


def _choose(f0: Tensor, strength: Tensor, power: Tensor, hop_seconds: float) -> Tensor:
    """Pick one of each frame's candidates, or none: `(rows, frames, candidates)` to `(rows, frames)`."""
    level = 10 * (power / power.amax(-1, keepdim=True).clamp_min(1e-30)).clamp_min(1e-12).log10()
    unvoiced = _VOICING_THRESHOLD + ((level - _QUIET_DB) / (_SILENT_DB - _QUIET_DB)).clamp_min(0)
    cost = F.pad(unvoiced[..., None] - strength, (1, 0))  # state 0 is unvoiced
    octave = F.pad(f0.log2(), (1, 0))

    step = _JUMP_COST * (octave[:, :-1, :, None] - octave[:, 1:, None, :]).abs()
    step[..., 0, 1:] = step[..., 1:, 0] = _SWITCH_COST
    step = step * (0.01 / hop_seconds) + cost[:, 1:, None, :]
    return F.pad(f0, (1, 0)).gather(-1, _cheapest_path(cost[:, 0], step)[..., None])[..., 0]


def _cheapest_path(start: Tensor, step: Tensor) -> Tensor:
    """Viterbi's path `(rows, frames)` in log(frames) rounds, which join neighbouring steps in pairs.

    Args:
        start: `(rows, states)`, the cost of each state in the first frame.
        step: `(rows, frames - 1, states, states)`, the cost of moving from one state to another.
    """
    rows, steps, states, _ = step.shape
    if steps == 0:
        return start.argmin(-1, keepdim=True)
    step = F.pad(step, (0, 0, 0, 0, 0, 2 ** (steps - 1).bit_length() - steps))  # free steps change nothing
    middles = []
    while step.shape[1] > 1:
        step, middle = (step[:, 0::2, :, :, None] + step[:, 1::2, None, :, :]).min(-2)
        step = step - step.amin((-2, -1), keepdim=True)  # keeps float32 precise over a long recording
        middles.append(middle.flatten(-2).byte())

    ends = (start[:, :, None] + step[:, 0]).flatten(-2).argmin(-1)
    path = torch.stack([ends // states, ends % states], dim=-1)
    for middle in reversed(middles):
        finer = path.new_empty(rows, 2 * path.shape[1] - 1)
        finer[:, 0::2] = path
        finer[:, 1::2] = middle.gather(-1, (path[:, :-1] * states + path[:, 1:])[..., None])[..., 0]
        path = finer
    return path[:, : steps + 1]
