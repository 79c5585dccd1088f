"""No audio moves from training to validation, and no crop is paired with another recording's pitch."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.training.test_data import joined, singing, tones
from tests.vocoder.recordings import write_tone, write_tones


def sides(data):
    return set(tones(data.train_dataloader())), set(tones(data.val_dataloader()))


def resumed(earlier, *args, **options):
    """As Lightning does it: the state is loaded after `setup`, from a file that may hold no code."""
    torch.save(earlier.state_dict(), file := io.BytesIO())
    data = singing(*args, **options)
    data.setup("fit")
    data.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return data


def cut_clips(song, folder):
    audio, rate = soundfile.read(song)
    Path(folder).mkdir(parents=True)
    for start in range(0, len(audio) * 1000 // rate, 250):
        clip = audio[start * rate // 1000 : (start + 250) * rate // 1000]
        soundfile.write(f"{folder}/{start:08d}-{start + 250:08d}.wav", clip, rate)


def test_songs_that_are_added_moved_or_edited_stay_on_their_side():
    write_tones("songs", 5, 0.3)
    _, held = sides(first := singing())
    write_tones("songs", 25, 0.3)
    assert sides(singing())[1] != held
    write_tone(f"songs/{min(held)}.wav", 200 + 20 * min(held), 0.25)
    assert sides(second := resumed(first)) == (set(range(25)) - held, held)
    with pytest.warns(UserWarning, match="new val_share .* has no effect"):
        assert sides(resumed(second, val_share=0.4))[1] == held
    _, held = sides(third := singing())
    shutil.move("songs", "moved")
    write_tone("moved/new.wav", 900, 3)
    assert sides(resumed(third, "moved"))[1] == held


def test_lost_held_out_songs_are_replaced_only_by_songs_never_trained_on():
    write_tones("songs", 5, 0.3)
    trained, (held,) = sides(first := singing())
    Path(f"songs/{held}.wav").unlink()
    with pytest.warns(UserWarning, match="are gone"), pytest.raises(ValueError, match="trained on every"):
        resumed(first).val_dataloader()
    write_tone("songs/new.wav", 600)
    with pytest.warns(UserWarning, match="are gone"):
        assert sides(resumed(first))[1] == {20}
    with pytest.warns(UserWarning, match="has trained on: 1"):
        resumed(first, val_paths=f"songs/{min(trained)}.wav").val_dataloader()


def test_a_held_out_song_may_be_tested_on_and_stays_in_validation():
    write_tones("songs", 5, 0.3)
    trained, (held,) = sides(first := singing())
    data = resumed(first, test_paths=f"songs/{held}.wav")
    assert set(tones(data.test_dataloader())) == {held}
    assert sides(data) == (trained, {held})
    with pytest.warns(UserWarning, match="has trained on: 4"):
        assert set(tones(resumed(first, test_paths="songs").test_dataloader())) == set(range(5))
    Path(f"songs/{held}.wav").rename("moved.wav")
    assert set(tones(resumed(first, test_paths="moved.wav").test_dataloader())) == {held}


def test_clips_go_where_their_song_goes():
    write_tones("songs/alto", 6)
    expected = sides(before := singing())
    for index in range(6):
        cut_clips(f"songs/alto/{index}.wav", f"songs/clips/alto/{index}")
    assert sides(singing()) == sides(resumed(before)) == expected
    assert sides(singing("songs/clips", val_paths="songs/alto/2.wav")) == ({0, 1, 3, 4, 5}, {2})
    assert sides(singing("songs/alto", val_paths="songs/clips/alto/2")) == ({0, 1, 3, 4, 5}, {2})


def test_clips_of_a_held_out_ending_are_not_trained_on():
    Path("songs").mkdir()
    soundfile.write("songs/a.wav", np.arange(32000) / 32000, 16000)  # each sample says where it is
    cut_clips("songs/a.wav", "songs/clips/a")
    data = singing(batch_size=200)
    assert joined(data.train_dataloader(), "audio").max() < joined(data.val_dataloader(), "audio").min()


def test_kaldi_segments_are_recordings_and_those_that_overlap_share_a_side():
    soundfile.write("a.wav", np.arange(48000) / 48000, 16000)
    for folder, segments in {"train": "x A 0 1\ny A 1 2.1\n", "dev": "z A 2 3\n"}.items():
        Path(folder).mkdir()
        Path(folder, "wav.scp").write_text("A a.wav\n")
        Path(folder, "segments").write_text(segments)
    data = singing("train/wav.scp", val_paths="dev/wav.scp", batch_size=50)
    (clip,) = data.val_dataloader()
    assert clip["name"] == ["z"] and clip["audio"].min() == pytest.approx(2 / 3, abs=1e-4)
    assert 0.3 < joined(data.train_dataloader(), "audio").max() < 1 / 3


@pytest.mark.parametrize("level", [0, 0.003], ids=["silence", "room tone"])
def test_a_file_without_singing_is_never_the_validation_set(level, recwarn):
    write_tones("songs", 2)
    soundfile.write("songs/room.wav", level * np.random.default_rng(0).normal(size=4000), 16000)
    assert joined(singing().val_dataloader(), "f0").count_nonzero() > 100
    assert any("room.wav" in str(each.message) for each in recwarn) == (level == 0)


def test_a_silent_ending_is_not_the_validation_set():
    write_tone("a.wav", 300, 2)
    soundfile.write("a.wav", np.pad(soundfile.read("a.wav")[0], (0, 16000)), 16000)
    assert joined(singing("a.wav").val_dataloader(), "f0").count_nonzero() > 25


def test_a_recording_may_be_touched_during_training_but_not_trimmed():
    write_tone("a.wav", 300)
    loader = singing("a.wav", val_share=0).train_dataloader()
    os.utime("a.wav", (1, 1))
    assert joined(loader, "audio").abs().amax(1).min() > 0.4
    write_tone("a.wav", 300, 0.2)
    with pytest.raises(ValueError, match=r"a\.wav was changed or removed during the run"):
        list(loader)
