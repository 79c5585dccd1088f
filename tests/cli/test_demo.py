import json
import shlex
from pathlib import Path

import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_vocal.audio import MelSpec, load_audio
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.cli import main


def record(folder, count=3, seconds=0.5):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        soundfile.write(f"{folder}/take {seed}.wav", sing_phrase(seed, 22050, seconds)[0], 22050)


def test_a_short_demo_learns_real_singing_and_writes_what_it_says(data, capsys):
    main(["demo", str(data / "singing"), "--out", "my [run]", "--steps", "29"])
    out, printed = Path("my [run]"), capsys.readouterr().out
    summary = json.loads((out / "summary.json").read_text())
    first, last = summary["first"], summary["last"]
    assert last["val/mel_l1"] <= 0.25 and last["val/blurred_mel_l1"] < 0.95 * first["val/blurred_mel_l1"]
    assert last["val/pitch_accuracy"] >= 0.9
    assert "val/loss/generator/adversarial" in last.keys() - first.keys()
    assert f"{first['val/mel_l1']:.2f}" in printed and f"{last['val/pitch_accuracy']:.1%}" in printed
    assert "synthetic" not in printed

    names = sorted(path.name for path in (out / "generated").iterdir())
    assert names == sorted(path.name for path in (out / "reference").iterdir())
    assert len(names) == last["val/audio/clips"]
    mels = [
        [MelSpec()(load_audio(out / kind / name)[0]) for kind in ("generated", "reference")] for name in names
    ]
    distance = torch.stack([(generated - reference).abs().mean() for generated, reference in mels]).mean()
    assert distance == pytest.approx(last["val/mel_l1"], abs=0.03)  # the noise is drawn afresh

    tags = EventAccumulator(str(out / "logs")).Reload().Tags()
    assert tags["audio"] and tags["images"] and "train/generator/adversarial" in tags["scalars"]

    record("songs", count=1)
    command = shlex.split(printed[printed.index("lightning-vocal vocode") :])
    main(["songs" if word == "SONG.wav" else word for word in command[1:]])
    assert Path("sung/take 0.wav").exists()


def test_with_no_folder_it_says_that_the_data_is_synthetic_and_nothing_else_speaks(capfd, caplog, recwarn):
    main(["demo", "--out", "run", "--steps", "1"])
    out, err = capfd.readouterr()
    assert "the data is synthetic" in out and "synthetic clips" in out
    assert all("Tracking pitch" in line for line in err.splitlines())
    assert not caplog.records and not [str(warning.message) for warning in recwarn]


def test_only_an_earlier_demo_is_replaced_and_only_when_asked():
    record("songs")
    command = ["demo", "songs", "--out", "run", "--steps", "1"]
    main(command)
    Path("run/notes.txt").touch()
    Path("run/generated/mine.wav").touch()
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    with pytest.raises(SystemExit, match="is an input"):
        main(["demo", "run/reference", "--out", "run", "--overwrite"])
    Path("songs/words.wav").write_text("words")
    with pytest.raises(SystemExit, match=r"words\.wav"):
        main([*command, "--overwrite"])
    assert Path("run/vocoder.ckpt").exists()

    Path("songs/words.wav").unlink()
    earlier = list(Path("run/logs").glob("events*"))
    main([*command, "--overwrite"])
    assert Path("run/notes.txt").exists() and Path("run/generated/mine.wav").exists()
    assert earlier and not any(map(Path.exists, earlier))

    record("mine/reference")
    with pytest.raises(SystemExit, match="not from an earlier demo"):
        main(["demo", "songs", "--out", "mine", "--overwrite"])


@pytest.mark.parametrize(("folder", "message"), [("missing", "does not exist"), ("empty", "no recordings")])
def test_a_folder_without_recordings_is_named_and_nothing_is_written(folder, message):
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=f"{folder}.*{message}"):
        main(["demo", folder, "--out", "run"])
    assert not Path("run").exists()
