"""The page that `evaluate` writes: one file, with its sounds and pictures inside it."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from lightning_vocal.audio import Clip, draw
from lightning_vocal.evaluation.pairing import Skipped
from lightning_vocal.evaluation.statistics import HIGHER_IS_BETTER, Mean
from lightning_vocal.metrics import MAX_TRIM_SECONDS

MEAN_COLUMNS = ("score", "mean", "95% interval", "clips")

_EXCERPT_SECONDS = 30
_NAMED = 5  # clips named in a remark
_MISSING = "–"
_PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)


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
    template = _PAGES.get_template("report.html")
    return template.render(
        summary=summary,
        mean_columns=MEAN_COLUMNS,
        means=[mean_cells(name, mean) for name, mean in summary["scores"].items()],
        remarks=remarks(summary),
        rows={row["name"]: row for row in rows},
        worst={clip.name: _excerpt(clip) for clip in worst if isinstance(clip, Clip)},
        excerpt_seconds=_EXCERPT_SECONDS,
        number=_number,
        with_direction=_with_direction,
    )


def _number(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.1f}" if abs(value) >= 100 else f"{value:.3f}"


def _with_direction(name: str) -> str:
    return f"{name}\xa0{'↑' if name in HIGHER_IS_BETTER else '↓'}"


def _excerpt(clip: Clip) -> dict[str, Any]:
    """The start of a clip as two sounds and a picture."""
    assert clip.reference is not None
    rate, samples = clip.sample_rate, _EXCERPT_SECONDS * clip.sample_rate
    generated, reference = clip.audio[:samples], clip.reference[:samples]
    peak = torch.cat([generated, reference]).abs().max().clamp_min(1)  # both alike, and only to not clip
    picture = io.BytesIO()
    draw(Clip(generated, rate, reference)).savefig(picture, format="webp", dpi=120)
    return {
        "generated": _sound(generated / peak, rate),
        "reference": _sound(reference / peak, rate),
        "picture": _data_url("image/webp", picture),
        "is_cut": max(len(clip.audio), len(clip.reference)) > samples,
    }


def _sound(audio: Tensor, sample_rate: int) -> str:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, audio.numpy(), sample_rate, format="FLAC", subtype="PCM_16")
    return _data_url("audio/flac", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
