"""`lightning-vocal evaluate`: score generated recordings against their references."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import track
from rich.table import Table

from lightning_vocal._files import atomic_path
from lightning_vocal.cli._options import add_device, add_out, choose_device

if TYPE_CHECKING:
    from lightning_vocal.metrics import ClipMetric
    from lightning_vocal.metrics._evaluation import Pair, Scored, Skipped

FORMAT_VERSION = 1

_SCORES = {
    "mel_l1": ["mel_l1"],
    "mstft": ["mstft"],
    "mcd": ["mcd"],
    "mcd_c0": ["mcd_c0"],
    "pitch": [
        *("pitch_accuracy", "f0_rmse_cents", "log_f0_rmse"),
        *("f0_correlation", "semitone_accuracy", "voicing_error"),
    ],
    "duration": ["duration_error"],
    "voice": ["voice_agreement", "overlap_share"],
    "singer": ["singer_similarity"],
}
_DEFAULT_METRICS = ["mel_l1", "mstft", "mcd", "pitch", "duration"]
_OUTPUTS = ("scores.csv", "summary.json", "report.html")
_MAX_LISTED = 20  # of each kind in the terminal; summary.json and the report have them all


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    if not args.overwrite and (existing := [name for name in _OUTPUTS if (args.out / name).exists()]):
        raise ValueError(
            f"{args.out} already holds {', '.join(existing)}. Use --overwrite, or another --out."
        )

    from lightning_vocal.audio._names import write_csv
    from lightning_vocal.cli._report import render_report
    from lightning_vocal.metrics._evaluation import Scored, Skipped, read_pair, worst_first

    pairs, skipped = _pair(args)
    args.out.mkdir(parents=True, exist_ok=True)  # fail now, not after the scoring
    results = _score(args, pairs)
    scored = [result for result in results if isinstance(result, Scored)]
    skipped += [result for result in results if isinstance(result, Skipped)]
    summary = _summarize(args, scored, skipped)
    _show(summary)
    if not scored:
        raise ValueError("No pair could be scored.")

    scores = {result.pair: result.scores for result in scored}
    blank = dict.fromkeys(summary["scores"])
    rows = [{"name": pair.name} | blank | row for pair, row in scores.items()]
    write_csv(args.out / "scores.csv", rows)
    with atomic_path(args.out / "summary.json") as path:
        path.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    worst = (read_pair(pair, args.sample_rate) for pair in worst_first(scores)[: args.worst])
    with atomic_path(args.out / "report.html") as path:
        path.write_text(render_report(summary, rows, worst), encoding="utf-8", errors="backslashreplace")
    print(_printable(f"Wrote {', '.join(_OUTPUTS)} in {args.out}"))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lightning-vocal evaluate",
        description="Score generated recordings against the references of the same names.",
    )
    add = parser.add_argument
    add("generated", metavar="GENERATED", help="a folder, a list of files, a wav.scp or one recording")
    add("reference", metavar="REFERENCE", help="the same, for what should have been sung")
    add_out(parser, f"gets {', '.join(_OUTPUTS)}")
    add(
        "--metrics",
        nargs="+",
        default=_DEFAULT_METRICS,
        metavar="NAME",
        help=f"any of {', '.join(_SCORES)} (default: {' '.join(_DEFAULT_METRICS)}, which need no download)",
    )
    add(
        "--align", choices=["dtw", "none"], default="dtw", help="how MCD and pitch pair frames (default: dtw)"
    )
    add(
        "--sample-rate", type=int, metavar="HZ", help="score at this rate (default: the lower of each pair's)"
    )
    add("--worst", type=int, default=8, metavar="N", help="clips to play and draw in the report (default: 8)")
    add_device(parser)
    add("--segmenter", metavar="SOURCE", help="weights for voice and singer: a hub name, file or folder")
    add("--embedder", metavar="SOURCE", help="weights for singer: a hub name, file or folder")
    add("--overwrite", action="store_true", help="replace the results of an earlier run in DIR")
    args = parser.parse_args(argv)

    args.metrics = list(dict.fromkeys(" ".join(args.metrics).lower().replace(",", " ").split()))
    if not args.metrics or not set(args.metrics) <= set(_SCORES):
        parser.error(f"--metrics takes any of {', '.join(_SCORES)}, not {args.metrics}")
    if args.sample_rate is not None and not 8000 <= args.sample_rate <= 192000:
        parser.error(f"--sample-rate must be from 8000 to 192000 Hz, not {args.sample_rate}")
    if args.worst < 0:
        parser.error(f"--worst must be 0 or more, not {args.worst}")
    return args


def _pair(args: argparse.Namespace) -> tuple[list["Pair"], list["Skipped"]]:
    from lightning_vocal.audio._sources import AUDIO_SUFFIXES, find_recordings
    from lightning_vocal.metrics._evaluation import Pair, pair_by_name

    sources = args.generated, args.reference
    generated, reference = (find_recordings(source, missing_ok=True, distinct=False) for source in sources)
    ours, theirs = generated[0], reference[0]
    if all(Path(source).suffix.lower() in AUDIO_SUFFIXES and Path(source).is_file() for source in sources):
        return [Pair(ours.name, ours.path, theirs.path)], []  # two files, whatever their names
    if {name for name, _ in generated}.isdisjoint(name for name, _ in reference):
        raise ValueError(
            f"No name is in both {args.generated} ({ours.name!r}, ...) and {args.reference} "
            f"({theirs.name!r}, ...). Files are paired by their relative paths without the extension; "
            "to pair other names, give them the same ids in two wav.scp files."
        )
    return pair_by_name(generated, reference)


def _score(args: argparse.Namespace, pairs: list["Pair"]) -> list["Scored | Skipped"]:
    from lightning_vocal.metrics._evaluation import score_pairs

    device = choose_device(args.device)
    metrics = _metrics(args)
    with ExitStack() as stack:
        for metric in metrics:
            stack.callback(metric.unload)
            metric.load(device)
        results = score_pairs(pairs, metrics, args.sample_rate, device)
        return list(track(results, "Scoring", total=len(pairs), console=Console(stderr=True)))


def _metrics(args: argparse.Namespace) -> list["ClipMetric"]:
    from lightning_vocal import metrics
    from lightning_vocal.metrics._voice import EMBEDDER_SOURCE, SEGMENTER_SOURCE

    segmenter, embedder = args.segmenter or SEGMENTER_SOURCE, args.embedder or EMBEDDER_SOURCE
    available = {
        "mel_l1": metrics.MelDistance(),
        "mstft": metrics.MultiResolutionSTFT(),
        "mcd": metrics.MelCepstralDistortion(align=args.align),
        "mcd_c0": metrics.MelCepstralDistortion(include_c0=True, align=args.align),
        "pitch": metrics.PitchAccuracy(align=args.align),
        "duration": metrics.Duration(),
        "voice": metrics.VoiceActivity(segmenter),
        "singer": metrics.SingerSimilarity(embedder, segmenter),
    }
    return [available[name] for name in args.metrics]


def _summarize(args: argparse.Namespace, scored: list["Scored"], skipped: list["Skipped"]) -> dict[str, Any]:
    from lightning_vocal.metrics._evaluation import mean_of

    names = [name for metric in args.metrics for name in _SCORES[metric]]
    rows = [result.scores for result in scored]
    return {
        "format_version": FORMAT_VERSION,
        "lightning_vocal": version("lightning-vocal"),
        **{key: getattr(args, key) for key in ("generated", "reference", "align", "segmenter", "embedder")},
        "clips": len(rows),
        "sample_rates": dict(sorted(Counter(result.sample_rate for result in scored).items())),
        "scores": {name: mean_of([row[name] for row in rows if name in row]) for name in names},
        "skipped": [entry._asdict() for entry in sorted(skipped)],
        "unequal_lengths": [result.pair.name for result in scored if result.lengths_differ],
    }


def _show(summary: dict[str, Any]) -> None:
    from lightning_vocal.cli._report import MEAN_COLUMNS, mean_cells, remarks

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
