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
from lightning_vocal.evaluation.pairing import Side

EXCERPT_SECONDS = 30

_PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
_PAGES.globals |= {"display": display, "excerpt_seconds": EXCERPT_SECONDS}


def evaluation_page(
    summary: dict[str, Any], rows: list[dict[str, Any]], worst: Iterable[Clip], drawing: Mapping[str, Any]
) -> str:
    """The page for one system's summary, its rows of `name` and scores, and the clips to play and draw."""
    return _PAGES.get_template("evaluate.html").render(
        summary=summary,
        rows={row["name"]: row for row in rows},
        worst={clip.name: _shown(clip, drawing) for clip in worst},
    )


def comparison_page(summary: dict[str, Any], clips: list[dict[str, Any]]) -> str:
    """The page for several systems. A clip has its `name`, `lyrics`, and `rows` and `sounds` by side."""
    return _PAGES.get_template("compare.html").render(
        summary=summary, table=display.grid(summary), clips=clips
    )


def excerpts(clips: Mapping[str, Clip]) -> dict[Side, bytes]:
    """The start of each system's clip and of their reference as FLAC, turned down alike if any would clip."""
    first = next(iter(clips.values()))
    sounds: dict[Side, Tensor] = {} if first.reference is None else {None: first.reference}
    sounds |= {system: clip.audio for system, clip in clips.items()}
    sounds = {side: audio[: EXCERPT_SECONDS * first.sample_rate] for side, audio in sounds.items()}
    peak = torch.stack([audio.abs().max() for audio in sounds.values()]).max().clamp_min(1)
    return {side: _flac(audio / peak, first.sample_rate) for side, audio in sounds.items()}


def _shown(clip: Clip, drawing: Mapping[str, Any]) -> dict[str, Any]:
    samples, picture = EXCERPT_SECONDS * clip.sample_rate, io.BytesIO()
    reference = None if clip.reference is None else clip.reference[:samples]
    start = replace(clip, audio=clip.audio[:samples], reference=reference, name=None)
    draw(start, **drawing).savefig(picture, format="webp", dpi=120)
    sounds = excerpts({"Generated": clip})
    return {
        "sounds": {side or "Reference": _data_url("audio/flac", sounds[side]) for side in reversed(sounds)},
        "picture": _data_url("image/webp", picture.getvalue()),
        "is_cut": any(len(audio) > samples for audio in (clip.audio, clip.reference) if audio is not None),
    }


def _flac(audio: Tensor, sample_rate: int) -> bytes:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, audio.numpy(), sample_rate, format="FLAC", subtype="PCM_16")
    return file.getvalue()


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
