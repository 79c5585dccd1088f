"""Turn a corpus with phone labels, as NNSVS and ENUNU keep them, into a raw data set for DiffSinger.

    python examples/diffsinger/raw_data.py CORPUS OUT

Each recording in CORPUS has a .lab beside it, with a phone's start, end (in units of 100 ns) and name on each
line, and may have a .musicxml or .mid. OUT gets wavs/, transcriptions.csv and dictionary.txt.
"""

import argparse
import csv
import shutil
from pathlib import Path

import soundfile

from lightning_vocal.audio import load_notes

NOTE_NAMES = ("C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B")
PAUSES = ("pau", "sil")


def phones(labels: Path, seconds: float) -> dict[str, str]:
    """The phones, cut or drawn out to the recording's length. A pause between two phrases is a breath."""
    rows = [line.split() for line in labels.read_text("utf-8-sig").splitlines() if line.strip()]
    rows = [(int(start) / 1e7, name) for start, _, name in rows if int(start) / 1e7 < seconds]
    starts = [0.0, *(start for start, _ in rows[1:]), seconds]
    names = [
        name if name not in PAUSES else "AP" if 0 < place < len(rows) - 1 else "SP"
        for place, (_, name) in enumerate(rows)
    ]
    durations = [f"{starts[place + 1] - starts[place]:.6f}" for place in range(len(rows))]
    return {"ph_seq": " ".join(names), "ph_dur": " ".join(durations)}


def notes(score: Path) -> dict[str, str]:
    sequence, reached = [], 0.0
    for start, end, pitch in load_notes(score).tolist():
        if start > reached + 1e-6:
            sequence.append(("rest", start - reached))
        sequence.append((f"{NOTE_NAMES[round(pitch) % 12]}{round(pitch) // 12 - 1}", end - start))
        reached = end
    return {
        "note_seq": " ".join(name for name, _ in sequence),
        "note_dur": " ".join(f"{seconds:.6f}" for _, seconds in sequence),
    }


def main(corpus: Path, out: Path) -> None:
    (out / "wavs").mkdir(parents=True)
    rows = []
    for recording in sorted(path for path in corpus.iterdir() if path.suffix in (".wav", ".flac")):
        row = {
            "name": recording.stem,
            **phones(recording.with_suffix(".lab"), soundfile.info(recording).duration),
        }
        scores = [path for end in (".mid", ".musicxml") if (path := recording.with_suffix(end)).exists()]
        rows.append(row | (notes(scores[0]) if scores else {}))
        shutil.copyfile(recording, out / "wavs" / recording.name)
    with (out / "transcriptions.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, ["name", "ph_seq", "ph_dur", "note_seq", "note_dur"])
        table.writeheader()
        table.writerows(rows)
    sung = sorted({phone for row in rows for phone in row["ph_seq"].split()} - {"AP", "SP"})
    (out / "dictionary.txt").write_text("".join(f"{phone}\t{phone}\n" for phone in sung), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    main(**vars(parser.parse_args()))
