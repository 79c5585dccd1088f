"""Scoring all systems together, a batch of clips at a time, so that each reference is analysed once."""

import math
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import UsageError, explain, is_users_to_mend
from lightning_vocal.evaluation.pairing import Pair, Skipped, read_pair
from lightning_vocal.metrics import (
    ClipMetric,
    Failure,
    LengthWarning,
    Runner,
    Scores,
    forget_references,
    lengths_differ,
)

_BATCH_SECONDS = 60

Row = dict[str, float | str]


class Scored(NamedTuple):
    pair: Pair
    rows: dict[str, Row]  # by system
    sample_rate: int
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
    scored: list[Scored] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    origins: dict[str, ClipMetric] = field(default_factory=dict)
    _batch: dict[Pair, dict[str, Clip]] = field(default_factory=dict)
    _seconds: float = 0.0

    def add(self, pair: Pair) -> None:
        try:
            clips = read_pair(pair, self.sample_rate, self.device)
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

    def _keep(self, pair: Pair, clips: dict[str, Clip], found: list[Scores]) -> None:
        rows: dict[str, Row] = {system: {} for system in clips}
        for system, metric, row in found:
            for key, value in row.items():
                self._claim(key, metric)
                if isinstance(value, str) or math.isfinite(value):
                    rows[system][key] = value
        unequal = [system for system, clip in clips.items() if lengths_differ(clip)]
        self.scored.append(Scored(pair, rows, next(iter(clips.values())).sample_rate, unequal))

    def _claim(self, key: str, metric: ClipMetric) -> None:
        other = self.origins.setdefault(key, metric)
        if other is not metric or key in ("name", "system"):
            taken = "the table" if other is metric else type(other).__name__
            raise UsageError(f"{type(metric).__name__} and {taken} both have a column named {key!r}.")
