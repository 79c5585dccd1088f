import math

import pytest
import torch

from lightning_vocal.audio import Clip

AUDIO = torch.zeros(10)


def test_notes_may_be_a_list_of_rows_or_empty():
    assert Clip(AUDIO, 16000.0, notes=[(0, 0.5, 60)]).notes.tolist() == [[0, 0.5, 60]]
    assert Clip(AUDIO, 16000, notes=[]).notes.shape == (0, 3)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"audio": AUDIO.numpy()}, TypeError, "Clip.audio must be a tensor"),
        ({"audio": None}, TypeError, "Clip.audio must be a tensor"),
        ({"reference": AUDIO[None]}, ValueError, r"Clip.reference .* shape \(1, 10\)"),
        ({"prompt": AUDIO.short()}, ValueError, "Clip.prompt .* torch.int16"),
        ({"sample_rate": 0}, ValueError, "sample_rate"),
        ({"sample_rate": 44.1}, ValueError, "sample_rate"),
        ({"notes": [(0, 1)]}, ValueError, "rows of"),
        ({"notes": [(0, math.nan, 60)]}, ValueError, "finite"),
    ],
)
def test_a_wrong_field_is_named(fields, error, message):
    with pytest.raises(error, match=message):
        Clip(**{"audio": AUDIO, "sample_rate": 16000} | fields)
