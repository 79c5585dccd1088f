"""One table from the stored results of separate runs, and from listeners: what `table` does."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from lightning_vocal.errors import UsageError
from lightning_vocal.evaluation.choices import BASELINE
from lightning_vocal.evaluation.listening.analysis import add_ratings
from lightning_vocal.evaluation.listening.ratings import Ratings, read_ratings
from lightning_vocal.evaluation.report import comparison_page, write_figures
from lightning_vocal.evaluation.stored import Stored, read_stored
from lightning_vocal.evaluation.summary import Rows, summarize
from lightning_vocal.metrics import ScoreInfo
from lightning_vocal.outputs import Outputs

_FLAGS = ("align", "semitones", "tracker", "f0_range")  # all that results before 0.3.0 say of their metrics
_OF_A_CLIP = ("group", "sample_rate", "reference", "lyrics", "lyrics_source", "notes", "prompt")


def write_table(
    results: Sequence[tuple[str | None, Path]],
    out: Path,
    headings: Mapping[str, str],
    higher: Mapping[str, bool],
    ratings: Sequence[Path],
    overwrite: bool,
) -> dict[str, Any]:
    """Write the tables, and return their summary. `headings` chooses the columns; if empty, all are shown."""
    outputs = Outputs(out, "table", overwrite=overwrite)
    outputs.check(out / name for name in ("summary.json", "table.md", "table.tex", "report.html"))
    stored, tests = [read_stored(path, name) for name, path in results], dict[str, Ratings]()
    offered: dict[str, ScoreInfo] = {}
    for each in (*stored, *(each for each in stored if each.is_run)):  # a run's headings win
        offered |= each.columns
    for place, test in enumerate(map(read_ratings, ratings), 1):
        kind = test.key["kind"]
        tests[key := f"{kind}_{place}" if kind in offered else kind] = test
        offered = {key: ScoreInfo(key.upper(), True, digits=1 if kind == "mushra" else 2)} | offered
    columns = _choose(offered, headings, higher)
    columns |= {key: offered[key] for key in tests if key not in columns}
    scored = {key: info for key, info in columns.items() if key not in tests}
    rated = [system for test in tests.values() for system in test.key["systems"]]
    summary: dict[str, Any] = {"results": [str(each.path) for each in stored]}
    summary |= _common_clips(stored, scored, rated)
    for key in ("reference", "semitones", "match_loudness"):
        summary[key] = next(filter(None, (each.summary.get(key) for each in stored)), None)
    rows, notes = _gather_scores(summary["systems"], stored, scored)
    summary = summarize(summary, rows, scored)
    summary |= {key: summary[key] + notes for key in ("notes", "remarks")}
    for key, test in tests.items():
        add_ratings(summary, rows, key, columns[key], test)
    summary["columns"] = {key: summary["columns"][key] for key in columns} | summary["columns"]
    write_figures(outputs, summary)
    outputs.write(out / "report.html", comparison_page(outputs, summary))
    return summary


def _choose(
    offered: dict[str, ScoreInfo], headings: Mapping[str, str], higher: Mapping[str, bool]
) -> dict[str, ScoreInfo]:
    keys = {key.casefold(): key for key in offered}
    if unknown := [key for key in (*headings, *higher) if key.casefold() not in keys]:
        raise UsageError(f"There is no column {', '.join(unknown)}, only {', '.join(offered)}.")
    for key, better in higher.items():
        offered[keys[key.casefold()]] = offered[keys[key.casefold()]]._replace(higher_is_better=better)
    chosen = {}
    for key, heading in ((keys[key.casefold()], heading) for key, heading in headings.items()):
        chosen[key] = offered[key]._replace(heading=heading, unit="") if heading else offered[key]
        chosen |= {own: offered[own] for own in [key + BASELINE] if own in offered}
    return chosen or offered


def _common_clips(stored: list[Stored], columns: Mapping[str, ScoreInfo], rated: list[str]) -> dict[str, Any]:
    """A summary's `systems` and `skipped`, with the `details` of the clips that all systems have."""
    agreed = _agreed(stored, columns)
    systems: dict[str, Any] = defaultdict(
        lambda: {"scores": {}, "details": {}, "skipped": [], "unequal_lengths": []}
    )
    for each in sorted(stored, key=lambda each: not each.is_run):
        for system, entry in each.summary["systems"].items():
            known = systems[system]["details"]
            if each.is_run or not known:  # an outside column brings no skipped clip back
                known |= entry["details"]
            elif entry["details"] and known.keys().isdisjoint(entry["details"]):
                raise UsageError(
                    f"No name in {each.path} is that of a clip of {system}, such as {min(known)!r}."
                )
            for key in ("skipped", "unequal_lengths"):
                systems[system][key] += entry[key]
    spellings: dict[str, str] = {}
    for system in (*systems, *rated):
        if (other := spellings.setdefault(normalize("NFKC", system).casefold(), system)) != system:
            raise UsageError(f"One system is named {other!r} and one {system!r}. Spell them alike, or apart.")
    names = [set(entry["details"]) for entry in systems.values() if entry["details"]]
    common = sorted(set.intersection(*names)) if names else []
    if names and not common:
        raise UsageError(f"{', '.join(systems)} have no clip's name in common.")
    skipped = [entry for each in stored for entry in each.summary["skipped"] if entry["name"] not in common]
    explained = {entry["name"] for entry in skipped}
    explained |= {entry["name"] for each in systems.values() for entry in each["skipped"]}
    for system in spellings.values():
        entry, own = systems[system], systems[system]["details"]
        lacking = sorted(set().union(*names) - own.keys() - explained) if own else []
        entry["skipped"] = [each for each in entry["skipped"] if each["name"] not in common]
        entry["skipped"] += [
            {"name": name, "reason": "unpaired", "detail": "it has no scores"} for name in lacking
        ]
        entry["details"] = {
            name: own[name] | {"group": agreed.get((f"clip {name}", "group"))} for name in common if own
        }
    return {"systems": dict(systems), "skipped": skipped}


