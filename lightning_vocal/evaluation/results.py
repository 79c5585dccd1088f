"""An evaluation from start to end: the metrics by name, the summary, and the files."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import track

from lightning_vocal import metrics
from lightning_vocal.evaluation.pairing import Skipped, pair_sources, read_pair
from lightning_vocal.evaluation.report import render_report
from lightning_vocal.evaluation.scoring import Scored, score_pairs
from lightning_vocal.evaluation.statistics import mean_of, worst_first
from lightning_vocal.files import write_text
from lightning_vocal.inference import EMBEDDER_SOURCE, SEGMENTER_SOURCE
from lightning_vocal.tables import write_csv

FORMAT_VERSION = 1

SCORES_OF = {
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


@dataclass
class Evaluation:
    """The scores of each pair, and what `summary.json` holds."""

    scored: list[Scored]
    summary: dict[str, Any]

    def write(self, out: Path, worst: int) -> None:
        """Write scores.csv, summary.json and report.html, which plays and draws the `worst` clips."""
        scores = {result.pair: result.scores for result in self.scored}
        rates = {result.pair: result.sample_rate for result in self.scored}
        blank = dict.fromkeys(self.summary["scores"])
        rows = [{"name": pair.name} | blank | row for pair, row in scores.items()]
        write_csv(out / "scores.csv", rows)
        write_text(out / "summary.json", json.dumps(self.summary, indent=2) + "\n")
        clips = (read_pair(pair, rates[pair]) for pair in worst_first(scores)[:worst])
        write_text(out / "report.html", render_report(self.summary, rows, clips))


def evaluate_sources(
    generated: str,
    reference: str,
    names: Sequence[str],
    *,
    align: Literal["dtw", "none"],
    sample_rate: int | None,
    device: torch.device,
    segmenter: str | None,
    embedder: str | None,
) -> Evaluation:
    """Score each generated recording against its reference, with the metrics of these `names`."""
    pairs, skipped = pair_sources(generated, reference)
    available = {
        "mel_l1": metrics.MelDistance(),
        "mstft": metrics.MultiResolutionSTFT(),
        "mcd": metrics.MelCepstralDistortion(align=align),
        "mcd_c0": metrics.MelCepstralDistortion(include_c0=True, align=align),
        "pitch": metrics.PitchAccuracy(align=align),
        "duration": metrics.Duration(),
        "voice": metrics.VoiceActivity(segmenter or SEGMENTER_SOURCE),
        "singer": metrics.SingerSimilarity(embedder or EMBEDDER_SOURCE, segmenter or SEGMENTER_SOURCE),
    }
    chosen = [available[name] for name in names]
    with ExitStack() as stack:
        for metric in chosen:
            stack.callback(metric.unload)
            metric.load(device)
        scoring = score_pairs(pairs, chosen, sample_rate, device)
        results = list(track(scoring, "Scoring", total=len(pairs), console=Console(stderr=True)))
    scored = [result for result in results if isinstance(result, Scored)]
    skipped += [result for result in results if isinstance(result, Skipped)]
    rows, keys = [result.scores for result in scored], [key for name in names for key in SCORES_OF[name]]
    summary = {
        "format_version": FORMAT_VERSION,
        "lightning_vocal": version("lightning-vocal"),
        "generated": generated,
        "reference": reference,
        "align": align,
        "segmenter": segmenter,
        "embedder": embedder,
        "clips": len(rows),
        "sample_rates": dict(sorted(Counter(result.sample_rate for result in scored).items())),
        "scores": {key: mean_of([row[key] for row in rows if key in row]) for key in keys},
        "skipped": [entry._asdict() for entry in sorted(skipped)],
        "unequal_lengths": [result.pair.name for result in scored if result.lengths_differ],
    }
    return Evaluation(scored, summary)
