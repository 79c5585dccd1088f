from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lightning_vocal.audio import fill_unvoiced, frame_pitch, load_audio, save_audio, track_pitch
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.cli import main
from lightning_vocal.evaluation import compare
from lightning_vocal.vocoder import Generator, NSFHiFiGAN, export_vocoder
from lightning_vocal.vocoder.transpose import transpose_mel
from tests.vocoder.networks import GENERATORS, inputs


def model(name):
    generator = GENERATORS[name]().requires_grad_(False)
    export_vocoder(generator, "model.safetensors")
    generator.stochastic = False
    return generator


def vocode(*arguments):
    main(["vocode", "model.safetensors", *arguments, "--out", "out", "--device", "cpu"])


def record(path, rate=44100, seconds=1.0, channels=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, sing_phrase(0, rate, 1)[0][: round(seconds * rate), None].repeat(1, channels), rate)


def test_recordings_keep_their_names_and_lengths():
    model("standard")
    record("songs/a/take.WAV")
    record("songs/b/take.flac", rate=22050, channels=2)
    record("songs/短 い.wav", seconds=0.002)
    vocode("songs")
    lengths = {str(path): soundfile.info(path).frames for path in Path("out").rglob("*.wav")}
    assert lengths == {"out/a/take.wav": 44100, "out/b/take.wav": 44100, "out/短 い.wav": 88}


@pytest.mark.parametrize("semitones", [-5, 0, 3.5])
def test_transposition(semitones):
    model("light")
    record("song.wav")
    vocode("song.wav", "--semitones", str(semitones), "--no-noise")
    before, after = (track_pitch(*load_audio(path)) for path in ("song.wav", "out/song.wav"))
    assert (12 * torch.log2(after / before))[before > 0].median() == pytest.approx(semitones, abs=0.05)


@pytest.mark.parametrize(("name", "has_zeros"), [("standard", False), ("light", True)])
def test_each_generator_gets_the_pitch_that_it_is_used_to(name, has_zeros, monkeypatch):
    model(name)
    record("song.wav")
    seen, original = [], Generator.stream
    monkeypatch.setattr(Generator, "stream", lambda self, mel, f0: seen.append(f0) or original(self, mel, f0))
    vocode("song.wav")
    assert (seen[0] == 0).any() == has_zeros


@pytest.mark.parametrize("name", ["standard", "light"])
def test_npz_files_as_people_write_them(name):
    generator = model(name)
    mel, f0 = inputs(generator, 30)
    Path("features").mkdir()
    np.savez("features/plain.npz", mel=mel[0], f0=f0[0])
    np.savez("features/batched.npz", mel=mel.double(), f0=f0)
    np.savez_compressed("features/frames first.npz", mel=mel[0].T, f0=f0.T, pe=1)
    np.savez("features/nan for unvoiced.npz", mel=mel[0], f0=f0[0].where(f0[0] > 0, torch.nan))
    if name == "light":
        np.savez("features/openvpi.npz", mel=mel[0].T, f0=f0[0].where(f0[0] > 0, 300), uv=f0[0] == 0)
    vocode("features", "--no-noise")
    for path in Path("features").iterdir():
        torch.testing.assert_close(load_audio(f"out/{path.stem}.wav")[0], generator(mel, f0)[0, 0])


def test_a_square_mel_is_not_guessed_at():
    generator = model("light")
    mel, f0 = inputs(generator, 128)
    np.savez("square.npz", mel=mel[0].T, f0=f0[0])
    with pytest.raises(SystemExit, match="--mel-layout"):
        vocode("square.npz")
    vocode("square.npz", "--mel-layout", "frames-first", "--no-noise")
    torch.testing.assert_close(load_audio("out/square.wav")[0], generator(mel, f0)[0, 0])


