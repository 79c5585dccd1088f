"""The weights, audio and report that the inference benchmarks share."""

import argparse
import os
from pathlib import Path

from benchmarks.plain_models import read_wav
from lightning_vocal.inference.segmenter import SEGMENTER_SOURCE
from lightning_vocal.inference.weights import locate

DATA = Path(os.environ.get("LIGHTNING_VOCAL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
EMBEDDING = DATA / "reference" / "resnet34_seeded.safetensors"  # untrained weights cost the same to run


def segmentation():
    """The published ONNX file: from the folder in LIGHTNING_VOCAL_WEIGHTS, or else from the hub."""
    return locate(os.environ.get("LIGHTNING_VOCAL_WEIGHTS") or SEGMENTER_SOURCE)


def recording(seconds):
    """Real speech, repeated with a period that no window's start shares."""
    audio = read_wav(DATA / "speech" / "sample.wav")[:-37]
    return audio.repeat(seconds * 16_000 // len(audio) + 1)[: seconds * 16_000]


def windows(count):
    return recording(count + 9).unfold(0, 160_000, 16_000).contiguous()


def output_folder(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    folder = parser.parse_known_args()[0].out
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def markdown(rows):
    """A table of dicts, with every key that any has as a column."""
    columns = list({key: None for row in rows for key in row})

    def cell(value):
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
