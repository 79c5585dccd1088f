"""`lightning-vocal compare`: several systems on the same clips, as a table for a paper."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lightning_vocal.cli.arguments import check_flag
from lightning_vocal.cli.messages import printable
from lightning_vocal.cli.scores import score, show_skipped

_STYLES = {"best": "bold", "tied": "underline", "": ""}
_SIGNS = {"best": "*", "tied": "~", "": " "}  # for a log file, which keeps no style


def compare(
    systems: Sequence[str],
    *,
    out: Path,
    reference: str | None = None,
    items: Path | None = None,
    metrics: Sequence[str] = ("default",),
    config: Path | None = None,
    align: Literal["dtw", "none"] = "dtw",
    semitones: float = 0.0,
    f0_range: tuple[float, float] | None = None,
    tracker: Literal["builtin", "swift-f0"] = "builtin",
    sample_rate: int | None = None,
    device: str | None = None,
    segmenter: str | None = None,
    embedder: str | None = None,
    whisper: str | None = None,
    overwrite: bool = False,
) -> None:
    """Compare several systems on the clips that all of them have, with paired intervals and tests.

    Args:
        systems: NAME=PATH for each system. A path is a folder, a list of files, a wav.scp or one recording.
        out: The folder that gets table.md, table.tex, scores.csv, summary.json and report.html.
        reference: What should have been sung, under the same names.
        items: A CSV with `name`, and any of `lyrics`, `language`, `notes`, `prompt` and `group`.
        metrics: Any of mel_l1, mstft, mcd, pitch and duration, which are the default beside a reference, and
            of mcd_c0, score, pesq, voice, singer, lyrics and fad. The last four download a model.
        config: A YAML file that lists further metrics by class_path. With `--metrics none`, only those run.
        align: How mel_l1, mcd and pitch pair frames; none suits a vocoder.
        semitones: How far above the reference and the notes the clips were meant to be sung.
        f0_range: The lowest and highest pitch to look for, in Hz. Default: 50 2200.
        tracker: The pitch tracker; swift-f0 needs the `pitch` extra.
        sample_rate: Score at this rate, in Hz. By default, the lowest among each clip's files.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        segmenter: Weights for voice and singer: a hub name, file or folder.
        embedder: Weights for singer: a hub name, file or folder.
        whisper: The model for lyrics and fad: a hub name or folder. By default, openai/whisper-small.
        overwrite: Replace the results of an earlier run, but never an input or any other file.
    """
    flags = dict(locals())
    summary = score(_by_name(flags.pop("systems")), **flags)
    _show(summary)
    print(printable(f"Wrote table.md, table.tex, scores.csv, summary.json, report.html in {out}"))


def _by_name(systems: Sequence[str]) -> dict[str, str]:
    paths = {}
    for system in systems:
        name, _, path = system.partition("=")
        check_flag(bool(name.strip() and path), f"A system is given as NAME=PATH, not as {system!r}")
        check_flag(name not in paths, f"Two systems are named {name!r}")
        paths[name] = path
    return paths


def _show(summary: dict[str, Any]) -> None:
    """A row for each score, as a terminal is too narrow for a column each."""
    from lightning_vocal.evaluation import grid

    console, figures = Console(markup=False, highlight=False, emoji=False), grid(summary)
    show_skipped(console, summary["skipped"])
    for system, entry in summary["systems"].items():
        show_skipped(console, entry["skipped"], f" because of {system}")
    columns = [Column(printable(name), justify="right", overflow="fold") for name, _ in figures.rows]
    table = Table(Column("score", no_wrap=True), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for place, heading in enumerate(figures.headings):
        cells = [row[place] for _, row in figures.rows]
        table.add_row(heading, *(Text(_SIGNS[cell.mark] + cell.text, _STYLES[cell.mark]) for cell in cells))
    console.print(table)
    console.print("* is the best, and ~ is not significantly worse.", style="dim")
    for remark in summary["remarks"]:
        console.print(printable(remark))
