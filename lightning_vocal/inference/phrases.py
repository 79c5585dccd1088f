"""The sung phrases of a whole recording."""

import os
from contextlib import ExitStack
from math import ceil, floor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, AudioReader, PitchTracker, Recording, Tracker, reading, resample
from lightning_vocal.errors import require
from lightning_vocal.inference.segmenter import Segmenter
from lightning_vocal.inference.voice import Activity, detect, gather_evidence
from lightning_vocal.inference.windows import FRAME_SECONDS, SAMPLE_RATE, check_recording, step_samples

_LULL_FRAMES = 5  # a cut looks for a lull this long, not for one quiet frame

Span = tuple[float, float]


class Phrase(NamedTuple):
    """A sung phrase, in seconds from the recording's start. In `overlaps`, two voices sound at once."""

    start: float
    end: float
    overlaps: list[Span]


def find_phrases(
    audio: Tensor | str | os.PathLike[str] | Recording,
    sample_rate: int | None = None,
    *,
    segmenter: Segmenter | None = None,
    min_seconds: float = 0.5,
    max_seconds: float = 15.0,
    min_pause: float = 0.25,
    step_seconds: float = 1.0,
    tracker: Tracker = None,
    f0_range: tuple[float, float] = F0_RANGE,
) -> list[Phrase]:
    """The phrases that `lightning-vocal segment` writes: `Segmenter.activity`, joined, cut and filtered.

    Args:
        audio: `(samples,)`, or a file, which is read a few minutes at a time.
        sample_rate: The rate of a tensor. A file has its own.
        segmenter: By default the published model is loaded on the CPU, for this call alone.
        min_seconds: Shorter phrases are dropped.
        max_seconds: Longer ones are cut where they are quietest. At least twice `min_seconds`.
        min_pause: A pause of fewer seconds does not end a phrase.
        step_seconds: The time between the model's 10 s windows. Larger is faster.
        tracker: As for `estimate_pitch`. A function must give a value every 270 samples at 16 kHz.
        f0_range: The lowest and highest pitch to look for, in Hz.
    """
    require("min_seconds", min_seconds, min_seconds >= 0, "0 or more")
    require("min_pause", min_pause, min_pause >= 0, "0 or more")
    fits = max(0.1, 2 * min_seconds) <= max_seconds <= 86_400
    require("max_seconds", max_seconds, fits, "from 0.1 to 86400, and at least twice min_seconds")
    step_samples(step_seconds)
    pitch_tracker = PitchTracker(tracker, f0_range)
    with ExitStack() as stack:
        if not isinstance(audio, str | os.PathLike | Recording):
            check_recording(audio)
            require("sample_rate", sample_rate, (sample_rate or 0) > 0, "the rate of the audio")
            read, name = reading(resample(audio, sample_rate or 0, SAMPLE_RATE)), "the recording"
        else:
            require("sample_rate", sample_rate, sample_rate is None, "left out for a file")
            read, name = stack.enter_context(AudioReader(audio, SAMPLE_RATE)).read, str(audio)
        model = segmenter or stack.enter_context(Segmenter.from_pretrained())
        evidence = gather_evidence(read, lambda part: model.count_voices(part, step_seconds), pitch_tracker)
    activity = detect(evidence)
    pitch_tracker.warn_at_range_edge(evidence.f0[activity.voice], name)
    seconds = evidence.samples / SAMPLE_RATE
    return join_phrases(activity, evidence.level, seconds, min_seconds, max_seconds, min_pause)


def join_phrases(
    activity: Activity,
    level: Tensor,
    seconds: float,
    min_seconds: float,
    max_seconds: float,
    min_pause: float,
) -> list[Phrase]:
    """Join the sung stretches across short pauses, cut the long ones, and drop the short ones."""
    longest = max(1, floor(max_seconds / FRAME_SECONDS))
    shortest = max(1, ceil(min_seconds / FRAME_SECONDS))
    energy = F.pad(10 ** (level / 10), (_LULL_FRAMES // 2, _LULL_FRAMES))

    def span(start: int, end: int) -> Span:
        return start * FRAME_SECONDS, min(end * FRAME_SECONDS, seconds)

    phrases = []
    for start, stop in _runs(activity.voice, min_pause / FRAME_SECONDS):
        while start < stop:
            end = stop
            if stop - start > longest:
                latest = min(start + longest, stop - shortest)
                earliest = min(start + max(shortest, longest // 3), latest)
                lulls = energy[earliest : latest + _LULL_FRAMES].unfold(0, _LULL_FRAMES, 1).sum(1)
                end = earliest + int(lulls.argmin())
            overlaps = [span(start + a, start + b) for a, b in _runs(activity.overlap[start:end])]
            phrases.append(Phrase(*span(start, end), overlaps))
            start = end
    return [phrase for phrase in phrases if phrase.end - phrase.start >= min_seconds]


def _runs(active: Tensor, min_gap: float = 0) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for start, stop in F.pad(active.to(torch.int8), (1, 1)).diff().nonzero().view(-1, 2).tolist():
        if runs and start - runs[-1][1] < min_gap:
            start = runs.pop()[0]
        runs.append((start, stop))
    return runs
