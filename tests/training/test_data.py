import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from lightning_vocal.audio import MelSpec, load_audio
from lightning_vocal.vocoder import SingingData
from tests.audio.lists import FILES, FORMS, write_list
from tests.manual import snippets
from tests.vocoder.recordings import SPEC, write_tone, write_tones


def singing(paths="songs", **options):
    return SingingData(paths, **{"mel_spec": SPEC, "batch_size": 1, "crop_frames": 16} | options)


def joined(loader, key):
    return torch.cat([batch[key] for batch in loader])


def tones(loader):
    """How often each of `write_tones`' recordings comes."""
    return Counter(round((f0[f0 > 0].median().item() - 200) / 20) for batch in loader for f0 in batch["f0"])


def test_every_form_of_list_gives_the_dataset_of_the_folder():
    for index, file in enumerate(FILES):
        write_tone(f"songs/{file}", 200 + 50 * index, 0.4)

    def dataset(paths):
        data = singing(paths, batch_size=4)
        loaders = data.train_dataloader(), data.val_dataloader()
        return [joined(loader, key) for loader in loaders for key in ("audio", "mel", "f0")]

    expected = dataset("songs")
    for form in FORMS:
        torch.testing.assert_close(dataset(write_list(form)), expected, atol=0, rtol=0, msg=form)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3"])
