import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal.audio import Recording, find_recordings
from lightning_vocal.errors import UsageError
from tests.audio.lists import FILES, FORMS, NAMES, write_list


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def names(*args, **kwargs):
    return [recording.name for recording in find_recordings(*args, **kwargs)]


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
    with pytest.warns(UserWarning, match=r"songs that are left out as not recordings: 1 \(1 \.lab\)"):
        assert find_recordings("songs") == list(map(Recording, NAMES, songs))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_list_gives_the_same_recordings(form, songs):
    expected = [f"id{index}" for index in range(4)] if form.lower().endswith((".scp", "ids.csv")) else NAMES
    assert find_recordings(write_list(form)) == list(map(Recording, expected, songs))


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
        ("list.txt", b"a.xyz\nb.wav\n", "line 1: expected a recording's path"),
        ("list.txt", b"a\nb.wav\n", "line 1: expected a recording's path"),
        ("list.txt", b"one\ntwo\nb.wav\n", "line 1: expected a recording's path"),
        ("list.txt", b"path\nsongs/one\nb.wav\n", "line 2: expected a recording's path"),
        ("list.csv", b"path,text,id\na.wav,la, la,x\n", "line 2 has more cells than the header"),
        ("list.txt", b"first a.wav\n", "ends in .scp"),
        ("list.txt", b"https://songs.invalid/a.wav\n", "is a URL"),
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


def test_a_lone_heading_is_reported_and_a_tables_missing_file_is_its_path():
    touch("a.wav")
    Path("list.txt").write_text("My takes\na.wav\n")
    with pytest.warns(UserWarning, match="'My takes' names no recording"):
        assert names("list.txt") == ["a"]
    Path("table.csv").write_text("id,path\nx,a.wav\ny,gone.wav\n")
    with pytest.raises(FileNotFoundError, match=r"exist:\n[^,]*/gone\.wav$"):
        find_recordings("table.csv")


def test_segments_beside_a_wav_scp_cut_its_recordings():
    touch("a.wav", "b.wav")
    Path("wav.scp").write_text("A a.wav\nB b.wav\n")
    Path("other.scp").write_text("A a.wav\n")
    Path("segments").write_bytes(b"\xef\xbb\xbfA_2\tA 1.5 -1\r\n\r\nA_1 A  0 1.5\r\n")
    path = Path("a.wav").absolute()
    expected = [Recording("A_1", path, (0, 1.5)), Recording("A_2", path, (1.5, float("inf")))]
    assert find_recordings("wav.scp") == find_recordings("segments") == expected
    assert find_recordings("other.scp") == [Recording("A", path)]
    for line, fault in [
        ("x A 0,5 1", "expected `id recording"), ("x A 2 1", "cannot run from 2 to 1"),
        ("x A nan 1", "cannot run"),
        ("x C 0 1", "no recording C"), ("x A 0 1\nx A 1 2", "already stands for"),
    ]:  # fmt: skip
        Path("segments").write_text(line)
        with pytest.raises(ValueError, match=f"segments, line .*{fault}"):
            find_recordings("wav.scp")


PIECES = [*"\n\r\t ,;|\"'#/\\~.\x1c\x85歌", "a.wav", "A", "..", "id", "path", "0", "1.5", "-1", "1e999"]
PIECES += ["x" * 300, ".mp3", "A a.wav\n", "x A 0 1\n"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=14).map("".join).map(str.encode)


@pytest.mark.filterwarnings("ignore:.*taken as a heading")
@pytest.mark.parametrize("name", ["list.txt", "other.scp", "segments"])
def test_any_bytes_give_recordings_or_our_own_error(name):
    touch("a.wav")
    Path("wav.scp").write_text("A a.wav\n")

    @settings(derandomize=True, max_examples=400, database=None, deadline=None)
    @given(st.one_of(TEXTS, st.binary(max_size=40), st.tuples(TEXTS, st.binary(max_size=4)).map(b"".join)))
    def check(content):
        Path(name).write_bytes(content)
        try:
            recordings = find_recordings(name)
        except (UsageError, FileNotFoundError) as error:
            assert name in str(error) or "would both be named" in str(error)
            assert getattr(error, "errno", None) is None
        else:
            assert all(recording.path.exists() for recording in recordings)
            assert len({recording.name for recording in recordings}) == len(recordings) > 0

    check()
