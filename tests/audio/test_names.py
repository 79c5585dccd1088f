import csv
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal import files
from lightning_vocal.audio import find_recordings
from lightning_vocal.csv_writing import write_csv
from lightning_vocal.files import safe_path


@pytest.mark.parametrize("name", ["take 1", "alto/夜の歌", "v1.2", "100%", "it's (live)", "concert", "Who?"])
def test_an_ordinary_name_is_kept(name):
    assert safe_path("out", name, ".wav") == Path(f"out/{name}.wav")


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(
    st.lists(st.sampled_from([*"/.%\\: ~a2F\0\n歌", "..", "nul", "%2F"]), min_size=1, max_size=12).map(
        "".join
    )
)
def test_any_name_stays_inside_and_can_be_told_from_its_path(name):
    path = safe_path("/out", name, ".wav")
    assert path.resolve() == path
    assert unquote(path.relative_to("/out").as_posix()) == f"{name}.wav"


def test_awkward_names_can_be_written_side_by_side():
    names = ["", "%~", "歌" * 200 + "a", "歌" * 200 + "b", "\udcff", "a", "a/b"]
    for name in names:
        path = safe_path("out", name, ".wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    assert len(list(Path("out").rglob("*.wav"))) == len(names)


def test_a_table_keeps_names_as_text_and_numbers_as_numbers():
    write_csv(
        "t.csv",
        [
            {"name": "=1+1", "x": -1.5},
            {"name": '歌,"\n', "y": 2},
            {"name": "'=1+1"},
            {"name": "@a"},
        ],
    )
    with Path("t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["name", "x", "y"], ["'=1+1", "-1.5", ""], ['歌,"\n', "", "2"],
            ["''=1+1", "", ""], ["'@a", "", ""],
        ]  # fmt: skip


@pytest.mark.parametrize("takes_punctuation", [True, False])
def test_a_written_file_is_found_again_under_its_name(takes_punctuation, monkeypatch):
    monkeypatch.setattr(files, "_takes_punctuation", lambda folder: takes_punctuation)
    names = ["Who are you?", 'a: "b"/c*', "My%20Song", ".hidden", "aux", "a\\b", "歌" * 83]
    for name in names:
        (path := safe_path("out", name, ".wav")).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert Path("out/Who are you?.wav").exists() == takes_punctuation
    assert [recording.name for recording in find_recordings("out")] == sorted(names)
