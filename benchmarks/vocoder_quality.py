"""Vocoders on singers whom they have not heard, beside WORLD and Griffin-Lim, which need no training.

    python -m benchmarks.vocoder_quality RECORDINGS [NAME=MODEL ...] [--figure spectrograms.png]

It needs pesq, pyworld and librosa. Each figure is a mean over the recordings, but a change of level is the
largest of any. These measures favour whatever matches a spectrum, so look at the figure too, and listen.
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

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced, find_recordings, frame_pitch, load_audio
from lightning_vocal.metrics import PESQ, MultiResolutionSTFT, PitchAccuracy
from lightning_vocal.vocoder import SourceFilter, load_vocoder, transpose_mel

SPEC = MelSpec()
RATE, HOP = SPEC.sample_rate, SPEC.hop_length


@dataclass(frozen=True)
class Condition:
    blurred: bool = False
    semitones: int = 0
    f0_alone: bool = False  # otherwise the mel's harmonics move too, unless the model is pitch-controllable


CONDITIONS = {
    "true": Condition(),
    "blurred": Condition(blurred=True),
    "+7": Condition(semitones=7),
    "-7": Condition(semitones=-7),
    "f0 alone +5": Condition(semitones=5, f0_alone=True),
    "f0 alone -5": Condition(semitones=-5, f0_alone=True),
}


class Song:
    def __init__(self, path):
        audio, _ = load_audio(path, RATE)
        self.audio = audio[: len(audio) // HOP * HOP]
        self.mel, self.f0 = SPEC(self.audio)[None], frame_pitch(self.audio, SPEC)[None]
        self.blurred = F.avg_pool2d(self.mel, 3, stride=1, padding=1, count_include_pad=False)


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
def metrics(condition):
    pitch = PitchAccuracy(align="none", semitones=condition.semitones)
    return [pitch] if condition.semitones else [PESQ(), MultiResolutionSTFT(), pitch]


def score(audio, song, condition):
    clips = [Clip(audio, RATE, reference=song.audio)]
    scores = {key: value for metric in metrics(condition) for key, value in metric.score(clips)[0].items()}
    kept = {key: float(scores[key]) for key in ("pesq", "mstft", "pitch_accuracy") if key in scores}
    return kept | {"level_db": 20 * (audio.norm() / song.audio.norm()).log10().item()}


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
            scores[key].append(value)
    summary = {key: np.mean(values) for key, values in scores.items()}
    summary["level_db"] = max(scores["level_db"], key=abs)
    summary["times_real_time"] = sum(map(len, sung)) / RATE / seconds
    return summary, sung[0]


def draw(pictures, path, seconds=3):
    """A column for each `(title, audio)`: the whole band above, and the lowest 4 kHz below."""
    figure = Figure(figsize=(3.2 * len(pictures), 9), layout="constrained")
    peak = None
    for (title, audio), column in zip(pictures, figure.subplots(2, len(pictures)).T, strict=True):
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
        "WORLD": world,
        "Griffin-Lim": griffin_lim,
        "untrained": partial(sing, SourceFilter().eval()),
    }
    systems = {} if args.models_only else untrained
    for name, _, path in (model.partition("=") for model in args.models):
        systems[name] = partial(sing, load_vocoder(path, mel_spec=SPEC))
    songs = [Song(recording.path) for recording in find_recordings(args.recordings)]
    pictures = [("recording", songs[0].audio)]
    for title in args.conditions:
        print(f"\n{title}")
        for name, system in systems.items():
            if result := measure(system, songs, CONDITIONS[title]):
                print(
                    f"  {name:20}", *(f"{key} {value:.3f} " for key, value in result[0].items()), flush=True
                )
                if title == args.conditions[0]:
                    pictures.append((f"{name}, {title}", result[1]))
    if args.figure:
        draw(pictures, args.figure)


if __name__ == "__main__":
    main()
