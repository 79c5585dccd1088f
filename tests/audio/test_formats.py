"""Files as phones, DAWs and ffmpeg write them, whole and cut short."""

import os
import struct
import warnings
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch

from lightning_vocal.audio import Recording, decoders, find_recordings, load_audio

RATE = 48000
# Silence and then noise, so that a guess from the first frames' bit rate is wrong.
SONG = np.concatenate([np.zeros(RATE // 2), np.random.default_rng(0).uniform(-0.1, 0.1, 5 * RATE // 2)])
SONG[RATE:] += 0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)
CODECS = {"m4a": "aac", "mp4": "aac", "aac": "aac", "webm": "libopus", "wv": "wavpack", "mp3": "libmp3lame"}


def encode(name, audio=SONG, rate=RATE, **options):
    with av.open(name, "w", container_options=options) as container:
        stream = container.add_stream(CODECS[name.rpartition(".")[2]], rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(audio[None].astype("float32"), "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return Path(name)


def write(name, **options):
    if name.rpartition(".")[2] in CODECS:
        return encode(name, **({"movflags": "faststart"} if name.endswith(".m4a") else {}))
    soundfile.write(name, SONG, RATE, **({"format": "WAV"} if name.endswith(".bwf") else options))
    return Path(name)


def heard(path):
    """The length in seconds, and the strongest frequency of the last second."""
    with warnings.catch_warnings(action="error"):
        audio, rate = load_audio(path)
    return len(audio) / rate, int(torch.fft.rfft(audio[-rate:]).abs().argmax())


@pytest.mark.parametrize("suffix", ["bwf", "rf64", "au", "w64", "ogg", *CODECS])
def test_each_format_is_found_and_read_whole(suffix):
    write(f"take.{suffix}")
    (recording,) = find_recordings(".")
    assert heard(recording) == (pytest.approx(3, abs=0.05), 440)


@pytest.mark.parametrize("name", ["take.mp3", "renamed.wav"])
@pytest.mark.parametrize("song", [SONG, SONG[RATE:]], ids=["quiet start", "loud start"])
def test_a_variable_rate_mp3_needs_no_length_header(name, song):
    soundfile.write(name, song, RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    stream = Path(name).read_bytes()
    Path(name).write_bytes(stream[stream.index(b"\xff\xfb", 4) :])
    assert heard(name) == (pytest.approx(len(song) / RATE, abs=0.06), 440)


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_joined_files_are_read_to_the_end(suffix):
    Path(f"both.{suffix}").write_bytes(write(f"a.{suffix}").read_bytes() + write(f"b.{suffix}").read_bytes())
    assert heard(f"both.{suffix}") == (pytest.approx(6, abs=0.1), 440)


def test_joined_mp3s_may_differ_in_rate():
    Path("both.mp3").write_bytes(
        write("a.mp3").read_bytes() + encode("b.mp3", SONG[::2], RATE // 2).read_bytes()
    )
    assert heard("both.mp3") == (pytest.approx(6, abs=0.15), 440)


@pytest.mark.filterwarnings("ignore:.*is damaged at")
@pytest.mark.parametrize(
    "suffix", ["wav", "aiff", "au", "rf64", "w64", "caf", "flac", "ogg", *sorted(CODECS.keys() - {"aac"})]
)
def test_a_file_cut_short_in_copying_is_refused(suffix):
    path = write(f"take.{suffix}")
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(ValueError, match=rf"take\.{suffix} .*cut short"):
        load_audio(path)


@pytest.mark.parametrize(
    ("riff", "data"), [(2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000), (400_000, 2 * len(SONG))]
)
def test_sizes_left_by_a_pipe_or_a_tag_editor_are_no_fault(riff, data):
    wav = bytearray(write("take.wav").read_bytes())
    wav[4:8], wav[40:44] = struct.pack("<I", riff), struct.pack("<I", data)
    Path("take.wav").write_bytes(wav)
    assert heard("take.wav") == (3, 440)


def test_a_header_that_a_recorder_never_finished_is_reported():
    wav = bytearray(write("take.wav").read_bytes())
    wav[4:8], wav[40:44] = struct.pack("<I", 9636), struct.pack("<I", 9600)
    Path("take.wav").write_bytes(wav)
    with pytest.warns(UserWarning, match=r"take\.wav has 288044 bytes, of which its header states 9636"):
        load_audio("take.wav")


def test_a_flac_that_states_no_length_is_read():
    flac = bytearray(write("take.flac").read_bytes())
    flac[22:26] = bytes(4)  # the count of samples in STREAMINFO
    Path("take.flac").write_bytes(flac)
    np.testing.assert_allclose(load_audio("take.flac")[0], SONG, atol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.mp3\n",
        "",
    ],
)
def test_a_playlist_under_an_audio_extension_opens_nothing(text):
    write("other.mp3")
    Path("take.m4a").write_text(text)
    with pytest.raises(ValueError, match=r"take\.m4a cannot be read as audio"):
        load_audio("take.m4a")


@pytest.mark.parametrize("suffix", ["mp3", "aac", "m4a"])
def test_a_late_segment_is_the_same_samples_without_decoding_all_before_it(suffix, monkeypatch):
    path = encode(f"long.{suffix}", 0.3 * np.sin((np.arange(40 * 8000 + 77) / 500) ** 1.5), 8000)
    whole, rate = load_audio(path)
    last = load_audio(Recording("last", path, (37, np.inf)))[0]
    torch.testing.assert_close(last, whole[37 * rate :], rtol=0, atol=0.01 * (suffix != "mp3"))
    decoded, frames = [], decoders._frames

    def counted(*args):
        for place, frame in frames(*args):
            decoded.append(frame.samples)
            yield place, frame

    monkeypatch.setattr(decoders, "_frames", counted)
    part = load_audio(Recording("part", path, (32.5, 33)))[0]
    torch.testing.assert_close(part, whole[260_000:264_000], rtol=0, atol=0.01 * (suffix != "mp3"))
    assert sum(decoded) < 6 * rate


def test_the_last_segment_of_an_mp3_that_is_cut_short_is_refused():
    path = encode("long.mp3", 0.3 * np.sin(np.arange(50 * 8000) / 5), 8000)
    os.truncate(path, path.stat().st_size * 4 // 5)
    with pytest.raises(ValueError, match="cut short"):
        load_audio(Recording("last", path, (35, np.inf)))
