import pytest
import pyworld
import torch

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.metrics import PESQ, MelDistance, PitchAccuracy
from lightning_vocal.vocoder import SourceFilter, transpose_mel

pytestmark = pytest.mark.parametrize(
    "spec", [MelSpec(), MelSpec(24000, 1024, 960, 240, 80, 0, 12000, log_base=10, power=2, floor=1e-10)]
)


def analyse(path, spec):
    real = load_audio(path, spec.sample_rate)[0]
    real = real[: len(real) // spec.hop_length * spec.hop_length]
    return real, spec(real)[None], frame_pitch(real, spec)[None]


def test_untrained_it_resynthesizes_real_singing_better_than_world(data, spec):
    (real, mel, f0), rate = analyse(data / "singing/vocadito_10.wav", spec), spec.sample_rate
    ours = [Clip(SourceFilter(spec).vocode(mel, fill_unvoiced(f0))[0, 0], rate, real)]
    world = pyworld.synthesize(*pyworld.wav2world(real.double().numpy(), rate), rate)[: len(real)]
    assert PESQ()(ours)["pesq"] > PESQ()([Clip(torch.from_numpy(world).float(), rate, real)])["pesq"]
    assert MelDistance()(ours)["mel_l1"] < 0.25


def test_untrained_it_transposes_a_voice_whose_harmonics_the_mel_resolves(data, spec):
    (real, mel, f0), ratio = analyse(data / "singing/singing-female.wav", spec), 2 ** (7 / 12)
    higher = SourceFilter(spec).vocode(transpose_mel(mel, f0, ratio, spec), fill_unvoiced(f0) * ratio)[0, 0]
    scores = PitchAccuracy(align="none", semitones=7)([Clip(higher, spec.sample_rate, real)])
    assert scores["pitch_accuracy"] > 0.96
