import json
from pathlib import Path

import mido
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal import UsageError
from lightning_vocal.audio import load_notes

MELODY = [[0, 0.5, 60], [1, 2, 63]]


def test_midi_diffsinger_and_tables_give_the_same_notes():
    events = [
        mido.Message("note_on", note=60),
        mido.Message("note_off", note=60, time=480),
        mido.MetaMessage("set_tempo", tempo=1_000_000, time=480),
        mido.Message("note_on", note=63),
        mido.Message("note_on", note=63, velocity=0, time=480),
    ]
    mido.MidiFile(tracks=[mido.MidiTrack(events)]).save("a.MID")
    segments = [
        {"note_seq": "C4 rest", "note_dur": "0.5 0.2"},
        {"offset": 1, "note_seq": "D#4", "note_dur": 1},
    ]
    Path("a.ds").write_text(json.dumps(segments))
    Path("a.csv").write_text("0,0.5,60\n1,2,63\n")
    Path("b.csv").write_bytes("Onset (s);Duration;Note\r\n0;0,5;C4\r\n;;\r\n1;1;Eb4\r\n".encode("utf-8-sig"))
    assert [load_notes(name).tolist() for name in ("a.MID", "a.ds", "a.csv", "b.csv")] == [MELODY] * 4
    Path("chord.csv").write_text("start,end,pitch\n0,1,60\n0,1,64\n")
    with pytest.raises(UsageError, match="has a chord at 0"):
        load_notes("chord.csv")


PIECES = [
    b"start,end,pitch\n",
    b"0",
    b"1.5",
    b"60",
    b"C#4",
    b",",
    b";",
    b"\n",
    b'"',
    b"-",
    b"1e999",
    b"nan",
    b"\xff",
]
PIECES += [
    b"[",
    b"]",
    b"{",
    b"}",
    b'"note_seq":',
    b'"note_dur":',
    b'"offset":',
    b"null",
    b"\0",
    b"\x90<@",
    b"\xff/\0",
]
MIDI_HEADER = b"MThd\0\0\0\6\0\0\0\1\1\xe0MTrk\0\0\0\x08"


@pytest.mark.parametrize(
    ("name", "header"), [("a.csv", b""), ("a.ds", b""), ("a.mid", b""), ("a.mid", MIDI_HEADER)]
)
def test_any_bytes_give_notes_or_our_own_error(name, header):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.binary(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join))
    def check(content):
        Path(name).write_bytes(header + content)
        try:
            notes = load_notes(name)
        except UsageError as error:
            assert name in str(error)
        else:
            assert notes.isfinite().all() and (notes[:, 1] > notes[:, 0]).all()

    check()


def test_legato_notes_end_at_the_next_and_cents_count_and_drums_do_not():
    Path("a.csv").write_text("start,end,pitch\n0,1.2,C4+25\n1,2,D4-50\n")
    assert load_notes("a.csv").tolist() == [[0, 1, 60.25], [1, 2, 61.5]]
    events = [mido.Message("note_on", note=note, channel=channel) for note, channel in ((60, 0), (36, 9))]
    mido.MidiFile(tracks=[mido.MidiTrack([*events, mido.Message("note_off", note=60, time=480)])]).save(
        "a.mid"
    )
    assert load_notes("a.mid").tolist() == [[0, 0.5, 60]]
