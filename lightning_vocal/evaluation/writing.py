"""The files of an evaluation or a comparison."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from lightning_vocal.audio import Clip
from lightning_vocal.csv_writing import csv_text
from lightning_vocal.evaluation.display import grid, to_latex, to_markdown
from lightning_vocal.evaluation.pairing import read_pair
from lightning_vocal.evaluation.report import comparison_page, evaluation_page, excerpts
from lightning_vocal.evaluation.scoring import Scored
from lightning_vocal.evaluation.statistics import worst_first
from lightning_vocal.outputs import Outputs


def check_folder(
    out: Path, overwrite: bool, inputs: Sequence[Path], clips: int, systems: int, several: bool
) -> Outputs:
    """The folder's record, once it is known that the results would replace nothing else."""
    outputs = Outputs(out, "compare" if several else "evaluate", overwrite=overwrite, inputs=inputs)
    names = ["summary.json", "scores.csv", "report.html"]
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
    """Write the results, and delete what is left of earlier ones."""
    stale = set(outputs.earlier())
    shown = (
        _of_several(summary, scored)
        if "systems" in summary
        else _of_one(summary, rows, scored, worst, drawing)
    )
    data = {"summary.json": json.dumps(summary, indent=2) + "\n", "scores.csv": csv_text(rows)}
    for name, content in chain(data.items(), shown):
        outputs.write(outputs.folder / name, content)
        stale.discard(outputs.folder / name)
    outputs.remove(stale)


def _of_one(
    summary: dict[str, Any],
    rows: list[dict[str, Any]],
    scored: list[Scored],
    worst: int,
    drawing: Mapping[str, Any],
) -> Iterator[tuple[str, str]]:
    by_name = {each.pair.name: each for each in scored}
    names = worst_first({row["name"]: row for row in rows}, summary["higher_is_better"])[:worst]
    clips = (clip for _, clips in _read_again([by_name[name] for name in names]) for clip in clips.values())
    yield "report.html", evaluation_page(summary, rows, clips, drawing)


def _of_several(summary: dict[str, Any], scored: list[Scored]) -> Iterator[tuple[str, str | bytes]]:
    table, shown = grid(summary), []
    yield "table.md", to_markdown(table)
    yield "table.tex", to_latex(table)
    for number, (each, clips) in enumerate(_read_again(scored)):
        sounds = {}
        for place, (side, sound) in enumerate(excerpts(clips).items()):
            sounds[side] = _sound_path(number, place)
            yield sounds[side], sound
        shown.append(
            {"name": each.pair.name, "lyrics": each.pair.item.lyrics, "rows": each.rows, "sounds": sounds}
        )
    yield "report.html", comparison_page(summary, shown)


def _sound_path(clip: int, side: int) -> str:
    return f"report_audio/{clip + 1}-{side + 1}.flac"


def _read_again(scored: list[Scored]) -> Iterator[tuple[Scored, dict[str, Clip]]]:
    for each in scored:
        if isinstance(clips := read_pair(each.pair, each.sample_rate), dict):
            yield each, clips
