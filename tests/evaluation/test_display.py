import io

import pytest
import soundfile
import torch

from lightning_vocal.evaluation import display
from lightning_vocal.evaluation.report import excerpts


def test_a_small_difference_does_not_read_as_zero():
    assert display.interval([-0.00123, -0.00041], display.difference) == "-0.0012 to -0.00041"
    assert [display.difference(value) for value in (0, 0.0391, -120.44)] == ["0.000", "0.039", "-120.4"]


def test_a_cell_shows_half_the_width_of_its_interval():
    assert display._cell({"mean": 2.0, "count": 9, "interval": [1.5, 3.0]}, 3)[:2] == ("2.000", " ± 0.750")


def test_excerpts_that_would_clip_are_turned_down_alike():
    sounds = excerpts({"loud": (torch.linspace(-4, 4, 800), 8000), None: (torch.linspace(-1, 1, 800), 8000)})
    peaks = {side: abs(soundfile.read(io.BytesIO(sound))[0]).max() for side, sound in sounds.items()}
    assert peaks == pytest.approx({None: 0.25, "loud": 1}, abs=1e-3)
