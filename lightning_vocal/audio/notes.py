"""Reading a melody from a MIDI file, a DiffSinger script or a table."""

import io
import json
import math
import os
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_vocal.errors import UsageError
from lightning_vocal.tables import read_bytes, read_rows, read_table, read_text

Note = tuple[float, float, float]  # start and end in seconds, and MIDI pitch

_NOTE_NAME = re.compile(r"([A-G])([#♯b♭]*)(\d)(?:/[A-G][#♯b♭]*\d)?([+-]\d{1,3})?", re.IGNORECASE)
_STEPS = dict(zip("CDEFGAB", (0, 2, 4, 5, 7, 9, 11), strict=True))
_RESTS = ("", "rest", "sp", "ap", "pau", "sil")
_COLUMNS = {
    "start": ("start", "onset", "start_time", "start time"),
    "end": ("end", "offset", "end_time", "end time"),
    "duration": ("duration", "dur"),
    "pitch": ("midi", "pitch", "note", "midi_pitch", "midi pitch"),
    "hertz": ("hz", "frequency", "f0"),
}
_LOWEST, _HIGHEST = 12, 127
_MAX_SECONDS = 6 * 3600
_SAME_START = 0.005  # seconds
_DRUMS = 9  # General MIDI's channel 10


def load_notes(path: str | os.PathLike[str]) -> Tensor:
    """Read the melody of a `.mid`, a DiffSinger `.ds` or a `.csv` file, as `Clip.notes` takes it.

    Returns:
        `(notes, 3)` in float64: start and end in seconds, and MIDI pitch. The notes are in order and do not
        overlap, and rests are left out.

    Raises:
        OSError: The file cannot be opened.
        UsageError: It holds no single melody. The message says where and why.
    """
    path = Path(path)
    readers = {".mid": _read_midi, ".midi": _read_midi, ".ds": _read_ds, ".csv": _read_csv, ".tsv": _read_csv}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path} is not a score: its name must end in one of {', '.join(readers)}.")
    notes = [note for note in readers[path.suffix.lower()](path) if note[2] != 0 and note[0] != note[1]]
    if fault := _fault(notes):
        raise UsageError(f"{path} {fault}.")
    notes = sorted(set(notes))
    table = torch.tensor(notes, dtype=torch.float64)
    table[:-1, 1] = table[:-1, 1].minimum(table[1:, 0])  # a note that is played legato ends at the next
    return table


def _fault(notes: list[Note]) -> str | None:
    """Why these notes are no melody, if they are not."""
    for start, end, pitch in notes:
        if not -_MAX_SECONDS <= start < end <= _MAX_SECONDS:
            return (
                f"has a note from {start:g} to {end:g}; times are in seconds, and the end follows the start"
            )
        if not _LOWEST <= pitch <= _HIGHEST:
            return f"has the pitch {pitch:g} at {start:g} s; it must be a MIDI note, {_LOWEST} to {_HIGHEST}"
    for one, other in pairwise(sorted(set(notes))):
        if other[0] - one[0] < _SAME_START:
            return f"has a chord at {one[0]:.2f} s; a score holds one voice"
    return None if notes else "holds no notes"


def _pitch(text: str) -> float:
    """A MIDI number, or a name such as C#4, C#4/Db4 or A3+15, with cents. A rest is 0."""
    if text.lower() in _RESTS:
        return 0
    if not (match := _NOTE_NAME.fullmatch(text)):
        return _number(text)
    letter, signs, octave, cents = match.groups()
    shift = sum(1 if sign in "#♯" else -1 for sign in signs)
    return 12 * (int(octave) + 1) + _STEPS[letter.upper()] + shift + int(cents or 0) / 100


def _number(text: str) -> float:
    try:
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text[:40]!r} is not a number" if text else "a cell is empty")
    return value


def _note(cells: dict[str, str]) -> Note:
    start = _number(cells["start"])
    end = _number(cells["end"]) if "end" in cells else start + _number(cells["duration"])
    if "pitch" in cells:
        return start, end, _pitch(cells["pitch"])
    hertz = _number(cells["hertz"])
    return start, end, 69 + 12 * math.log2(hertz / 440) if hertz > 0 else 0


