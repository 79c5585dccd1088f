import dataclasses
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lightning_vocal.audio import MelSpec, load_audio


def test_default_is_the_openvpi_mel(data):
    audio, _ = load_audio(data / "singing" / "singing-female.wav")
    expected = load_file(data / "reference" / "openvpi_outputs.safetensors")["mel"]
    torch.testing.assert_close(MelSpec()(audio[None, :44032]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "spec",
    [
        MelSpec(),
        MelSpec(24000, 1024, 600, 300, 80, 0, 12000, log_base=10, floor=1e-10, padding="center"),
        MelSpec(16000, 400, 400, 161, 40, 20, 7600, mel_scale="htk", normalize=False, power=2, floor=0.1),
        MelSpec(22050, 1024, 1024, 256, 80, 0, 11025, epsilon=0.5),
        MelSpec(8000, 64, 64, 4, 8, 0, 4000),  # several blocks
    ],
)
def test_matches_librosa_in_float64(spec):
    import librosa

    audio = 0.1 * torch.randn(20011)
    overhang = spec.n_fft - spec.hop_length
    sides = (overhang // 2, (overhang + 1) // 2) if spec.padding == "same" else spec.n_fft // 2
    spectrum = librosa.stft(
        np.pad(audio.double().numpy(), sides, "reflect"),
        n_fft=spec.n_fft, hop_length=spec.hop_length, win_length=spec.win_length, center=False,
    )  # fmt: skip
    filters = librosa.filters.mel(
        sr=spec.sample_rate, n_fft=spec.n_fft, n_mels=spec.n_mels, fmin=spec.f_min, fmax=spec.f_max,
        htk=spec.mel_scale == "htk", norm="slaney" if spec.normalize else None,
    )  # fmt: skip
    magnitude = np.sqrt(abs(spectrum) ** 2 + spec.epsilon)
    mel = np.maximum(filters @ magnitude**spec.power, spec.floor)[:, : len(audio) // spec.hop_length]
    np.testing.assert_allclose(spec.filters(), filters, atol=1e-7)
    np.testing.assert_allclose(spec(audio), np.log(mel) if spec.log_base == "e" else np.log10(mel), atol=1e-4)


@pytest.mark.parametrize("padding", ["same", "center", "window"])
@pytest.mark.parametrize("shape", [(0,), (511,), (512,), (700,), (1025,), (2, 3, 1536), (0, 2048)])
def test_any_shape_gives_one_frame_a_hop(shape, padding):
    mel = MelSpec(win_length=1024, padding=padding)(torch.randn(shape))
    assert mel.shape == (*shape[:-1], 128, shape[-1] // 512)
    assert mel.isfinite().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_under_autocast_and_differentiable_after_inference_mode(device):
    spec = MelSpec(n_mels=77)  # used nowhere else, so that its filters are built here
    audio = torch.cat([torch.randn(4096), torch.zeros(4096)])
    with torch.inference_mode():
        spec(audio.to(device))
    moved = audio.to(device, copy=True).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        mel = spec(moved)
    mel.sum().backward()
    torch.testing.assert_close(mel.cpu(), spec(audio), atol=2e-3, rtol=0)
    assert moved.grad.isfinite().all() and moved.grad.any()


def test_survives_json():
    spec = MelSpec(log_base=10, f_max=8000)
    assert MelSpec(**json.loads(json.dumps(dataclasses.asdict(spec)))) == spec


@pytest.mark.parametrize(
    "wrong",
    [{"hop_length": 0}, {"n_mels": 80.5}, {"win_length": 4096}, {"f_max": 30000}, {"f_min": 16000},
     {"floor": 0}, {"log_base": 2}, {"padding": "zeros"}, {"mel_scale": "bark"}, {"power": 3},
     {"epsilon": -1}, {"win_length": 256, "padding": "window"}],
)  # fmt: skip
def test_a_wrong_field_is_named(wrong):
    with pytest.raises(ValueError, match=f"MelSpec.{next(iter(wrong))} must"):
        MelSpec(**wrong)
