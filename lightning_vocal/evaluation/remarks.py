"""What a reader must know before quoting the figures."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from statistics import fmean
from typing import Any

from lightning_vocal.evaluation.scoring import Row
from lightning_vocal.metrics import MAX_TRIM_SECONDS

Remark = tuple[str, str]  # the note under a table, if any, and what only its author needs: names and flags

_NAMED = 5  # clips named in a remark
_FEW_GROUPS = 10
_MAX_LEVEL_DB = 1.0
_SPECTRAL = {"mel_l1", "mstft", "mcd", "mcd_c0", "pesq"}
_FAULTS = {
    "unpaired": "missing",
    "duplicate": "ambiguous",
    "short": "too short",
    "long": "too long",
    "failed": "unscorable",
}


def remarks(summary: dict[str, Any], rows: Mapping[str, Mapping[str, Row]]) -> Iterator[Remark]:
    yield from left_out(summary["skipped"], summary["systems"], summary["clips"])
    yield from _on_undefined(summary)
    yield from _on_rates(summary)
    yield from _on_levels(summary)
    if semitones := summary.get("semitones"):
        others = " The others count it as an error." * bool(_SPECTRAL & summary["columns"].keys())
        yield f"The target of the pitch scores is moved by {semitones:g} semitones.{others}", ""
    if len(summary["systems"]) > 1 and summary["groups"] == 1:
        yield "One clip or group of clips allows no interval and no test.", "With one singer, group by song."
    elif len(summary["systems"]) > 1 and 1 < (groups := summary["groups"]) < _FEW_GROUPS:
        yield f"With only {groups} independent clips or groups, intervals are too narrow and tests weak.", ""
    details = {name: each for entry in summary["systems"].values() for name, each in entry["details"].items()}
    if 0 < len(loose := [name for name, each in details.items() if not each.get("group")]) < len(details):
        yield "", f"Clips with no group each count as a group of their own. {_some(loose)}"
    if "lyrics_error" not in summary["columns"]:
        if summary.get("items") and any("lyrics" in each for each in details.values()):
            yield "", "The items' lyrics were not scored. The metric `lyrics` does that."
    elif unwritten := {
        name for own in rows.values() for name in own if own[name].get("lyrics_source", "lyrics") != "lyrics"
    }:
        yield f"The reference's transcript stands in for the lyrics of {_clips(unwritten)}.", _some(unwritten)


def left_out(shared: list[dict[str, str]], systems: Mapping[str, Any], kept: int) -> Iterator[Remark]:
    """How many clips each side cost, and why."""
    causes = defaultdict(set)
    by_system = [(system, own["skipped"]) for system, own in systems.items()]
    for side, skipped in ("The reference or item", shared), *by_system:
        for entry in skipped:
            causes[side, _FAULTS.get(entry["reason"], entry["reason"])].add(entry["name"])
    total = kept + len(set().union(*causes.values()))
    for (side, fault), names in causes.items():
        yield f"{side} is {fault} on {len(names)} of {total} clips, which count for no system.", ""


def _on_undefined(summary: dict[str, Any]) -> Iterator[Remark]:
    lacking: dict[tuple[str, tuple[str, ...]], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    unequal = f"undefined, as the length is more than {MAX_TRIM_SECONDS} s off the reference's,"
    for system, entry in summary["systems"].items():
        for key, names in entry["undefined"].items():
            infinite = {name for name in names if key in entry["details"][name].get("infinite", ())}
            others = set(names) - infinite
            cause = unequal if others <= set(entry["unequal_lengths"]) else "undefined"
            for why, some in ("infinite", infinite), (cause, others):
                if some and not key.endswith("_reference"):
                    lacking[why, tuple(sorted(some))][system].append(summary["columns"][key]["heading"])
    for (why, names), by_system in lacking.items():
        for headings in dict.fromkeys(map(tuple, by_system.values())):
            whose = ", ".join(system for system, own in by_system.items() if tuple(own) == headings)
            scores = f"{', '.join(headings)} of {whose} {'are' if headings[1:] else 'is'} {why}"
            effect = ", which those means leave out for every system" * (len(names) < summary["clips"])
            yield f"{scores} on {len(names)} of {summary['clips']} clips{effect}.", _some(names)


def _on_rates(summary: dict[str, Any]) -> Iterator[Remark]:
    if len(summary["sample_rates"]) > 1:
        rates = ", ".join(f"{count} at {rate} Hz" for rate, count in summary["sample_rates"].items())
        note = f"Spectral scores depend on the rate, and the clips' differ: {rates}."
        yield note, "--sample-rate sets one."
    sides: dict[int, dict[str, None]] = defaultdict(dict)
    for system, entry in summary["systems"].items():
        for each in entry["details"].values():
            for side, key in (system, "file_rate"), ("the reference", "reference_rate"):
                if key in each:
                    sides[each[key]][side] = None
    if (sides and {*map(str, sides)} != summary["sample_rates"].keys()) or len(sides) > 1:
        files = "; ".join(f"{rate} Hz for {', '.join(sides[rate])}" for rate in sorted(sides))
        used = " or ".join(summary["sample_rates"])
        yield f"All are scored at {used} Hz, on which spectral scores depend. The files have {files}.", ""


def _on_levels(summary: dict[str, Any]) -> Iterator[Remark]:
    if summary.get("match_loudness"):
        yield "DC offsets were removed and loudness was matched (ITU-R BS.1770) before scoring.", ""
        return
    levels, offsets = {}, []
    for system, entry in summary["systems"].items():
        if measured := [each for each in entry["details"].values() if "level_db" in each]:
            levels[system] = [each["level_db"] for each in measured]
            if shifted := [each for each in measured if each["has_offset"]]:
                offsets.append(f"{system} on {_clips(shifted)}")
    advice = "--match-loudness takes that out."
    if summary["reference"]:
        apart = {system: fmean(map(abs, own)) for system, own in levels.items()}
        if off := ", ".join(f"{system} by {db:.1f} dB" for system, db in apart.items() if db > _MAX_LEVEL_DB):
            yield f"Loudness differs from the reference's, which spectral scores count: {off}.", advice
    elif (means := [*map(fmean, levels.values())]) and (span := max(means) - min(means)) > _MAX_LEVEL_DB:
        yield f"The systems' loudness differs by up to {span:.1f} dB.", advice
    if offsets and _SPECTRAL & summary["columns"].keys():
        yield f"A DC offset, which nobody hears, counts in spectral scores: {', '.join(offsets)}.", advice


def _clips(names: Collection[object]) -> str:
    return f"{len(names)} clip{'s' * (len(names) != 1)}"


def _some(names: Collection[str]) -> str:
    return f"({', '.join(sorted(names)[:_NAMED])}{', ...' * (len(names) > _NAMED)})"
