"""Scoring all systems together, a batch of clips at a time, so that each reference is analysed once."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import HookError, UsageError, explain, is_users_to_mend
from lightning_vocal.evaluation.pairing import Pair, Skipped, read_pair
from lightning_vocal.metrics import (
    ClipMetric,
    LengthWarning,
    State,
    computed,
    forget_references,
    lengths_differ,
    scored,
    scores_whole_set,
    updated,
)

_BATCH_SECONDS = 60

Row = dict[str, float | str]
_Batch = dict[Pair, dict[str, Clip]]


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

    metrics: Sequence[ClipMetric]
    sample_rate: int | None
    device: torch.device
    scored: list[Scored] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    origins: dict[str, ClipMetric] = field(default_factory=dict)
    _states: dict[tuple[str, int], State] = field(default_factory=dict)  # by system and metric
    _batch: _Batch = field(default_factory=dict)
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
        with warnings.catch_warnings(action="ignore", category=LengthWarning):  # reported by name instead
            if batch and self._try(batch):
                self.skipped += filter(None, (self._try({pair: clips}) for pair, clips in batch.items()))
        for metric in self.metrics:
            forget_references(metric)

    def whole_set(self, system: str) -> dict[str, float]:
        """The scores that have one value for all of a system's clips."""
        values = {}
        for place, metric in enumerate(self.metrics):
            if (system, place) in self._states:
                for key, value in computed(metric, [self._states[system, place]]).items():
                    self._claim(key, metric)
                    values[key] = value
        return values

    def _try(self, batch: _Batch) -> Skipped | None:
        """Score a batch whole or not at all. If not, say why, under the name of its first clip."""
        first, states = next(iter(batch)), dict(self._states)
        results: list[tuple[str, ClipMetric, list[Row]]] = []
        for system in batch[first]:
            clips = [by_system[system] for by_system in batch.values()]
            for place, metric in enumerate(self.metrics):
                try:
                    results.append((system, metric, scored(metric, clips)))
                    if scores_whole_set(metric):
                        states[system, place] = updated(metric, states.get((system, place)), clips)
                except HookError:
                    raise
                except Exception as error:
                    cause = explain(error) if is_users_to_mend(error) else repr(error)
                    return Skipped(first.name, "failed", f"{type(metric).__name__}: {cause}", system)
        self._states = states
        for index, (pair, by_system) in enumerate(batch.items()):
            rows: dict[str, Row] = {system: {} for system in by_system}
            for system, metric, found in results:
                for key, value in found[index].items():
                    self._claim(key, metric)
                    if isinstance(value, str) or math.isfinite(value):
                        rows[system][key] = value
            unequal = [system for system, clip in by_system.items() if lengths_differ(clip)]
            self.scored.append(Scored(pair, rows, next(iter(by_system.values())).sample_rate, unequal))
        return None

    def _claim(self, key: str, metric: ClipMetric) -> None:
        other = self.origins.setdefault(key, metric)
        if other is not metric or key in ("name", "system"):
            taken = "the table" if other is metric else type(other).__name__
            raise UsageError(f"{type(metric).__name__} and {taken} both have a column named {key!r}.")
