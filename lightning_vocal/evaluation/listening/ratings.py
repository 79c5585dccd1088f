"""Reading the files that raters send back, and screening the raters."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_vocal.errors import UsageError, explain
from lightning_vocal.evaluation.display import REFERENCE
from lightning_vocal.evaluation.stored import read_json

FORMAT_VERSION = 1  # of the key, and of a rater's file
KEY_NAME = "key.json"
ANCHORS = {"(3.5 kHz anchor)": 3500, "(7 kHz anchor)": 7000}

_SCALES = {"mos": range(1, 6), "cmos": range(-3, 4), "mushra": range(101)}
_MISSES_ALLOWED = 1
_TRANSPARENT, _MAX_SHARE, _EASY_SHARE = 90, 0.15, 0.25  # BS.1534-3's rules for MUSHRA


class Ratings(NamedTuple):
    key: dict[str, Any]
    conditions: list[str]  # the systems, then any reference and anchors
    clips: list[str]
    values: np.ndarray  # (conditions, kept raters, clips), NaN where a rater did not get the clip
    dropped: dict[str, str]  # the raters' files that failed screening, and why
    unusable: dict[str, str]  # the other files that do not count


def read_ratings(folder: Path) -> Ratings:
    """The ratings in `folder/ratings`, where `folder` is the one that `listen` wrote."""
    if not (folder / KEY_NAME).exists() and (folder.parent / KEY_NAME).exists():
        folder, returned = folder.parent, folder
    else:
        returned = folder / "ratings"
    key = read_json(folder / KEY_NAME, FORMAT_VERSION)
    answers, unusable, seen = {}, {}, dict[str, str]()
    files = filter(Path.is_file, returned.rglob("[!.]*"))
    for path in sorted(files, key=lambda path: (len(str(path)), path)):  # a copy's name is the longer one
        name = str(path.relative_to(returned))
        try:
            rater, given = _read_answers(path, key)
            if first := seen.get(rater) or seen.get(str(given)):  # their order is part of the text
                raise UsageError(f"It is a duplicate of {first}.")
            answers[name], seen[rater], seen[str(given)] = given, name, name
        except (ValueError, OSError) as error:
            unusable[name] = explain(error)
    conditions = list(dict.fromkeys([*key["systems"], *(system for _, system in key["sounds"].values())]))
    clips = {clip: place for place, clip in enumerate(sorted({clip for clip, _ in key["sounds"].values()}))}
    values = np.full((len(conditions), len(answers), len(clips)), np.nan)
    for place, given in enumerate(answers.values()):
        for sound in given.keys() & key["sounds"].keys():
            clip, system = key["sounds"][sound]
            values[conditions.index(system), place, clips[clip]] = given[sound]
    if key["kind"] == "cmos":
        values[0] = 0 * values[1]  # the others are rated against it
    faults = [_missed_checks(given, key["checks"]) for given in answers.values()]
    if key["kind"] == "mushra":
        faults = _mushra_faults(dict(zip(conditions, values, strict=True)), key["clips_per_rater"])
    dropped = {name: fault for name, fault in zip(answers, faults, strict=True) if fault}
    if len(dropped) == len(answers):
        causes = "".join(f"\n  {name}: {why}" for name, why in (unusable | dropped).items())
        raise UsageError(f"{returned} holds no ratings that count. Put the raters' files there.{causes}")
    return Ratings(key, conditions, list(clips), values[:, [not each for each in faults]], dropped, unusable)


def _read_answers(path: Path, key: dict[str, Any]) -> tuple[str, dict[str, int]]:
    """A rater's code and rating of each sound. Nothing in the file is trusted."""
    content = read_json(path, FORMAT_VERSION)
    rater, given = content.get("rater"), content.get("ratings")
    if not isinstance(rater, str) or not isinstance(given, dict):
        raise UsageError("It is not a rater's file.")
    if content.get("test") != key["test"]:
        raise UsageError("It is from another test.")
    if not all(type(value) is int and value in _SCALES[key["kind"]] for value in given.values()):
        raise UsageError("It holds a rating that is not on the scale.")
    sounds = Counter(clip for clip, _ in key["sounds"].values())
    rated = Counter(key["sounds"][sound][0] for sound in given if sound in key["sounds"])
    whole = sum(count == sounds[clip] for clip, count in rated.items())
    if not whole == len(rated) == key["clips_per_rater"] or key["checks"].keys() - given.keys():
        raise UsageError(
            f"It is partial or was edited: {whole} of {key['clips_per_rater']} clips are complete."
        )
    return rater, given


def _missed_checks(given: dict[str, int], checks: dict[str, list[int]]) -> str:
    missed = sum(not low <= given[sound] <= high for sound, (low, high) in checks.items())
    return f"Missed {missed} of {len(checks)} attention checks." if missed > _MISSES_ALLOWED else ""


def _mushra_faults(values: dict[str, np.ndarray], clips: int) -> list[str]:
    """Why each rater is dropped, or "". The values are `(raters, clips)`."""
    reference = values[REFERENCE]
    missed = (reference < _TRANSPARENT).sum(1)
    fooled = values.get(list(ANCHORS)[1], 0 * reference) > _TRANSPARENT
    kept = missed <= _MAX_SHARE * clips
    audible = fooled[kept].sum(0) <= _EASY_SHARE * np.isfinite(reference[kept]).sum(0)
    rules = {
        f"Rated the hidden reference below {_TRANSPARENT}": missed,
        f"Rated the 7 kHz anchor above {_TRANSPARENT}": fooled[:, audible].sum(1),
    }
    faults: list[list[str]] = [[] for _ in reference]
    for rule, counts in rules.items():
        for rater in np.flatnonzero(counts > _MAX_SHARE * clips):
            faults[rater].append(f"{rule} on {counts[rater]} of {clips} clips.")
    return list(map(" ".join, faults))
