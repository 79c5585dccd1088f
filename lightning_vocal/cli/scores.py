"""`lightning-vocal compare`, and `evaluate`, which is the same for one system."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jsonargparse import ArgumentError, ArgumentParser
from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from lightning_vocal.cli.arguments import (
    allow_local_imports,
    check_flag,
    check_folder,
    choose_device,
    pitch_options,
    read_yaml,
)
from lightning_vocal.cli.messages import parser_complaint, printable
from lightning_vocal.errors import UsageError, require_readable

if TYPE_CHECKING:
    from lightning_vocal.metrics import ClipMetric

FORMAT_VERSION = 1  # of a file of metrics
_STYLES = {"best": "bold", "tied": "underline", "": ""}
_SIGNS = {"best": "*", "tied": "~", "": " "}  # for a log file, which keeps no style
_NAME_WIDTH = 12  # a system's longer name takes several lines
_MAX_LISTED = 20  # of each kind in the terminal; summary.json and the report have them all


@dataclass(kw_only=True)
class ScoringFlags:
    """The flags of both commands.

    Args:
        items: A CSV with `name`, and any of `lyrics`, `language`, `notes`, `prompt` and `group`.
        metrics: Any of mel_l1, mstft, mcd, pitch and duration, which are the default beside a reference, and
            of mcd_c0, score, pesq, periodicity, voice, singer, lyrics, fad and aesthetics. The last five
            download a model.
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
        match_loudness: Remove DC offsets, and bring each clip to its reference's loudness, before scoring.
        overwrite: Replace the results of an earlier run, but never an input or any other file.
    """

    items: Path | None = None
    metrics: Sequence[str] = ("default",)
    config: Path | None = None
    align: Literal["dtw", "none"] = "dtw"
    semitones: float = 0.0
    f0_range: tuple[float, float] | None = None
    tracker: Literal["builtin", "swift-f0"] = "builtin"
    sample_rate: int | None = None
    device: str | None = None
    segmenter: str | None = None
    embedder: str | None = None
    whisper: str | None = None
    match_loudness: bool = False
    overwrite: bool = False


def compare(systems: Sequence[str], *, out: Path, reference: str | None = None, **flags: Any) -> None:
    """Compare several systems on the clips that all of them have, with paired intervals and tests.

    Args:
        systems: NAME=PATH for each system. A path is a folder, a list of files, a wav.scp or one recording.
        out: The folder that gets table.md, table.tex, scores.csv, summary.json and report.html.
        reference: What should have been sung, under the same names.
    """
    summary = _score(named_paths(systems), reference, out, 0, ScoringFlags(**flags))
    show(summary, f"table.md, table.tex, scores.csv, summary.json, report.html in {out}")


def named_paths(systems: Sequence[str]) -> dict[str, str]:
    paths = {}
    for system in systems:
        name, _, path = system.partition("=")
        check_flag(bool(name.strip() and path), f"A system is given as NAME=PATH, not as {system!r}")
        check_flag(name not in paths, f"Two systems are named {name!r}")
        paths[name] = path
    return paths


def evaluate(
    generated: str, reference: str | None = None, *, out: Path, worst: int = 8, **flags: Any
) -> None:
    """Score generated recordings against the references, lyrics or notes of the same names.

    Args:
        generated: A folder, a list of files, a wav.scp or one recording.
        reference: The same, for what should have been sung.
        out: The folder that gets scores.csv, summary.json and report.html.
        worst: How many clips to play and draw in the report.
    """
    check_flag(worst >= 0, f"--worst must be 0 or more, not {worst}")
    summary = _score(generated, reference, out, worst, ScoringFlags(**flags))
    show(summary, f"scores.csv, summary.json, report.html in {out}")


def _score(systems: dict | str, reference: str | None, out: Path, worst: int, flags: ScoringFlags) -> dict:
    """Score, write the files and return the summary."""
    check_folder(out)
    allowed = flags.sample_rate is None or 8000 <= flags.sample_rate <= 192000
    check_flag(allowed, f"--sample-rate must be from 8000 to 192000 Hz, not {flags.sample_rate}")

    from lightning_vocal import evaluation
    from lightning_vocal.evaluation import METRIC_NAMES

    names = " ".join(flags.metrics).lower().replace(",", " ").split()
    known = bool(names) and set(names) <= {*METRIC_NAMES, "none"}
    check_flag(known, f"--metrics takes any of {', '.join(METRIC_NAMES)} or none, not {names}")
    own = _read_metrics(flags.config) if flags.config else []
    wanted = [*(name for name in names if name != "none"), *own]
    check_flag(bool(wanted), "--metrics none needs a -c file of metrics")
    options = vars(flags) | pitch_options(flags.tracker, flags.f0_range)
    options |= {"metrics": wanted, "device": choose_device(flags.device)}
    del options["config"]
    return evaluation.compare(systems, reference, out=out, worst=worst, **options).summary


def show(summary: dict[str, Any], files: str) -> None:
    """Print what was left out, the means if there are any, and the remarks."""
    console = Console(markup=False, highlight=False, emoji=False)
    _show_skipped(console, summary["skipped"])
    for system, entry in summary.get("systems", {}).items():
        _show_skipped(console, entry["skipped"], f" because of {system}")
    if "pairs" in summary:
        console.print(_table_of_several(summary, console.width))
    elif "scores" in summary:
        console.print(_table_of_one(summary))
    for remark in summary["remarks"]:
        console.print(printable(remark))
    print(printable(f"Wrote {files}"))


def _table_of_one(summary: dict[str, Any]) -> RenderableType:
    from lightning_vocal.evaluation import MEAN_COLUMNS, mean_cells

    columns = [Column(heading, justify="right") for heading in MEAN_COLUMNS[1:]]
    title = f"{summary['clips']} scored, {len(summary['skipped'])} skipped"
    table = Table(MEAN_COLUMNS[0], *columns, title=title)
    for cells in mean_cells(summary):
        table.add_row(*cells)
    return table


def _table_of_several(summary: dict[str, Any], width: int) -> RenderableType:
    """A row for each score, and further tables for the systems that the width has no room for."""
    from lightning_vocal.evaluation import grid, with_direction

    figures = grid(summary)
    keys = [printable(with_direction(key, summary).replace("\xa0", " ")) for key in figures.columns]
    blocks: list[dict[str, list[Text]]] = []
    room = 0
    for name, cells in figures.rows + figures.footer:
        texts = [Text(_SIGNS[cell.mark] + cell.text, _STYLES[cell.mark]) for cell in cells]
        needed = max([min(cell_len(printable(name)), _NAME_WIDTH), *map(len, texts)]) + 2
        if needed > room:
            blocks.append({})
            room = width - max(map(cell_len, ["score", *keys]))
        blocks[-1][name], room = texts, room - needed
    legend = Text("* is the best, and ~ was tested against it and is not significantly worse.", "dim")
    return Group(*(_table_of_block(keys, block) for block in blocks), legend)


def _table_of_block(keys: list[str], block: dict[str, list[Text]]) -> RenderableType:
    table = Table("score", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for name in block:
        table.add_column(printable(name), justify="right", overflow="fold", max_width=_NAME_WIDTH)
    for row in zip(keys, *block.values(), strict=True):
        table.add_row(*row)
    return Padding(table, (1, 0, 0, 0), expand=False)


def _show_skipped(console: Console, skipped: list[dict[str, str]], whose: str = "") -> None:
    by_reason = defaultdict(list)
    for entry in skipped:
        by_reason[entry["reason"]].append(entry)
    for reason, entries in sorted(by_reason.items()):
        console.print(printable(f"Skipped as {reason}{whose}: {len(entries)}"), style="yellow")
        for entry in entries[:_MAX_LISTED]:
            console.print(printable(f"  {entry['name']}: {entry['detail']}"), soft_wrap=True)
        if len(entries) > _MAX_LISTED:
            console.print(f"  and {len(entries) - _MAX_LISTED} more")


def _read_metrics(path: Path) -> list["ClipMetric"]:
    from lightning_vocal.metrics import ClipMetric

    allow_local_imports()
    content = read_yaml(path)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--format_version", type=int, default=FORMAT_VERSION)
    parser.add_argument("--metrics", type=list[ClipMetric], required=True)
    try:
        config = parser.parse_object(content if isinstance(content, dict) else {"metrics": content})
        require_readable(str(path), config.format_version, FORMAT_VERSION)
        return parser.instantiate(config).metrics
    except (ArgumentError, ValueError) as error:
        raise UsageError(f"{path} must list metrics by class_path. {parser_complaint(str(error))}") from None
