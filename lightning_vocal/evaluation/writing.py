"""The files of an evaluation and of a comparison, and which earlier ones they may replace."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_vocal.audio import Clip
from lightning_vocal.evaluation.display import grid, to_latex, to_markdown
from lightning_vocal.evaluation.pairing import read_pair
from lightning_vocal.evaluation.report import comparison_page, evaluation_page, excerpts
from lightning_vocal.evaluation.scoring import Scored
from lightning_vocal.evaluation.statistics import worst_first
from lightning_vocal.files import atomic_path, write_text
from lightning_vocal.outputs import Outputs, check_output
from lightning_vocal.tables import csv_text, write_csv

_EVALUATION_FILES = ("summary.json", "scores.csv", "report.html")
_COMPARISON_FILES = (*_EVALUATION_FILES, "table.md", "table.tex")
_SOUNDS = "report_audio"


def check_evaluation(out: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    """Refuse a folder that cannot be written, or where a file of these names is not an earlier result."""
    for name in _EVALUATION_FILES:
        check_output(out / name, overwrite=overwrite, inputs=inputs, recognize=_is_of_an_evaluation)


def write_evaluation(
    out: Path,
    summary: dict[str, Any],
    rows: list[dict[str, Any]],
    scored: list[Scored],
    worst: int,
    drawing: Mapping[str, Any],
) -> None:
    by_name = {each.pair.name: each for each in scored}
    names = worst_first({row["name"]: row for row in rows}, summary["higher_is_better"])[:worst]
    # The summary goes first, because it marks the folder as ours.
    write_text(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    write_csv(out / "scores.csv", rows)
    clips = (clip for _, clips in _read_again([by_name[name] for name in names]) for clip in clips.values())
    write_text(out / "report.html", evaluation_page(summary, rows, clips, drawing))


def check_comparison(out: Path, overwrite: bool, inputs: Sequence[Path], clips: int, systems: int) -> Outputs:
    outputs = Outputs(out, "compare", overwrite=overwrite, inputs=inputs)
    sounds = [_sound_path(clip, side) for clip in range(clips) for side in range(systems + 1)]
    outputs.check(out / name for name in (*_COMPARISON_FILES, *sounds))
    return outputs


def write_comparison(
    outputs: Outputs, summary: dict[str, Any], rows: list[dict[str, Any]], scored: list[Scored]
) -> None:
    out, table, earlier, written = outputs.folder, grid(summary), outputs.earlier(), set()

    def write(name: str, content: str | bytes) -> None:
        with atomic_path(out / name) as temporary:
            temporary.write_bytes(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )
            outputs.add(out / name, temporary)
        written.add(out / name)

    write("summary.json", json.dumps(summary, indent=2) + "\n")
    write("scores.csv", csv_text(rows))
    write("table.md", to_markdown(table))
    write("table.tex", to_latex(table))
    shown = []
    for number, (each, clips) in enumerate(_read_again(scored)):
        sounds = {}
        for place, (side, sound) in enumerate(excerpts(clips).items()):
            sounds[side] = _sound_path(number, place)
            write(sounds[side], sound)
        shown.append(
            {"name": each.pair.name, "lyrics": each.pair.item.lyrics, "rows": each.rows, "sounds": sounds}
        )
    write("report.html", comparison_page(summary, shown))
    outputs.remove(set(earlier) - written)


def _sound_path(clip: int, side: int) -> str:
    return f"{_SOUNDS}/{clip + 1}-{side + 1}.flac"


def _read_again(scored: list[Scored]) -> Iterator[tuple[Scored, dict[str, Clip]]]:
    for each in scored:
        if isinstance(clips := read_pair(each.pair, each.sample_rate), dict):
            yield each, clips


def _is_of_an_evaluation(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return {"lightning_vocal", "generated"} <= set(
            json.loads(path.with_name("summary.json").read_bytes())
        )
    return False
