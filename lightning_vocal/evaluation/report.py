"""The files that `evaluate`, `compare` and `table` write: the figures, and then the page that shows them."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from lightning_vocal.audio import Clip, draw
from lightning_vocal.csv_writing import csv_files
from lightning_vocal.evaluation import display
from lightning_vocal.evaluation.latex import to_latex
from lightning_vocal.evaluation.loudness import matched
from lightning_vocal.evaluation.pairing import Pair, Side, Sounds, as_clips, read_sounds
from lightning_vocal.evaluation.scoring import Scored
from lightning_vocal.evaluation.statistics import worst_first
from lightning_vocal.outputs import Outputs

EXCERPT_SECONDS = 30

PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
PAGES.globals |= {"display": display, "excerpt_seconds": EXCERPT_SECONDS}


def result_paths(out: Path, clips: int, systems: int, several: bool) -> list[Path]:
    """All that a run may write, to be checked before the scoring."""
    names = ["summary.json", "scores.csv", "scores_excel.csv", "report.html"]
    if several:
        names += ["table.md", "table.tex"]
        names += [_sound_path(clip, side) for clip in range(clips) for side in range(systems + 1)]
    return [out / name for name in names]


def write_figures(outputs: Outputs, summary: dict[str, Any], rows: Sequence[dict[str, Any]] = ()) -> None:
    """Write the summary, any rows of scores, and several systems' tables, in place of earlier results."""
    out = outputs.folder
    files = {out / "summary.json": json.dumps(summary, indent=2) + "\n"}
    if rows:
        files |= csv_files(out / "scores.csv", rows)
    if "systems" in summary:
        table = display.grid(summary)
        files |= {out / "table.md": display.to_markdown(table), out / "table.tex": to_latex(table)}
    clear(outputs)
    for path, text in files.items():
        outputs.write(path, text)


def clear(outputs: Outputs) -> None:
    """Delete an earlier run's files, its page first, so that no interruption leaves a mix of two runs."""
    earlier = sorted(outputs.earlier(), key=lambda path: (path.suffix != ".html", path.suffix != ".csv"))
    outputs.remove(earlier)


def evaluation_page(
    summary: dict[str, Any], rows: list[dict], pairs: list[Pair], worst: int, drawing: Mapping[str, Any]
) -> str:
    """The page for one system, which holds the sounds and pictures of its `worst` clips."""
    row_of, pair_of = {row["name"]: row for row in rows}, {pair.name: pair for pair in pairs}
    shown = {}
    for name in worst_first(row_of, summary["higher_is_better"])[:worst]:
        sounds, rate = _read_again(summary, pair_of[name]), summary["details"][name]["sample_rate"]
        if sounds and isinstance(clips := as_clips(pair_of[name], sounds, rate), dict):
            shown[name] = _shown(clips["generated"], sounds, drawing)
    return PAGES.get_template("evaluate.html").render(summary=summary, rows=row_of, worst=shown)


def comparison_page(outputs: Outputs, summary: dict[str, Any], scored: Sequence[Scored] = ()) -> str:
    """The page for several systems. It plays every clip from a folder beside it, which this writes."""
    clips: list[dict[str, Any]] = []
    for pair, rows, *_ in scored:
        if heard := _read_again(summary, pair):
            sounds = {}
            for place, (side, content) in enumerate(excerpts(heard).items()):
                sounds[side] = _sound_path(len(clips), place)
                outputs.write(outputs.folder / sounds[side], content)
            clips.append({"name": pair.name, "lyrics": pair.item.lyrics, "rows": rows, "sounds": sounds})
    page = PAGES.get_template("compare.html")
    return page.render(summary=summary, table=display.grid(summary), clips=clips)


def _sound_path(clip: int, side: int) -> str:
    return f"report_audio/{clip + 1}-{side + 1}.flac"


def _read_again(summary: dict[str, Any], pair: Pair) -> Sounds:
    """The sounds as they were scored, or none if a file has gone bad since."""
    if isinstance(sounds := read_sounds(pair), list):
        return {}
    return matched(sounds) if summary["match_loudness"] else sounds


def excerpts(sounds: Sounds) -> dict[Side, bytes]:
    """The start of each sound as FLAC, the reference first, and turned down alike if any would clip."""
    starts = {side: (audio[: EXCERPT_SECONDS * rate], rate) for side, (audio, rate) in sounds.items()}
    peak = torch.stack([audio.abs().max() for audio, _ in starts.values()]).max().clamp_min(1)
    scaled = {side: (audio / peak, rate) for side, (audio, rate) in starts.items()}
    return {side: encoded(*scaled[side], "FLAC") for side in sorted(scaled, key=bool)}


def _shown(clip: Clip, sounds: Sounds, drawing: Mapping[str, Any]) -> dict[str, Any]:
    samples, picture = EXCERPT_SECONDS * clip.sample_rate, io.BytesIO()
    reference = None if clip.reference is None else clip.reference[:samples]
    start = replace(clip, audio=clip.audio[:samples], reference=reference, name=None)
    draw(start, **drawing).savefig(picture, format="webp", dpi=120)
    urls = {side: _data_url("audio/flac", content) for side, content in excerpts(sounds).items()}
    return {
        "sounds": {"Generated" if side else "Reference": urls[side] for side in reversed(urls)},
        "picture": _data_url("image/webp", picture.getvalue()),
        "is_cut": any(len(audio) > samples for audio in (clip.audio, clip.reference) if audio is not None),
    }


def encoded(audio: Tensor, sample_rate: int, kind: str) -> bytes:
    """The content of a 16-bit "FLAC" or "WAV" file."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, audio.numpy(), sample_rate, format=kind, subtype="PCM_16")
    return file.getvalue()


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
