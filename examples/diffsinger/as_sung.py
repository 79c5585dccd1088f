"""Write a DiffSinger script beside each recording, with the phones, durations and pitch as they were sung.

    python examples/diffsinger/as_sung.py TRANSCRIPTIONS RECORDING...

What a model sings from such a script lines up with the recording, so the two can be compared frame by frame.
"""

import argparse
import csv
import json
from pathlib import Path

from lightning_vocal.audio import fill_unvoiced, load_audio, track_pitch

STEP_SECONDS = 0.005


def main(transcriptions: Path, recordings: list[Path]) -> None:
    rows = {row["name"]: row for row in csv.DictReader(transcriptions.read_text("utf-8-sig").splitlines())}
    for recording in recordings:
        f0 = fill_unvoiced(track_pitch(*load_audio(recording, 16000), STEP_SECONDS))
        segment = {key: rows[recording.stem][key] for key in ("ph_seq", "ph_dur")}
        segment |= {"offset": 0, "f0_seq": " ".join(f"{x:.2f}" for x in f0), "f0_timestep": STEP_SECONDS}
        recording.with_suffix(".ds").write_text(json.dumps([segment]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("transcriptions", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    main(**vars(parser.parse_args()))
