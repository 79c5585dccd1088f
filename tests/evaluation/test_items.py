from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal import UsageError
from lightning_vocal.evaluation.items import Item, read_items

NAMES = ["alto/Take 1", "007", "歌"]
EXPECTED = {
    "alto/Take 1": Item("la, la", "en", group="a"),
    "007": Item(notes=[[0, 1, 60]], group="a"),
    "歌": Item("你好", "zh", group="b"),
}
CLEAN = 'name,lyrics,language,notes,group\nalto/Take 1,"la, la",en,,a\n007,,,scores/n.csv,a\n歌,你好,zh,,b\n'


def read(content):
    Path("scores").mkdir(exist_ok=True)
    Path("scores/n.csv").write_text("0,1,60\n")
    Path("items.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_items(Path("items.csv"), NAMES)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n,,,,\n\n"),
        "sep=;\nName;LYRICS; Language;Notes;Group;\n"
        "ALTO\\take 1.WAV;la, la;en;;A\n7;;;scores\\n.csv;a\n歌;你好;zh;;b",
        CLEAN.replace("歌,你好,zh,,b", "Group,Name,language,lyrics\nb,歌,zh,你好"),
        "," + CLEAN.rstrip().replace("\n", "\n1,"),
        CLEAN.replace(",", ", ").replace("la,  la", "la, la"),
        CLEAN.replace(",", "\t").replace("la\t", "la,"),
    ],
)
def test_a_table_as_spreadsheets_save_it_is_the_same_table(content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("gbk"), "not UTF-8"),
        (CLEAN.replace("name", "file"), "needs a header with `name`"),
        (CLEAN.replace('"', ""), "line 2 has 6 cells"),
        (CLEAN + "歌,other\n", "line 5 gives 歌 a second time"),
        (CLEAN + ",orphan\n", "line 5 has no name"),
        (CLEAN.replace("n.csv", "gone.mid"), r"line 3: the notes file scores/gone\.mid does not exist"),
        ("name,lyrics,group\n歌,hello, world\n", "line 2: a comma ends the lyrics after 'hello'"),
        ("name,,group\n歌,words,a\n", "line 2 has 'words' in a column with no heading"),
        ("name\n", "no rows"),
        ("name,group\nother,a\n", r"No name in items\.csv"),
    ],
)
def test_a_fault_is_named(content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_misspelt_column_is_named():
    with pytest.warns(UserWarning, match="the columns lyric are not used"):
        read("name,lyric\n歌,la\n")


PIECES = [*'\n\r\t ,;|"(#~歌', "name", "lyrics", "notes", "prompt", "name,notes\n歌,", "x" * 300, "a.mxl"]


@pytest.mark.filterwarnings("ignore:.*are not used")
def test_any_bytes_give_items_or_our_own_error():
    @settings(derandomize=True, max_examples=300, database=None, deadline=None)
    @given(st.binary(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
    def check(content):
        try:
            assert not read(content).keys().isdisjoint(NAMES)
        except UsageError as error:
            assert "items.csv" in str(error)

    check()
