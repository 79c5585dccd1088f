"""Reading the parts of a Standard MIDI File."""

import io
import struct
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from lightning_vocal.errors import UsageError
from lightning_vocal.tables import read_bytes

Note = tuple[float, float, float]  # start and end in seconds, and MIDI pitch
Parts = dict[str, tuple[list[Note], str]]  # the notes and lyrics of each
Event = tuple[int, int, bytes]  # its time in ticks, its kind and its data

# A kind is the status byte, with the channel in its low half, or 0xFF and a meta event's type.
_NOTE_OFF, _NOTE_ON, _CONTROL, _BEND = 0x80, 0x90, 0xB0, 0xE0
_NAME, _LYRIC, _END, _TEMPO = 0xFF03, 0xFF05, 0xFF2F, 0xFF51
_DRUMS = 9  # General MIDI's channel 10
_BEND_POINTS = 15  # a note's bend is the median at so many times, so a scoop or a vibrato does not move it


def read_midi(path: Path) -> Parts:
    """A part for each channel of each track. Channel 10 counts only alone on a track that has lyrics."""
    content = read_bytes(path)
    try:
        division, tracks = _tracks(content)
    except ValueError as error:
        raise UsageError(f"{path} cannot be read as a MIDI file: {error}.") from None
    changes = [(tick, data[:3]) for track in tracks for tick, kind, data in track if kind == _TEMPO]
    tempos = [(0, 0.0, 0.5 / division)]  # from which tick and second a tick lasts how long, on all tracks

    def seconds(tick: int) -> float:
        first, start, length = tempos[bisect(tempos, tick, key=lambda tempo: tempo[0]) - 1]
        return start + (tick - first) * length

    for tick, microseconds in sorted(changes, key=lambda change: change[0]):
        tempos.append((tick, seconds(tick), int.from_bytes(microseconds) / 1e6 / division))
    parts: Parts = {}
    for index, track in enumerate(tracks):
        name = next((data for _, kind, data in track if kind == _NAME), b"").decode(errors="replace")
        lyrics = b"".join(data for _, kind, data in track if kind == _LYRIC).decode(errors="replace").strip()
        channels = {kind & 15 for _, kind, _ in track if kind & ~15 == _NOTE_ON}
        for channel in sorted(channels if lyrics and len(channels) == 1 else channels - {_DRUMS}):
            notes = [(seconds(start), seconds(end), pitch) for start, end, pitch in _notes(track, channel)]
            parts[f"track {index} {name!r} channel {channel + 1}"] = notes, lyrics
    if not parts and any(kind == _NOTE_ON + _DRUMS for track in tracks for _, kind, _ in track):
        raise UsageError(f"{path} has notes only on channel 10, the drums'. Give a melody another channel.")
    return parts


def _notes(track: list[Event], channel: int) -> list[tuple[int, int, float]]:
    """Each note's first and last tick, and its pitch with the bend that it holds."""
    notes, held = [], defaultdict[int, deque[int]](deque)  # a note may start again before it ends
    bends, bend_range, parameter = [(0, 0.0)], 2, {}
    for tick, kind, data in track:
        message = kind - channel
        if message == _NOTE_ON and data[1]:
            held[data[0]].append(tick)
        elif message in (_NOTE_ON, _NOTE_OFF) and held[data[0]]:
            notes.append((held[data[0]].popleft(), tick, data[0]))
        elif message == _BEND:
            bends.append((tick, round(bend_range * ((data[1] * 128 + data[0]) / 8192 - 1), 2)))
        elif message == _CONTROL and 98 <= data[0] <= 101:  # these choose the parameter that control 6 sets
            parameter[data[0] % 2] = tuple(data)
        elif message == _CONTROL and data[0] == 6 and parameter == {0: (100, 0), 1: (101, 0)}:
            bend_range = data[1]
    notes += [(start, track[-1][0], pitch) for pitch, starts in held.items() for start in starts]

    def bend(start: int, end: int) -> float:
        ticks = (start + (end - start) * (point + 0.5) / _BEND_POINTS for point in range(_BEND_POINTS))
        return median(bends[bisect(bends, tick, key=lambda bend: bend[0]) - 1][1] for tick in ticks)

    return [(start, end, pitch + bend(start, end)) for start, end, pitch in notes]


def _tracks(content: bytes) -> tuple[int, list[list[Event]]]:
    """The ticks in a beat, and each track's events. A wrapper and unknown chunks are passed over."""
    if (start := content.find(b"MThd", 0, 1024)) < 0:
        raise ValueError("it has no MThd header")
    file = io.BytesIO(content[start + 4 :])
    kind, count, division = struct.unpack_from(">HHh", _take(file, max(6, int.from_bytes(_take(file, 4)))))
    if kind == 2 or division <= 0:
        raise ValueError("it is of type 2 or timed in SMPTE frames. Export it as type 0 or 1")
    tracks: list[list[Event]] = []
    while len(tracks) < count:
        name, size = struct.unpack(">4sI", _take(file, 8))
        chunk = _take(file, size)
        if name == b"MTrk":
            tracks.append(list(_events(chunk)))
    return division, tracks


def _events(chunk: bytes) -> Iterator[Event]:
    file, tick, running, kind = io.BytesIO(chunk), 0, 0, 0
    while kind != _END and file.tell() < len(chunk):
        tick += _quantity(file)
        (kind,) = data = _take(file, 1)
        if kind in (0xF0, 0xF7, 0xFF):  # these state their length, whether or not a reader knows them
            kind = 0xFF00 + _take(file, 1)[0] if kind == 0xFF else kind
            data = _take(file, _quantity(file))
        elif kind > 0xF0:  # a cable's messages do not belong in a file, but recorders leave them in
            data = _take(file, {0xF1: 1, 0xF2: 2, 0xF3: 1}.get(kind, 0))
        else:
            running, data = (kind, b"") if kind >= 0x80 else (running, data)  # a status may be left out
            if not (kind := running):
                raise ValueError(f"an event at tick {tick} has no status")
            data += _take(file, (1 if 0xC0 <= kind < 0xE0 else 2) - len(data))
        yield tick, kind, data


def _quantity(file: io.BytesIO) -> int:
    """A number of up to four bytes, each of which has seven bits of it and says whether another follows."""
    value = 0
    for _ in range(4):
        value = value * 128 + (byte := _take(file, 1)[0]) % 128
        if byte < 128:
            return value
    raise ValueError("a time or a length has more than four bytes")


def _take(file: io.BytesIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise ValueError("it ends too early")
    return data
