"""From the clips' scores to what `summary.json` holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from lightning_vocal.evaluation.choices import BASELINE, higher_is_better
from lightning_vocal.evaluation.pairing import Side, Skipped
from lightning_vocal.evaluation.scoring import Scored, Scorer
from lightning_vocal.evaluation.statistics import Mean, estimate
from lightning_vocal.metrics import MAX_TRIM_SECONDS

_NAMED = 5  # clips named in a remark
_FEW_GROUPS = 10


def summarize(
    scorer: Scorer, paths: dict[str, str], expected: Sequence[str], skipped: list[Skipped]
) -> dict[str, Any]:
    """The means and differences of the systems at `paths`, each over the clips that all of them have."""
    scored = scorer.scored
    whole = {system: scorer.whole_set(system) for system in paths}
    systems: dict[str, Any] = {
        system: {
            "path": path,
            "scores": {},
            "skipped": _entries(skipped, system),
            "undefined": {},
            "unequal_lengths": [each.pair.name for each in scored if system in each.unequal],
        }
        for system, path in paths.items()
    }
    kinds = {
        key: isinstance(value, str)
        for each in scored
        for row in each.rows.values()
        for key, value in row.items()
    }
    keys = [key for key in dict.fromkeys([*expected, *scorer.origins]) if not kinds.get(key)]
    pairs = []
    for key in keys:
        if key not in kinds and any(key in values for values in whole.values()):
            for system, values in whole.items():
                systems[system]["scores"][key] = Mean(mean=values.get(key), count=len(scored), interval=None)
            continue
        shared = [
            each for each in scored if all(isinstance(row.get(key), float) for row in each.rows.values())
        ]
        means, differences = estimate(
            {system: [each.rows[system][key] for each in shared] for system in paths},  # type: ignore[misc]
            [_group(each) for each in shared],
        )
        for system, entry in systems.items():
            entry["scores"][key] = means[system]
            if lacking := [each.pair.name for each in scored if key not in each.rows[system]]:
                entry["undefined"][key] = lacking
        if not key.endswith(BASELINE):
            pairs += [{"a": each.a, "b": each.b, "score": key} | each._asdict() for each in differences]
    return {
        "clips": len(scored),
        "groups": len({_group(each) for each in scored}),
        "sample_rates": {
            str(rate): count for rate, count in sorted(Counter(each.sample_rate for each in scored).items())
        },
        "higher_is_better": {key: higher_is_better(key, scorer.origins.get(key)) for key in keys},
        "systems": systems,
        "pairs": pairs,
        "skipped": _entries(skipped, None),
    }


def of_one_system(summary: dict[str, Any]) -> dict[str, Any]:
    """A summary of one system in `evaluate`'s layout, which has no `systems` and no `pairs`."""
    (system,) = summary["systems"].values()
    skipped = sorted(summary["skipped"] + system["skipped"], key=lambda entry: entry["name"])
    return {key: value for key, value in summary.items() if key not in ("systems", "pairs")} | {
        "generated": system["path"],
        "scores": system["scores"],
        "skipped": list({entry["name"]: entry for entry in skipped}.values()),
        "unequal_lengths": system["unequal_lengths"],
    }


def remarks(summary: dict[str, Any], scored: list[Scored]) -> list[str]:
    """What a reader must know before quoting these figures."""
    found, several = [], len(summary["systems"]) > 1
    for system, entry in summary["systems"].items():
        whose = f" of {system}" if several else ""
        if entry["undefined"] and (names := entry["unequal_lengths"]):
            found.append(
                f"Frame-by-frame scores leave out clips{whose} more than {MAX_TRIM_SECONDS} s longer or "
                f"shorter than their references ({_some(names)})."
            )
        lacking = defaultdict(list)
        for key, names in entry["undefined"].items():
            if several and (names := [name for name in names if name not in entry["unequal_lengths"]]):
                lacking[_some(names)].append(key)
        for names, keys in lacking.items():
            found.append(
                f"{system} has no {', '.join(keys)} for some clips, so no mean counts them ({names})."
            )
    if len(summary["sample_rates"]) > 1:
        rates = ", ".join(f"{count} at {rate} Hz" for rate, count in summary["sample_rates"].items())
        found.append(
            f"Spectral scores depend on the rate, and the pairs' differ: {rates}. --sample-rate sets one."
        )
    if (
        summary["semitones"]
        and {"mel_l1", "mstft", "mcd", "mcd_c0", "pesq"} & summary["higher_is_better"].keys()
    ):
        found.append(
            "--semitones moves the target of the pitch scores alone. The others count it as an error."
        )
    if several and summary["groups"] < _FEW_GROUPS:
        found.append(
            f"With only {summary['groups']} independent clips or groups, the intervals are too narrow."
        )
    return found + _on_items(scored, "lyrics_error" in summary["higher_is_better"])


def _on_items(scored: list[Scored], has_lyrics_error: bool) -> list[str]:
    found = []
    if len(loose := [each.pair.name for each in scored if each.pair.item.group is None]) not in (
        0,
        len(scored),
    ):
        found.append(f"Clips with no group each count as a group of their own ({_some(loose)}).")
    if any(each.pair.item.lyrics for each in scored) and not has_lyrics_error:
        found.append("The items' lyrics were not scored. The metric `lyrics` does that.")
    unwritten = [
        each.pair.name
        for each in scored
        if any(row.get("lyrics_source", "lyrics") != "lyrics" for row in each.rows.values())
    ]
    if unwritten:
        found.append(
            f"Clips without lyrics are scored against their reference's transcript ({_some(unwritten)})."
        )
    return found


def _group(each: Scored) -> tuple[str, str]:
    return ("clip", each.pair.name) if each.pair.item.group is None else ("group", each.pair.item.group)


def _entries(skipped: list[Skipped], side: Side) -> list[dict[str, str]]:
    entries = sorted(entry[:3] for entry in skipped if entry.side == side)
    return [{"name": name, "reason": reason, "detail": detail} for name, reason, detail in entries]


def _some(names: Sequence[str]) -> str:
    return f"{len(names)}: {', '.join(names[:_NAMED])}{', ...' * (len(names) > _NAMED)}"
