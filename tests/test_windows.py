"""What Windows does differently, as far as another system can act it out."""

import io
import ntpath
import os
import pickle
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest
import torch
import yaml

from lightning_vocal import files
from lightning_vocal.audio import decoders, load_audio, save_audio, sources
from lightning_vocal.cli.messages import plain_messages
from lightning_vocal.outputs import Outputs
from tests.training.test_data import singing
from tests.vocoder.recordings import write_tones


def test_redirected_output_spells_out_what_its_code_page_lacks(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with plain_messages("evaluate"):
        print("é ↓", end="", flush=True)
    assert out.buffer.getvalue() == b"\xe9 \\u2193"


def test_a_config_is_utf8_whatever_the_locale():
    text = "# 歌\ndata: {init_args: {paths: [歌/é], val_share: 1e-1}}\n"
    Path("c.yaml").write_text(text, "utf-8-sig")
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "utf-8"}
    command = [
        sys.executable,
        "-m",
        "lightning_vocal",
        "fit",
        "--recipe=light",
        "-c",
        "c.yaml",
        "--print_config",
    ]
    data = yaml.safe_load(subprocess.check_output(command, env=os.environ | ascii_locale))["data"][
        "init_args"
    ]
    assert (data["paths"], data["val_share"]) == (["歌/é"], 0.1)


def test_a_file_on_another_drive_is_recorded(monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("D:/checkpoints", "C:/run"))
    Path("run").mkdir()
    Outputs("run", "fit").write(path := Path("elsewhere/last.ckpt").absolute(), b"weights")
    assert Outputs("run", "fit").earlier() == [path]


def test_recordings_on_two_drives_get_names(monkeypatch):
    monkeypatch.setattr(os.path, "commonpath", ntpath.commonpath)
    recordings = [sources.Recording("x", PureWindowsPath(path)) for path in ("C:/a/x.wav", "D:/b/x.wav")]
    assert [each.name for each in sources._tell_apart(recordings)] == ["a/x", "b/x"]


def test_a_folder_that_refuses_is_tried_once(monkeypatch):
    tries = []

    def refuse(path, *_, **__):
        tries.append(path)
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(OSError, match=r"cannot be written to \(Access is denied\)"):
        files.require_writable("out")
    assert len(tries) == 1
    assert files.safe_path("out", "who?/nul .x", ".wav") == Path("out/who%3F/%6Eul .x.wav")


def test_a_file_that_is_open_elsewhere_is_waited_for_and_then_named(monkeypatch):
    refusals, replace = [3], Path.replace

    def busy(source, target):
        refusals[0] -= 1
        if refusals[0] >= 0:
            raise PermissionError(13, "Access is denied", str(source))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", busy)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    files.write_text("scores.csv", "first")
    refusals[0] = 1000
    with pytest.raises(PermissionError, match=r"open in another program: 'scores\.csv'"):
        files.write_text("scores.csv", "second")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("scores.csv", "first")]


def test_audio_needs_no_descriptor_shared_with_libsndfile(monkeypatch):
    monkeypatch.setattr(decoders, "_IS_WINDOWS", True)
    save_audio("歌.wav", audio := torch.rand(100), 16000)
    assert torch.equal(load_audio("歌.wav")[0], audio)
    with Path("歌.wav").open("rb") as raw:
        assert decoders.for_libsndfile(raw) == "歌.wav"


def test_loading_processes_need_no_fork():
    write_tones("songs", 3)
    data = singing()
    for dataset in data.train_dataloader()._loader.dataset, data.val_dataloader().dataset:
        assert torch.equal(pickle.loads(pickle.dumps(dataset))[0]["mel"], dataset[0]["mel"])
