"""The pages: `evaluate`'s holds its worst clips, and `compare`'s plays every clip from a folder beside it."""

import base64
import io
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from lightning_vocal.audio import Clip, draw
from lightning_vocal.evaluation import display
from lightning_vocal.evaluation.pairing import Side, Sounds

EXCERPT_SECONDS = 30

PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
PAGES.globals |= {"display": display, "excerpt_seconds": EXCERPT_SECONDS}


def evaluation_page(
    summary: dict[str, Any],
    rows: list[dict[str, Any]],
    worst: Iterable[tuple[Clip, Sounds]],
    drawing: Mapping[str, Any],
) -> str:
    """The page for one system's summary, its rows of `name` and scores, and the clips to play and draw."""
    return PAGES.get_template("evaluate.html").render(
        summary=summary,
        rows={row["name"]: row for row in rows},
        worst={clip.name: _shown(clip, sounds, drawing) for clip, sounds in worst},
    )


def comparison_page(summary: dict[str, Any], clips: list[dict[str, Any]]) -> str:
    """The page for several systems. A clip has its `name`, `lyrics`, and `rows` and `sounds` by side."""
    return PAGES.get_template("compare.html").render(
        summary=summary, table=display.grid(summary), clips=clips
    )


def excerpts(sounds: Sounds) -> dict[Side, bytes]:
    """The start of each sound as FLAC, the reference first, and turned down alike if any would clip."""
    starts = {side: (audio[: EXCERPT_SECONDS * rate], rate) for side, (audio, rate) in sounds.items()}
    peak = torch.stack([audio.abs().max() for audio, _ in starts.values()]).max().clamp_min(1)
    return {
        side: encoded(starts[side][0] / peak, starts[side][1], "FLAC") for side in sorted(starts, key=bool)
    }


def _shown(clip: Clip, sounds: Sounds, drawing: Mapping[str, Any]) -> dict[str, Any]:
    samples, picture = EXCERPT_SECONDS * clip.sample_rate, io.BytesIO()
    reference = None if clip.reference is None else clip.reference[:samples]
    start = replace(clip, audio=clip.audio[:samples], reference=reference, name=None)
    draw(start, **drawing).savefig(picture, format="webp", dpi=120)
    files = excerpts(sounds)
    return {
        "sounds": {
            "Generated" if side else "Reference": _data_url("audio/flac", files[side])
            for side in reversed(files)
        },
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
