import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from lightning_vocal import SVSValidation
from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.metrics import (
    PESQ,
    ClipMetric,
    FrechetDistance,
    LyricsError,
    NoReference,
    PitchAccuracy,
    ScoreAccuracy,
)
from tests.callbacks.toys import validate
from tests.metrics.sounds import sing
from tests.ranks import run_ranks


def frames(audio, _):
    return audio.view(-1, 5)


def test_the_frechet_distance_is_that_of_a_float64_computation():
    ours, theirs = torch.randn(400, 5) @ torch.randn(5, 5) + 0.3, torch.randn(300, 5) @ torch.randn(5, 5)
    metric = FrechetDistance(frames)
    for one, other in zip(ours.chunk(4), theirs.chunk(4), strict=True):
        metric.update([Clip(one.flatten(), 16000, other.flatten())])
    a, b = (np.cov(each.double().numpy().T) for each in (ours, theirs))
    shift = (ours.double().mean(0) - theirs.double().mean(0)).square().sum().item()
    expected = shift + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert metric.compute()["fad"].item() == pytest.approx(expected, rel=1e-9)
    with pytest.warns(UserWarning, match="4 frames are too few for a covariance of 5"):
        FrechetDistance(frames)([Clip(torch.randn(20), 16000, torch.randn(20))])


def test_pesq_is_the_itus_on_each_part(data):
    from pesq import pesq

    real = load_audio(data / "singing/vignesh.wav", 16000)[0]
    noisy = real + 0.003 * torch.randn_like(real)
    assert PESQ().score([Clip(noisy, 16000, real)]) == [
        {"pesq": pesq(16000, real.numpy(), noisy.numpy(), "wb")}
    ]


class Longest(ClipMetric):
    def __init__(self):
        super().__init__()
        self.add_state("longest", torch.tensor(0), dist_reduce_fx="max")

    def update(self, clips):
        self.longest = self.longest.clamp(min=max(len(clip.audio) for clip in clips))

    def compute(self):
        return self.longest


class Singer(LightningModule):
    def synthesize(self, batch):
        return [
            Clip(
                sing([60, 64 + item], 0.3 + item / 100),
                16000,
                sing([60, 64]),
                notes=[(0, 1, 60), (1, 2, 64)],
                lyrics="la " * (item + 1),
            )
            for item in batch.tolist()
        ]


def both():
    return lambda audio: {"peak": audio.max(), "power": audio.square().mean()}


def new_scores(whisper):
    metrics = [LyricsError(whisper, "en"), FrechetDistance(frames), ScoreAccuracy(), PitchAccuracy(), PESQ()]
    metrics += [Longest(), NoReference(both, 16000, "level")]
    devices = dist.get_world_size() if dist.is_initialized() else 1
    callback = SVSValidation(metrics=metrics, on_error="raise", output_dir=f"on_{devices}")
    return validate(callback, DataLoader(range(4)), Singer(), devices=devices)


def test_validation_gives_the_same_scores_on_one_rank_and_on_three(whisper):
    alone = new_scores(whisper)
    names = "lyrics_error lyrics_error_reference fad score_pitch chroma_accuracy pesq level_peak level_power"
    assert {f"val/{name}" for name in names.split()} <= alone.keys()
    assert (alone["val/longest"], alone["val/score_pitch"]) == (10560, 0.625)
    assert run_ranks(new_scores, 3, whisper) == [pytest.approx(alone, rel=1e-6)] * 3
    row, *_ = csv.DictReader(Path("on_3/step_0/scores.csv").read_text("utf-8-sig").splitlines())
    assert row["lyrics_source"] == "lyrics" and "transcript" in row
