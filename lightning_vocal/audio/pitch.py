"""Pitch tracking: peaks of each frame's periodicity, joined by the best path through them.

The method follows Boersma (1993), "Accurate short-term analysis of the fundamental frequency and the
harmonics-to-noise ratio of a sampled sound". Here noise is filtered out first, and a frame's level is
compared with the seconds around it, never with the whole recording.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio.periodicity import REACH_SECONDS, Periodicity, running
from lightning_vocal.errors import UsageError

F0_RANGE = (50.0, 2200.0)
TRACKER_VERSION = 3  # raise it when results change, so that cached pitch is tracked again

_CANDIDATES = 7  # voiced ones a frame
_VOICING_THRESHOLD = 0.55  # the periodicity at which a frame is as likely voiced as not
_OCTAVE_BONUS = 0.02  # a periodic sound repeats at every multiple of its period: prefer the shortest
_NOISY_OCTAVE_BONUS = 0.1  # times the aperiodic share, since chance then lifts some multiple higher
_HOLLOW_COST = 0.2  # two voices repeat together at a low pitch that neither sings, and where no power lies
_HOLLOW_DB, _HOLLOW_RAMP_DB = -30.0, 10.0  # that cost sets in under this share of the power
_JUMP_COST = 0.5  # an octave, at a hop of 10 ms
_SWITCH_COST = 0.4  # between voiced and unvoiced, at a hop of 10 ms
_NOTE_SECONDS = 0.2  # a shorter loud sound is a knock, and does not count as the loudest note
_TAIL_SECONDS = 0.4
_TAIL_DB = 22.0  # a sound that fell this far within _TAIL_SECONDS, and is still falling, is reverberation
_FALL_SECONDS, _FALL_DB = 0.1, 3.0
_EDGE_SECONDS, _EDGE_DB = 0.02, 15.0  # a frame this far under its neighbour holds only leakage from it
_RING_SLACK = 0.25  # the periodicity that vibrato and noise may cost a voice in that time
_SURELY_PERIODIC = 0.9  # no whisper reaches it after that time
_RAMP_DB = 20.0  # past any of these limits, this many dB make a frame unvoiced however periodic it is
_RING_SECONDS = 0.005  # a whisper's resonance is periodic for less than this, and a voice for longer
_BACKGROUND_DB = 40.0  # under the loudest note nearby
_STEADY_SECONDS, _STEADY_RATIO = 0.1, 1.4  # a note keeps its pitch so nearly for so long
_STRAY_SECONDS, _STRAY_RATIO = 0.9, 2.5  # a briefer pitch so far from all notes so near is a breath's
_MAINS_HERTZ, _MAINS_TOLERANCE = (50.0, 60.0), 0.02
_MAINS_DB = 6.0
_MAINS_MARGIN = 0.05  # under the threshold: a voice can pass through the mains' pitch, but not stay there

CONTEXT_SECONDS = REACH_SECONDS + 1
_CHUNK_FRAMES = 2048  # analysed at once on the CPU


@torch.no_grad()
def track_pitch(
    audio: Tensor,
    sample_rate: int,
    hop_seconds: float = 0.01,
    *,
    f_min: float = F0_RANGE[0],
    f_max: float = F0_RANGE[1],
    device: torch.device | str | None = None,
) -> Tensor:
    """Follow the fundamental frequency of one voice.

    A frame's result depends on the 3 s to either side of it. Mains hum at 50 or 60 Hz is unvoiced.

    Args:
        audio: `(..., samples)`, on any device. Rows are tracked independently, whatever their gain.
        sample_rate: The rate of `audio`.
        hop_seconds: Frame `i` is centred at `i * hop_seconds`; it need not be a whole number of samples.
        f_min: The lowest pitch to look for, in Hz. The longer of the two windows holds three of its periods.
        f_max: The highest.
        device: Where to track, if not where `audio` is. Audio on the CPU is checked without waiting for it.

    Returns:
        `(..., 1 + samples // hop)` in Hz, float32, with 0 where the sound is unvoiced.
    """
    if f_max == F0_RANGE[1]:
        f_max = min(f_max, sample_rate / 2)
    if not 0 < f_min < f_max <= sample_rate / 2:
        raise UsageError(
            f"track_pitch needs 0 < f_min < f_max <= sample_rate / 2, not {f_min}, {f_max} and {sample_rate}."
        )
    frames = count_frames(audio, sample_rate, hop_seconds)
    audio = audio if device is None else audio.to(device, non_blocking=audio.is_cpu)
    rows = audio.reshape(math.prod(audio.shape[:-1]), audio.shape[-1])
    f0 = torch.empty(len(rows), frames, dtype=torch.float32, device=audio.device)
    context = math.ceil(CONTEXT_SECONDS / hop_seconds)
    chunk = max(_CHUNK_FRAMES * (1 if audio.is_cpu else 8), 2 * context)
    batch = max(1, chunk // frames)
    with torch.autocast(audio.device.type, enabled=False):
        # Slightly lower than asked, so that a pitch at f_min, such as the mains', is a whole peak.
        measure = Periodicity(sample_rate, hop_seconds, f_min * (1 - _MAINS_TOLERANCE), f_max, audio.device)
        for row, start in itertools.product(range(0, len(rows), batch), range(0, frames, chunk)):
            around = range(max(0, start - context), min(frames, start + chunk + context))
            periodicity, share, level = measure(rows[row : row + batch], around)
            hertz, strength = _candidates(periodicity, share, measure.lags, measure.lag_rate)
            strength = _without_hum(hertz, strength - _threshold(level, hop_seconds), level, hop_seconds)
            path = _without_strays(_choose(hertz.clamp(f_min, f_max), strength, hop_seconds), hop_seconds)
            f0[row : row + batch, start : start + chunk] = path[:, start - around.start :][:, :chunk]
    return f0.reshape(*audio.shape[:-1], frames)


def count_frames(audio: Tensor, sample_rate: int, hop_seconds: float) -> int:
    """The number of frames in `(..., samples)`. Refuses what no tracker can follow."""
    hop = hop_seconds * sample_rate
    if not hop >= 1:
        raise UsageError(f"hop_seconds must be at least one sample, not {hop_seconds}.")
    if not audio.isfinite().all():
        raise UsageError("Cannot track the pitch of audio that holds NaN or infinity.")
    return 1 + int(audio.shape[-1] / hop + 1e-6)


def _candidates(periodicity: Tensor, share: Tensor, lags: Tensor, lag_rate: float) -> tuple[Tensor, Tensor]:
    """The likeliest peaks of `(rows, frames, lags)`: pitch and strength, `(rows, frames, candidates)`."""
    before, at, after = periodicity[..., :-2], periodicity[..., 1:-1], periodicity[..., 2:]
    # The vertex of the parabola through each peak and its neighbours.
    slope = (after - before) / 2
    shift = (slope / (2 * at - before - after).clamp_min(1e-12)).clamp(-0.5, 0.5)
    height = at + slope * shift / 2
    height = torch.where(height > 1, 1 / height, height)  # only a changing level exceeds 1
    height = height.where((at > before) & (at >= after), -1.0)
    bonus = _OCTAVE_BONUS + _NOISY_OCTAVE_BONUS * (1 - height.amax(-1, keepdim=True))
    hollow = ((_HOLLOW_DB - 10 * share[..., 1:-1].log10()) / _HOLLOW_RAMP_DB).clamp(0, 1)
    rank = height - bonus * lags[1:-1].log2() - _HOLLOW_COST * hollow
    strength, best = rank.topk(min(_CANDIDATES, height.shape[-1]))
    period = lags[1:-1][best] + shift.gather(-1, best)

    # A short period is believed only if the sound is still like itself several periods later.
    first = period[..., :1]
    times = (_RING_SECONDS * lag_rate / first).ceil().minimum((lags[-2] / first).floor().clamp_min(1))
    later = (times * first - lags[1]).round().long() + torch.arange(-1, 2, device=lags.device)
    lasting = height.gather(-1, later.clamp(0, height.shape[-1] - 1)).amax(-1, keepdim=True).relu()
    # Beside a second voice, that holds only at their common period, which is hollow.
    common = (height * (lags[1:-1] > _RING_SECONDS * lag_rate) * (hollow > 0)).amax(-1, keepdim=True)
    lasting = lasting.where(common < _SURELY_PERIODIC, 1.0)

    # The bonus ranks a frame's candidates. It must not make a low voice less voiced than a high one.
    voicing = height.gather(-1, best[..., :1]).minimum(lasting + _RING_SLACK)
    return lag_rate / period, strength - strength[..., :1] + voicing


def _without_hum(f0: Tensor, strength: Tensor, level: Tensor, hop_seconds: float) -> Tensor:
    """Weaken the frames that are at the mains' pitch and no louder than the quietest moment nearby."""
    near, reach = round(_NOTE_SECONDS / 2 / hop_seconds), round(REACH_SECONDS / hop_seconds)
    floor = running(torch.minimum, running(torch.maximum, level, near, near), reach, reach)
    mains = torch.minimum(*((f0[..., :1] / hertz - 1).abs() for hertz in _MAINS_HERTZ)) < _MAINS_TOLERANCE
    excess = (strength[..., :1] + _MAINS_MARGIN).relu()
    return strength - excess * (mains & (level < floor + _MAINS_DB))


