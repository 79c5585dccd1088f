from dataclasses import replace

import pytest
import torch

from lightning_vocal.audio import Clip
from tests.metrics.bundled import METRICS, take
from tests.metrics.sounds import sing


@pytest.mark.gpu
def test_cuda_gives_the_scores_of_the_cpu():
    melody = [57, None, 64, 72] * 4  # long enough for several blocks, and for a banded alignment
    long = Clip(
        sing(melody, 0.9, 44100, seed=1), 44100, sing(melody, 0.9, 44100, vibrato=0.1), notes=[(0, 0.9, 57)]
    )
    clips = [take([60, None, 67]), long]
    on_cuda = [replace(clip, audio=clip.audio.cuda()) for clip in clips]  # the references stay behind
    for name, build in METRICS.items():
        expected, metric = build().score(clips), build().cuda()
        with torch.autocast("cuda"):
            found, cached = metric.score(on_cuda), metric.score(on_cuda)
        for row, again, answer in zip(found, cached, expected, strict=True):
            assert row == pytest.approx(answer, rel=5e-3, abs=2e-3), name
            assert again == pytest.approx(row, rel=1e-6), name
        metric.update(on_cuda)
        assert all(mean.is_cuda for mean in metric.compute().values())
