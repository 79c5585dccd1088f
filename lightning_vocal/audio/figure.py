"""A clip at a glance: the mel spectrograms on one scale, above the pitch curves and the score."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lightning_vocal.audio.clip import Clip
from lightning_vocal.audio.mel import MelSpec
from lightning_vocal.audio.pitch import track_pitch

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {"generated": "#d95f02", "reference": "#1b6ca8", "score": "#c9ced6"}
_NOTE_NAMES = ("C", "C♯", "D", "D♯", "E", "F", "F♯", "G", "G♯", "A", "A♯", "B")
_RANGE_DB = 80
_QUIETEST_TOP_DB = -60  # so that silence is drawn black
_HOP_SECONDS = 0.01
_MAX_FRAMES = 3000  # three a pixel: a long clip gets a longer hop


def draw(clip: Clip) -> "Figure":
    """Draw without pyplot, so that no backend is chosen and no figure is left open."""
    from matplotlib.figure import Figure

    waveforms = {"generated": clip.audio} | ({} if clip.reference is None else {"reference": clip.reference})
    seconds = max(map(len, waveforms.values())) / clip.sample_rate
    hop_seconds = max(_HOP_SECONDS, seconds / _MAX_FRAMES)

    figure = Figure(figsize=(10, 2.9 + 1.9 * len(waveforms)), dpi=100, layout="constrained")
    *mel_axes, pitch_axes = figure.subplots(
        len(waveforms) + 1, sharex=True, height_ratios=[*[1] * len(waveforms), 1.2]
    )
    _draw_mels(mel_axes, waveforms, clip.sample_rate, hop_seconds)
    _draw_pitch(pitch_axes, waveforms, clip, hop_seconds)
    pitch_axes.set(xlim=(0, seconds), xlabel="seconds")
    mel_axes[0].set_title((clip.name or "")[-100:], loc="left", fontsize=11, parse_math=False, usetex=False)
    return figure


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
    spec = MelSpec(
        sample_rate,
        n_fft,
        n_fft,
        hop,
        f_min=0,
        f_max=sample_rate / 2,
        log_base=10,
        mel_scale="htk",
        floor=1e-8,
    )
    decibels = {
        role: 20 * spec(torch.nn.functional.pad(w, (0, hop))).numpy() for role, w in waveforms.items()
    }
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


def _draw_pitch(axes: "Axes", waveforms: dict[str, Tensor], clip: Clip, hop_seconds: float) -> None:
    shown = [np.empty(0)]
    if clip.notes is not None and len(notes := clip.notes[clip.notes[:, 2] > 0].numpy()):  # 0 is a rest
        starts, ends, pitches = notes.T
        axes.barh(
            pitches, ends - starts, 1, starts, color=_COLOURS["score"], edgecolor="white", label="score"
        )
        shown.append(pitches)
    for role, waveform in reversed(waveforms.items()):
        f0 = track_pitch(waveform, clip.sample_rate, hop_seconds).numpy()
        midi = 69 + 12 * np.log2(np.where(f0 > 0, f0, np.nan) / 440)
        label = role if f0.any() else f"{role} (unvoiced)"
        width = 2.6 if role == "reference" else 1.3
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
