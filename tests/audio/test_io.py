import os
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lightning_vocal.audio import AudioReader, Recording, audio_writer, decoders, load_audio
from lightning_vocal.audio.io import load_excerpt, resample, save_audio


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "subtype", "error"),
    [("a.wav", "PCM_U8", 1e-2), ("a.WAV", "PCM_16", 1e-4), ("a.wav", "PCM_24", 1e-6),
     ("a.wav", "PCM_32", 1e-6), ("a.wav", "FLOAT", 1e-6), ("a.wav", "DOUBLE", 1e-6),
     ("歌 1.flac", "PCM_24", 1e-6), ("a.aiff", "PCM_16", 1e-4),
     ("a.ogg", "VORBIS", 0.03), ("a.mp3", "MPEG_LAYER_III", 0.03)],
)  # fmt: skip
def test_every_format_gives_the_mean_of_its_channels(name, subtype, error, monkeypatch):
    monkeypatch.setattr(decoders, "BLOCK_VALUES", 5000)  # an MP3 can click where blocks meet
    soundfile.write(name, np.stack([tone(44100) * 1.5, tone(44100) * 0.5], 1), 44100, subtype)
    audio, rate = load_audio(name)
    assert (rate, audio.dtype) == (44100, torch.float32)
    np.testing.assert_allclose(audio[2000:-2000], tone(44100)[2000:-2000], atol=error)


@pytest.mark.parametrize(("rate", "wanted"), [(8000, 44100), (48000, 44100), (192000, 16000), (44101, 22050)])
def test_resampling_whole_in_blocks_and_in_excerpts(rate, wanted, monkeypatch):
    monkeypatch.setattr(decoders, "BLOCK_VALUES", 999)
    soundfile.write("a.wav", tone(rate, 2), rate, "FLOAT")
    audio, _ = load_audio("a.wav", wanted)
    np.testing.assert_allclose(audio[900:-900], tone(wanted, 2)[900:-900], atol=1e-5)
    twice = resample(load_audio("a.wav")[0].expand(2, 1, -1), rate, wanted)
    torch.testing.assert_close(twice, audio.expand(2, 1, -1))

    soundfile.write("a.flac", np.random.default_rng(0).uniform(-0.5, 0.5, 2 * rate), rate)
    padded = torch.nn.functional.pad(load_audio("a.flac", wanted)[0], (5000, 9000))
    for start in (-5000, -100, 0, 7, wanted + 1234, 2 * wanted - 100, 2 * wanted + 2000):
        excerpt = load_excerpt("a.flac", wanted, start, 3000)
        torch.testing.assert_close(excerpt, padded[start + 5000 : start + 8000], atol=1e-5, rtol=0)


def write_header(name, rate=8000, channels=1, frames=10):
    with wave.open(name, "wb") as file:
        file.setparams((channels, 1, rate, 0, "NONE", ""))
        file.writeframes(bytes(frames * channels))


def write_seven_hours(name):
    soundfile.write(name, np.zeros(100), 8000, format="FLAC")
    flac = bytearray(Path(name).read_bytes())
    flac[22:26] = (7 * 3600 * 8000).to_bytes(4)  # the count of samples in STREAMINFO
    Path(name).write_bytes(flac)


def write_half_a_flac(name):
    soundfile.write(name, tone(44100), 44100, format="FLAC")
    os.truncate(name, Path(name).stat().st_size // 2)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda name: Path(name).write_text("not audio"), "cannot be read as"),
        (lambda name: Path(name).touch(), "cannot be read as"),
        (lambda name: write_header(name, frames=0), "holds no audio"),
        (lambda name: soundfile.write(name, [0, np.nan], 8000, "FLOAT"), "NaN or infinite"),
        (lambda name: soundfile.write(name, [[np.inf, -np.inf]], 8000, "FLOAT"), "NaN or infinite"),
        (lambda name: write_header(name, rate=1), "rate of 1 Hz"),
        (lambda name: write_header(name, rate=768000), "rate of 768000 Hz"),
        (lambda name: write_header(name, channels=65), "65 channels"),
        (write_seven_hours, "lasts 7.0 hours"),
        (write_half_a_flac, "cut short"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(write, reason):
    write("bad.wav")
    with pytest.raises(ValueError, match=f"bad.wav .*{reason}"):
        load_audio("bad.wav", 44100)


def test_a_missing_file_is_an_os_error():
    with pytest.raises(FileNotFoundError, match=r"gone\.wav"):
        load_audio("gone.wav")


def test_saving_neither_clips_nor_rounds():
    audio = 3 * torch.randn(1000, requires_grad=True)
    save_audio("new/a.wav", audio, 22050)
    samples, rate = soundfile.read("new/a.wav", dtype="float32")
    assert rate == 22050 and np.array_equal(samples, audio.detach())
    assert list(Path("new").iterdir()) == [Path("new/a.wav")]


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
@pytest.mark.parametrize("wanted", [None, 16000, 22050, 48000])
def test_a_reader_knows_its_length_and_gives_the_whole_in_any_pieces(name, wanted):
    soundfile.write(name, tone(44100)[:20001], 44100)
    whole, _ = load_audio(name, wanted)
    with AudioReader(name, wanted) as reader:
        assert reader.samples == len(whole)
        assert torch.equal(reader.read(7), whole[:7])
        reader.skip(1000)
        assert torch.equal(torch.cat(list(reader)), whole[1007:])
        assert not len(reader.read(1))


@pytest.mark.parametrize("name", ["a.flac", "a.ogg"])
def test_a_segment_is_read_as_if_it_were_a_file(name):
    soundfile.write(name, np.random.default_rng(0).uniform(-0.5, 0.5, 32000), 16000)
    expected, segment = load_audio(name)[0][8000:24000], Recording("x", Path(name), (0.5, 1.5))
    assert torch.equal(load_audio(segment)[0], expected) and AudioReader(segment).samples == 16000
    padded = torch.nn.functional.pad(expected, (10, 10))
    assert torch.equal(load_excerpt(segment, 16000, -10, 16020), padded)
    assert len(load_audio(Recording("x", Path(name), (1.5, 2.1)))[0]) == 8000
    for times in [(1.5, 3.0), (5.0, np.inf)]:
        with pytest.raises(ValueError, match=r"\(segment x\) runs .* beyond the end"):
            load_audio(Recording("x", Path(name), times))


def test_channels_that_cancel_are_named_and_unrelated_ones_are_mixed():
    soundfile.write("flipped.wav", np.stack([tone(8000), -0.9 * tone(8000)], 1), 8000)
    with pytest.raises(ValueError, match=r"flipped\.wav has channels of opposite polarity"):
        load_audio("flipped.wav")
    with pytest.raises(ValueError, match="polarity"), AudioReader("flipped.wav") as reader:
        reader.read(reader.samples)
    choir = np.random.default_rng(0).uniform(-0.5, 0.5, (4000, 64))
    soundfile.write("choir.wav", choir, 8000, "FLOAT")
    np.testing.assert_allclose(load_audio("choir.wav")[0], choir.mean(1), atol=1e-6)


def test_a_file_written_in_blocks_appears_only_when_it_is_whole():
    with pytest.raises(KeyboardInterrupt), audio_writer("out/a.wav", 8000) as write:
        write(torch.ones(10))
        raise KeyboardInterrupt
    assert not list(Path("out").iterdir())
    with audio_writer("out/a.wav", 8000, samples=2**30) as write:
        write(torch.ones(2))
        write(torch.zeros(1))
    assert soundfile.info("out/a.wav").format == "RF64" and load_audio("out/a.wav")[0].tolist() == [1, 1, 0]