def _read_csv(path: Path) -> list[Note]:
    table = read_table(path, _COLUMNS["start"])
    if table is None:
        return _read_without_header(path)
    present = {heading for _, row in table for heading in row}
    found = {key: next((name for name in names if name in present), None) for key, names in _COLUMNS.items()}
    if table and not ((found["end"] or found["duration"]) and (found["pitch"] or found["hertz"])):
        raise UsageError(f"{path} needs the columns start, end or duration, and pitch or hz.")
    notes = []
    for number, row in table:
        try:
            notes.append(
                _note({"start": ""} | {key: row.get(name, "") for key, name in found.items() if name})
            )
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}.") from None
    return notes


def _read_without_header(path: Path) -> list[Note]:
    """Read rows of start, end and pitch, or of start, Hz and duration, as the tool Tony writes them."""
    rows, faults = read_rows(path), []
    for keys in (("start", "end", "pitch"), ("start", "hertz", "duration")):
        try:
            notes = [_note(dict(zip(keys, [*cells, "", ""], strict=False))) for _, cells in rows]
        except ValueError as error:
            faults.append(f"cannot be read, as {error}")
            continue
        sung = sorted({note for note in notes if note[2] != 0 and note[0] != note[1]})
        overlap = any(one[1] > other[1] + _SAME_START for one, other in pairwise(sung))
        overlap |= any(one[1] > other[0] for one, other in zip(sung, sung[2:], strict=False))
        if not (fault := "has notes that overlap" if overlap else _fault(sung)):
            return sung
        faults.append(fault)
    raise UsageError(
        f"{path} has no header, and taken as start, end and pitch it {faults[0]}. Name its columns."
    )


def _read_ds(path: Path) -> list[Note]:
    """A JSON list of segments, each with its `offset` in seconds, `note_seq` and `note_dur`."""
    text, notes = read_text(path), []
    try:
        script = json.loads(text)
        for segment in script if isinstance(script, list) else [script]:
            if not isinstance(segment, dict) or not {"note_seq", "note_dur"} <= segment.keys():
                raise ValueError("each segment needs note_seq and note_dur, as DiffSinger 2 writes them")
            names, durations = (str(segment[key]).split() for key in ("note_seq", "note_dur"))
            if len(names) != len(durations):
                raise ValueError(f"a segment has {len(names)} notes and {len(durations)} durations")
            start = _number(str(segment.get("offset", 0)))
            for name, duration in zip(names, durations, strict=True):
                notes.append((start, start := start + _number(duration), _pitch(name)))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a DiffSinger script: {error}.") from None
    return notes


def _read_midi(path: Path) -> list[Note]:
    """The only part that has notes, or else the only one on a track that has lyrics."""
    import mido

    content = read_bytes(path)
    try:
        file = mido.MidiFile(file=io.BytesIO(content), clip=True)
    except Exception as error:  # mido raises whatever its parser runs into
        raise UsageError(f"{path} is not a MIDI file: {str(error) or 'it ends too early'}.") from None
    if file.type == 2 or file.ticks_per_beat <= 0:
        raise UsageError(f"{path} is of MIDI type 2 or timed in SMPTE frames. Export it as type 0 or 1.")
    parts = _midi_parts(file)
    with_lyrics = [key for key in parts if any(event.type == "lyrics" for event in file.tracks[key[0]])]
    if len(chosen := with_lyrics or list(parts)) > 1:
        names = ", ".join(f"track {track} {file.tracks[track].name!r} channel {n + 1}" for track, n in chosen)
        raise UsageError(f"{path} has several parts ({names}). Export the sung one alone.")
    return parts[chosen[0]] if chosen else []


def _midi_parts(file: Any) -> dict[tuple[int, int], list[Note]]:
    """The notes by track and channel. A change of tempo on any track applies to all."""
    events = []
    for index, track in enumerate(file.tracks):
        tick = 0
        events += [(tick := tick + event.time, index, event) for event in track]
    parts: dict[tuple[int, int], list[Note]] = defaultdict(list)
    held: dict[tuple[int, int, int], list[float]] = defaultdict(list)  # a note may restart before it ends
    now, before, tempo = 0.0, 0, 500_000  # microseconds a beat
    for tick, index, event in sorted(events, key=lambda each: each[0]):
        now, before = now + (tick - before) * tempo / file.ticks_per_beat / 1e6, tick
        if event.type == "set_tempo":
            tempo = event.tempo
        elif event.type in ("note_on", "note_off") and event.channel != _DRUMS:
            starts = held[index, event.channel, event.note]
            if event.type == "note_on" and event.velocity:
                starts.append(now)
            elif starts:
                parts[index, event.channel].append((starts.pop(0), now, event.note))
    for (index, channel, pitch), starts in held.items():
        for start in starts:  # never released
            parts[index, channel].append((start, now, pitch))
    return parts
