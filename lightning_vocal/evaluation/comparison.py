"""From folders of audio to a table of results: what `evaluate` and `compare` do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import track

from lightning_vocal.audio import F0_RANGE, Tracker
from lightning_vocal.errors import UsageError, require, require_count
from lightning_vocal.evaluation.choices import Settings, choose_metrics, plain
from lightning_vocal.evaluation.pairing import Pair, Side, pair_sources
from lightning_vocal.evaluation.report import comparison_page, evaluation_page, result_paths, write_figures
from lightning_vocal.evaluation.scoring import Scorer
from lightning_vocal.evaluation.summary import of_one_system, summarize_scores
from lightning_vocal.metrics import ClipMetric, LyricsError, Runner, drawing_options
from lightning_vocal.outputs import Outputs

_CAUSES_SHOWN = 10

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Results:
    """What `compare` found.

    Attributes:
        summary: The content of `summary.json`.
        rows: The rows of `scores.csv`, with None where a score is undefined.
    """

    summary: dict[str, Any]
    rows: list[dict[str, Any]]


def compare(
    systems: Mapping[str, StrPath] | StrPath,
    reference: StrPath | None = None,
    *,
    items: StrPath | None = None,
    metrics: Sequence[str | ClipMetric] = ("default",),
    out: StrPath | None = None,
    align: Literal["dtw", "none"] = "dtw",
    semitones: float = 0,
    tracker: Tracker = "builtin",
    f0_range: tuple[float, float] = F0_RANGE,
    sample_rate: int | None = None,
    device: torch.device | str = "cpu",
    segmenter: str | None = None,
    embedder: str | None = None,
    whisper: str | None = None,
    worst: int = 8,
    match_loudness: bool = False,
    overwrite: bool = False,
) -> Results:
    """Score one system's recordings, or compare several systems on the clips that all of them have.

    Args:
        systems: A folder, list, wav.scp or recording for each system's name, as the `compare` command takes
            them. A path alone gives the results and files of `evaluate`.
        reference: What should have been sung, under the same names.
        items: A table with `name`, and any of `lyrics`, `language`, `notes`, `prompt` and `group`.
        metrics: Names as for `--metrics`, "default" among them, and metrics of your own.
        out: The folder for the tables and the report. By default nothing is written.
        align: How `mel_l1`, `mcd` and `pitch` pair frames.
        semitones: How far above the reference and the notes the clips were meant to be sung.
        tracker: The pitch tracker, by name or as a function.
        f0_range: The lowest and highest pitch to look for, in Hz.
        sample_rate: Score at this rate. By default, the lowest among each clip's files.
        device: Where the metrics run.
        segmenter: Weights for `voice` and `singer`.
        embedder: Weights for `singer`.
        whisper: The model for `lyrics` and `fad`.
        worst: For a path alone, how many clips the report plays and draws.
        match_loudness: Remove DC offsets, and bring each clip to its reference's loudness, before scoring.
        overwrite: Replace earlier results in `out`, but never an input or any other file.

    Examples:
        >>> from lightning_vocal.audio import save_audio
        >>> for folder, seconds in {"real": 2, "ours": 3}.items():
        ...     save_audio(f"{folder}/song.wav", torch.rand(seconds * 8000), 8000)
        >>> compare({"Ours": "ours"}, "real", metrics=["duration"]).rows
        [{'system': 'Ours', 'name': 'song', 'duration_error': 1.0}]
    """
    several = isinstance(systems, Mapping)
    named = systems if isinstance(systems, Mapping) else {"generated": systems}
    paths = {name: os.fspath(path) for name, path in named.items()}
    are_named = bool(paths) and all(isinstance(name, str) and name for name in paths)
    require("systems", systems, are_named, "named")
    require("metrics", metrics, bool(metrics) and not isinstance(metrics, str), "a list")
    is_usual = sample_rate is None or 8000 <= sample_rate <= 192000
    require("sample_rate", sample_rate, is_usual, "8000 to 192000")
    require_count("worst", worst, 0)
    sources: dict[Side, str] = {**paths} | ({} if reference is None else {None: os.fspath(reference)})
    pairs, skipped = pair_sources(sources, None if items is None else Path(items))
    settings = Settings(align, semitones, tracker, (f0_range[0], f0_range[1]), segmenter, embedder, whisper)
    available = {key for pair in pairs for key, value in vars(pair.item).items() if value}
    chosen, expected = choose_metrics(metrics, settings, available | ({"reference"} if reference else set()))
    if out is not None:
        inputs = [Path(path) for path in (*sources.values(), items) if path is not None]
        inputs += [recording.path for pair in pairs for recording in pair.recordings.values()]
        outputs = Outputs(out, "compare" if several else "evaluate", overwrite=overwrite, inputs=inputs)
        outputs.check(result_paths(outputs.folder, len(pairs), len(paths), several))

    scorer = Scorer(Runner(chosen), sample_rate, torch.device(device), match_loudness, skipped)
    _score(scorer, pairs)
    if not scorer.scored:
        causes = [f"{entry.name} ({entry.reason}): {entry.detail}" for entry in scorer.skipped[::-1]]
        raise UsageError("\n  ".join(["No pair could be scored.", *causes[:_CAUSES_SHOWN]]))
    settings_used = {
        "reference": sources.get(None),
        "items": items and os.fspath(items),
        **vars(settings),
        "tracker": plain(tracker) or "builtin",
        "f0_range": list(f0_range),
        "match_loudness": match_loudness,
    }
    summary = summarize_scores(settings_used, scorer, paths, expected)
    found = (key for each in scorer.scored for row in each.rows.values() for key in row)
    columns = dict.fromkeys([*expected, *found])
    rows = [
        ({"system": system} if several else {}) | {"name": each.pair.name} | columns | each.rows[system]
        for system in paths
        for each in scorer.scored
    ]
    summary = summary if several else of_one_system(summary)
    if out is not None:
        write_figures(outputs, summary, rows)
        if several:
            page = comparison_page(outputs, summary, scorer.scored)
        else:
            page = evaluation_page(summary, rows, pairs, worst, drawing_options(chosen))
        outputs.write(outputs.folder / "report.html", page)
    return Results(summary, rows)


def _score(scorer: Scorer, pairs: list[Pair]) -> None:
    console = Console(stderr=True)
    with scorer.runner.loaded(scorer.device) as errors:
        for place, metric in enumerate(scorer.runner.metrics):
            if place in errors:
                raise errors[place]
            if isinstance(metric, LyricsError):
                for language in {pair.item.language for pair in pairs if pair.item.language}:
                    metric.check_language(language)
        for pair in track(pairs, "Scoring", console=console, transient=True, disable=not console.is_terminal):
            scorer.add(pair)
        scorer.flush()
