"""From the clips' scores to what `summary.json` holds."""

import math
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from lightning_vocal.evaluation.choices import BASELINE, score_info, settings_of
from lightning_vocal.evaluation.pairing import Side, Skipped
from lightning_vocal.evaluation.remarks import remarks
from lightning_vocal.evaluation.scoring import Row, Scorer
from lightning_vocal.evaluation.statistics import Difference, Mean, estimate
from lightning_vocal.metrics import ScoreInfo

FORMAT_VERSION = 1

Rows = Mapping[str, Mapping[str, Row]]  # by system and clip


def summarize_scores(settings: dict, scorer: Scorer, paths: dict[str, str], expected: list[str]) -> dict:
    """The summary of the systems at `paths`, which have just been scored."""
    scored, skipped = scorer.scored, scorer.skipped
    systems = {
        system: {
            "path": path,
            "scores": {
                key: Mean(mean=value if math.isfinite(value) else None, count=len(scored), interval=None)
                for key, value in scorer.whole_set(system).items()
                if not any(key in each.rows[system] for each in scored)
            },
            "skipped": entries(skipped, system),
            "unequal_lengths": [each.pair.name for each in scored if system in each.unequal],
            "details": {each.pair.name: each.details[system] for each in scored},
        }
        for system, path in paths.items()
    }
    rows = {system: {each.pair.name: each.rows[system] for each in scored} for system in paths}
    texts = {key for each in scored for row in each.rows.values() for key in row if isinstance(row[key], str)}
    keys = [key for key in dict.fromkeys([*expected, *scorer.origins]) if key not in texts]
    used = {key: settings_of(scorer.origins[key]) for key in keys if key in scorer.origins}
    summary = settings | {"settings": used, "systems": systems, "skipped": entries(skipped, None)}
    return summarize(summary, rows, {key: score_info(key, scorer.origins.get(key)) for key in keys})


def summarize(summary: dict[str, Any], rows: Rows, columns: Mapping[str, ScoreInfo]) -> dict[str, Any]:
    """Complete a summary whose systems have their `details`, and the `scores` that are of the whole set.

    A score's means are over the clips that have it in every system which has it at all.
    """
    summary = {"format_version": FORMAT_VERSION, "lightning_vocal": version("lightning-vocal"), **summary}
    systems = summary["systems"]
    details = {name: each for entry in systems.values() for name, each in entry["details"].items()}
    groups = {name: each.get("group") or (name,) for name, each in details.items()}  # or one of its own
    rates = Counter(each["sample_rate"] for each in details.values() if "sample_rate" in each)
    summary |= {"clips": len(details), "groups": len(set(groups.values())), "pairs": []}
    summary |= {"sample_rates": {str(rate): rates[rate] for rate in sorted(rates)}}
    summary |= {"higher_is_better": {}, "columns": {}}
    whole = {system: entry["scores"] for system, entry in systems.items()}
    for entry in systems.values():
        entry |= {"scores": {}, "undefined": {}}
    for key, info in columns.items():
        given = {system: scores[key] for system, scores in whole.items() if key in scores}
        having = [system for system in systems if any(key in row for row in rows[system].values())]
        shared = [name for name in details if having and all(key in rows[each][name] for each in having)]
        values: Any = {system: [rows[system][name][key] for name in shared] for system in having}
        means, differences = estimate(values, [groups[name] for name in shared])
        add_score(summary, key, info, given | means, differences)
        for system in systems if having or not given else ():
            if lacking := [name for name, row in rows[system].items() if key not in row]:
                systems[system]["undefined"][key] = lacking
    found = list(remarks(summary, rows))
    return summary | {
        "notes": [note for note, _ in found if note],
        "remarks": [" ".join(each).strip() for each in found],
    }


def add_score(
    summary: dict[str, Any], key: str, info: ScoreInfo, means: Mapping[str, Mean], pairs: list[Difference]
) -> None:
    summary["higher_is_better"][key] = info.higher_is_better
    summary["columns"][key] = {"heading": info.heading, "unit": info.unit, "digits": info.digits}
    for system, entry in summary["systems"].items():
        entry["scores"][key] = means.get(system, Mean(mean=None, count=0, interval=None))
    if not key.endswith(BASELINE):
        summary["pairs"] += [{"a": each.a, "b": each.b, "score": key} | each._asdict() for each in pairs]


def of_one_system(summary: dict[str, Any]) -> dict[str, Any]:
    """A summary of one system in `evaluate`'s layout, which has no `systems` and no `pairs`."""
    (system,) = summary["systems"].values()
    skipped = sorted(summary["skipped"] + system["skipped"], key=lambda entry: entry["name"])
    return {key: value for key, value in summary.items() if key not in ("systems", "pairs")} | {
        "generated": system["path"],
        "scores": system["scores"],
        "skipped": list({entry["name"]: entry for entry in skipped}.values()),
        "unequal_lengths": system["unequal_lengths"],
        "details": system["details"],
    }


def entries(skipped: list[Skipped], side: Side) -> list[dict[str, str]]:
    found = sorted(entry[:3] for entry in skipped if entry.side == side)
    return [{"name": name, "reason": reason, "detail": detail} for name, reason, detail in found]
