import pytest

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.metrics import PESQ, MelDistance, PitchAccuracy
from lightning_vocal.vocoder import SourceFilter, transpose_mel


@pytest.mark.parametrize(
    "spec", [MelSpec(), MelSpec(24000, 1024, 960, 240, 80, 0, 12000, log_base=10, power=2)]
)
def test_untrained_it_resynthesizes_and_transposes_real_singing(data, spec):
    real = load_audio(data / "singing/vocadito_10.wav", spec.sample_rate)[0][: 250 * spec.hop_length]
    generator, mel, f0 = SourceFilter(spec), spec(real)[None], frame_pitch(real, spec)[None]
    clips = [Clip(generator.vocode(mel, fill_unvoiced(f0))[0, 0], spec.sample_rate, real)]
    assert PESQ()(clips)["pesq"] > 3.8 and MelDistance()(clips)["mel_l1"] < 0.25
    ratio = 2 ** (7 / 12)
    higher = generator.vocode(transpose_mel(mel, f0, ratio, spec), fill_unvoiced(f0) * ratio)[0, 0]
    scores = PitchAccuracy(align="none", semitones=7)([Clip(higher, spec.sample_rate, real)])
    assert scores["pitch_accuracy"] > 0.96
