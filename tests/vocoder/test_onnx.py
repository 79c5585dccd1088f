import zipfile
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import yaml

from lightning_vocal import UsageError
from lightning_vocal.audio import fill_unvoiced
from lightning_vocal.cli import main
from lightning_vocal.vocoder import Generator, NSFHiFiGAN, export_vocoder
from tests.vocoder.networks import GENERATORS, inputs


def sung_by(graph, mel, f0):
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    feed = {"mel": mel.mT.contiguous().numpy(), "f0": f0.numpy()}
    return [torch.from_numpy(session.run(["waveform"], feed)[0]) for _ in range(2)]


def small(name):
    """With one residual block a stage, which exports several times sooner."""
    if name in ("standard", "mini"):
        return NSFHiFiGAN(source=name, channels=32, block_kernels=[3], block_dilations=[[2]])
    return GENERATORS[name]()


@pytest.mark.parametrize("name", ["standard", "mini", "light", "source-filter"])
def test_the_graph_sings_as_pytorch_does_at_another_length(name):
    generator = small(name).requires_grad_(False)
    generator.stochastic = False
    export_vocoder(generator, "model.onnx")
    mel, f0 = inputs(generator, 131)
    f0 = fill_unvoiced(f0)
    first, second = sung_by("model.onnx", mel, f0)
    assert torch.equal(first, second) and (first - generator(mel, f0)[:, 0]).abs().max() < 1e-4
    assert str(Path(__file__).parents[2]).encode() not in Path("model.onnx").read_bytes()
    reshapes = [node for node in onnx.load("model.onnx").graph.node if node.op_type == "Reshape"]
    assert reshapes and not any(node.attribute for node in reshapes)  # DirectML cannot run `allowzero`


def test_an_openutau_package_keeps_its_contract_and_draws_noise():
    export_vocoder(generator := small("source-filter-2"), "model.safetensors")
    main(["export", "model.safetensors", "my voice.oudep", "--format", "openutau"])
    with zipfile.ZipFile("my voice.oudep") as archive:
        assert sorted(archive.namelist()) == ["model.onnx", "oudep.yaml", "vocoder.yaml"]
        assert yaml.safe_load(archive.read("oudep.yaml")).keys() >= {"id", "version", "description", "class"}
        assert yaml.safe_load(archive.read("vocoder.yaml")) == {
            "name": "my voice", "model": "model.onnx", "sample_rate": 44100, "hop_size": 512,
            "win_size": 2048, "fft_size": 2048, "num_mel_bins": 128, "mel_fmin": 40, "mel_fmax": 16000,
            "mel_base": "e", "mel_scale": "slaney", "pitch_controllable": False,
        }  # fmt: skip
        mel, f0 = inputs(generator, 50)
        first, second = sung_by(archive.read("model.onnx"), mel, fill_unvoiced(f0))
    assert first.shape == (1, 50 * 512) and not torch.equal(first, second)


class Untraceable(Generator):
    context_frames = 0

    def render(self, mel, f0, phases):
        return f0.repeat_interleave(512, 1)[:, None] / (500 if torch.compiler.is_exporting() else 1000)


def test_a_graph_that_differs_from_pytorch_is_not_written():
    with pytest.raises(UsageError, match="differs from PyTorch"):
        export_vocoder(Untraceable(None), "model.onnx")
    assert not Path("model.onnx").exists()
