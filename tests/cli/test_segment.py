from pathlib import Path

import numpy as np
import pytest
import soundfile

from lightning_vocal.cli import main


@pytest.fixture
def segment(segmentation_onnx):
    return lambda *args: main(
        ["segment", *map(str, args), "--out", "out", "--weights", str(segmentation_onnx)]
    )


def read_rttm(path, label=""):
    rows = [line.split() for line in Path(path).read_text().splitlines()]
    assert all(len(row) == 10 for row in rows)
    return [(float(row[3]), float(row[3]) + float(row[4])) for row in rows if row[7].startswith(label)]


def coverage(spans, seconds):
    time = np.arange(0, seconds, 0.01)
    return sum(((start <= time) & (time < end)).astype(int) for start, end in spans)


def test_speech_agrees_with_its_annotation(segment, data):
    segment(data / "speech" / "sample.wav")
    truth = coverage(read_rttm(data / "speech" / "sample.rttm"), 30)
    voice, overlap = (coverage(read_rttm("out/sample.rttm", label), 30) > 0 for label in ("voice", "overlap"))
    print(f"agreement {np.mean(voice == (truth > 0)):.4f}")
    assert np.mean(voice == (truth > 0)) >= 0.97
    assert (overlap & (truth > 1)).sum() / (overlap | (truth > 1)).sum() > 0.5


def test_it_finds_and_cuts_the_sung_phrases(segment, data):
    recording = data / "singing" / "vocadito_1.wav"
    segment(recording, "--clips", "--min-pause", 0.2)  # a phrase keeps the consonants around its notes
    notes = np.loadtxt(data / "annotations" / "vocadito_1_notesA1.csv", delimiter=",")
    starts, ends = notes[:, 0], notes[:, 0] + notes[:, 2]
    breath = starts[1:] - ends[:-1] > 0.55
    expected = np.stack([starts[np.r_[True, breath]], ends[np.r_[breath, True]]], 1)
    phrases = read_rttm("out/vocadito_1.rttm", "voice")
    print(np.abs(phrases - expected).max() if len(phrases) == len(expected) else (phrases, expected))
    np.testing.assert_allclose(phrases, expected, atol=0.2)

    whole, rate = soundfile.read(recording, dtype="float32")
    for (start, end), path in zip(phrases, sorted(Path("out/clips/vocadito_1").iterdir()), strict=True):
        clip, clip_rate = soundfile.read(path, dtype="float32")
        assert clip_rate == rate and len(clip) / rate == pytest.approx(end - start, abs=0.002)
        near = range(round((start - 0.001) * rate), round((start + 0.001) * rate))
        assert any(np.array_equal(clip, whole[first : first + len(clip)]) for first in near)


def test_a_short_solo_is_heard(segment, data):
    """Padded to 10 s with zeros, the model hears a voice in a tenth of it."""
    segment(data / "singing" / "singing-female.wav")
    assert np.mean(coverage(read_rttm("out/singing-female.rttm", "voice"), 6.1)) > 0.8


def test_odd_files_and_earlier_output(segment, data, capsys):
    Path("in").mkdir()
    audio, rate = soundfile.read(data / "singing" / "vignesh.wav")
    soundfile.write("in/my take [red].FLAC", np.stack([audio, audio], 1), rate)
    soundfile.write("in/blip.wav", audio[:100], rate)
    Path("in/broken.wav").write_text("not audio")
    with pytest.raises(SystemExit, match=r"(?s)1 of 3 failed.*broken.wav"):
        segment("in", "--clips", "--max-seconds", 1.2)
    assert "No phrase" in capsys.readouterr().err and read_rttm("out/blip.rttm") == []
    clips = Path("out/clips/my take [red]")
    assert len(list(clips.iterdir())) == len(read_rttm("out/my take [red].rttm", "voice")) >= 3

    Path("in/broken.wav").unlink()
    with pytest.raises(SystemExit, match="pass --overwrite"):
        segment("in")
    with pytest.raises(SystemExit, match="is an input"):
        segment("out", "--overwrite")
    (clips / "mine.wav").touch()
    segment("in", "--clips", "--overwrite")
    assert len(list(clips.iterdir())) == 2 and (clips / "mine.wav").exists()
    segment("in", "--overwrite")
    assert len(list(clips.iterdir())) == 2  # without --clips, the earlier ones stay
