import dataclasses
import os
from pathlib import Path

import pytest
import torch

from lightning_vocal.audio import MelSpec, load_audio
from lightning_vocal.audio.f0 import F0_RANGE, frame_pitch
from lightning_vocal.audio.sources import find_recordings
from lightning_vocal.training.pitch_cache import PitchCache
from lightning_vocal.vocoder import _pitch_cache
from tests.vocoder.recordings import SPEC, write_tone, write_tones


def entries(paths="songs", folder=None, spec=SPEC, f0_range=F0_RANGE):
    return list(PitchCache(folder, spec, f0_range).entries(find_recordings(paths), progress=False).values())


@pytest.fixture
def tracked(monkeypatch):
    """Tells how many times pitch was tracked since it was last asked."""
    calls = []
    monkeypatch.setattr(_pitch_cache, "frame_pitch", lambda *args: calls.append(1) or frame_pitch(*args))
    return lambda: len([calls.pop() for _ in list(calls)])


def test_pitch_is_tracked_once_for_each_file_and_setting(tracked):
    write_tones("songs", 3)
    first = entries()
    assert tracked() == 3
    assert entries() == entries(spec=dataclasses.replace(SPEC, n_mels=30)) == first
    assert tracked() == 0
    entries(spec=dataclasses.replace(SPEC, hop_length=64))
    entries(f0_range=(100, 900))
    assert tracked() == 6
    write_tone("songs/0.wav", 333)
    assert entries()[0].pitch(50, 51).item() == pytest.approx(333, abs=1)
    assert tracked() == 1
    assert sorted(path.name for path in Path("songs").iterdir()) == ["0.wav", "1.wav", "2.wav"]


@pytest.mark.parametrize("keep", [0, 20, -4])
def test_a_damaged_entry_is_made_again(keep):
    write_tones("songs", 1)
    (entry,) = entries()
    expected, path = entry.pitch(0, 125), Path(entry.pitch_path)
    path.write_bytes(path.read_bytes()[:keep])
    assert torch.equal(entries()[0].pitch(0, 125), expected)


def test_a_deleted_decoded_copy_is_made_again():
    write_tone("songs/a.mp3", 200)
    copy = Path(entries()[0].audio_path)
    assert Path(os.environ["LIGHTNING_VOCAL_CACHE"]) in copy.parents
    copy.unlink()
    assert torch.equal(load_audio(entries()[0].audio_path)[0], load_audio("songs/a.mp3")[0])


def test_a_long_recording_tracked_in_chunks_has_no_seams(data, monkeypatch):
    monkeypatch.setattr(_pitch_cache, "_CHUNK_FRAMES", 200)
    path = data / "singing" / "singing-female.wav"
    (entry,) = entries(path, spec=MelSpec())
    torch.testing.assert_close(entry.pitch(0, 500), frame_pitch(load_audio(path)[0], MelSpec())[:500])


def test_where_the_cache_is(monkeypatch, tmp_path):
    def home(folder=None):
        return PitchCache(folder, SPEC, F0_RANGE).folder.parent

    assert (home("given"), home()) == (tmp_path / "given", tmp_path / ".cache")
    monkeypatch.delenv("LIGHTNING_VOCAL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert home() == Path("/xdg/lightning_vocal")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert home() == Path.home() / ".cache" / "lightning_vocal"


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_recordings():
    write_tones("songs", 2)
    Path("file").touch()
    with pytest.raises(OSError, match=r"pitch cache .* cannot be written"):
        entries(folder="file")
