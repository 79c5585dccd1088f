"""Finding where each note of a score is sung, in a way that wrong notes cannot exploit.

Time warping on pitch would shrink a wrong note to the one frame of a glide that passes through it. Here each
note keeps about its written length at the clip's tempo, and a wrong pitch costs the same however wrong it is.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Costs are for each frame. A voiced frame costs from 0 to 1 in a note, and 1 outside all notes.
_IN_TUNE, _OUT_OF_TUNE = 0.3, 1.0  # semitones, at which the cost leaves 0 and reaches 1
_UNVOICED_COST = 0.3  # in a note, as the next syllable's consonant is
_SKIP_COST = 0.6  # of a note that is left out
_STRETCH_COST = 1.0  # times the squared logarithm of a note's length over its expected one
_MAX_STRETCH = 3
_SEARCH_HOP = 0.04  # seconds between the frames on which key and tempo are chosen
_LONGEST_PAUSE = 0.6  # seconds; more of a pause is cut out before the search
_REACH = 30  # seconds by which a note may be away from where a steady tempo puts it


class _Path(NamedTuple):
    cost: float
    spans: np.ndarray  # (notes, 2): the first frame and the one after the last; equal for a note left out


def align_notes(midi: np.ndarray, notes: np.ndarray, hop_seconds: float) -> np.ndarray:
    """Place `notes (notes, 3)`, in order, on the sung pitch `midi (frames,)`, which is NaN where unvoiced.

    Any key, start and tempo will do. Returns `(notes, 2)`: each note's first frame and the one after its
    last, which are equal if it was left out.
    """
    voiced = ~np.isnan(midi)
    if not voiced.any():
        return np.zeros((len(notes), 2), int)
    reach = round(_LONGEST_PAUSE / 2 / hop_seconds)
    kept = np.flatnonzero(sliding_window_view(np.pad(voiced, reach), 2 * reach + 1).any(1))
    midi, pitches, lengths = midi[kept], notes[:, 2], (notes[:, 1] - notes[:, 0]) / hop_seconds
    step = max(1, round(_SEARCH_HOP / hop_seconds))

    def search(key: float, tempo: float) -> float:
        return _cheapest(midi[::step], pitches + key, lengths * tempo / step, hop_seconds * step).cost

    # The written key and tempo are always tried, as a clip that is cut short misleads both estimates.
    tempo = voiced.sum() / lengths.sum()
    guess = round(np.nanmean(midi) - np.average(pitches, weights=lengths))
    keys = dict.fromkeys([0, *range(guess - 2, guess + 3)])
    key, tempo = min([(0, 1), *((key, tempo) for key in keys)], key=lambda each: search(*each))
    tuning = np.angle(np.exp(2j * np.pi * midi[voiced[kept]]).mean() / np.exp(2j * np.pi * pitches).mean())
    key = min([key, key + tuning / (2 * np.pi)], key=lambda each: search(each, tempo))
    tempo = min(tempo * np.array([1, 1.12, 0.89, 1.25]), key=lambda each: search(key, each))

    first, end = _cheapest(midi, pitches + key, lengths * tempo, hop_seconds).spans.T
    start = kept[first.clip(max=len(kept) - 1)]
    return np.stack([start, np.where(end > first, kept[end - 1] + 1, start)], axis=1)


def _cheapest(midi: np.ndarray, pitches: np.ndarray, lengths: np.ndarray, hop_seconds: float) -> _Path:
    """The best of all ways to lay the notes, of the expected `lengths` in frames, in order on the frames."""
    unexplained = np.concatenate([[0], np.cumsum(~np.isnan(midi))])  # the cost of being in no note, to here
    reach = round(_REACH / hop_seconds)
    edges = unexplained.searchsorted(np.cumsum([0, *lengths]) / lengths.sum() * unexplained[-1])
    # The least cost of all notes so far, by the frame at which the next may start, less `unexplained`.
    ready, top = np.zeros(len(unexplained)), 0
    choices = []
    for pitch, length, start, end in zip(pitches, lengths, edges, edges[1:], strict=False):
        low, high = max(0, start - reach), min(len(midi), end + reach)
        ready[top + 1 : high + 1], top = ready[top], high
        here = slice(low, high + 1)
        error = (np.abs(midi[low:high] - pitch) - _IN_TUNE) / (_OUT_OF_TUNE - _IN_TUNE)
        inside = np.concatenate([[0], np.nan_to_num(error.clip(0, 1), nan=_UNVOICED_COST).cumsum()])
        gain = unexplained[here] - inside
        cost, sung = _best_lengths(ready[here] + gain, length)
        cost, skipped = cost - gain, ready[here] + _SKIP_COST * length
        cost, sung = np.minimum(cost, skipped), np.where(cost < skipped, sung, 0)
        ready[here] = np.minimum.accumulate(cost)
        last = np.maximum.accumulate(np.where(cost == ready[here], np.arange(len(cost)), 0))
        choices.append((low, last.astype(np.int32), sung.astype(np.int32)))

    spans, frame = [], top
    for low, last, sung in reversed(choices):
        end = last[min(frame - low, len(last) - 1)]
        frame = low + end - sung[end]
        spans.append((frame, low + end))
    return _Path(ready[top] + unexplained[-1], np.array(spans[::-1]))


def _best_lengths(entry: np.ndarray, expected: float) -> tuple[np.ndarray, np.ndarray]:
    """For each frame where a note may end: the least cost of entering and stretching it, and its length."""
    longest = min(int(expected * _MAX_STRETCH) + 1, len(entry))
    shortest = min(max(1, int(expected / _MAX_STRETCH)), longest)
    every = 1 + (longest - shortest) // 200  # a long note's ends need not be exact
    lengths = np.arange(longest, shortest - 1, -every)
    entries = sliding_window_view(np.pad(entry, (longest, 0), constant_values=np.inf), longest)[:-1]
    costs = entries[:, : longest - shortest + 1 : every]
    costs = costs + _STRETCH_COST * expected * np.log(lengths / expected) ** 2
    best = costs.argmin(1)
    return costs[np.arange(len(costs)), best], lengths[best]
