"""Which audio is trained on, and which is held out."""

import hashlib
import math
import warnings
from collections.abc import Container, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lightning_vocal.audio import Recording
from lightning_vocal.errors import UsageError
from lightning_vocal.training.overlap import Coverage, part_of
from lightning_vocal.training.pitch_cache import Entry

_MIN_VOICED = 0.1  # the share of frames below which held-out audio would say little about a vocoder


class Span(NamedTuple):
    """The frames of a recording from `start` to `stop`."""

    name: str
    entry: Entry
    start: int
    stop: int

    @property
    def frames(self) -> int:
        return self.stop - self.start

    @property
    def is_sung(self) -> bool:
        return int(self.entry.pitch(self.start, self.stop).count_nonzero()) >= _MIN_VOICED * self.frames


class Split:
    """Divides recordings so that, for as long as a run lasts, none moves from training to validation.

    Args:
        share: Roughly how much of the audio to hold out, where none is given for validation.
        limit: The most recordings to hold out.
        state: The `state` of an earlier division, from a checkpoint.
    """

    def __init__(self, share: float, limit: int, state: dict[str, Any] | None = None) -> None:
        self.share, self.limit = share, limit
        self.state = state or {"held_out": [], "trained": "", "settings": [share, limit]}

    def divide(
        self, given: dict[str, list[Span]], lengths: range, frame_seconds: float
    ) -> dict[str, list[Span]]:
        """Take the audio of "val" and "test" out of "train", and fill "val" from it if that is empty."""
        trained, val, records = set(self.state["trained"].split()), given["val"], []
        apart = val + given["test"]
        train = _outside(given["train"], {span.entry.digest for span in apart}, _coverage(apart))
        self.warn_if_trained_on(apart)
        if not val and self.share:
            records = self.state["held_out"]
            val = self._stored(given["train"])
            if train and not val:
                val = self._choose(train, trained, lengths)
                records = records + [_record(span) for span in val]
            cuts = {span.entry.digest: span.start for span in val}
            covered = Coverage(
                (Recording(at["name"], Path(at["path"]), tuple(at["segment"])), at["start"] * frame_seconds)
                for at in records + [_record(span) for span in val]
            )
            ends = [span._replace(stop=stop) for span in train if (stop := cuts.get(span.entry.digest))]
            train = _outside(train, cuts, covered) + ends
        trained.update(*(_marks(span.entry) for span in train))
        self.state = self.state | {"held_out": records, "trained": " ".join(sorted(trained))}
        return {"train": train, "val": val, "test": given["test"]}

    def warn_if_trained_on(self, spans: list[Span]) -> None:
        trained = set(self.state["trained"].split())
        if seen := [span.name for span in spans if _marks(span.entry) & trained]:
            message = f"Held-out recordings that this run has trained on: {len(seen)}, such as {seen[0]}."
            warnings.warn(message, stacklevel=1)

    def _stored(self, spans: list[Span]) -> list[Span]:
        """The spans that were held out before, found by their samples or, if edited since, by their paths."""
        by_digest = {span.entry.digest: span for span in spans}
        by_place = {(str(span.entry.recording.path), *span.entry.recording.segment): span for span in spans}
        held, missing = {}, []
        for each in self.state["held_out"]:
            span = by_digest.get(each["digest"]) or by_place.get((each["path"], *each["segment"]))
            if span and each["start"] < span.stop:
                held[span.entry.digest] = span._replace(start=each["start"])
            else:
                missing.append(each["name"])
        if missing:
            warnings.warn(
                f"Of the run's held-out recordings, these are gone: {', '.join(missing)}. "
                "Validation scores from now on cannot be compared with earlier ones.",
                stacklevel=1,
            )
        if held and self.state["settings"] != [self.share, self.limit]:
            warnings.warn(
                "The run keeps its held-out split, so the new val_share or max_val_recordings has no effect. "
                "To validate on other recordings, give val_paths.",
                stacklevel=1,
            )
        return list(held.values())

    def _choose(self, spans: list[Span], trained: set[str], lengths: range) -> list[Span]:
        if any(part_of(span.entry.recording) for span in spans):  # a song's clips go where the song goes
            songs = _coverage([span for span in spans if not part_of(span.entry.recording)])
            spans = [span for span in spans if not songs.overlaps(span.entry.recording)]
        if not (fresh := [span for span in spans if not _marks(span.entry) & trained]):
            raise UsageError(
                "This run has trained on every recording that is left, so none can be held out. "
                "Give val_paths, or set val_share to 0."
            )
        self.state = self.state | {"settings": [self.share, self.limit]}
        return hold_out(fresh, self.share, self.limit, lengths)


