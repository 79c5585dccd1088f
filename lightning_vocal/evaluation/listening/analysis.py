"""Listeners' means, intervals and tests, and how well the objective scores follow them."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from lightning_vocal.evaluation.choices import BASELINE
from lightning_vocal.evaluation.display import REFERENCE
from lightning_vocal.evaluation.listening.ratings import ANCHORS, Ratings
from lightning_vocal.evaluation.statistics import LEVEL, Difference, Mean, holm
from lightning_vocal.evaluation.summary import Rows, add_score
from lightning_vocal.metrics import ScoreInfo


def add_ratings(summary: dict[str, Any], rows: Rows, key: str, info: ScoreInfo, test: Ratings) -> None:
    """Give a summary the test's column, its note, and the other columns' correlations with it."""
    values = dict(zip(test.conditions, test.values, strict=True))
    anchors = [f"{np.nanmean(values.pop(name)):.1f} {name}" for name in ANCHORS if name in values]
    details = {name: each for own in summary["systems"].values() for name, each in own["details"].items()}
    groups = [details.get(clip, {}).get("group") or (clip,) for clip in test.clips]
    means, differences = estimate_crossed(values, groups)
    baseline = test.conditions[0] if test.key["kind"] == "cmos" else None
    if baseline:
        means[baseline]["interval"] = None
    summary.setdefault("correlations", {}).update(_correlations(summary, rows, info.heading, test, baseline))
    add_score(summary, key, info, means, differences)
    if REFERENCE in means:
        of_reference = dict.fromkeys(rows, means[REFERENCE])
        add_score(summary, key + BASELINE, info._replace(higher_is_better=None), of_reference, [])
    counts = {"raters": test.values.shape[1], "dropped": test.dropped, "unusable": test.unusable}
    summary.setdefault("ratings", {})[key] = counts
    note = (
        f"{info.heading}{f' against {baseline}' if baseline else ''}: {counts['raters']} raters each heard "
        f"{test.key['clips_per_rater']} of {len(test.clips)} clips at matched loudness, and screening "
        f"dropped {len(test.dropped)} more."
    )
    if any(mean["interval"] for mean in means.values()):
        note += " Intervals and tests resample both raters and clips."
    note += f" The anchors' means are {' and '.join(anchors)}." * bool(anchors)
    note += " ρ is Spearman's correlation." * bool(summary["correlations"])
    notes = [note, *(f"{info.heading}: {each}" for each in test.key["notes"])]
    summary["notes"] += notes
    summary["remarks"] += notes + [f"Dropped {name}: {why}" for name, why in test.dropped.items()]
    summary["remarks"] += [f"Not counted, {name}: {why}" for name, why in test.unusable.items()]


def estimate_crossed(
    values: Mapping[str, np.ndarray], groups: Sequence[Hashable]
) -> tuple[dict[str, Mean], list[Difference]]:
    """Each system's mean of its `(raters, clips)`, and each pair's difference, with Holm's correction."""
    members = np.array([[group == each for each in dict.fromkeys(groups)] for group in groups], float)
    means, pairs = {}, list(combinations(values, 2))
    for system, own in values.items():
        mean, interval, _ = _jackknife(own, members)
        means[system] = Mean(mean=mean, count=int(np.isfinite(own).any(0).sum()), interval=interval)
    found = [_jackknife(values[a] - values[b], members) for a, b in pairs]
    return means, [
        Difference(*pair, mean, interval, p if interval else None)
        for pair, (mean, interval, _), p in zip(pairs, found, holm([p for *_, p in found]), strict=True)
    ]


def _jackknife(values: np.ndarray, members: np.ndarray) -> tuple[float, list[float] | None, float]:
    """The mean, its interval, and its p against 0. `members` is `(clips, groups)`.

    Leaving out each rater gives one variance, and each group of clips another. Both hold the noise of single
    ratings, so that is taken off once. A bootstrap of both would count it three times.
    """
    from scipy.stats import t

    totals, counts = np.nan_to_num(values) @ members, np.isfinite(values) @ members
    mean, variances, freedoms = float(totals.sum() / counts.sum()), [], []
    for axis in (1, 0, ()):
        total, count = (each.sum(axis)[counts.sum(axis) > 0] for each in (totals, counts))
        if len(count) < 2:
            return mean, None, 1.0
        variances.append((len(count) - 1) * np.var((total.sum() - total) / (count.sum() - count)))
        freedoms.append(len(count) - 1)
    by_raters, by_clips, by_ratings = variances
    variance = max(by_raters + by_clips - by_ratings, min(variances)) or by_ratings
    if variance < 1e-20:
        return mean, [mean, mean], float(mean == 0)
    # Satterthwaite's degrees of freedom, and no fewer than those of the raters or the groups.
    freedom = max(variance**2 / np.sum(np.square(variances) / freedoms), min(freedoms))
    half = float(t.isf(LEVEL / 2, freedom) * variance**0.5)
    return mean, [mean - half, mean + half], float(2 * t.sf(abs(mean) / variance**0.5, freedom))


def _correlations(
    summary: dict[str, Any], rows: Rows, heading: str, test: Ratings, baseline: str | None
) -> dict[str, dict[str, float]]:
    """Each score's rank correlation with the ratings, over the systems' means and over their single clips."""
    from scipy.stats import spearmanr

    found: dict[str, dict[str, float]] = {}
    rated = dict(zip(test.key["systems"], np.ma.masked_invalid(test.values), strict=False))
    for key in (key for key in summary["columns"] if not key.endswith(BASELINE)):
        means = [
            (summary["systems"][system]["scores"][key]["mean"], own.mean()) for system, own in rated.items()
        ]
        scores = {
            system: np.array([rows[system].get(clip, {}).get(key) for clip in test.clips], float)
            for system in rated
        }
        origin = scores.pop(baseline) if baseline else 0  # a CMOS is a difference, so its score must be one
        clips = [
            pair
            for system, own in scores.items()
            for pair in zip(own - origin, rated[system].mean(0).filled(np.nan), strict=True)
        ]
        for level, pairs in ("systems", means), ("clips", clips):
            points = np.array(pairs, float).reshape(-1, 2)
            points = points[np.isfinite(points).all(1)]
            if len(points) > 2 and np.ptp(points, axis=0).all():
                found.setdefault(f"(ρ, {heading}, {level})", {})[key] = float(spearmanr(*points.T).statistic)
    return found
