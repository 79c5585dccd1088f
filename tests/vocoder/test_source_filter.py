import pytest
import pyworld
import torch

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.metrics import PESQ, MelDistance, PitchAccuracy
from lightning_vocal.vocoder import SourceFilter, transpose_mel


def through_world(audio, rate):
    features = pyworld.wav2world(audio.double().numpy(), rate)
    return torch.from_numpy(pyworld.synthesize(*features, rate)[: len(audio)]).float()


@pytest.mark.parametrize(
    "spec", [MelSpec(), MelSpec(24000, 1024, 960, 240, 80, 0, 12000, log_base=10, power=2, floor=1e-10)]
)
def test_untrained_it_resynthesizes_real_singing_better_than_world_and_transposes_it(data, spec):
    real = load_audio(data / "singing/vocadito_10.wav", spec.sample_rate)[0]
    real = real[: len(real) // spec.hop_length * spec.hop_length]
    generator, mel, f0 = SourceFilter(spec), spec(real)[None], frame_pitch(real, spec)[None]
    clips = [Clip(generator.vocode(mel, fill_unvoiced(f0))[0, 0], spec.sample_rate, real)]
    theirs = [Clip(through_world(real, spec.sample_rate), spec.sample_rate, real)]
    assert PESQ()(clips)["pesq"] > PESQ()(theirs)["pesq"] and MelDistance()(clips)["mel_l1"] < 0.25
    ratio = 2 ** (7 / 12)
    higher = generator.vocode(transpose_mel(mel, f0, ratio, spec), fill_unvoiced(f0) * ratio)[0, 0]
    scores = PitchAccuracy(align="none", semitones=7)([Clip(higher, spec.sample_rate, real)])
    assert scores["pitch_accuracy"] > 0.96