def test_a_crop_is_a_slice_of_the_recording_with_the_mel_of_that_slice(name):
    soundfile.write(name, np.random.default_rng(0).uniform(-0.3, 0.3, (22050, 2)), 22050)
    whole = torch.nn.functional.pad(load_audio(name, 16000)[0], (256, 256))
    for batch in singing(name, val_share=0).train_dataloader():
        start = (whole.unfold(0, 32, 1) - batch["audio"][0, :32]).abs().sum(1).argmin()
        torch.testing.assert_close(batch["audio"][0], whole[start : start + 2048], atol=1e-5, rtol=0)
        expected = SPEC(whole[start - 256 : start + 2048 + 256])[:, 2:-2]
        torch.testing.assert_close(batch["mel"][0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shift_prob", [0, 1])
def test_f0_is_the_pitch_of_the_crop_frame_by_frame(shift_prob):
    from scipy.signal import hilbert

    write_tone("a.wav", 200, seconds=1.5, rate=44100, channels=2, octaves=1)  # 9.6 cents a frame
    data = singing("a.wav", val_share=0, pitch_shift_prob=shift_prob, pitch_shift_semitones=(-7, 7))
    for batch in data.train_dataloader():
        phase = np.unwrap(np.angle(hilbert(batch["audio"][0].double().numpy() * np.hanning(2048))))
        frames = np.arange(4, 13)
        heard = (phase[frames * 128 + 32] - phase[frames * 128 - 32]) / 64 * 16000 / (2 * np.pi)
        assert abs(1200 * np.log2(batch["f0"][0, frames].numpy() / heard)).max() < 4


def test_augmentation_keeps_to_its_chances_and_ranges():
    write_tone("a.wav", 200)
    options = {
        "gain_prob": 0.5,
        "gain_db": (-6, 12),
        "pitch_shift_prob": 0.25,
        "pitch_shift_semitones": (2, 5),
    }
    (batch,) = singing("a.wav", val_share=0, batch_size=300, **options).train_dataloader()
    peak, semitones = batch["audio"].abs().amax(1), 12 * (batch["f0"].median(1).values / 200).log2()
    shifted = semitones[semitones.abs() > 0.1]
    assert 0.25 <= peak.min() < 0.3 and 0.99 < peak.max() <= 1
    assert ((peak - 0.5).abs() > 0.002).float().mean() == pytest.approx(0.5, abs=0.1)
    assert 1.9 < shifted.min() < 2.3 and 4.7 < shifted.max() < 5.1
    assert len(shifted) / 300 == pytest.approx(0.25, abs=0.08)
    torch.testing.assert_close(batch["mel"][..., 2:-2], SPEC(batch["audio"])[..., 2:-2], atol=0.02, rtol=0)


def test_an_epoch_visits_recordings_in_proportion_to_their_length():
    for index, crops in enumerate([1, 4, 10]):
        write_tone(f"songs/{index}.wav", 200 + 20 * index, crops * 2048 / 16000)
    loader = singing(val_share=0).train_dataloader()
    assert tones(loader) == tones(loader) == {0: 1, 1: 4, 2: 10}


@pytest.mark.parametrize("samples", [1, 100, 1000])
def test_a_recording_shorter_than_a_crop_is_padded(samples):
    write_tone("a.wav", 400, samples / 16000)
    (batch,) = singing("a.wav", val_share=0).train_dataloader()
    assert [batch[key].shape for key in ("audio", "mel", "f0")] == [(1, 2048), (1, 20, 16), (1, 16)]
    assert not batch["audio"][0, samples:].any() and not batch["f0"][0, 8:].any()


def test_the_split_is_fixed_and_shares_no_audio_even_with_copies():
    write_tones("songs", 10)
    held = tones(singing(val_share=0.3).val_dataloader())
    for index in range(10):
        soundfile.write(f"songs/copy of {index}.flac", *soundfile.read(f"songs/{index}.wav", dtype="int16"))
    shutil.move("songs", "moved")
    data = singing("moved", val_share=0.3, seed=5)
    assert len(held) == 3 and tones(data.val_dataloader()) == tones(data.test_dataloader()) == held
    assert set(tones(data.train_dataloader())) == set(range(10)) - set(held)
    assert len(singing("moved", val_share=0.3, max_val_recordings=2).val_dataloader()) == 2


def test_recordings_given_for_validation_and_test_are_never_trained_on():
    write_tones("songs", 4)
    shutil.copy("songs/1.wav", "renamed.wav")
    data = singing(val_paths="songs/0.wav", test_paths=[Path("renamed.wav")])
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [set(tones(loader)) for loader in loaders] == [{2, 3}, {0}, {1}]
    with pytest.raises(ValueError, match="Nothing is left to train on"):
        singing(val_paths="songs").train_dataloader()


def test_a_single_recording_gives_its_end_to_validation():
    soundfile.write("a.wav", np.arange(32000) / 32000, 16000, "FLOAT")  # each sample says where it is
    data = singing("a.wav", batch_size=200)
    (clip,) = data.val_dataloader()
    assert clip["name"] == ["a@225"] and clip["audio"].min() == 0.9
    assert 0.89 < joined(data.train_dataloader(), "audio").max() < 0.9


def test_held_out_recordings_come_whole_in_bounded_and_padded_clips():
    write_tones("songs", 1)
    write_tone("val/long.wav", 300, 2.56, rate=48000)
    write_tone("val/short.wav", 400, 0.08)
    data = singing(val_paths="val", max_clip_seconds=1, val_batch_size=4, gain_prob=1, pitch_shift_prob=1)
    (batch,) = data.val_dataloader()
    clips = {name: index for index, name in enumerate(batch["name"])}
    assert dict(zip(clips, batch["frames"].tolist(), strict=True)) == {
        "long@0": 106, "long@106": 107, "long@213": 107, "short": 10,
    }  # fmt: skip
    pieces = [batch["audio"][i, : 128 * batch["frames"][i]] for name, i in clips.items() if name != "short"]
    torch.testing.assert_close(torch.cat(pieces), load_audio("val/long.wav", 16000)[0])
    short = clips["short"]
    torch.testing.assert_close(batch["mel"][short, :, :10], SPEC(load_audio("val/short.wav")[0]))
    assert not batch["audio"][short, 1280:].any() and not batch["f0"][short, 10:].any()


def test_the_mel_is_the_modules_unless_the_data_was_set_up_without_one():
    write_tones("songs", 2)
    early, late = SingingData("songs"), SingingData("songs")
    early.setup("fit")
    early.trainer = late.trainer = SimpleNamespace(lightning_module=SimpleNamespace(mel_spec=SPEC))
    assert (early.mel_spec, late.mel_spec) == (MelSpec(), SPEC)


def test_the_example_in_the_manual():
    write_tones("songs", 2)
    exec(snippets("docs/data.md")[0], namespace := {})
    assert namespace["batch"]["f0"].any()


def test_all_bad_files_are_named_at_once_and_can_be_skipped():
    write_tones("songs", 3)
    expected = joined(singing().train_dataloader(), "audio")
    Path("songs/text.wav").write_text("not audio")
    Path("songs/phone.m4a").write_bytes(bytes(100))
    soundfile.write("songs/empty.wav", np.zeros(0), 16000)
    soundfile.write("songs/nan.wav", [0.0] * 9000 + [np.nan], 16000, "FLOAT")
    soundfile.write("songs/loud.wav", [0.0, -32768.0], 16000, "FLOAT")
    Path("list.txt").write_text("gone.wav")
    report = r"(?s)6 of the recordings.*empty\.wav.*gone\.wav.*loud\.wav.*nan\.wav.*phone\.m4a.*text\.wav"
    with pytest.raises(ValueError, match=f"{report}.*skip_bad_files"):
        singing(["songs", "list.txt"]).setup("fit")
    with pytest.warns(UserWarning, match=report):
        loader = singing(["songs", "list.txt"], skip_bad_files=True).train_dataloader()
    assert torch.equal(joined(loader, "audio"), expected)
    with pytest.warns(UserWarning, match="text"), pytest.raises(ValueError, match="no usable recording"):
        singing("songs/text.wav", skip_bad_files=True).setup("fit")


@pytest.mark.parametrize(
    "wrong",
    [{"batch_size": 0}, {"val_share": 10}, {"gain_prob": -1}, {"gain_db": (3, -3)}, {"seed": -1},
     {"pitch_shift_semitones": (0, 99)}, {"max_clip_seconds": float("nan")}, {"f0_range": (65, 65)}],
)  # fmt: skip
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        singing(**wrong)