def _outside(spans: list[Span], digests: Container[str], covered: Coverage) -> list[Span]:
    """The spans that neither have those samples nor lie in what is covered."""
    others = (span for span in spans if span.entry.digest not in digests)
    return [span for span in others if not covered.overlaps(span.entry.recording)]


def _coverage(spans: list[Span]) -> Coverage:
    return Coverage((span.entry.recording, 0) for span in spans)


def _marks(entry: Entry) -> set[str]:
    """Two hashes that identify a recording: of its samples, if it is moved, and of its path, if edited."""
    place = ascii((str(entry.recording.path), entry.recording.segment))
    return {entry.digest[:12], hashlib.sha256(place.encode()).hexdigest()[:12]}


def _record(span: Span) -> dict[str, Any]:
    recording = span.entry.recording
    place = {"path": str(recording.path), "segment": list(recording.segment)}
    return {"name": span.name, "digest": span.entry.digest, "start": span.start, **place}


def distinct_spans(entries: Iterable[Entry]) -> list[Span]:
    """Each distinct recording once and whole, in an order that names, folders and lists cannot change."""
    by_digest: dict[str, Entry] = {}
    for entry in entries:
        by_digest.setdefault(entry.digest, entry)
    return [Span(entry.recording.name, entry, 0, entry.frames) for _, entry in sorted(by_digest.items())]


def hold_out(spans: list[Span], share: float, limit: int, lengths: range) -> list[Span]:
    """Up to `limit` recordings that make about `share` of the audio or, if there are too few, the end of one.

    Args:
        spans: From `distinct_spans`, whose order is as good as random.
        share: Of all frames.
        limit: The most recordings to hold out.
        lengths: The frames that a validation clip should have.
    """
    total = sum(span.frames for span in spans)
    budget = int(share * total)
    candidates = [span for span in spans if span.frames >= lengths.start] or spans
    any_sung = any(span.is_sung for span in candidates)
    held: list[Span] = []
    taken = 0
    for span in candidates:  # the last may overshoot, or only the shortest recordings would ever fit
        fits = taken < budget and len(held) < limit and taken + span.frames <= min(2 * budget, total - 1)
        if fits and (span.is_sung or not any_sung):
            held.append(span)
            taken += span.frames
    if held:
        return held
    candidates = [span for span in candidates if span.is_sung or not any_sung]
    span = min(candidates, key=lambda span: span.frames)
    if len(candidates) > 1 and span.frames < lengths.stop:
        return [span]
    length = min(max(budget, lengths.start), limit * lengths[-1], span.frames // 2)
    end = span._replace(start=span.stop - length)
    if any_sung and not end.is_sung:  # it ends in silence, so reach back for its last notes
        last = int(span.entry.pitch(0, span.stop).nonzero()[-1]) + 1
        end = span._replace(start=last - min(length, last // 2))
    return [end] if length else []


def cut_into_clips(spans: Iterable[Span], max_frames: int) -> list[Span]:
    """Cut long spans into equal clips. Part of a recording is named `<name>@<its first frame>`."""
    clips = []
    for span in spans:
        count = math.ceil(span.frames / max_frames)
        for start, stop in pairwise(span.start + span.frames * index // count for index in range(count + 1)):
            name = span.name if stop - start == span.entry.frames else f"{span.name}@{start}"
            clips.append(Span(name, span.entry, start, stop))
    return clips
