"""How much of the singing each detector hears, on real recordings that are spoiled in many ways.

    python -m benchmarks.hearing pitch|voice|overlap [--recordings tuning|held-out] [--ours-only]

The thresholds were chosen on the two recordings that have labels, the "tuning" ones. The held-out ones have
none, so their truth is what two of Praat, Harvest and swift-f0 agree on while the recording is clean. The
peers need praat-parselmouth, pyworld and swift-f0.
"""

import argparse
import itertools
import time
from functools import partial

import numpy as np
import torch
from scipy.ndimage import label

from benchmarks import hearing_takes as takes
from benchmarks.inference_inputs import DATA, segmentation
from lightning_vocal.audio import estimate_pitch, resample
from lightning_vocal.inference import SAMPLE_RATE, Segmenter, find_phrases
from lightning_vocal.inference.windows import FRAME_SECONDS

HELD_OUT = ["vocadito_10", "vocadito_14", "singing-female", "vignesh", "soprano-E4"]


def frame_times(audio, rate):
    return np.arange(1 + int(len(audio) / rate / takes.HOP)) * takes.HOP


def ours(audio, rate, tracker="builtin"):
    return estimate_pitch(torch.from_numpy(audio).float(), rate, tracker=tracker).numpy()


def praat(audio, rate):
    import parselmouth

    pitch = parselmouth.Sound(audio, rate).to_pitch_ac(takes.HOP, 50, pitch_ceiling=2200)
    return np.nan_to_num([pitch.get_value_at_time(at) for at in frame_times(audio, rate)])


def harvest(audio, rate):
    import pyworld

    low = resample(torch.from_numpy(audio), rate, SAMPLE_RATE).double().numpy()
    f0 = pyworld.harvest(low, SAMPLE_RATE, 50, 2200, 1000 * takes.HOP)[0]
    return np.resize(np.append(f0, 0), len(frame_times(audio, rate)))


PEERS = {"Praat": praat, "Harvest": harvest, "swift-f0": partial(ours, tracker="swift-f0")}


def recordings(which):
    if which == "tuning":
        return [[takes.labelled_song(DATA)], [takes.annotated_song(DATA)]]
    return [[takes.agreed_song(DATA / f"singing/{name}.wav", list(PEERS.values())) for name in HELD_OUT]]


def pitch_cell(track, group):
    """The share of sung frames that are right, and of the rests' frames that are voiced."""
    right, voiced = [], []
    for take in group:
        f0 = np.resize(track(take.audio, take.rate), len(take.f0))
        sung = take.f0 > 0
        right += list(np.abs(1200 * np.log2(f0[sung].clip(1) / take.f0[sung])) < take.cents)
        voiced += list(f0[take.f0 == 0] > 0)
    return f"{np.mean(right):.3f}" + (f" ({np.mean(voiced):.2f})" if voiced else "")


def voice_cell(detect, group):
    """The share of the sung time that is kept, and of the rests longer than a second."""
    sung, rests = [], []
    for take in group:
        kept = np.resize(detect(take.audio, take.rate), len(take.sung))
        runs, _ = label(take.sung == 0)
        sung += list(kept[take.sung == 1])
        rests += list(kept[(runs > 0) & (np.bincount(runs)[runs] > 1 / takes.HOP)])
    return f"{np.mean(sung):.3f}" + (f" ({np.mean(rests):.2f})" if rests else "")


def in_phrases(segmenter, audio, rate):
    times = frame_times(audio, rate)
    phrases = find_phrases(torch.from_numpy(audio).float(), rate, segmenter=segmenter)
    return sum(((start <= times) & (times < end) for start, end, _ in phrases), np.zeros(len(times))) > 0


def model_alone(segmenter, audio, rate):
    votes = segmenter.count_voices(resample(torch.from_numpy(audio), rate, SAMPLE_RATE))
    frames = (frame_times(audio, rate) / FRAME_SECONDS).astype(int).clip(max=len(votes) - 1)
    return votes.numpy()[frames] > 0.5


def print_table(cell, systems, group, more=()):
    print("\n| | " + " | ".join(systems) + " |\n|---" + "|---" * len(systems) + "|")
    spoiled = ((name, [spoil(take) for take in group]) for name, spoil in takes.CONDITIONS.items())
    for name, row in itertools.chain(spoiled, more):
        print(f"| {name} | " + " | ".join(cell(each, row) for each in systems.values()) + " |", flush=True)


def pitch(args):
    systems = {"ours": ours} | ({} if args.ours_only else PEERS)
    vowels = [(f"a made-up vowel at {hertz} Hz", [takes.vowel(hertz)]) for hertz in (55, 62, 1568, 2093)]
    for group in recordings(args.recordings):
        print_table(pitch_cell, systems, group, vowels)
    song = takes.annotated_song(DATA)
    for name, track in systems.items():
        start = time.process_time()
        track(song.audio, song.rate)
        print(f"{name}: {len(song.audio) / song.rate / (time.process_time() - start):.0f} times real time")


def voice(args):
    segmenter = Segmenter.from_pretrained(segmentation())
    systems = {"segment": partial(in_phrases, segmenter)}
    if not args.ours_only:
        systems["the model alone"] = partial(model_alone, segmenter)
        for name in ("Praat", "swift-f0"):
            systems[f"{name}'s voicing"] = lambda audio, rate, name=name: PEERS[name](audio, rate) > 0
    held = takes.vowel(220, seconds=5)
    vowels = [("a vowel held for 5 s, between rests", [takes.between_rests(held)])]
    for group in recordings(args.recordings):
        print_table(voice_cell, systems, group, vowels)


def overlap(args):
    """Every pair of solos, mixed at equal level, and each solo alone."""
    segmenter = Segmenter.from_pretrained(segmentation())
    solos = []
    for take in itertools.chain(*recordings("tuning"), *recordings("held-out")):
        audio = resample(torch.from_numpy(take.audio), take.rate, SAMPLE_RATE)
        if len(audio) > 3 * SAMPLE_RATE:
            solos.append((audio / audio.std(), take.sung == 1))

    def flagged(audio, where):
        found = segmenter.activity(0.05 * audio).overlap.numpy()
        frames = (np.arange(len(where)) * takes.HOP / FRAME_SECONDS).astype(int).clip(max=len(found) - 1)
        return found[frames][where].mean()

    alone, mixed = [flagged(audio, sung) for audio, sung in solos], []
    for (one, one_sung), (other, other_sung) in itertools.combinations(solos, 2):
        samples, frames = min(len(one), len(other)), min(len(one_sung), len(other_sung))
        mixed.append(flagged(one[:samples] + other[:samples], one_sung[:frames] & other_sung[:frames]))
    for name, shares in {"solos": alone, "duets": mixed}.items():
        print(
            f"{len(shares)} {name}: {np.mean(shares):.2f} of the time is flagged;", np.sort(shares).round(2)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("detector", choices=["pitch", "voice", "overlap"])
    parser.add_argument("--recordings", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--ours-only", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    {"pitch": pitch, "voice": voice, "overlap": overlap}[args.detector](args)


if __name__ == "__main__":
    main()
