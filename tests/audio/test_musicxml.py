"""Scores are written out here as MusicXML, so that music21 has no part in the expected notes."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal import UsageError
from lightning_vocal.audio import load_notes
from lightning_vocal.evaluation.items import read_items
from lightning_vocal.tables import MAX_BYTES

pytest.importorskip("music21")

OPEN = '<barline location="left"><repeat direction="forward"/></barline>'
CLOSE = '<barline location="right"><repeat direction="backward"/></barline>'
REST = "<note><rest/><duration>2</duration></note>"


def note(step, beats=2, *words, before="", tie=""):
    """A note of the fourth octave, with a syllable for each verse. One that ends in a hyphen goes on."""
    lyrics = "".join(
        f'<lyric number="{verse}"><syllabic>{"begin" if word[-1] == "-" else "end"}</syllabic>'
        f"<text>{word.rstrip('-')}</text></lyric>"
        for verse, word in enumerate(words, 1)
    )
    pitch, tied = f"<pitch><step>{step}</step><octave>4</octave></pitch>", tie and f'<tie type="{tie}"/>'
    return f"<note>{before}{pitch}{f'<duration>{beats}</duration>' if beats else ''}{tied}{lyrics}</note>"


TWO_STAVES = "<attributes><staves>2</staves></attributes>" + "<backup><duration>2</duration></backup>".join(
    note("C").replace("</note>", f"<staff>{staff}</staff></note>") for staff in (1, 2)
)


def direction(mark, sound):
    return f"<direction><direction-type>{mark}</direction-type><sound {sound}/></direction>"


def tempo(quarters):
    mark = "<metronome><beat-unit>quarter</beat-unit><per-minute>about so</per-minute></metronome>"
    return direction(mark, f'tempo="{quarters}"')


def ending(number, content):
    left = f'<barline location="left"><ending number="{number}" type="start"/></barline>'
    repeat = '<repeat direction="backward"/>' * (number == 1)
    return (
        f'{left}{content}<barline location="right"><ending number="{number}" type="stop"/>{repeat}</barline>'
    )


def score(*parts):
    """Each part is a list of bars in 2/4, which last a second unless a tempo is given."""
    meter = "<time><beats>2</beats><beat-type>4</beat-type></time>"
    time = f"<attributes><divisions>1</divisions>{meter}</attributes>"
    names = "".join(
        f'<score-part id="P{n}"><part-name>Voice</part-name></score-part>' for n in range(len(parts))
    )
    body = "".join(
        f'<part id="P{n}">'
        + "".join(
            f'<measure number="{at + 1}">{time * (at == 0)}{bar}</measure>' for at, bar in enumerate(bars)
        )
        + "</part>"
        for n, bars in enumerate(parts)
    )
    return f"<score-partwise><part-list>{names}</part-list>{body}</score-partwise>".encode()


def packed(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        container = '<container><rootfiles><rootfile full-path="s/a.xml"/></rootfiles></container>'
        archive.writestr("META-INF/container.xml", container)
        archive.writestr("s/a.xml", content)
    return file.getvalue()


def read(content, name="a.musicxml"):
    Path(name).write_bytes(content)
    return load_notes(name).numpy()


def steps(*parts):
    return "".join("C D EF G A B"[int(pitch) - 60] for pitch in read(score(*parts))[:, 2])


TIED = score(
    [note("C", 1) + note("D", 1, tie="start"), tempo(60) + note("D", 2, tie="stop"), REST, note("E")]
)


@pytest.mark.parametrize("name", ["a.musicxml", "a.XML", "a.mxl"])
def test_a_tie_crosses_a_change_of_tempo(name):
    content = {"a.mxl": packed(TIED), "a.XML": TIED.decode().encode("utf-16")}.get(name, TIED)
    np.testing.assert_allclose(read(content, name), [[0, 0.5, 60], [0.5, 3, 62], [5, 7, 64]])


def test_an_upbeat_takes_its_own_length_and_what_is_only_printed_takes_none():
    harmony = "<harmony><root><root-step>F</root-step></root><kind>major</kind></harmony>"
    bars = [note("C", 1), harmony + note("G", 0, before="<grace/>") + note("D"), note("A", before="<cue/>")]
    np.testing.assert_allclose(
        read(score([*bars, note("E")])), [[0, 0.5, 60], [0.5, 1.5, 62], [2.5, 3.5, 64]]
    )


def test_a_transposing_part_is_read_as_it_sounds():
    down = "<diatonic>0</diatonic><chromatic>0</chromatic><octave-change>-1</octave-change>"
    assert read(score([f"<attributes><transpose>{down}</transpose></attributes>" + note("C")]))[0, 2] == 48


def test_repeats_endings_and_jumps_are_played():
    assert (
        steps([note("C"), OPEN + note("D"), ending(1, note("E")), ending(2, note("F")), note("G")])
        == "CDEDFG"
    )
    assert steps([note("C") + CLOSE.replace("/>", ' times="3"/>'), note("D")]) == "CCCD"
    fine, again = (
        direction("<words>Fine</words>", 'fine="yes"'),
        direction("<words>D.C. al Fine</words>", 'dacapo="yes"'),
    )
    assert steps([note("C"), note("D") + fine, note("E") + again]) == "CDECD"


def test_the_part_with_lyrics_follows_the_tempo_and_endings_of_the_top_staff():
    piano = [OPEN + note("C") + note("E", before="<chord/>"), ending(1, tempo(60) + REST), ending(2, REST)]
    voice = [
        OPEN + note("D", 1, "hel-", "good") + note("E", 1, "lo", "night"),
        note("F", 2, "you"),
        note("G", 2, "歌"),
    ]
    expected = [[0, 0.5, 62], [0.5, 1, 64], [1, 3, 65], [3, 3.5, 62], [3.5, 4, 64], [4, 6, 67]]
    np.testing.assert_allclose(read(score(piano, voice)), expected)
    Path("items.csv").write_text("name,lyrics\na,a.musicxml\n")
    assert read_items(Path("items.csv"), ["a"])["a"].lyrics == "hello you good night 歌"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (score([note("C") + note("E", before="<chord/>")]), "has a chord at 0.00"),
        (score([note("C")], [note("E")]), r"several parts \(staff 1 'Voice', staff 2"),
        (score([note("C") + direction("<words>again</words>", 'dacapo="yes"')]), "jump that is not marked"),
        (score([note("C") + CLOSE.replace("/>", ' times="99999"/>')]), "may be played 16 times"),
        (score([OPEN + note("C")] * 30 + [note("C") + CLOSE] * 30), "nested 2 deep"),
        (score([TWO_STAVES], [note("E")]), "staff 3 'Voice'"),
        (score([REST]), "holds no notes"),
        (b"<score-timewise/>", "is a <score-timewise>"),
        (TIED[:-9], "cannot be read as MusicXML: unclosed token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_an_archive_is_not_unpacked_past_the_limit_whatever_size_it_states():
    content = packed(bytes(MAX_BYTES + 1))
    with pytest.raises(UsageError, match="32 MiB at most"):
        read(content, "a.mxl")
    with pytest.raises(UsageError, match="Bad CRC"):
        read(content.replace(struct.pack("<I", MAX_BYTES + 1), struct.pack("<I", 99)), "a.mxl")


def test_scores_of_a_corpus_agree_with_their_midi_files(data):
    if not (folder := data.parent / "corpus/pjs").is_dir():
        pytest.skip("the PJS corpus is not beside the test data")
    for name in "002", "010", "038", "064":
        written, played = (load_notes(folder / f"pjs{name}.{kind}")[:, ::2] for kind in ("musicxml", "mid"))
        np.testing.assert_allclose(written, played, atol=0.005)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [TIED, packed(TIED), b""], ids=["xml", "mxl", "nothing"])
def test_any_bytes_give_notes_or_our_own_error(whole):
    pieces = st.sampled_from([b"0", b"-1", b"9e9", b"nan", b"H", CLOSE.encode(), tempo(-1).encode()])

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(whole)), st.integers(0, 4), st.binary(max_size=20) | pieces)
    def check(at, length, damage):
        try:
            notes = read(whole[:at] + damage + whole[at + length :], "a.mxl")
        except UsageError as error:
            assert "a.mxl" in str(error)
        else:
            assert np.isfinite(notes).all() and (notes[:, 1] > notes[:, 0]).all()

    check()
