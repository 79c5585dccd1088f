"""From the Segmenter's windows to the sung phrases of a whole recording."""

from collections.abc import Iterator
from math import ceil, floor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.inference.powerset import speaker_activity
from lightning_vocal.inference.segmenter import FRAME_SIZE, FRAME_STEP, Segmenter
from lightning_vocal.inference.windows import SAMPLE_RATE, WINDOW_SAMPLES, step_samples

_FRAME_SECONDS = FRAME_STEP / SAMPLE_RATE
_BLOCK_WINDOWS = 256
_QUIET_FRAMES = 5  # a cut looks for a lull this long, not for one quiet frame

Span = tuple[float, float]


class Phrase(NamedTuple):
    """Times are in seconds from the recording's start. In `overlaps`, two voices sound at once."""

    start: float
    end: float
    overlaps: list[Span]


def count_voices(segmenter: Segmenter, audio: Tensor, step_seconds: float) -> Tensor:
    """How many voices sound in each cell of 270 samples: the windows' counts, overlap-added and rounded."""
    cells = ceil(len(audio) / FRAME_STEP)
    votes, weights = torch.zeros(cells), torch.zeros(cells)
    for start, voices in _windows(segmenter, audio, step_samples(step_seconds)):
        # A frame stands for its middle, one cell in. The outermost frames also speak for the cells beyond.
        voices = F.pad(voices[None], (1, 3), mode="replicate")[0]
        first = round(start / FRAME_STEP)
        weight = torch.hamming_window(len(voices), periodic=False)[: cells - first]
        votes[first : first + len(weight)] += weight * voices[: len(weight)]
        weights[first : first + len(weight)] += weight
    return (votes / weights.clamp_min(1e-3)).round().to(torch.uint8)


def _windows(segmenter: Segmenter, audio: Tensor, step: int) -> Iterator[tuple[int, Tensor]]:
    """Each window's first sample and its voices a frame, a block of windows at a time.

    None is padded, since the model normalizes over its window: among zeros, a solo is heard as nobody or as
    two. A short recording is one short window, and a long one's last window reaches back.
    """
    starts = range(0, len(audio) - WINDOW_SAMPLES + 1, step)
    for index in range(0, len(starts), _BLOCK_WINDOWS):
        block = starts[index : index + _BLOCK_WINDOWS]
        log_probs = segmenter.slide(audio[block[0] : block[-1] + WINDOW_SAMPLES], step / SAMPLE_RATE)
        yield from zip(block, speaker_activity(log_probs).sum(-1).cpu(), strict=True)
    last = max(0, len(audio) - WINDOW_SAMPLES)
    if last not in starts and len(audio) >= FRAME_SIZE:
        yield last, speaker_activity(segmenter(audio[None, last:])).sum(-1).cpu()[0]


def find_phrases(
    voices: Tensor, audio: Tensor, *, min_seconds: float, max_seconds: float, min_pause: float
) -> list[Phrase]:
    """Join the voiced stretches across pauses under `min_pause`, cut the long, and drop the short.

    `max_seconds` is at least twice `min_seconds`, so that any long stretch can be cut into phrases.
    """
    longest = max(1, floor(max_seconds / _FRAME_SECONDS))
    shortest = max(1, ceil(min_seconds / _FRAME_SECONDS))

    def seconds(start: int, end: int) -> Span:
        return start * _FRAME_SECONDS, min(end * _FRAME_SECONDS, len(audio) / SAMPLE_RATE)

    phrases = []
    for start, stop in _runs(voices > 0, min_pause / _FRAME_SECONDS):
        while start < stop:
            end = stop
            if stop - start > longest:
                latest = min(start + longest, stop - shortest)
                end = _quietest(audio, min(start + max(shortest, longest // 3), latest), latest)
            overlaps = [seconds(start + a, start + b) for a, b in _runs(voices[start:end] > 1)]
            phrases.append(Phrase(*seconds(start, end), overlaps))
            start = end
    return [phrase for phrase in phrases if phrase.end - phrase.start >= min_seconds]


def _runs(active: Tensor, min_gap: float = 0) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for start, stop in F.pad(active.to(torch.int8), (1, 1)).diff().nonzero().view(-1, 2).tolist():
        if runs and start - runs[-1][1] < min_gap:
            start = runs.pop()[0]
        runs.append((start, stop))
    return runs


def _quietest(audio: Tensor, earliest: int, latest: int) -> int:
    """The cell boundary, from `earliest` to `latest`, with the least energy around it."""
    reach = _QUIET_FRAMES * FRAME_STEP // 2
    around = (audio[max(0, cell * FRAME_STEP - reach) :][: 2 * reach] for cell in range(earliest, latest + 1))
    return earliest + int(torch.stack([part.square().mean() for part in around]).argmin())
