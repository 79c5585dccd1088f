"""The page that `evaluate` writes: one file, with its sounds and pictures inside it."""

import base64
import io
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import torch
from torch import Tensor

from lightning_vocal.audio import Clip
from lightning_vocal.audio._figure import draw
from lightning_vocal.metrics._evaluation import HIGHER_IS_BETTER, Mean, Skipped
from lightning_vocal.metrics._waveforms import MAX_TRIM_SECONDS

MEAN_COLUMNS = ("score", "mean", "95% interval", "clips")

_EXCERPT_SECONDS = 30
_NAMED = 5  # clips named in a remark
_MISSING = "–"


def mean_cells(name: str, mean: Mean) -> list[str]:
    """One row under `MEAN_COLUMNS`."""
    interval = " to ".join(map(_number, mean["interval"] or [])) or _MISSING
    return [_with_direction(name), _number(mean["mean"]), interval, str(mean["count"])]


def remarks(summary: dict[str, Any]) -> list[str]:
    """What a reader must know before comparing these means with others."""
    found = []
    short = [name for name, mean in summary["scores"].items() if mean["count"] < summary["clips"]]
    if short and (names := summary["unequal_lengths"]):
        more = ", ..." if len(names) > _NAMED else ""
        found.append(
            f"Frame-by-frame scores leave out clips more than {MAX_TRIM_SECONDS} s longer or shorter than "
            f"their references ({len(names)}: {', '.join(names[:_NAMED])}{more})."
        )
    if len(summary["sample_rates"]) > 1:
        rates = ", ".join(f"{count} at {rate} Hz" for rate, count in summary["sample_rates"].items())
        found.append(
            f"Spectral scores depend on the rate, and the pairs' differ: {rates}. --sample-rate sets one."
        )
    return found


def render_report(
    summary: dict[str, Any], rows: list[dict[str, Any]], worst: Iterable[Clip | Skipped]
) -> str:
    """The page for a summary, its rows of `name` and scores, and the clips to play and draw."""
    by_name = {row["name"]: row for row in rows}
    cards = {clip.name: _card(clip, by_name[clip.name]) for clip in worst if isinstance(clip, Clip)}
    anchors = {name: f"worst-{place}" for place, name in enumerate(cards, 1)}
    articles = [f'<article id="{anchors[name]}">{card}</article>' for name, card in cards.items()]
    means = [_text_row(mean_cells(name, mean)) for name, mean in summary["scores"].items()]
    scores = [_score_row(row, anchors.get(row["name"])) for row in rows]
    skipped = [_text_row(entry.values()) for entry in summary["skipped"]]
    return Template(files(__package__).joinpath("_report.html").read_text(encoding="utf-8")).substitute(
        generated=escape(summary["generated"]),
        reference=escape(summary["reference"]),
        clips=summary["clips"],
        skipped_count=len(skipped),
        rates=", ".join(map(str, summary["sample_rates"])),
        align=summary["align"],
        version=summary["lightning_vocal"],
        means=_table("means", MEAN_COLUMNS, means, sortable=False),
        remarks="".join(f'<p class="remark">{escape(remark)}</p>' for remark in remarks(summary)),
        scores=_table("scores", ["name", *map(_with_direction, summary["scores"])], scores),
        skipped=_table("skipped", Skipped._fields, skipped) if skipped else "<p>None.</p>",
        worst="\n".join(articles) or "<p>None shown.</p>",
    )


def _number(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.1f}" if abs(value) >= 100 else f"{value:.3f}"


def _with_direction(name: str) -> str:
    return f"{name}\xa0{'↑' if name in HIGHER_IS_BETTER else '↓'}"


def _table(identifier: str, headings: Iterable[str], rows: list[str], sortable: bool = True) -> str:
    cell = "<th><button>{}</button></th>" if sortable else "<th>{}</th>"
    head = "".join(cell.format(text.replace("_", "_<wbr>")) for text in headings)
    body = "\n".join(rows)
    return f'<table id="{identifier}"><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table>'


def _text_row(cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in cells) + "</tr>"


def _score_row(row: dict[str, Any], anchor: str | None) -> str:
    name, *values = row.values()
    label = f'<a href="#{anchor}">{escape(name)}</a>' if anchor else escape(name)
    cells = (f'<td data-value="{"" if value is None else value}">{_number(value)}</td>' for value in values)
    return f"<tr><td>{label}</td>{''.join(cells)}</tr>"


def _card(clip: Clip, row: dict[str, Any]) -> str:
    """One clip's scores, players and figure."""
    assert clip.reference is not None
    rate, samples = clip.sample_rate, _EXCERPT_SECONDS * clip.sample_rate
    generated, reference = clip.audio[:samples], clip.reference[:samples]
    peak = (
        torch.cat([generated, reference]).abs().max().clamp_min(1)
    )  # scale both alike, and only to not clip
    picture = io.BytesIO()
    draw(Clip(generated, rate, reference)).savefig(picture, format="webp", dpi=120)
    _, *scores = row.items()
    is_cut = max(len(clip.audio), len(clip.reference)) > samples
    return f"""
<h3>{escape(row["name"])}</h3>
<dl>{"".join(f"<div><dt>{name}</dt><dd>{_number(value)}</dd></div>" for name, value in scores)}</dl>
{f"<p>Only the first {_EXCERPT_SECONDS} s are here. The scores are of the whole.</p>" if is_cut else ""}
<div class="players">
<label>Generated<audio controls src="{_sound(generated / peak, rate)}"></audio></label>
<label>Reference<audio controls src="{_sound(reference / peak, rate)}"></audio></label>
</div>
<img alt="Mel spectrograms and pitch curves" src="{_data_url("image/webp", picture)}">
"""


def _sound(audio: Tensor, sample_rate: int) -> str:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, audio.numpy(), sample_rate, format="FLAC", subtype="PCM_16")
    return _data_url("audio/flac", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
