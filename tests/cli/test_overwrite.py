"""`--overwrite` replaces what the record says that a command wrote, and nothing else."""

import os
import shutil
import time
from pathlib import Path

import pytest
import soundfile

from lightning_vocal.files import atomic_path
from lightning_vocal.outputs import Outputs
from lightning_vocal.vocoder import HarmonicNoise, export_vocoder
from tests.cli.runs import contents, run
from tests.vocoder.recordings import write_tones

COMMANDS = {
    "vocode v.safetensors songs --out out": "*.wav",
    "evaluate songs songs --worst 0 --metrics duration --out out": "scores.csv",
    "compare a=songs b=songs --reference songs --metrics duration --out out": "table.md",
    "export v.safetensors out/copy.safetensors": "copy.safetensors",
}


@pytest.fixture(autouse=True)
def project():
    write_tones("songs", 1, 0.3)
    export_vocoder(HarmonicNoise(channels=4), "v.safetensors")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("change", ["edited", "not recorded"])
def test_a_file_that_the_record_does_not_describe_stays(command, change):
    run(command)
    run(f"{command} --overwrite")
    (path,) = Path("out").glob(COMMANDS[command])
    if change == "edited":
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    else:
        Path("out/.lightning-vocal.jsonl").unlink()
    before = contents("out")
    with pytest.raises(SystemExit, match="older release's, move it"):
        run(f"{command} --overwrite")
    assert contents("out") == before


@pytest.mark.parametrize("command", COMMANDS)
def test_an_interruption_just_after_a_rename_does_not_block_the_next_run(command, monkeypatch):
    def replace_and_stop(source, target, replace=os.replace):
        replace(source, target)
        if not Path(target).name.startswith("."):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(os, "replace", replace_and_stop)
        run(command)
    run(f"{command} --overwrite")
    assert list(Path("out").glob(COMMANDS[command]))


def test_a_users_float_wav_of_the_same_length_stays():
    (song,) = Path("songs").iterdir()
    run("vocode v.safetensors songs --out ours")
    Path("out").mkdir()
    audio, rate = soundfile.read(f"ours/{song.stem}.wav")
    soundfile.write(f"out/{song.stem}.wav", audio / 2, rate, "FLOAT")
    with pytest.raises(SystemExit, match="even --overwrite"):
        run("vocode v.safetensors songs --out out --overwrite")


def test_temporary_files_go_with_their_target_or_when_they_are_a_day_old():
    def left_by_a_kill(path):
        with atomic_path(path) as temporary:
            temporary.touch()
        path.rename(temporary)
        return temporary

    own, busy, old = (left_by_a_kill(Path(f"out/{name}.wav")) for name in "abc")
    nested, users = left_by_a_kill(own.with_stem(own.stem[:17] + "0" * 16)), Path("out/.download.part")
    users.touch()
    for path in (old, users):
        os.utime(path, (time.time() - 90_000,) * 2)
    Outputs("out", "vocode").check([Path("out/a.wav")])
    assert set(Path("out").iterdir()) == {busy, users} and not nested.exists()


def test_a_copied_folder_is_still_ours_and_another_commands_files_are_not():
    run("evaluate songs songs --worst 0 --metrics duration --out out")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    run("evaluate songs songs --worst 0 --metrics duration --out copy --overwrite")
    with pytest.raises(SystemExit, match="even --overwrite"):
        run("compare a=songs --reference songs --metrics duration --out copy --overwrite")