def _gather_scores(
    systems: dict[str, Any], stored: list[Stored], columns: Mapping[str, ScoreInfo]
) -> tuple[Rows, list[str]]:
    """Give `systems` their scores of the whole set, and return their rows and the notes on both."""
    rows: dict[str, Any] = {system: {name: {} for name in own["details"]} for system, own in systems.items()}
    measured, notes = {key for each in stored if each.is_run for key in each.columns}, []
    for each in stored:
        for system, entry in each.summary["systems"].items():
            for name, row in rows[system].items():
                row |= each.rows[system].get(name, {})
            for key in filter(columns.__contains__, entry["scores"]):
                score = f"{columns[key].heading} of {system}"
                if entry["details"] and entry["details"].keys() != rows[system].keys():
                    notes.append(f"{score} is left out, as it is over other clips.")
                    continue
                systems[system]["scores"][key] = entry["scores"][key]
                notes += [f"{score} is quoted, not measured here."] * (key in measured and not each.is_run)
        if "settings" not in each.summary and any(each.rows.values()) and each.columns.keys() & columns:
            notes.append(f"Some scores of {', '.join(each.rows)} come without their settings or weights.")
    return rows, notes


def _agreed(stored: list[Stored], columns: Mapping[str, ScoreInfo]) -> dict[tuple[str, str], Any]:
    """What is known of each score and clip. Results that disagree on any of it are refused."""
    known: dict[tuple[str, str], tuple[Any, Path]] = {}
    for each in stored:
        for subject, facts in _facts(each, columns):
            for key, value in facts.items():
                first, source = known.setdefault((subject, key), (value, each.path))
                is_number = isinstance(first, float) and isinstance(value, float)
                if not (math.isclose(first, value, rel_tol=1e-4) if is_number else first == value):
                    raise UsageError(
                        f"{source} and {each.path} cannot share a table: the {key} of {subject} is {first} "
                        f"in one and {value} in the other. Score them alike, or name the systems apart."
                    )
    return {key: value for key, (value, _) in known.items()}


def _facts(stored: Stored, columns: Mapping[str, ScoreInfo]) -> Iterator[tuple[str, dict[str, Any]]]:
    summary = stored.summary
    flags = {key: summary[key] for key in _FLAGS if key in summary and "settings" not in summary}
    for key in filter(columns.__contains__, stored.columns):
        yield key, summary.get("settings", {}).get(key, flags)
    if stored.is_run:
        yield "the scores", {"match_loudness": summary.get("match_loudness", False)}
    for system, entry in summary["systems"].items():
        yield system, {key: mean["mean"] for key, mean in entry["scores"].items() if not mean["count"]}
        for name, details in entry["details"].items():
            row = stored.rows[system][name]
            yield f"clip {name}", {key: value for key in _OF_A_CLIP if (value := (details | row).get(key))}
            yield f"{system} on {name}", {key: row[key] for key in columns if key in row}
