"""`lightning-vocal evaluate`: score generated recordings against their references."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.table import Table

from lightning_vocal.cli.arguments import check_flag, check_folder, choose_device
from lightning_vocal.errors import UsageError

_OUTPUTS = ("scores.csv", "summary.json", "report.html")
_MAX_LISTED = 20  # of each kind in the terminal; summary.json and the report have them all


def evaluate(
    generated: str,
    reference: str,
    *,
    out: Path,
    metrics: Sequence[str] = ("mel_l1", "mstft", "mcd", "pitch", "duration"),
    align: Literal["dtw", "none"] = "dtw",
    sample_rate: int | None = None,
    worst: int = 8,
    device: str | None = None,
    segmenter: str | None = None,
    embedder: str | None = None,
    overwrite: bool = False,
) -> None:
    """Score generated recordings against the references of the same names.

    Args:
        generated: A folder, a list of files, a wav.scp or one recording.
        reference: The same, for what should have been sung.
        out: The folder that gets scores.csv, summary.json and report.html.
        metrics: Any of mel_l1, mstft, mcd, mcd_c0, pitch, duration, voice and singer. The last two download.
        align: How MCD and pitch pair frames.
        sample_rate: Score at this rate, in Hz. By default, the lower of each pair's.
        worst: How many clips to play and draw in the report.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        segmenter: Weights for voice and singer: a hub name, file or folder.
        embedder: Weights for singer: a hub name, file or folder.
        overwrite: Replace the results of an earlier run.
    """
    from lightning_vocal.evaluation import SCORES_OF, evaluate_sources

    check_folder(out)
    names = list(dict.fromkeys(" ".join(metrics).lower().replace(",", " ").split()))
    known = bool(names) and set(names) <= set(SCORES_OF)
    check_flag(known, f"--metrics takes any of {', '.join(SCORES_OF)}, not {names}")
    usual = sample_rate is None or 8000 <= sample_rate <= 192000
    check_flag(usual, f"--sample-rate must be from 8000 to 192000 Hz, not {sample_rate}")
    check_flag(worst >= 0, f"--worst must be 0 or more, not {worst}")
    if not overwrite and (existing := [name for name in _OUTPUTS if (out / name).exists()]):
        raise UsageError(f"{out} already holds {', '.join(existing)}. Use --overwrite, or another --out.")
    out.mkdir(parents=True, exist_ok=True)  # fail now, not after the scoring

    evaluation = evaluate_sources(
        generated, reference, names, align=align, sample_rate=sample_rate, device=choose_device(device),
        segmenter=segmenter, embedder=embedder,
    )  # fmt: skip
    _show(evaluation.summary)
    if not evaluation.scored:
        raise UsageError("No pair could be scored.")
    evaluation.write(out, worst)
    print(_printable(f"Wrote {', '.join(_OUTPUTS)} in {out}"))


def _show(summary: dict[str, Any]) -> None:
    from lightning_vocal.evaluation import MEAN_COLUMNS, mean_cells, remarks

    console = Console(markup=False, highlight=False, emoji=False)
    for reason, count in sorted(Counter(entry["reason"] for entry in summary["skipped"]).items()):
        console.print(f"Skipped as {reason}: {count}", style="yellow")
        for entry in [entry for entry in summary["skipped"] if entry["reason"] == reason][:_MAX_LISTED]:
            console.print(_printable(f"  {entry['name']}: {entry['detail']}"), soft_wrap=True)
        if count > _MAX_LISTED:
            console.print(f"  and {count - _MAX_LISTED} more")
    if not summary["clips"]:
        return
    table = Table(MEAN_COLUMNS[0], title=f"{summary['clips']} scored, {len(summary['skipped'])} skipped")
    for heading in MEAN_COLUMNS[1:]:
        table.add_column(heading, justify="right")
    for name, mean in summary["scores"].items():
        table.add_row(*mean_cells(name, mean))
    console.print(table)
    for remark in remarks(summary):
        console.print(_printable(remark))


def _printable(text: str) -> str:
    """Spell out the characters of a file name that a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
