"""The metrics by name: what each needs, which settings it takes, and how its scores are shown."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_vocal import metrics
from lightning_vocal.audio import F0_RANGE, MelSpec, PitchTracker, Tracker
from lightning_vocal.errors import UsageError, require_choice
from lightning_vocal.inference import EMBEDDER_SOURCE, SEGMENTER_SOURCE
from lightning_vocal.metrics import WHISPER_SOURCE, ClipMetric, ScoreInfo

BASELINE = "_reference"  # the end of a score's name when it is the reference's own


@dataclass(frozen=True)
class Settings:
    """What the named metrics are built with."""

    align: Literal["dtw", "none"] = "dtw"
    semitones: float = 0
    tracker: Tracker = "builtin"
    f0_range: tuple[float, float] = F0_RANGE
    segmenter: str | None = None
    embedder: str | None = None
    whisper: str | None = None


class _Choice(NamedTuple):
    make: Callable[..., ClipMetric]
    settings: str  # the names of those that `make` takes
    needs: str  # it gives a score if it has any of these
    scores: str  # those that get a column even if no clip has them, given the first of its needs


_CHOICES = {
    "mel_l1": _Choice(metrics.MelDistance, "align", "reference", "mel_l1"),
    "mstft": _Choice(metrics.MultiResolutionSTFT, "", "reference", "mstft"),
    "mcd": _Choice(metrics.MelCepstralDistortion, "align", "reference", "mcd"),
    "mcd_c0": _Choice(partial(metrics.MelCepstralDistortion, True), "align", "reference", "mcd_c0"),
    "pitch": _Choice(
        metrics.PitchAccuracy,
        "align semitones tracker f0_range",
        "reference notes",
        "pitch_accuracy f0_rmse_cents log_f0_rmse f0_correlation semitone_accuracy voicing_error "
        "chroma_accuracy gross_pitch_error f0_frame_error",
    ),
    "duration": _Choice(metrics.Duration, "", "reference", "duration_error"),
    "voice": _Choice(
        metrics.VoiceActivity,
        "segmenter tracker f0_range",
        "reference audio",
        "voice_agreement overlap_share",
    ),
    "singer": _Choice(
        metrics.SingerSimilarity,
        "embedder segmenter tracker f0_range",
        "reference prompt",
        "singer_similarity",
    ),
    "lyrics": _Choice(metrics.LyricsError, "whisper", "lyrics reference", "lyrics_error"),
    "score": _Choice(
        metrics.ScoreAccuracy, "semitones tracker f0_range", "notes", "score_pitch score_rhythm key_offset"
    ),
    "fad": _Choice(metrics.FrechetDistance, "whisper", "reference", ""),
    "pesq": _Choice(metrics.PESQ, "", "reference", "pesq"),
    "periodicity": _Choice(
        metrics.Periodicity, "tracker f0_range", "reference", "periodicity_error unvoiced_buzz"
    ),
    "aesthetics": _Choice(metrics.Aesthetics, "", "audio", ""),
}
METRIC_NAMES = ("default", *_CHOICES)

_BUNDLED = {
    key: info
    for name in metrics.__all__
    for key, info in getattr(vars(metrics)[name], "score_info", {}).items()
}
_WEIGHTS = {"embedder": EMBEDDER_SOURCE, "segmenter": SEGMENTER_SOURCE, "whisper": WHISPER_SOURCE}
_RELEASED_SETTINGS = ("align", "segmenter", "embedder")  # programs pass them with any metrics, so only warn


def choose_metrics(
    wanted: Sequence[str | ClipMetric], settings: Settings, available: Collection[str]
) -> tuple[list[ClipMetric], list[str]]:
    """The metrics, and the scores to expect. `available` has "reference" and the items' filled columns."""
    own = [each for each in wanted if isinstance(each, ClipMetric)]
    named = [each for each in wanted if not isinstance(each, ClipMetric)]
    for name in named:
        require_choice("A metric that is not a ClipMetric", name, METRIC_NAMES)
    if "default" in named:
        at = named.index("default")
        replaced = set(map(type, own))
        named[at:at] = [name for name in _defaults(available) if _CHOICES[name].make not in replaced]
    choices = {name: _CHOICES[name] for name in named if name != "default"}
    for name, choice in choices.items():
        if {*available, "audio"}.isdisjoint(choice.needs.split()):
            raise UsageError(f"The metric {name} needs {' or '.join(map(_describe, choice.needs.split()))}.")
    if not choices and not own:
        raise UsageError(
            "With no reference there is nothing to score against. Give one, or --items with lyrics or notes, "
            "or name metrics that need none."
        )
    _check_used(settings, {key for choice in choices.values() for key in choice.settings.split()})
    built = [_build(choice, settings) for choice in choices.values()]
    expected = [choice.scores.split() for choice in choices.values() if choice.needs.split()[0] in available]
    return built + own, [key for keys in expected for key in keys]


def score_info(key: str, metric: ClipMetric | None = None) -> ScoreInfo:
    """What the metric states of a score, or else a bundled one of that name. A reference's is not ranked."""
    if key.endswith(BASELINE):
        info = score_info(key.removesuffix(BASELINE), metric)
        return info._replace(heading=f"{info.heading} of the reference", higher_is_better=None)
    if metric is None:
        return _BUNDLED.get(key, ScoreInfo(key))
    return metric.score_info.get(key) or _BUNDLED.get(key, ScoreInfo(key, metric.higher_is_better))


def settings_of(metric: ClipMetric) -> dict[str, Any]:
    """The arguments that a metric keeps, for JSON, so that its scores are joined only with their like."""
    kept = {
        name: getattr(metric, name) for name in signature(type(metric)).parameters if hasattr(metric, name)
    }
    if isinstance(tracker := vars(metric).get("_tracker"), PitchTracker):
        kept |= {"tracker": tracker.method or "builtin", "f0_range": tracker.f0_range}
    return {name: plain(value) for name, value in kept.items()}


def plain(value: Any) -> Any:
    """A setting as JSON holds it. A function or a model stands as its name."""
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    if isinstance(value, Path | MelSpec):
        return str(value)
    is_plain = isinstance(value, str | int | float | None)
    return value if is_plain else getattr(value, "__name__", type(value).__name__)


def _defaults(available: Collection[str]) -> list[str]:
    """The metrics that `default` stands for. With a reference, none of them downloads a model."""
    if "reference" in available:
        return ["mel_l1", "mstft", "mcd", "pitch", "duration", *["score"] * ("notes" in available)]
    return [name for name in ("lyrics", "score") if _CHOICES[name].needs.split()[0] in available]


def _build(choice: _Choice, settings: Settings) -> ClipMetric:
    """Weights go first and by position, since each metric has its own name for them."""
    given = {key: getattr(settings, key) for key in choice.settings.split()}
    weights = [given.pop(key) or default for key, default in _WEIGHTS.items() if key in given]
    return choice.make(*weights, **given)


def _describe(need: str) -> str:
    return "a reference" if need == "reference" else f"a `{need}` column in --items"


def _check_used(settings: Settings, used: Collection[str]) -> None:
    for field in fields(settings):
        if field.name not in used and getattr(settings, field.name) != field.default:
            takers = [name for name, choice in _CHOICES.items() if field.name in choice.settings.split()]
            message = f"--{field.name.replace('_', '-')} is only for the metrics {', '.join(takers)}."
            if field.name not in _RELEASED_SETTINGS:
                raise UsageError(f"{message} Name one of them, or leave it out.")
            warnings.warn(f"{message} It has no effect here.", stacklevel=1)
