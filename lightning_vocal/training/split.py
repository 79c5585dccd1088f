"""Which audio is trained on, and which is held out."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from lightning_vocal.training.pitch_cache import Entry


class Span(NamedTuple):
    """The frames of a recording from `start` to `stop`."""

    name: str
    entry: Entry
    start: int
    stop: int

    @property
    def frames(self) -> int:
        return self.stop - self.start


def distinct_spans(entries: Iterable[Entry]) -> list[Span]:
    """Each distinct recording once and whole, in an order that names, folders and lists cannot change."""
    by_digest: dict[str, Entry] = {}
    for entry in entries:
        by_digest.setdefault(entry.digest, entry)
    return [Span(entry.name, entry, 0, entry.frames) for _, entry in sorted(by_digest.items())]


def hold_out(spans: list[Span], share: float, limit: int, lengths: range) -> tuple[list[Span], list[Span]]:
    """Split into training and validation, which gets up to `limit` recordings and about `share` of the audio.

    Args:
        spans: From `distinct_spans`, whose order is as good as random.
        share: Of all frames.
        limit: The most recordings to hold out.
        lengths: The frames that a validation clip should have.
    """
    if share == 0:
        return spans, []
    total = sum(span.frames for span in spans)
    budget = int(share * total)
    candidates = [span for span in spans if span.frames >= lengths.start] or spans
    held: list[Span] = []
    taken = 0
    for span in candidates:  # the last may overshoot, or only the shortest recordings would ever fit
        if taken < budget and len(held) < limit and taken + span.frames <= min(2 * budget, total - 1):
            held.append(span)
            taken += span.frames
    if not held:  # there are only a few recordings
        span = min(candidates, key=lambda span: span.frames)
        if len(candidates) == 1 or span.frames >= lengths.stop:
            cut = span.stop - min(max(budget, lengths.start), limit * lengths[-1], span.frames // 2)
            rest = [other for other in spans if other is not span]
            return [*rest, span._replace(stop=cut)], [span._replace(start=cut)] if cut < span.stop else []
        held = [span]
    chosen = set(held)
    return [span for span in spans if span not in chosen], held


def cut_into_clips(spans: Iterable[Span], max_frames: int) -> list[Span]:
    """Cut long spans into equal clips. Part of a recording is named `<name>@<its first frame>`."""
    clips = []
    for span in spans:
        count = math.ceil(span.frames / max_frames)
        for start, stop in pairwise(span.start + span.frames * index // count for index in range(count + 1)):
            name = span.name if stop - start == span.entry.frames else f"{span.name}@{start}"
            clips.append(Span(name, span.entry, start, stop))
    return clips
