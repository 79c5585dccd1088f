"""Whisper's time and error rates, beside CTranslate2 in fp32 on the same weights.

    pip install ctranslate2
    python -m benchmarks.lyrics_speed FOLDER --language ja

Each recording has its lyrics in a MusicXML file of the same name, and lasts at most 30 s. Both sides decode
greedily, in one batch, from the same 16 kHz audio to text. They take turns, and each time is a median.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import ctranslate2
import torch
from transformers import WhisperProcessor

from lightning_vocal.audio import load_audio
from lightning_vocal.audio.notes import score_lyrics
from lightning_vocal.metrics.cache import Sound
from lightning_vocal.metrics.lyrics import _row
from lightning_vocal.metrics.whisper import load_whisper, without_silence


def ours(model, language):
    whisper = load_whisper(model, torch.device("cpu"))
    return lambda songs: [
        text for _, text in whisper.transcribe([Sound(x, 16000, False, language) for x in songs])
    ]


def theirs(model, language):
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        threads = torch.get_num_threads()
        whisper = ctranslate2.models.Whisper(folder, compute_type="float32", intra_threads=threads)
    processor = WhisperProcessor.from_pretrained(model)
    prompt = ["<|startoftranscript|>", f"<|{language}|>", "<|transcribe|>", "<|notimestamps|>"]

    def transcribe(songs):
        songs = [without_silence(song).numpy() for song in songs]
        mels = processor.feature_extractor(songs, sampling_rate=16000, return_tensors="np").input_features
        features = ctranslate2.StorageView.from_array(mels)
        results = whisper.generate(features, [prompt] * len(songs), beam_size=1)
        return [processor.tokenizer.decode(result.sequences_ids[0]).strip() for result in results]

    return transcribe


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--language", required=True)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--songs", type=int, default=8)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.iterdir() if path.suffix in (".wav", ".flac"))[: args.songs]
    songs = [load_audio(path, 16000)[0] for path in paths]
    lyrics = [score_lyrics(f"{path.stem}.musicxml", args.folder) for path in paths]
    sides = {"ours": ours(args.model, args.language), "CTranslate2": theirs(args.model, args.language)}
    times, texts = {name: [] for name in sides}, {}
    for _ in range(args.turns):
        for name, transcribe in sides.items():
            start = time.perf_counter()
            texts[name] = transcribe(songs)
            times[name].append(time.perf_counter() - start)
    for name in sides:
        rows = [
            _row(words, args.language, text, None) for words, text in zip(lyrics, texts[name], strict=True)
        ]
        print(f"{name}: {statistics.median(times[name]):.2f} s of", *(f"{t:.2f}" for t in times[name]))
        for key in sorted(rows[0].keys() & {"lyrics_error", "lyrics_sound_error"}):
            rates = [row[key] for row in rows]
            print(f"  {key} {statistics.fmean(rates, [rate.weight for rate in rates]):.4f}")
    same = sum(a == b for a, b in zip(*texts.values(), strict=True))
    print(f"{same} of {len(songs)} transcripts are the same. CTranslate2 {ctranslate2.__version__}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
