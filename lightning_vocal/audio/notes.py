"""Reading a melody from a MIDI file, a MusicXML score, a DiffSinger script or a table."""

import json
import math
import os
import re
import unicodedata
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from lightning_vocal.audio import musicxml
from lightning_vocal.audio.midi import Note, Parts, read_midi
from lightning_vocal.errors import UsageError
from lightning_vocal.tables import read_rows, read_table, read_text

_NOTE_NAME = re.compile(r"([A-G])([#♯b♭]*)(\d)(?:/[A-G][#♯b♭]*\d)?([+-]\d{1,3})?", re.IGNORECASE)
_STEPS = dict(zip("CDEFGAB", (0, 2, 4, 5, 7, 9, 11), strict=True))
_RESTS = ("", "rest", "sp", "ap", "pau", "sil")
_COLUMNS = {
    "start": ("start", "onset", "start_time", "start time"),
    "end": ("end", "offset", "end_time", "end time"),
    "duration": ("duration", "dur"),
    "pitch": ("midi", "pitch", "note", "midi_pitch", "midi pitch", "hz", "frequency", "f0"),
    "song": ("song", "title", "file", "filename"),
}
_TIME_UNITS = dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1)  # how many make a second
_TIME_UNITS |= dict.fromkeys(("ms", "msec", "milliseconds"), 1000)
_HEADING = re.compile(r"([\w ]{1,20}?)(?: *[(\[] ?(?:in )?(.*?) ?[)\]]|[ _](s|sec|seconds|ms|hz|midi))?")
_COLUMNS_NEEDED = "needs the columns start, end or duration, and pitch or hz"
_LOWEST, _HIGHEST, _HIGHEST_SUNG = 12, 127, 96  # MIDI notes. In Hz, no melody stays under the last.
_LONGEST_SCORE, _LONGEST_NOTE, _SAME_START, _SPREAD_CHORD = 6 * 3600, 60, 0.005, 0.03  # seconds
_LEGATO = 0.1, 0.3  # a note may reach into the next by half of the shorter one, kept within these seconds
_SCORES = dict.fromkeys((".mid", ".midi", ".kar", ".rmi"), read_midi)
_SCORES |= dict.fromkeys(musicxml.SUFFIXES, musicxml.read_musicxml)


def load_notes(path: str | os.PathLike[str]) -> Tensor:
    """Read the melody of a MIDI, MusicXML, DiffSinger `.ds` or `.csv` file, as `Clip.notes` takes it.

    MusicXML needs the `musicxml` extra.

    Returns:
        `(notes, 3)` in float64: start and end in seconds, and MIDI pitch. The notes are in order and do not
        overlap, and rests are left out.

    Raises:
        OSError: The file cannot be opened.
        UsageError: It holds no single melody. The message says where and why.
    """
    path = Path(path)
    suffix, readers = path.suffix.lower(), {".ds": _read_ds, ".csv": _read_csv, ".tsv": _read_csv}
    if suffix not in (known := [*_SCORES, *readers]):
        raise UsageError(f"{path} is not a score: its name must end in one of {', '.join(known)}.")
    notes = readers[suffix](path) if suffix in readers else _sung_part(path, _SCORES[suffix](path))[0]
    notes = [note for note in notes if note[2] != 0 and note[0] != note[1]]
    if fault := _fault(notes):
        raise UsageError(f"{path} {fault}.")
    notes = sorted(set(notes))
    table = torch.tensor(notes, dtype=torch.float64)
    table[:-1, 1] = table[:-1, 1].minimum(table[1:, 0])  # a note that is played legato ends at the next
    return table


def score_lyrics(text: str, folder: Path) -> str:
    """`text` itself or, if it is the path of a MusicXML score from `folder`, the words sung in it."""
    if not text.lower().endswith(musicxml.SUFFIXES):
        return text
    path = folder / text.replace("\\", "/")
    if not (lyrics := _sung_part(path, musicxml.read_musicxml(path))[1]):
        raise UsageError(f"{path} holds no lyrics.")
    return lyrics


def _sung_part(path: Path, parts: Parts) -> tuple[list[Note], str]:
    """The only part that has notes, or else the only one that has lyrics too."""
    chosen = [name for name in parts if all(parts[name])] or [name for name in parts if parts[name][0]]
    if len(chosen) > 1:
        raise UsageError(f"{path} has several parts ({', '.join(chosen[:16])}). Export the sung one alone.")
    return parts[chosen[0]] if chosen else ([], "")


def _fault(notes: list[Note]) -> str | None:
    """Why these notes are no melody, if they are not."""
    for start, end, pitch in notes:
        if not -_LONGEST_SCORE <= start < end <= min(_LONGEST_SCORE, start + _LONGEST_NOTE):
            return (
                f"has a note from {start:g} to {end:g}; times are in seconds, and the end follows the start "
                f"within {_LONGEST_NOTE} s"
            )
        if not _LOWEST <= pitch <= _HIGHEST:
            return f"has the pitch {pitch:g} at {start:g} s; it must be a MIDI note, {_LOWEST} to {_HIGHEST}"
    for (start, end, pitch), (next_start, next_end, next_pitch) in pairwise(sorted(set(notes))):
        overlap, half = end - next_start, min(end - start, next_end - next_start) / 2
        if next_start - start < (_SPREAD_CHORD if overlap > half else _SAME_START):
            return f"has a chord at {start:.2f} s; a score holds one voice"
        if pitch != next_pitch and overlap >= min(max(half, _LEGATO[0]), _LEGATO[1]):
            return f"has two notes at once at {next_start:.2f} s; a score holds one voice of one song"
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
        value = float(unicodedata.normalize("NFKC", text).replace(",", ".").replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text[:40]!r} is not a number" if text else "a cell is empty")
    return value


