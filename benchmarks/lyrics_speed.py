"""Whisper's transcripts and their time, beside CTranslate2 in fp32 on the same weights.

    pip install ctranslate2
    python -m benchmarks.lyrics_speed FOLDER --language ja

Both sides decode greedily, in one batch, and are timed from the same 16 kHz audio to text. The contenders
take turns, and each time is a median. Where a recording has phones in a `.lab` file beside it, they are not
used: the error rate is that of one side's transcripts against the other's.
"""

import argparse
import statistics
import tempfile
import time

import ctranslate2
import torch
from transformers import WhisperProcessor

from lightning_vocal.audio import find_recordings, load_audio
from lightning_vocal.metrics.whisper import load_whisper, without_silence


def translator(model, language, threads):
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        whisper = ctranslate2.models.Whisper(folder, compute_type="float32", intra_threads=threads)
    processor = WhisperProcessor.from_pretrained(model)
    prompt = ["<|startoftranscript|>", f"<|{language}|>", "<|transcribe|>", "<|notimestamps|>"]

    def transcribe(songs):
        songs = [without_silence(song).numpy() for song in songs]
        mels = processor.feature_extractor(songs, sampling_rate=16000, return_tensors="np").input_features
        results = whisper.generate(ctranslate2.StorageView.from_array(mels), [prompt] * len(songs), beam_size=1)
        return [processor.tokenizer.decode(result.sequences_ids[0]).strip() for result in results]

    return transcribe