def _without_strays(f0: Tensor, hop_seconds: float) -> Tensor:
    """Unvoice the frames of `(rows, frames)` that are part of no note, and far from the notes nearby."""
    half, reach = round(_STEADY_SECONDS / 2 / hop_seconds), round(_STRAY_SECONDS / hop_seconds)
    steady = running(torch.maximum, f0, half, half) < _STEADY_RATIO * running(torch.minimum, f0, half, half)
    lowest = running(torch.minimum, f0.where(steady, math.inf), reach, reach)
    highest = running(torch.maximum, f0 * steady, reach, reach)
    return f0.where((highest == 0) | ((lowest / _STRAY_RATIO < f0) & (f0 < highest * _STRAY_RATIO)), 0)


def _threshold(level: Tensor, hop_seconds: float) -> Tensor:
    """How periodic each frame must be to count as voiced, from its level in dB `(rows, frames, 1)`."""
    spans = _NOTE_SECONDS / 2, _TAIL_SECONDS, _FALL_SECONDS, _EDGE_SECONDS, REACH_SECONDS
    note, tail, fall, edge, reach = (round(seconds / hop_seconds) for seconds in spans)
    held = running(torch.minimum, level, note, note)
    background = running(torch.maximum, held, reach, reach) - level - _BACKGROUND_DB
    fallen = running(torch.maximum, level, tail, 0) - level - _TAIL_DB
    falling = (level - running(torch.minimum, level, 0, fall)) / _FALL_DB
    beside = running(torch.maximum, level, edge, edge) - level - _EDGE_DB
    excess = background.relu() + fallen.relu() * falling.clamp_max(1) + beside.relu()
    return _VOICING_THRESHOLD + excess / _RAMP_DB


def _choose(f0: Tensor, strength: Tensor, hop_seconds: float) -> Tensor:
    """Pick one of each frame's candidates, or none: `(rows, frames, candidates)` to `(rows, frames)`."""
    cost = F.pad(-strength, (1, 0))  # state 0 is unvoiced
    octave = F.pad(f0.log2(), (1, 0))
    step = _JUMP_COST * (octave[:, :-1, :, None] - octave[:, 1:, None, :]).abs()
    step[..., 0, 1:].fill_(_SWITCH_COST)
    step[..., 1:, 0].fill_(_SWITCH_COST)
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
