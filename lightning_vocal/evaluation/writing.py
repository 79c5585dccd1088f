"""The files of an evaluation or a comparison."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_vocal.csv_writing import csv_files
from lightning_vocal.evaluation.display import grid, to_markdown
from lightning_vocal.evaluation.latex import to_latex
from lightning_vocal.evaluation.loudness import matched
from lightning_vocal.evaluation.pairing import Sounds, as_clips, read_sounds
from lightning_vocal.evaluation.report import comparison_page, evaluation_page, excerpts
from lightning_vocal.evaluation.scoring import Scored
from lightning_vocal.evaluation.statistics import worst_first
from lightning_vocal.outputs import Outputs


def check_folder(
    out: Path, overwrite: bool, inputs: Sequence[Path], clips: int, systems: int, several: bool
) -> Outputs:
    """The folder's record, once it is known that the results would replace nothing else."""
    outputs = Outputs(out, "compare" if several else "evaluate", overwrite=overwrite, inputs=inputs)
    names = ["summary.json", "scores.csv", "scores_excel.csv", "report.html"]
    if several:
        names += ["table.md", "table.tex"]
        names += [_sound_path(clip, side) for clip in range(clips) for side in range(systems + 1)]
    outputs.check(out / name for name in names)
    return outputs


def write_results(
    outputs: Outputs,
    summary: dict[str, Any],
    rows: list[dict[str, Any]],
    scored: list[Scored],
    worst: int,
    drawing: Mapping[str, Any],
) -> None:
    """Write the results in place of earlier ones."""
    clear(outputs)
    outputs.write(outputs.folder / "summary.json", json.dumps(summary, indent=2) + "\n")
    for path, text in csv_files(outputs.folder / "scores.csv", rows).items():
        outputs.write(path, text)
    several = "systems" in summary
    for name, content in (
        _of_several(summary, scored) if several else _of_one(summary, rows, scored, worst, drawing)
    ):
        outputs.write(outputs.folder / name, content)


def clear(outputs: Outputs) -> None:
    """Delete an earlier run's files, its page first, so that no interruption leaves a mix of two runs."""
    outputs.remove(
        sorted(outputs.earlier(), key=lambda path: (path.suffix != ".html", path.suffix != ".csv"))
    )


def tables(summary: dict[str, Any]) -> dict[str, str]:
    table = grid(summary)
    return {"table.md": to_markdown(table), "table.tex": to_latex(table)}


def _of_one(
    summary: dict[str, Any],
    rows: list[dict[str, Any]],
    scored: list[Scored],
    worst: int,
    drawing: Mapping[str, Any],
) -> Iterator[tuple[str, str]]:
    by_name = {each.pair.name: each for each in scored}
    names = worst_first({row["name"]: row for row in rows}, summary["higher_is_better"])[:worst]
    clips = (
        (clip, sounds)
        for each, sounds in _read_again(summary, [by_name[name] for name in names])
        if isinstance(read := as_clips(each.pair, sounds, each.details["generated"]["sample_rate"]), dict)
        for clip in read.values()
    )
    yield "report.html", evaluation_page(summary, rows, clips, drawing)


def _of_several(summary: dict[str, Any], scored: list[Scored]) -> Iterator[tuple[str, str | bytes]]:
    yield from tables(summary).items()
    shown = []
    for number, (each, heard) in enumerate(_read_again(summary, scored)):
        sounds = {}
        for place, (side, sound) in enumerate(excerpts(heard).items()):
            sounds[side] = _sound_path(number, place)
            yield sounds[side], sound
        shown.append(
            {"name": each.pair.name, "lyrics": each.pair.item.lyrics, "rows": each.rows, "sounds": sounds}
        )
    yield "report.html", comparison_page(summary, shown)


def _sound_path(clip: int, side: int) -> str:
    return f"report_audio/{clip + 1}-{side + 1}.flac"


def _read_again(summary: dict[str, Any], scored: list[Scored]) -> Iterator[tuple[Scored, Sounds]]:
    for each in scored:
        if isinstance(sounds := read_sounds(each.pair), dict):
            yield each, matched(sounds) if summary["match_loudness"] else sounds
