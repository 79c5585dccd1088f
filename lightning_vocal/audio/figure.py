"""A clip at a glance: the mel spectrograms on one scale, above the pitch curves, notes and lyrics."""

import math
import textwrap
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio.clip import Clip
from lightning_vocal.audio.f0 import PitchTracker
from lightning_vocal.audio.mel import MelSpec

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {"generated": "#d95f02", "reference": "#1b6ca8", "score": "#c9ced6"}
_NOTE_NAMES = ("C", "C♯", "D", "D♯", "E", "F", "F♯", "G", "G♯", "A", "A♯", "B")
_RANGE_DB = 80
_QUIETEST_TOP_DB = -60  # so that silence is drawn black
_HOP_SECONDS = 0.01
_MAX_FRAMES = 3000  # three a pixel: a long clip gets a longer hop
_LINE_CHARACTERS, _MAX_LINES = 105, 3


def draw(
    clip: Clip, *, tracker: PitchTracker | None = None, hop_seconds: float = 0.01, semitones: float = 0
) -> "Figure":
    """Draw without pyplot, so that no backend is chosen and no figure is left open.

    The options are `PitchAccuracy`'s: `semitones` moves the reference's pitch and the notes.
    """
    from matplotlib.figure import Figure

    waveforms = {"generated": clip.audio} | ({} if clip.reference is None else {"reference": clip.reference})
    seconds = max(map(len, waveforms.values())) / clip.sample_rate
    hop = max(_HOP_SECONDS, seconds / _MAX_FRAMES)
    lyrics = _lines(clip.lyrics or "")

    height = 2.9 + 1.9 * len(waveforms) + 0.2 * len(lyrics)
    figure = Figure(figsize=(10, height), dpi=100, layout="constrained")
    *mel_axes, pitch_axes = figure.subplots(
        len(waveforms) + 1, sharex=True, height_ratios=[*[1] * len(waveforms), 1.2]
    )
    _draw_mels(mel_axes, waveforms, clip.sample_rate, hop)
    tracker = tracker or PitchTracker()
    hop = hop_seconds if tracker.is_function else hop
    curves = {role: tracker(waveform, clip.sample_rate, hop).numpy() for role, waveform in waveforms.items()}
    _draw_pitch(pitch_axes, curves, hop, clip.notes, semitones)
    pitch_axes.set(xlim=(0, seconds), xlabel="seconds")
    _write(mel_axes[0].set_title, (clip.name or "")[-100:], loc="left")
    if lyrics:
        _write(figure.supxlabel, "\n".join(lyrics))
    return figure


def _lines(lyrics: str) -> list[str]:
    """The first lines of the lyrics, wrapped. Chinese and Japanese characters are twice as wide."""
    wide = sum(unicodedata.east_asian_width(char) == "W" for char in lyrics) / max(len(lyrics), 1)
    width = int(_LINE_CHARACTERS / (1 + wide))
    return textwrap.wrap(" ".join(lyrics.split()), width, max_lines=_MAX_LINES, placeholder="…")


def _write(place: Callable[..., Any], text: str, **options: Any) -> None:
    """Place users' text: never as TeX, and in whatever installed fonts have its letters."""
    from matplotlib import font_manager

    missing, families = set(map(ord, text)) - {ord("\n")}, []
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: font.name != "DejaVu Sans")
    for font in fonts:
        if not missing:
            break
        if font.style != "normal" or font.weight not in (400, 500) or "Last Resort" in font.name:
            continue
        if found := set(filter(font_manager.get_font(font.fname).get_char_index, missing)):
            missing -= found
            families.append(font.name)
    shown = text.translate(dict.fromkeys(missing, "□"))  # or Matplotlib warns of each one at every step
    families = list(dict.fromkeys(["DejaVu Sans", *families]))
    place(shown, fontfamily=families, fontsize=11, parse_math=False, usetex=False, **options)


def to_pixels(figure: "Figure") -> np.ndarray:
    """`(height, width, 3)` bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _draw_mels(
    axes: list["Axes"], waveforms: dict[str, Tensor], sample_rate: int, hop_seconds: float
) -> None:
    n_fft = 2 ** round(math.log2(0.05 * sample_rate))
    hop = min(n_fft, round(hop_seconds * sample_rate))
    scales: dict[str, Any] = {"log_base": 10, "mel_scale": "htk", "floor": 1e-8}
    spec = MelSpec(sample_rate, n_fft, n_fft, hop, f_min=0, f_max=sample_rate / 2, **scales)
    decibels = {role: 20 * spec(F.pad(w, (0, hop))).numpy() for role, w in waveforms.items()}
    # The reference sets the scale, so that colours mean the same at every step of a run.
    top = max(decibels.get("reference", decibels["generated"]).max(), _QUIETEST_TOP_DB)
    for panel, (role, mel) in zip(axes, decibels.items(), strict=True):
        extent = (0, mel.shape[1] * hop / sample_rate, _mel(0), _mel(spec.f_max))
        image = panel.imshow(
            mel - top, "magma", vmin=-_RANGE_DB, vmax=0, origin="lower", aspect="auto", extent=extent
        )
        ticks = [hertz for hertz in (500, 1000, 2000, 4000, 8000, 16000) if hertz <= spec.f_max]
        panel.set_yticks([_mel(hertz) for hertz in ticks], [f"{hertz / 1000:g}" for hertz in ticks])
        panel.set_ylabel(f"{role}, kHz", color=_COLOURS[role], weight="bold")
        panel.set_facecolor("0.93")
    axes[0].figure.colorbar(image, ax=axes, label="dB", aspect=15 * len(axes), pad=0.01)


def _mel(hertz: float) -> float:
    return math.log1p(hertz / 700)


def _draw_pitch(
    axes: "Axes", curves: dict[str, np.ndarray], hop_seconds: float, notes: Tensor | None, semitones: float
) -> None:
    shown, moved = [np.empty(0)], f" {semitones:+g}" if semitones else ""
    if notes is not None and len(sung := notes[notes[:, 2] > 0].numpy()):  # 0 is a rest
        starts, ends, pitches = (sung + np.array([0, 0, semitones])).T
        style = {"color": _COLOURS["score"], "edgecolor": "white", "label": f"score{moved}"}
        axes.barh(pitches, ends - starts, 1, starts, **style)  # type: ignore[arg-type]
        shown.append(pitches)
    for role, f0 in reversed(curves.items()):
        is_target = role == "reference"
        midi = 69 + 12 * np.log2(np.where(f0 > 0, f0, np.nan) / 440) + semitones * is_target
        label = role + (moved * is_target if f0.any() else " (unvoiced)")
        width = 2.6 if is_target else 1.3
        axes.plot(np.arange(len(f0)) * hop_seconds, midi, color=_COLOURS[role], linewidth=width, label=label)
        if f0.any():
            shown.append(np.nanpercentile(midi, [1, 99]))  # a stray frame should not flatten the melody

    pitches = np.concatenate(shown)
    low, high = (math.floor(pitches.min()) - 2, math.ceil(pitches.max()) + 2) if len(pitches) else (48, 72)
    step = next((step for step in (1, 2, 3, 4, 6) if (high - low) / step <= 10), 12)
    ticks = [pitch for pitch in range(low, high + 1) if pitch % step == 0]
    axes.set_yticks(ticks, [f"{_NOTE_NAMES[pitch % 12]}{pitch // 12 - 1}" for pitch in ticks])
    axes.set(ylim=(low, high), ylabel="pitch", axisbelow=True)
    axes.grid(color="0.92")
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0, borderpad=0.2
    )
