"""Vocoders on singers whom they have not heard, beside WORLD and Griffin-Lim, which need no training.

    python -m benchmarks.vocoder_quality RECORDINGS [NAME=MODEL ...] [--figure spectrograms.png]

Keep RECORDINGS out of every model's training: the output names them. It needs pesq, pyworld, librosa and the
`aesthetics` extra. The f0 is continuous, as OpenUtau's is. Each figure is a mean over the recordings, but the
peak and the change of level are the largest of any, and periodicity is a mean over all frames of its kind.
A score can be pleased while the sound gets worse, so look at the figure too, and listen.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from lightning_vocal.audio import (
    Clip,
    MelSpec,
    fill_unvoiced,
    find_recordings,
    frame_pitch,
    load_audio,
    track_pitch,
)
from lightning_vocal.metrics import PESQ, Aesthetics, Periodicity, PitchAccuracy
from lightning_vocal.metrics.periodicity import band_periodicity
from lightning_vocal.vocoder import SourceFilter, load_vocoder, transpose_mel

SPEC = MelSpec()
RATE, HOP = SPEC.sample_rate, SPEC.hop_length
BANDS = {"sibilants": (3000, 10000), "breaths": (1000, 8000), "vowel_top": (5000, 10000)}  # in Hz
KEPT = "aesthetics_ce", "pesq", "pitch_accuracy", "unvoiced_buzz"


@dataclass(frozen=True)
class Condition:
    loud: bool = False  # each recording peaks at -1 dBFS
    blurred: bool = False
    semitones: int = 0
    f0_alone: bool = False  # otherwise the mel's harmonics move too, unless the model is pitch-controllable


CONDITIONS = {
    "true": Condition(),
    "loud": Condition(loud=True),
    "blurred": Condition(blurred=True),
    "+7": Condition(semitones=7),
    "-7": Condition(semitones=-7),
    "f0 alone +5": Condition(semitones=5, f0_alone=True),
    "f0 alone -5": Condition(semitones=-5, f0_alone=True),
}


class Song:
    def __init__(self, path, loud=False):
        audio, _ = load_audio(path, RATE)
        audio = audio * (10 ** (-1 / 20) / audio.abs().max() if loud else 1)
        self.audio = audio[: len(audio) // HOP * HOP]
        self.mel, self.f0 = SPEC(self.audio)[None], frame_pitch(self.audio, SPEC)[None]
        self.blurred = F.avg_pool2d(self.mel, 3, stride=1, padding=1, count_include_pad=False)
        # Within 50 dB of the loudest, an unvoiced frame is a sibilant if most of its power is above 3 kHz.
        f0 = track_pitch(self.audio, RATE)
        self.pitch = fill_unvoiced(f0[None])
        low, high = band_periodicity(self.audio, RATE, self.pitch, ((50, 3000), (3000, 10000)))[1].T
        unvoiced = (f0 == 0) & (low + high > 1e-5 * (low + high).max())
        self.kinds = unvoiced & (high > low), unvoiced & (high <= low), f0 > 0

    def periodicity(self, audio):
        """For each of `BANDS`, its periodicity in the frames of that kind."""
        found = band_periodicity(audio, RATE, self.pitch, tuple(BANDS.values()))[0].T
        return {name: band[kind].tolist() for name, band, kind in zip(BANDS, found, self.kinds, strict=True)}


def recording(song, condition):
    return None if condition.blurred or condition.semitones else song.audio


def sing(generator, song, condition):
    """What `lightning-vocal vocode` does."""
    mel, ratio = song.blurred if condition.blurred else song.mel, 2 ** (condition.semitones / 12)
    if condition.semitones and not (condition.f0_alone or generator.arguments.get("pitch_controllable")):
        mel = transpose_mel(mel, song.f0, ratio, SPEC)
    f0 = fill_unvoiced(song.f0) if generator.continuous_f0 else song.f0
    return generator.vocode(mel, f0 * ratio)[0, 0]


def world(song, condition):
    """It analyses the recording itself, so it has no mel to blur or to leave behind."""
    import pyworld

    if condition.blurred or condition.f0_alone:
        return None
    f0, envelope, aperiodicity = world_features(song)
    audio = pyworld.synthesize(f0 * 2 ** (condition.semitones / 12), envelope, aperiodicity, RATE)
    return torch.from_numpy(audio[: len(song.audio)]).float()


@cache
def world_features(song):
    import pyworld

    audio = song.audio.double().numpy()
    f0, times = pyworld.harvest(audio, RATE, f0_ceil=1100)
    return f0, pyworld.cheaptrick(audio, f0, times, RATE), pyworld.d4c(audio, f0, times, RATE)


def griffin_lim(song, condition):
    """64 rounds from the mel's pseudo-inverse. It takes no f0."""
    import librosa

    if condition.semitones:
        return None
    mel = song.blurred if condition.blurred else song.mel
    magnitudes = (torch.linalg.pinv(SPEC.filters()) @ mel[0].exp()).clamp(min=0).numpy()
    # Two more frames at each end, as librosa divides by a window that has faded out there.
    audio = librosa.griffinlim(
        np.pad(magnitudes, ((0, 0), (2, 2)), "edge"), n_iter=64, hop_length=HOP, center=False, random_state=0
    )
    return torch.from_numpy(audio[SPEC.margins[0] + 2 * HOP :][: len(song.audio)])


