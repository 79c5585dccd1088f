import dataclasses
import os
from pathlib import Path

import pytest
import torch

from lightning_vocal.audio import MelSpec, PitchTracker, blocks, load_audio, stream_pitch
from lightning_vocal.audio.f0 import F0_RANGE, frame_pitch
from lightning_vocal.audio.sources import find_recordings
from lightning_vocal.training import pitch_cache
from lightning_vocal.training.pitch_cache import PitchCache
from tests.vocoder.recordings import SPEC, write_tone, write_tones


def entries(paths="songs", folder=None, spec=SPEC, f0_range=F0_RANGE, **options):
    cache = PitchCache(folder, spec, PitchTracker(options.pop("tracker", None), f0_range), **options)
    return list(cache.entries(find_recordings(paths), progress=False).values())


@pytest.fixture
def tracked(monkeypatch):
    """Tells how many times pitch was tracked since it was last asked."""
    calls = []
    monkeypatch.setattr(pitch_cache, "stream_pitch", lambda *args: calls.append(1) or stream_pitch(*args))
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
    copy = entries()[0].audio.path
    assert Path(os.environ["LIGHTNING_VOCAL_CACHE"]) in copy.parents
    copy.unlink()
    assert torch.equal(load_audio(entries()[0].audio)[0], load_audio("songs/a.mp3")[0])


def test_a_long_recording_tracked_in_chunks_has_no_seams(data, monkeypatch):
    monkeypatch.setattr(blocks, "_PITCH_BLOCK_SECONDS", 2)
    path = data / "singing" / "singing-female.wav"
    (entry,) = entries(path, spec=MelSpec())
    torch.testing.assert_close(entry.pitch(0, 500), frame_pitch(load_audio(path)[0], MelSpec())[:500])


def test_where_the_cache_is(monkeypatch, tmp_path):
    def home(folder=None):
        return PitchCache(folder, SPEC, PitchTracker()).folder.parent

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


def test_another_tracker_never_gets_this_ones_pitch(tracked, monkeypatch):
    write_tones("songs", 1)
    entries()
    (entry,) = entries(tracker=lambda audio, rate: torch.full((len(audio) // 128,), 123.0))
    assert entry.pitch(3, 5).tolist() == [123, 123]
    monkeypatch.setattr("lightning_vocal.audio.f0.TRACKER_VERSION", -1)
    entries()
    assert tracked() == 3


def test_the_entries_used_longest_ago_go_first_and_come_back_if_they_are_needed():
    for name in "abc":
        write_tone(f"{name}.mp3", 200)
    (a,), (b,) = entries("a.mp3"), entries("b.mp3")
    expected, mine = b.pitch(0, 100), a.pitch_path.with_name("notes.txt")
    mine.write_bytes(bytes(500_000))
    for path in (a.pitch_path, a.audio.path, b.pitch_path, b.audio.path):
        os.utime(path, (1, 1))
    entries("a.mp3")
    (c,) = entries("c.mp3", max_gb=150e3 / 1e9)  # an entry has 64 kB
    assert [path.exists() for path in (a.audio.path, b.audio.path, c.audio.path, mine)] == [
        True,
        False,
        True,
        True,
    ]
    assert torch.equal(b.refreshed().pitch(0, 100), expected) and b.audio.path.exists()
    with pytest.warns(UserWarning, match="more than max_cache_gb"):
        assert entries("a.mp3", f0_range=(60, 900), max_gb=0)[0].audio.path.exists()