def _note(cells: dict[str, str], units: dict[str, str]) -> Note:
    def seconds(column: str) -> float:
        if (unit := units.get(column, "")) not in _TIME_UNITS:
            raise ValueError(f"the {column} is in {unit}, and must be in s or ms")
        return _number(cells.get(column, "")) / _TIME_UNITS[unit]

    start, pitch = seconds("start"), cells.get("pitch", "")
    end = seconds("end") if "end" in units else start + seconds("duration")
    if units["pitch"] not in ("hz", "hertz"):
        return start, end, _pitch(pitch)
    hertz = _number(pitch)
    return start, end, 69 + 12 * math.log2(hertz / 440) if hertz > 0 else 0


def _read_csv(path: Path) -> list[Note]:
    starts = [name + unit for name in _COLUMNS["start"] for unit in ("", "_s", "_sec", "_seconds", "_ms")]
    table = read_table(path, starts, with_units=True, open_ended="pitch_bend")  # Basic Pitch's last column
    if table is None:
        return _read_without_header(path)
    headings, units = _columns({heading for _, row in table for heading in row})
    if table and not ({"start", "pitch"} <= units.keys() and units.keys() & {"end", "duration"}):
        raise UsageError(f"{path} {_COLUMNS_NEEDED}.")
    if len(songs := sorted({row.get(headings.get("song", ""), "") for _, row in table} - {""})) > 1:
        raise UsageError(f"{path} holds several songs, such as {songs[0]} and {songs[1]}. Give each a file.")
    notes = []
    for number, row in table:
        try:
            notes.append(_note({column: row.get(heading, "") for column, heading in headings.items()}, units))
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}.") from None
    return notes


def _columns(present: set[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The heading and unit of each column that is there. Of two, the earlier name in `_COLUMNS` counts."""
    headings, units = {}, {}
    matches = list(filter(None, map(_HEADING.fullmatch, sorted(present))))
    for column, names in _COLUMNS.items():
        if match := next((each for name in names for each in matches if each[1] == name), None):
            implied = "hz" if match[1] in ("hz", "frequency", "f0") else ""
            headings[column], units[column] = match[0], match[2] or match[3] or implied
    return headings, units


def _read_without_header(path: Path) -> list[Note]:
    """Read rows of start, end and pitch, or of start, Hz and duration, as the tool Tony writes them."""
    rows, faults = [cells for _, cells in read_rows(path)], []
    if rows and not re.search(r"\d", rows[0][0]):
        raise UsageError(f"{path} {_COLUMNS_NEEDED}, but begins with {', '.join(rows[0])[:200]!r}.")
    for units in {"start": "", "end": "", "pitch": ""}, {"start": "", "pitch": "hz", "duration": ""}:
        try:
            notes = [note for row in rows if (note := _note(dict(zip(units, row, strict=False)), units))[2]]
        except ValueError as error:
            faults.append(f"cannot be read, as {error}")
            continue
        if fault := _fault(notes):
            faults.append(fault)
        elif not units["pitch"] or max(_number(row[1]) for row in rows) > _HIGHEST_SUNG:
            return notes
    raise UsageError(
        f"{path} has no header, and taken as start, end and pitch it {faults[0]}. Name its columns."
    )


def sequence_notes(note_seq: str, note_dur: str, start: float = 0.0) -> list[Note]:
    """The sung notes in DiffSinger's lists of names and durations, or a ValueError that says why not."""
    names, durations, notes = note_seq.split(), note_dur.split(), []
    if len(names) != len(durations):
        raise ValueError(f"there are {len(names)} notes and {len(durations)} durations")
    for name, duration in zip(names, durations, strict=True):
        note = (start, start := start + _number(duration), _pitch(name))
        if note[2] and note[0] != note[1]:
            if fault := _fault([note]):
                raise ValueError(f"it {fault}")
            notes.append(note)
    return notes


def _read_ds(path: Path) -> list[Note]:
    """A JSON list of segments, each with its `offset` in seconds, `note_seq` and `note_dur`."""
    text, notes = read_text(path), []
    try:
        script = json.loads(text)
        for segment in script if isinstance(script, list) else [script]:
            if not isinstance(segment, dict) or not {"note_seq", "note_dur"} <= segment.keys():
                raise ValueError("each segment needs note_seq and note_dur, as DiffSinger 2 writes them")
            start = _number(str(segment.get("offset", 0)))
            notes += sequence_notes(str(segment["note_seq"]), str(segment["note_dur"]), start)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a DiffSinger script: {error}.") from None
    return notes