@cache
def metrics(semitones):
    pitch = PitchAccuracy(align="none", semitones=semitones)
    return [pitch] if semitones else [Aesthetics(), PESQ(), pitch, Periodicity()]


def score(audio, song, condition):
    """Lists of values by name."""
    scores = {}
    for metric in metrics(condition.semitones):
        reference = None if isinstance(metric, Aesthetics) else song.audio  # the recording has its own row
        scores |= metric.score([Clip(audio, RATE, reference)])[0]
    level = 20 * (audio.norm() / song.audio.norm()).log10().item()
    kept = {key: [scores[key]] for key in KEPT if key in scores}
    kept |= {} if condition.semitones else song.periodicity(audio)
    return kept | {"level_db": [level], "peak": [audio.abs().max().item()]}


def measure(system, songs, condition):
    """The scores under one condition, and the first song's audio. None if the system cannot do it."""
    scores, sung, seconds = defaultdict(list), [], 0
    torch.manual_seed(0)
    for song in songs:
        start = time.process_time()
        if (audio := system(song, condition)) is None:
            return None
        seconds += time.process_time() - start
        sung.append(audio)
        for key, value in score(audio, song, condition).items():
            scores[key] += value
    summary = {key: np.mean(values) for key, values in scores.items()}
    summary["level_db"] = max(scores["level_db"], key=abs)
    summary["peak"] = max(scores["peak"])
    summary["times_real_time"] = sum(map(len, sung)) / RATE / max(seconds, 1e-3)
    return summary, sung[0]


def draw(pictures, path, seconds=3):
    """A column for each `(title, audio)`: the whole band above, and the lowest 4 kHz below."""
    figure = Figure(figsize=(3.2 * len(pictures), 9), layout="constrained")
    peak = None
    columns = figure.subplots(2, len(pictures), squeeze=False).T
    for (title, audio), column in zip(pictures, columns, strict=True):
        spectrum = torch.stft(
            audio[: seconds * RATE], 2048, 128, window=torch.hann_window(2048), return_complex=True
        )
        decibels = 20 * spectrum.abs().clamp(min=1e-7).log10()
        peak = peak or decibels.max().item()
        for axes, top in zip(column, (RATE / 2000, 4), strict=True):
            extent = 0, min(seconds, len(audio) / RATE), 0, RATE / 2000
            axes.imshow(
                decibels, "magma", origin="lower", aspect="auto", extent=extent, vmin=peak - 100, vmax=peak
            )
            axes.set(ylim=(0, top), xlabel="s", ylabel="kHz", title=title)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", help="a folder or a list of singers whom no model was trained on")
    parser.add_argument(
        "models", nargs="*", metavar="NAME=MODEL", help="a run's folder, checkpoint or export"
    )
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--models-only", action="store_true", help="leave out the rows that need no training")
    parser.add_argument("--figure", help="draw the first recording as each system sings it")
    args = parser.parse_args()
    torch.set_num_threads(1)

    untrained = {
        "recording": recording,
        "WORLD": world,
        "Griffin-Lim": griffin_lim,
        "untrained": partial(sing, SourceFilter(version=2).eval()),
    }
    systems = {} if args.models_only else untrained
    for name, _, path in (model.partition("=") for model in args.models):
        systems[name] = partial(sing, load_vocoder(path, mel_spec=SPEC))
    found, pictures = find_recordings(args.recordings), []
    print("Held out:", ", ".join(each.name for each in found))
    read = cache(lambda loud: [Song(each.path, loud) for each in found])
    for title in args.conditions:
        print(f"\n{title}")
        for name, system in systems.items():
            if result := measure(system, read(CONDITIONS[title].loud), CONDITIONS[title]):
                print(
                    f"  {name:20}", *(f"{key} {value:.3f} " for key, value in result[0].items()), flush=True
                )
                if title == args.conditions[0]:
                    pictures.append((f"{name}, {title}", result[1]))
    if args.figure:
        draw(pictures, args.figure)


if __name__ == "__main__":
    main()
