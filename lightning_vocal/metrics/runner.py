"""Running metrics on batches of clips, for SVSValidation and for `compare`."""

import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import HookError
from lightning_vocal.metrics.base import ClipMetric, Row, scored
from lightning_vocal.metrics.whole_set import State, computed, scores_whole_set, updated

States = dict[tuple[Hashable, int], State]  # by a set's name and a metric's place in the list


class Scores(NamedTuple):
    """What one metric gave for one clip of the set `name`."""

    name: Any
    metric: ClipMetric
    row: Row


class Failure(NamedTuple):
    """What one metric raised on a clip of the set `name`."""

    name: Any
    metric: ClipMetric
    error: Exception


class Runner:
    """Scores named sets of clips, such as systems or loaders, with one instance of each metric.

    Args:
        metrics: The metrics.
        strict: Raise a metric's error, in place of returning it as a `Failure`.

    Attributes:
        states: What the metrics of a whole set have gathered so far.
    """

    def __init__(self, metrics: Sequence[ClipMetric], strict: bool = False) -> None:
        self.metrics, self.strict = metrics, strict
        self.states: States = {}

    @contextmanager
    def loaded(self, device: torch.device) -> Iterator[dict[int, Exception]]:
        """Hold the metrics' models for the block. Yields the errors of those that did not load, by place."""
        errors = {}
        with ExitStack() as stack:
            for place, metric in enumerate(self.metrics):
                stack.callback(metric.unload)
                try:
                    metric.load(device)
                    if scores_whole_set(metric):
                        metric.to(device)
                except Exception as error:
                    errors[place] = error
            yield errors

    def score(
        self, sets: Mapping[Any, Sequence[Clip]], places: Sequence[int]
    ) -> list[list[Scores] | Failure]:
        """Run the metrics at `places` on a batch, in which each set has a clip at each position.

        A position counts for all of these sets and metrics or for none. If the batch fails, its positions
        are tried one by one, so that a bad clip costs no other.
        """
        count, states = len(next(iter(sets.values()))), dict(self.states)
        found: list[list[Scores]] = [[] for _ in range(count)]
        try:
            for name, clips in sets.items():
                for place in places:
                    metric = self.metrics[place]
                    for scores, row in zip(found, scored(metric, clips), strict=True):
                        scores.append(Scores(name, metric, row))
                    if scores_whole_set(metric):
                        states[name, place] = updated(metric, states.get((name, place)), clips)
        except Exception as error:
            if self.strict or isinstance(error, HookError):
                raise
            traceback.clear_frames(error.__traceback__)  # they may hold most of the device's memory
            if count == 1:
                return [Failure(name, metric, error)]
            singles = ({name: clips[at : at + 1] for name, clips in sets.items()} for at in range(count))
            return [self.score(single, places)[0] for single in singles]
        self.states = states
        return list(found)

    def compute(self, place: int, names: Sequence[Hashable], states: Sequence[States]) -> dict[str, float]:
        """One metric's scores of the named sets taken together, from the `states` of one rank or of all."""
        parts = [own[name, place] for own in states for name in names if (name, place) in own]
        return computed(self.metrics[place], parts)
