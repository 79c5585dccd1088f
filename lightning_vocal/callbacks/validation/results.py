"""What all ranks' clips add up to: their names, the values to log, and what went wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.callbacks.validation.sampling import Result
from lightning_vocal.means import WeightedMeans
from lightning_vocal.metrics import Runner, States, numbers

_NAMES_SHOWN = 8
_CAUSES_SHOWN = 5


def in_order(parts: Iterable[list[Result]], several_loaders: bool) -> list[Result]:
    """All results in the order of the sets, under names that differ even where case does not count."""
    results = sorted((r for part in parts for r in part), key=lambda r: (r.item.loader, r.item.position))
    uses: Counter[str] = Counter()
    for result in results:
        if several_loaders:
            result.name = f"dataloader_idx_{result.item.loader}/{result.name}"
        while uses[key := result.name.casefold()]:
            uses[key] += 1
            result.name += f"~{uses[key]}"
        uses[key] = 1
    return results


def audio_values(results: list[Result]) -> dict[str, float]:
    """The counts, and each score's mean over the clips that have it, by the key to log them under."""
    scores = WeightedMeans()
    for result in results:
        for name, score, weight in numbers(result.scores):
            scores.add(name, score, weight)
    means = scores.means()
    return {name: means[name] for name in scores.sums} | {  # in the metrics' order, for the progress bar
        "audio/clips": sum(result.made for result in results),
        "audio/failed": sum(bool(result.errors) for result in results),
    }


def pass_values(
    runner: Runner, results: list[Result], states: Sequence[States], loaders: int
) -> tuple[dict[str, float], list[dict[str, float]]]:
    """What to log for all loaders together, and for each. `states` are those of all replicas."""

    def values(chosen: Sequence[int]) -> dict[str, float]:
        found = audio_values([result for result in results if result.item.loader in chosen])
        for place, metric in enumerate(runner.metrics):
            try:
                found |= runner.compute(place, chosen, states)
            except Exception as error:  # every rank has the same states, so all fail together
                if runner.strict:
                    raise
                rank_zero_warn(f"SVSValidation: {type(metric).__name__}.compute failed with {error!r}")
        return found

    pooled = values(range(loaders))
    return pooled, [values([loader]) if loaders > 1 else pooled for loader in range(loaders)]


def failure_warnings(results: list[Result], retries: Iterable[list[str]]) -> list[str]:
    """One message on the clips that failed, or else on the batches that only worked item by item."""
    names_by_cause = defaultdict(list)
    for result in results:
        for error in result.errors:
            names_by_cause[error].append(result.name)
    if not names_by_cause:
        causes = [cause for part in retries for cause in part]
        return [
            f"A batch had to be made item by item; lower audio_batch_size. In {cause}" for cause in causes[:1]
        ]
    lines = [f"{_first(names, _NAMES_SHOWN, ', ')}: {cause}" for cause, names in names_by_cause.items()]
    failed = sum(bool(result.errors) for result in results)
    details = _first(lines, _CAUSES_SHOWN, "\n  ")
    return [f'{failed} of {len(results)} clips failed (on_error="raise" gives the traceback):\n  {details}']


def _first(texts: list[str], count: int, separator: str) -> str:
    return separator.join(texts[:count] + ([f"and {len(texts) - count} more"] if texts[count:] else []))
