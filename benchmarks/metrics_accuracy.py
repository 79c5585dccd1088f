"""How close the pitch tracker and the metrics come to annotations and to other people's code.

python -m benchmarks.metrics_accuracy TEST_DATA
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from mir_eval.melody import evaluate

from lightning_vocal.audio import Clip, load_audio, track_pitch
from lightning_vocal.audio.io import resample
from lightning_vocal.metrics import MelCepstralDistortion, MultiResolutionSTFT, PitchAccuracy, VoiceActivity
from tests.audio.test_pitch import tone
from tests.metrics.sounds import mel_cepstra
from tests.metrics.test_dtw import checked_cost, exact_cost
from tests.metrics.test_spectral import CHANGES


def pitch(data):
    audio, rate = load_audio(data / "singing/vocadito_1.wav")
    f0 = track_pitch(audio, rate).numpy()
    annotated = np.loadtxt(data / "annotations/vocadito_1_f0.csv", delimiter=",").T
    print(
        {name: f"{value:.3f}" for name, value in evaluate(*annotated, np.arange(len(f0)) / 100, f0).items()}
    )
    errors = [
        (1200 * (track_pitch(tone(hertz, at, harmonics), at)[3:-3] / hertz).log2()).abs().max()
        for hertz in (65.406, 1046.502)
        for at in (16000, 44100, 48000)
        for harmonics in (1, 60)
    ]
    print(f"tones at C2 and C6: at most {max(errors):.2f} cents off")
    for path in sorted(data.glob("annotations/vocadito_1_notes*.csv")):
        start, hertz, seconds = np.loadtxt(path, delimiter=",").T
        midi = 69 + 12 * np.log2(hertz / 440)
        clips = [Clip(audio, rate, notes=np.stack([start, start + seconds, midi + up], 1)) for up in (0, 1)]
        print(f"{path.stem}, and a semitone up:", PitchAccuracy().score(clips))


def spectral(data):
    metrics = MelCepstralDistortion(align="none"), MelCepstralDistortion(True, "none"), MultiResolutionSTFT()
    errors = []
    for answer in json.loads((data / "reference/spectral_metrics.json").read_text()):
        audio, rate = load_audio(data / "singing" / answer["file"])
        clips = [Clip(CHANGES[answer["change"]](audio), rate, audio)]
        found = [value for metric in metrics for value in metric.score(clips)[0].values()]
        errors.append(np.subtract(found, [answer[key] for key in ("mcd_without_c0", "mcd_with_c0", "mstft")]))
    print("largest error of mcd, mcd_c0 and mstft:", np.abs(errors).max(0))
    audio, rate = load_audio(data / "singing/vocadito_1.wav")
    x, y = (mel_cepstra(sound, rate)[:, 1:] for sound in (resample(audio, rate, rate * 1.15), audio))
    print(
        f"DTW of {len(x)} by {len(y)} frames: {checked_cost(x, y) / exact_cost(x, y):.6f} of the exact cost"
    )


def recordings(data):
    activity = VoiceActivity()
    for path in sorted(data.glob("singing/*.wav")):
        audio, rate = load_audio(path)
        (sharp,) = PitchAccuracy().score([Clip(resample(audio, rate * 2 ** (1 / 12), rate), rate, audio)])
        (heard,) = activity.score([Clip(audio, rate, torch.zeros_like(audio))])
        print(
            f"{path.stem}: a semitone up reads {sharp['f0_rmse_cents']:.1f} cents; "
            f"voice in {1 - heard['voice_agreement']:.2f}, overlap_share {heard['overlap_share']:.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for measure in (pitch, spectral, recordings):
        measure(parser.parse_args().data)
