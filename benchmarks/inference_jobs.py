"""`segment` and `SingerSimilarity` as whole jobs, and where their time goes.

    python -m benchmarks.inference_jobs FOLDER

Both read their files and load their weights inside the timing. Importing is not timed.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.inference_inputs import EMBEDDING, segmentation
from lightning_vocal.audio import AudioReader, Clip, PitchTracker, load_audio
from lightning_vocal.cli import main as command
from lightning_vocal.inference import Embedder, Segmenter
from lightning_vocal.metrics import SingerSimilarity

PARTS = {
    "the Segmenter": (Segmenter, "count_voices"),
    "the Embedder": (Embedder, "__call__"),
    "the pitch tracker": (PitchTracker, "__call__"),
    "reading": (AudioReader, "read"),
}


@contextmanager
def profiled(job):
    spent = Counter()

    def timed(part, method):
        def call(*args, **options):
            start = time.perf_counter()
            result = method(*args, **options)
            spent[part] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for part, (owner, name) in PARTS.items():
            stack.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        start = time.perf_counter()
        yield
    print(f"{job}: {time.perf_counter() - start:.1f} s;", ", ".join(f"{k} {v:.1f}" for k, v in spent.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--songs", type=int, default=20, help="an even number")
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.iterdir() if path.suffix in (".wav", ".flac"))[: args.songs]
    weights, seconds = segmentation(), sum(len(audio) / rate for audio, rate in map(load_audio, paths))
    with tempfile.TemporaryDirectory() as out, profiled(f"segment, {len(paths)} files of {seconds:.0f} s"):
        command(["segment", *map(str, paths), "--out", out, "--weights", str(weights), "--device", "cpu"])
    with profiled("SingerSimilarity, the same in pairs"):
        sounds = [load_audio(path) for path in paths]
        pairs = zip(sounds[::2], sounds[1::2], strict=True)
        SingerSimilarity(EMBEDDING, weights).score([Clip(*ours, theirs) for ours, (theirs, _) in pairs])


if __name__ == "__main__":
    main()
