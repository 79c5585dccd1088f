"""`lightning-vocal evaluate`: score one system's recordings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.table import Table

from lightning_vocal.cli.arguments import check_flag
from lightning_vocal.cli.messages import printable
from lightning_vocal.cli.scores import score, show_skipped


def evaluate(
    generated: str,
    reference: str | None = None,
    *,
    out: Path,
    items: Path | None = None,
    metrics: Sequence[str] = ("default",),
    config: Path | None = None,
    align: Literal["dtw", "none"] = "dtw",
    semitones: float = 0.0,
    f0_range: tuple[float, float] | None = None,
    tracker: Literal["builtin", "swift-f0"] = "builtin",
    sample_rate: int | None = None,
    worst: int = 8,
    device: str | None = None,
    segmenter: str | None = None,
    embedder: str | None = None,
    whisper: str | None = None,
    overwrite: bool = False,
) -> None:
    """Score generated recordings against the references, lyrics or notes of the same names.

    Args:
        generated: A folder, a list of files, a wav.scp or one recording.
        reference: The same, for what should have been sung.
        out: The folder that gets scores.csv, summary.json and report.html.
        items: A CSV with `name`, and any of `lyrics`, `language`, `notes`, `prompt` and `group`.
        metrics: Any of mel_l1, mstft, mcd, pitch and duration, which are the default beside a reference, and
            of mcd_c0, score, pesq, voice, singer, lyrics and fad. The last four download a model.
        config: A YAML file that lists further metrics by class_path. With `--metrics none`, only those run.
        align: How mel_l1, mcd and pitch pair frames; none suits a vocoder.
        semitones: How far above the reference and the notes the clips were meant to be sung.
        f0_range: The lowest and highest pitch to look for, in Hz. Default: 50 2200.
        tracker: The pitch tracker; swift-f0 needs the `pitch` extra.
        sample_rate: Score at this rate, in Hz. By default, the lowest among each clip's files.
        worst: How many clips to play and draw in the report.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        segmenter: Weights for voice and singer: a hub name, file or folder.
        embedder: Weights for singer: a hub name, file or folder.
        whisper: The model for lyrics and fad: a hub name or folder. By default, openai/whisper-small.
        overwrite: Replace the results of an earlier run, but never an input or any other file.
    """
    flags = dict(locals())
    check_flag(worst >= 0, f"--worst must be 0 or more, not {worst}")
    summary = score(flags.pop("generated"), **flags)

    from lightning_vocal.evaluation import MEAN_COLUMNS, mean_cells

    console = Console(markup=False, highlight=False, emoji=False)
    show_skipped(console, summary["skipped"])
    table = Table(MEAN_COLUMNS[0], title=f"{summary['clips']} scored, {len(summary['skipped'])} skipped")
    for heading in MEAN_COLUMNS[1:]:
        table.add_column(heading, justify="right")
    for cells in mean_cells(summary):
        table.add_row(*cells)
    console.print(table)
    for remark in summary["remarks"]:
        console.print(printable(remark))
    print(printable(f"Wrote scores.csv, summary.json, report.html in {out}"))
