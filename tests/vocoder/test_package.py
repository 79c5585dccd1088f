"""`vocode` with a vocoder for OpenUtau, ours or someone else's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from onnx import parser

from lightning_vocal import UsageError
from lightning_vocal.audio import fill_unvoiced
from lightning_vocal.cli import main
from lightning_vocal.vocoder import PackagedVocoder, export_vocoder, vocode_file
from tests.vocoder.networks import GENERATORS, inputs

# Each sample is its frame's largest mel value over 100, plus the noise.
GRAPH = """<ir_version: 8, opset_import: ["": 17]>
theirs (float[1, n, 128] mel, float[1, n] f0) => (float[1, m] waveform)
<int64[3] hop = {1, 1, 512}, int64[2] flat = {1, -1}, float scale = {0.01}> {
    top = ReduceMax<axes = [2]>(mel)
    held = Tile(top, hop)
    samples = Reshape(held, flat)
    scaled = Mul(samples, scale)
    noise = RandomUniformLike<high = 0.0001>(scaled)
    waveform = Add(scaled, noise)
}"""


def theirs(config="name: theirs\nmodel: net.onnx\nnum_mel_bins: 128\n"):
    Path("theirs").mkdir(exist_ok=True)
    Path("theirs/net.onnx").write_bytes(parser.parse_model(GRAPH).SerializeToString())
    Path("theirs/vocoder.yaml").write_bytes(config.encode("utf-8-sig").replace(b"\n", b"\r\n"))
    return Path("theirs")


def test_our_dsvocoder_folder_sings_as_the_generator_does():
    generator = GENERATORS["source-filter-2"]()
    export_vocoder(generator, "model.safetensors")
    command = ["export", "model.safetensors", "Hana/dsvocoder", "--format", "dsvocoder", "--no-noise"]
    main(command)
    assert yaml.safe_load(Path("Hana/dsvocoder/vocoder.yaml").read_bytes())["name"] == "Hana"
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    mel, f0 = inputs(generator, 131)
    np.savez("take.npz", mel=mel[0], f0=(f0 := fill_unvoiced(f0))[0])
    main(["vocode", "Hana/dsvocoder", "take.npz", "--out", "sung"])
    generator.stochastic = False
    assert np.abs(soundfile.read("sung/take.wav")[0] - generator.vocode(mel, f0)[0, 0].numpy()).max() < 1e-4


def test_a_strangers_package_gets_log10_by_default_and_obeys_the_seed(capsys):
    Path(shutil.make_archive("theirs", "zip", theirs())).rename("theirs.OUDEP")
    soundfile.write("rest.wav", np.zeros(5000), 44100)
    for out, seed in {"a": 0, "b": 0, "c": 1}.items():
        main(["vocode", "theirs.OUDEP", "rest.wav", "--out", out, "--seed", str(seed)])
    a, b, c = (soundfile.read(f"{out}/rest.wav")[0] for out in "abc")
    assert a == pytest.approx(np.full(5000, np.log10(1e-5) / 100), abs=2e-4)
    assert (a == b).all() and (a != c).any()
    with pytest.raises(SystemExit):
        main(["vocode", "theirs", "rest.wav", "--out", "d", "--no-noise"])
    assert "as it was exported" in capsys.readouterr().err


@pytest.mark.parametrize("chunk_frames", [1, 2, 100])
def test_a_long_song_is_cut_where_it_is_quiet_and_loses_nothing(chunk_frames):
    mel = torch.rand(1, 128, 230)
    mel[..., [80, 150]] = -9
    stream = PackagedVocoder(theirs()).stream(
        lambda frames: mel[..., frames], torch.ones(1, 230), chunk_frames
    )
    pieces = list(stream)
    assert chunk_frames < 100 or [piece.shape[-1] // 512 for piece in pieces] == [80, 70, 80]
    assert (torch.cat(pieces, -1)[0] - mel.amax(1).repeat_interleave(512, 1) / 100).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("model: lost.onnx", "holds no lost.onnx"),
        ("model: vocoder.yaml", "ONNX Runtime cannot run"),
        ("model: net.onnx\nnum_mel_bins: 80", "ONNX Runtime cannot run"),
        ("model: net.onnx\nhop_size: 256", "hop_size"),
        ("model: net.onnx\nmel_base: 2", "log_base"),
        ("model: [", "not a vocoder for OpenUtau"),
        ("", "not a vocoder for OpenUtau"),
    ],
)
def test_a_faulty_package_is_named(config, message):
    with pytest.raises(UsageError, match=message):
        PackagedVocoder(theirs(config))


def test_output_past_full_scale_is_kept_and_warned_of():
    np.savez("loud.npz", mel=np.full((128, 9), 150.0), f0=np.full(9, 220.0))
    with pytest.warns(UserWarning, match="1.50 times full scale"):
        vocode_file(PackagedVocoder(theirs()), "loud.npz", "loud.wav", mel_base="10")
    assert soundfile.read("loud.wav")[0].max() == pytest.approx(1.5, abs=1e-3)
