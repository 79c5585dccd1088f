import json
import struct
from pathlib import Path

import mido
import numpy as np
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
PIECES += [b"start (ms),dur,pitch_hz,song\n", b"\xe0", b"\xb0e\0", b"\xffQ\3", b"\xf0", b"\xff\5\1a"]


@pytest.mark.parametrize(
    ("name", "header"), [("a.csv", False), ("a.ds", False), ("a.mid", False), ("a.mid", True)]
)
def test_any_bytes_give_notes_or_our_own_error(name, header):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.binary(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join))
    def check(content):
        Path(name).write_bytes(midi_bytes(content) if header else content)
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


def on(note, time=0, channel=0):
    return mido.Message("note_on", note=note, time=time, channel=channel)


def off(note, time=0, channel=0):
    return mido.Message("note_off", note=note, time=time, channel=channel)


def bend(pitch, time=0):
    return mido.Message("pitchwheel", pitch=pitch, time=time)


def control(*pairs):
    return [mido.Message("control_change", control=number, value=value) for number, value in pairs]


def midi(*tracks):
    """The notes of these tracks, at 960 ticks a second."""
    mido.MidiFile(tracks=list(map(mido.MidiTrack, tracks))).save("a.mid")
    return load_notes("a.mid").tolist()


def chunk(name, content):
    return name + struct.pack(">I", len(content)) + content


def midi_bytes(events, before=b""):
    return chunk(b"MThd", struct.pack(">HHH", 0, 1, 96)) + before + chunk(b"MTrk", events)


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        ([[on(60), on(64, 10), on(67, 10), off(60, 940), off(64), off(67)]], "a chord at 0.00"),
        ([[on(60), on(64, 10), off(60, 50), off(64)]], "a chord at 0.00"),
        ([[on(72), on(48, 240), off(48, 480), off(72, 720)]], "two notes at once at 0.25"),
        ([[on(60, 0, 9), off(60, 480, 9)]], "only on channel 10"),
        ([[on(60), off(60, 480)], [on(64), off(64, 480)]], r"several parts \(track 0 '' channel 1, track 1"),
    ],
)
def test_midi_that_is_no_melody_is_refused(tracks, message):
    with pytest.raises(UsageError, match=message):
        midi(*tracks)


def test_a_note_that_starts_again_ends_the_one_before():
    assert midi([on(60), on(60, 240), off(60, 720), off(60)]) == [[0, 0.25, 60], [0.25, 1, 60]]


@pytest.mark.parametrize(
    ("events", "pitch"),
    [
        ([bend(8191), on(60), off(60, 480)], 62),
        ([bend(-2048), on(60), off(60, 480), bend(0)], 59.5),
        ([bend(-8192), on(60), bend(0, 100), off(60, 380)], 60),  # a scoop
        ([*control((101, 0), (100, 0), (6, 12)), bend(-8192), on(60), off(60, 480)], 48),
        ([*control((101, 0), (100, 0), (99, 0), (98, 0), (6, 12)), bend(-8192), on(60), off(60, 480)], 58),
    ],
)
def test_a_held_bend_moves_the_pitch_by_its_range(events, pitch):
    assert midi(events) == [[0, 0.5, pitch]]


def test_lyrics_choose_a_part_on_channel_10_but_not_the_drums_beside_a_melody():
    lyric, bass = mido.MetaMessage("lyrics", text="la"), [on(40, 0, 1), off(40, 480, 1)]
    assert midi([lyric, on(72, 0, 9), off(72, 480, 9)], bass) == [[0, 0.5, 72]]
    assert midi([lyric, on(36, 0, 9), on(72), off(72, 480), off(36, 0, 9)], bass) == [[0, 0.5, 72]]


@pytest.mark.parametrize(
    "event",
    [
        b"\xff\x60\2ab",
        b"\xff\x59\2\x0c\0",
        b"\xff\x54\5\xff\xff\0\0\0",
        b"\xf0\2\x7e\xf7",
        b"\xf7\1\xfa",
        b"\xfe",
    ],
    ids=["unknown meta event", "twelve sharps", "odd SMPTE offset", "sysex", "escape", "active sensing"],
)
def test_an_event_that_is_passed_over_keeps_its_time_and_the_running_status(event):
    Path("a.mid").write_bytes(midi_bytes(b"\0\x90<@\x60<\0\x60" + event + b"\0?@\x81\x40?\0"))
    assert load_notes("a.mid").tolist() == MELODY


def test_a_wrapper_unknown_chunks_and_what_follows_the_end_are_passed_over():
    plain = midi_bytes(b"\0\x90<@\x60<\0\0\xff/\0\0\0\0", before=chunk(b"XFIH", b"other"))
    size = struct.pack("<I", len(plain))
    Path("a.rmi").write_bytes(b"RIFF" + struct.pack("<I", len(plain) + 12) + b"RMIDdata" + size + plain)
    assert load_notes("a.rmi").tolist() == [[0, 0.5, 60]]
    Path("a.mid").write_bytes(plain[:-9])
    with pytest.raises(UsageError, match="ends too early"):
        load_notes("a.mid")


def test_times_agree_with_mido_through_changes_of_tempo_on_another_track():
    random = np.random.default_rng(0).integers
    tempos = [mido.MetaMessage("set_tempo", tempo=random(2e5, 9e5), time=random(2000)) for _ in range(20)]
    melody = [
        each for note in random(40, 80, 50) for each in (on(note, random(99)), off(note, random(99, 999)))
    ]
    found, now, times = np.array(midi(tempos, melody)), 0, []
    for event in mido.MidiFile("a.mid"):
        now += event.time
        times += [now] * event.type.startswith("note")
    assert found[:, :2].flatten() == pytest.approx(times)


@pytest.mark.parametrize(
    "text",
    [
        "start (ms),end (ms),pitch\n0,500,60\n1000,2000,63\n",
        "onset_ms;Duration [s];Pitch (Hz)\n0;0,5;261,6256\n1000;1;311,127\n",
        "start_time_s,end_time_s,pitch_midi,velocity,pitch_bend\n1,2,63,80,0,1,1,0\n0,0.5,60,80\n",
        ",song,start,end,pitch\n0,a,0,0.5,60\n1,a,1,2,63\n",
        "start,end,pitch\n0,0.5,60\n\ufeffpitch,start,end\n63,1,2\n",
        "0,261.6256,0.5\n1,311.127,1\n",
        "start （ms）,end （ms）,pitch\n0,５００．０,60\n1000,2000,63\n",
        "0 0.5 C4\n1 2 D#4\n",
    ],
)
def test_a_table_is_read_in_its_units(text):
    Path("a.csv").write_text(text, "utf-8")
    np.testing.assert_allclose(load_notes("a.csv"), MELODY, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onset (beats),duration (beats),pitch\n0,1,60\n", "line 2: the start is in beats"),
        ("start,end,pitch\n0,500,60\n", "times are in seconds"),
        ("song,start,end,pitch\na,0,1,60\nb,1,2,62\n", "several songs, such as a and b"),
        ("start,end,pitch\n0,1,60\n1,2,62\n0.3,1.3,70\n", "two notes at once at 0.30"),
        ("0,60,0.5\n0.5,62,0.5\n", "Name its columns"),
        ("0,1,60\n1,1,62\n", "Name its columns"),
        ("begin,stop,key\n0,1,60\n", "needs the columns .* but begins with 'begin, stop, key'"),
    ],
)
def test_a_table_that_could_mean_other_notes_is_refused(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_notes("a.csv")
