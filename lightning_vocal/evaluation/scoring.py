"""Scoring all systems together, a batch of clips at a time, so that each reference is analysed once."""

import hashlib
import math
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import UsageError, explain, is_users_to_mend
from lightning_vocal.evaluation.loudness import loudness, matched
from lightning_vocal.evaluation.pairing import Pair, Skipped, Sounds, as_clips, read_sounds
from lightning_vocal.metrics import (
    ClipMetric,
    Failure,
    LengthWarning,
    OffsetWarning,
    Runner,
    Scores,
    Weighted,
    forget_references,
    lengths_differ,
    offsets_differ,
)

_BATCH_SECONDS = 60

Row = dict[str, float | str]


class Scored(NamedTuple):
    pair: Pair
    rows: dict[str, Row]  # by system
    details: dict[str, dict[str, Any]]  # by system: how the clip was scored, as summary.json has it
    unequal: list[str]  # the systems whose length is too far from the reference's for a frame-wise score


@dataclass
class Scorer:
    """Takes pairs one by one, and holds about a minute of each system's audio at a time.

    A clip that fails for one system is left out for all of them, and costs no other clip.

    Attributes:
        origins: The metric behind each score or text column, in the order in which they appeared.
    """

    runner: Runner
    sample_rate: int | None
    device: torch.device
    match_loudness: bool
    skipped: list[Skipped]
    scored: list[Scored] = field(default_factory=list)
    origins: dict[str, ClipMetric] = field(default_factory=dict)
    _batch: dict[Pair, dict[str, Clip]] = field(default_factory=dict)
    _details: dict[Pair, dict[str, dict[str, Any]]] = field(default_factory=dict)
    _seconds: float = 0.0

    def add(self, pair: Pair) -> None:
        try:
            clips = self._read(pair)
        except Exception as error:
            if not is_users_to_mend(error):
                raise
            clips = [Skipped(pair.name, "failed", explain(error), None)]
        if isinstance(clips, list):
            self.skipped += clips
            return
        self._batch[pair] = clips
        self._seconds += max(len(clip.audio) / clip.sample_rate for clip in clips.values())
        if self._seconds >= _BATCH_SECONDS:
            self.flush()

    def flush(self) -> None:
        batch, self._batch, self._seconds = self._batch, {}, 0.0
        if not batch:
            return
        sets = {system: [clips[system] for clips in batch.values()] for system in next(iter(batch.values()))}
        with warnings.catch_warnings(action="ignore", category=LengthWarning):  # reported by name instead
            warnings.simplefilter("ignore", OffsetWarning)
            outcomes = self.runner.score(sets, range(len(self.runner.metrics)))
        for (pair, clips), outcome in zip(batch.items(), outcomes, strict=True):
            if isinstance(outcome, Failure):
                system, metric, error = outcome
                cause = explain(error) if is_users_to_mend(error) else repr(error)
                self.skipped.append(Skipped(pair.name, "failed", f"{type(metric).__name__}: {cause}", system))
            else:
                self._keep(pair, clips, outcome)
        for metric in self.runner.metrics:
            forget_references(metric)

    def whole_set(self, system: str) -> dict[str, float]:
        """The scores that have one value for all of a system's clips."""
        values = {}
        for place, metric in enumerate(self.runner.metrics):
            for key, value in self.runner.compute(place, [system], [self.runner.states]).items():
                self._claim(key, metric)
                values[key] = value
        return values

    def _read(self, pair: Pair) -> dict[str, Clip] | list[Skipped]:
        if isinstance(sounds := read_sounds(pair), list):
            return sounds
        heard = matched(sounds) if self.match_loudness else sounds
        if isinstance(clips := as_clips(pair, heard, self.sample_rate, self.device), dict):
            self._details[pair] = _details(pair, sounds, clips)
        return clips

    def _keep(self, pair: Pair, clips: dict[str, Clip], found: list[Scores]) -> None:
        rows: dict[str, Row] = {system: {} for system in clips}
        details = self._details.pop(pair)
        for system, metric, row in found:
            for key, value in row.items():
                self._claim(key, metric)
                if isinstance(value, str) or math.isfinite(value):
                    rows[system][key] = value
                else:
                    details[system].setdefault("infinite", []).append(key)
                if isinstance(value, Weighted):
                    details[system].setdefault("weights", {})[key] = value.weight
        unequal = [system for system, clip in clips.items() if lengths_differ(clip)]
        self.scored.append(Scored(pair, rows, details, unequal))

    def _claim(self, key: str, metric: ClipMetric) -> None:
        other = self.origins.setdefault(key, metric)
        if other is not metric or key in ("name", "system"):
            taken = "the table" if other is metric else type(other).__name__
            raise UsageError(f"{type(metric).__name__} and {taken} both have a column named {key!r}.")


def _details(pair: Pair, sounds: Sounds, clips: dict[str, Clip]) -> dict[str, dict[str, Any]]:
    """For each system, what the clip was scored against, and how its file differs from the reference's."""
    clip = next(iter(clips.values()))
    targets = {
        "reference": sounds[None][0].numpy().tobytes() if None in sounds else None,
        "lyrics": clip.lyrics and clip.lyrics.encode(),
        "notes": None if clip.notes is None else clip.notes.numpy().tobytes(),
        "prompt": pair.item.prompt and pair.item.prompt.read_bytes(),
    }
    shared = {key: hashlib.sha256(value).hexdigest()[:12] for key, value in targets.items() if value}
    level = loudness(*sounds[None]) if None in sounds else 0
    return {
        side: {"group": pair.item.group, "sample_rate": clip.sample_rate, "file_rate": rate, **shared}
        | {"level_db": round(loudness(audio, rate) - level, 2), "has_offset": offsets_differ(clips[side])}
        | ({"reference_rate": sounds[None][1]} if None in sounds else {})
        for side, (audio, rate) in sounds.items()
        if side is not None
    }
