"""`ScoreAccuracy` on real singing, against its notes as they are and as they are made wrong on purpose.

    python -m benchmarks.score_alignment DATA

The costs of the alignment were chosen with vocadito_1's first annotation alone.
"""

import csv
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from lightning_vocal.audio import Clip, load_audio, track_pitch
from lightning_vocal.audio.notes import load_notes
from lightning_vocal.metrics import PitchAccuracy, ScoreAccuracy


def written_notes(path):
    """A song's notes from its phones. One that is repeated without a rest becomes one long note."""
    with path.open() as file:
        runs = [
            (int(midi), list(rows)) for midi, rows in groupby(csv.DictReader(file), lambda row: row["midi"])
        ]
    return np.array([(float(rows[0]["start"]), float(rows[-1]["end"]), midi) for midi, rows in runs if midi])


def changes(notes):
    """Yield a description, the changed notes, and the share of them that is still right."""
    random, count = np.random.default_rng(0), len(notes)

    def moved(semitones):
        return notes + np.outer(semitones, [0, 0, 1]), np.mean(semitones == 0)

    yield "as written", notes, 1
    yield "0.5 s early", notes - [0.5, 0.5, 0], 1
    yield "10% slower", notes * [1.1, 1.1, 1], 1
    yield "10% faster", notes * [0.9, 0.9, 1], 1
    yield "twice as fast", notes * [0.5, 0.5, 1], 1
    edges = np.unique(notes[:, :2])
    warped = np.cumsum(np.diff(edges, prepend=0) * random.uniform(0.7, 1.3, len(edges)))
    yield "each length off by up to 30%", np.c_[np.interp(notes[:, :2], edges, warped), notes[:, 2]], 1
    yield "every third note up 2", *moved(2 * (np.arange(count) % 3 == 0))
    yield "every third note down 2", *moved(-2 * (np.arange(count) % 3 == 1))
    yield "every second note up 1", *moved(np.arange(count) % 2)
    yield "all notes off by 1 to 3", *moved(random.choice([-3, -2, -1, 1, 2, 3], count))
    yield "all notes up 3", *moved(np.full(count, 3))
    yield "a second verse, not sung", np.r_[notes, notes + np.array([1, 1, 0]) * notes[-1, 1]], 0.5


def main(data):
    songs = {
        "vocadito_1, A1": ("singing/vocadito_1.wav", load_notes(data / "annotations/vocadito_1_notesA1.csv")),
        "vocadito_1, A2": ("singing/vocadito_1.wav", load_notes(data / "annotations/vocadito_1_notesA2.csv")),
        "nitech_004": ("labelled/nitech_004.flac", written_notes(data / "labelled/nitech_004_phones.csv")),
    }
    for name, (path, notes) in songs.items():
        audio, rate = load_audio(data / path)
        f0 = track_pitch(audio, rate)
        metrics = [kind(tracker=lambda *_, f0=f0: f0) for kind in (ScoreAccuracy, PitchAccuracy)]
        print(f"{name:32} right  score_pitch  score_rhythm  key_offset  note_accuracy")
        for change, changed, right in changes(np.asarray(notes)):
            clips = [Clip(audio, rate, notes=torch.tensor(changed))]
            values = [value for metric in metrics for value in metric.score(clips)[0].values()]
            print(f"  {change:30} {right:5.2f}" + "".join(f"{value:13.2f}" for value in values))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
