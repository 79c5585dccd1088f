import numpy as np
import pytest
import torch

from lightning_vocal import Clip
from lightning_vocal.audio.figure import draw, to_pixels


def tone(hertz, rate, seconds=0.5):
    return 0.5 * torch.sin(2 * torch.pi * hertz * torch.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize("rate", [8000, 48000])
def test_the_figure_shows_both_mels_both_pitches_and_the_notes(rate):
    notes = [[0.0, 0.2, 69], [0.2, 0.3, 0], [0.3, 0.5, 71]]
    figure = draw(Clip(tone(1000, rate) / 10, rate, tone(440, rate, 0.7), notes=notes))
    generated, reference, pitch = figure.axes[:3]

    mel = generated.images[0].get_array()
    _, _, bottom, top = generated.images[0].get_extent()
    loudest = bottom + (mel[:, 20].argmax() + 0.5) / len(mel) * (top - bottom)
    ticks = {label.get_text(): label.get_position()[1] for label in generated.get_yticklabels()}
    assert loudest == pytest.approx(ticks["1"], abs=1.5 * (top - bottom) / len(mel))
    assert reference.images[0].get_array().max() == 0 and mel.max() < -15  # one scale for both

    curves = {line.get_label(): np.nanmedian(line.get_ydata()) for line in pitch.lines}
    assert curves == pytest.approx({"reference": 69, "generated": 83.21}, abs=0.1)
    bars = [(bar.get_x(), bar.get_width(), bar.get_center()[1]) for bar in pitch.patches]
    np.testing.assert_allclose(bars, [(0, 0.2, 69), (0.3, 0.2, 71)])
    assert pitch.get_xlim() == pytest.approx((0, 0.7))


@pytest.mark.parametrize("audio", [torch.zeros(8000), torch.ones(1)])
def test_silence_one_sample_and_a_name_that_looks_like_tex(audio):
    figure = draw(Clip(audio, 16000, name=r"$\nothing$ 100%"))
    assert figure.axes[1].lines[0].get_label() == "generated (unvoiced)"
    assert to_pixels(figure).shape == (480, 1000, 3)