def test_every_bad_file_is_named_and_the_good_ones_are_written():
    model("light")
    record("in/good.wav")
    mel, f0 = np.zeros((128, 9)), np.full(9, 200.0)
    Path("in/text.wav").write_text("words")
    Path("in/words.npz").write_text("words")
    np.savez("in/keys.npz", spectrogram=mel)
    np.savez("in/bins.npz", mel=mel[:80], f0=f0)
    np.savez("in/empty.npz", mel=mel[:, :0], f0=f0[:0])
    np.savez("in/nan.npz", mel=mel * np.nan, f0=f0)
    np.savez("in/log.npz", mel=mel, f0=np.log(f0))
    np.savez("in/objects.npz", mel=np.array([{}]), f0=f0)
    with pytest.raises(SystemExit, match="8 of 9") as stop:
        vocode("in")
    for message in (
        "text.wav cannot be read",
        "words.npz is not an .npz",
        "keys.npz must hold `mel` and `f0`, but holds spectrogram",
        "bins.npz has a mel of (80, 9)",
        "empty.npz has a mel of (128, 0)",
        "nan.npz has NaN",
        "log.npz has an f0 from 5.29832",
        "objects.npz is not an .npz",
    ):
        assert message in str(stop.value)
    assert [path.name for path in Path("out").glob("[!.]*")] == ["good.wav"]


def test_output_is_repeatable_and_replaced_only_when_asked():
    model("light")
    record("song.wav")
    vocode("song.wav")
    first, _ = load_audio("out/song.wav")
    with pytest.raises(SystemExit, match="--overwrite"):
        vocode("song.wav", "--seed", "1")
    vocode("song.wav", "--overwrite")
    assert torch.equal(load_audio("out/song.wav")[0], first)
    vocode("song.wav", "--overwrite", "--seed", "1")
    assert not torch.equal(load_audio("out/song.wav")[0], first)


def test_an_input_is_never_overwritten():
    model("light")
    record("songs/song.wav")
    Path("out").symlink_to("songs")
    before = Path("songs/song.wav").read_bytes()
    with pytest.raises(SystemExit, match="is an input"):
        vocode("songs", "--overwrite")
    assert Path("songs/song.wav").read_bytes() == before


def test_a_device_that_is_not_there_is_named():
    model("light")
    record("song.wav")
    with pytest.raises(SystemExit, match="--device cuda:99 cannot be used"):
        main(["vocode", "model.safetensors", "song.wav", "--out", "out", "--device", "cuda:99"])


@pytest.mark.parametrize("pitch_controllable", [False, True])
def test_only_a_pitch_controllable_vocoder_gets_the_mel_untransposed(pitch_controllable):
    generator = NSFHiFiGAN(channels=32, source="mini", pitch_controllable=pitch_controllable)
    export_vocoder(generator, "model.safetensors")
    mel, f0 = inputs(generator, 20)
    np.savez("song.npz", mel=mel[0], f0=f0[0])
    vocode("song.npz", "--semitones", "12")
    if not pitch_controllable:
        mel = transpose_mel(mel[0], f0[0], 2, generator.mel_spec)[None]
    torch.testing.assert_close(load_audio("out/song.wav")[0], generator(mel, 2 * f0)[0, 0])


@pytest.mark.parametrize("name", ["mini", "source-filter"])
def test_a_song_streamed_from_disk_has_the_samples_of_one_piece(name, monkeypatch):
    monkeypatch.setattr("lightning_vocal.audio.blocks._PITCH_BLOCK_SECONDS", 3)
    generator, audio = (
        model(name),
        torch.cat([sing_phrase(seed, seconds=3)[0] for seed in range(3)])[: 770 * 512],
    )
    save_audio("song.wav", audio, 44100)
    vocode("song.wav", "--no-noise")
    spec, audio = generator.mel_spec, torch.nn.functional.pad(audio, (0, 512))
    whole = generator(spec(audio)[None], fill_unvoiced(frame_pitch(audio, spec))[None])[0, 0, :-512]
    torch.testing.assert_close(
        load_audio("out/song.wav")[0], whole, rtol=0, atol=1e-3 * whole.abs().max().item()
    )


def test_overwrite_never_replaces_a_master_or_an_exports_own_input():
    model("mini")
    record("m/song.flac")
    record("m/song.wav")
    main(["export", "model.safetensors", "m", "--format", "openvpi"])
    before = {path: path.read_bytes() for path in Path("m").iterdir()}
    for command in ("vocode m m/song.flac --out m", "export m/model.ckpt m --format openvpi"):
        with pytest.raises(SystemExit, match=r"did not write it|is an input"):
            main([*command.split(), "--overwrite"])
    assert {path: path.read_bytes() for path in Path("m").iterdir()} == before


def test_a_name_with_punctuation_pairs_again_in_evaluate():
    model("light")
    record("songs/Who are you?.wav")
    vocode("songs")
    assert compare("out", "songs", metrics=["duration"]).rows == [
        {"name": "Who are you?", "duration_error": 0}
    ]
