import os
from pathlib import Path

import pytest

from lightning_vocal.audio.sources import find_recordings
from tests.audio.lists import FILES, FORMS, NAMES, write_list


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def names(*args, **kwargs):
    return [name for name, _ in find_recordings(*args, **kwargs)]


@pytest.fixture
def songs():
    touch(*(f"songs/{file}" for file in FILES))
    touch(
        "songs/.DS_Store",
        "songs/alto/._take 1.wav",
        "songs/__MACOSX/a.wav",
        "songs/.git/b.wav",
        "songs/a.lab",
    )
    return [Path("songs", file).absolute() for file in FILES]


def test_a_folder_is_searched_to_any_depth_without_its_litter(songs):
    assert find_recordings("songs") == list(zip(NAMES, songs, strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_list_gives_the_same_recordings(form, songs):
    expected = [f"id{index}" for index in range(4)] if form.lower().endswith(".scp") else NAMES
    assert find_recordings(write_list(form)) == list(zip(expected, songs, strict=True))


def test_equal_names_are_lengthened_and_a_file_given_twice_counts_once():
    touch("a/x.wav", "a/y.wav", "a/y.flac", "b/x.wav", "b/z.wav")
    assert names(["a", "b", "b/z.wav", "a/../b"]) == ["a/x", "b/x", "y.flac", "y.wav", "z"]
    assert names("a", distinct=False) == ["x", "y", "y"]


def test_links_are_followed_but_not_in_circles():
    touch("elsewhere/a.wav", "songs/b.wav")
    Path("songs/linked").symlink_to("../elsewhere")
    Path("songs/again").symlink_to(".")
    assert names("songs") == ["b", "linked/a"]


def test_a_name_that_is_not_utf8_becomes_printable():
    touch(os.fsdecode(b"songs/\x89\xcc.wav"))
    assert names("songs") == [r"\x89\xcc"]


def test_missing_entries_are_all_named_and_do_not_rename_the_rest():
    touch("songs/a.wav")
    Path("list.txt").write_text("gone.wav\nsongs/a.wav\n/no/where.wav\n")
    with pytest.raises(FileNotFoundError, match=r"gone\.wav\n.*where\.wav"):
        find_recordings("list.txt")
    assert names("list.txt", missing_ok=True) == ["a", "gone", "where"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wav.scp", b"a a.wav\nb touch ran |\n", "line 2: b is a command"),
        ("wav.scp", b"a.wav\n", "line 1: expected `id path`"),
        ("wav.scp", b"a a.wav\na b.wav\n", "line 2: the id a already"),
        ("list.txt", b"b sox a.wav -t wav - |\n", "line 1: expected a recording's path"),
        ("list.txt", b"a.wav\nb|lyrics\n", "line 2: expected a recording's path"),
        ("list.txt", b"a.wv\nb.wav\n", "line 1: expected a recording's path"),
        ("list.txt", b"\n\n", "holds no recordings"),
        ("list.txt", "a.wav\n".encode("utf-16"), "save it as UTF-8"),
        ("list.txt", "a.wav\n".encode("utf-16-le"), "save it as UTF-8"),
        ("other/list.txt", b"a.wav\n", "could be"),
    ],
)
def test_a_wrong_list_is_explained(name, content, message):
    touch("a.wav", "b.wav", "other/a.wav")
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        find_recordings(name, missing_ok=True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("paths", "message"),
    [("nowhere", "nowhere does not exist"), ("empty", "empty holds no"), ("", "is empty"), ([], "is empty")],
)
def test_nothing_to_read(paths, message):
    Path("empty").mkdir()
    with pytest.raises((ValueError, OSError), match=message):
        find_recordings(paths)
