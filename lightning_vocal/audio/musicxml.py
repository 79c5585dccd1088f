"""Reading the parts of a MusicXML score as they are performed, with music21."""

import io
import zipfile
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from lightning_vocal.audio.midi import Note, Parts
from lightning_vocal.errors import UsageError, import_extra
from lightning_vocal.tables import MAX_BYTES, read_bytes

SUFFIXES = (".musicxml", ".xml", ".mxl")

_MAX_TIMES, _MAX_DEPTH = 16, 2  # of a repeat, and of repeats inside each other


def read_musicxml(path: Path) -> Parts:
    """A part for each staff, at sounding pitch, with ties joined and repeats played."""
    music21, content = import_extra("music21", "musicxml"), read_bytes(path)
    try:
        root = _prepared(ElementTree.fromstring(_unpacked(content) if content[:2] == b"PK" else content))
        importer = music21.musicxml.xmlToM21.MusicXMLImporter()
        importer.xmlRootToScore(root, importer.stream)  # a part of two staves goes only to its own stream
        importer.stream.toSoundingPitch(inPlace=True)
        staves = list(importer.stream.parts)
        bars = [list(staff["Measure"]) for staff in staves]
        jumps = any({"dacapo", "dalsegno"} & set(sound.attrib) for sound in root.iter("sound"))
        if jumps and not staves[0]["RepeatExpressionCommand"]:
            raise ValueError("it has a jump that is not marked as D.C. or D.S. on its top staff")
        edges = [float(bar.offset) for bar in bars[0]] + [float(staves[0].highestTime)]
        for index, bar in enumerate(bars[0]):  # endings and jumps are often written on the top staff alone
            bar.editorial.index = index
        order = [bar.editorial.index for bar in staves[0].expandRepeats(copySpanners=False)["Measure"]]
        clock = _clock(bars, edges)
        names = (f"staff {number} {staff.partName!r}" for number, staff in enumerate(staves, 1))
        return dict(zip(names, (_performed(own, order, edges, clock) for own in bars), strict=True))
    except Exception as error:  # zipfile and music21 raise whatever they run into
        raise UsageError(f"{path} cannot be read as MusicXML: {str(error).rstrip('.')[:200]}.") from None


def _unpacked(content: bytes) -> bytes:
    """The score in an .mxl file, which its container.xml names first."""

    def read(name: str) -> bytes:
        entry = archive.getinfo(name)
        if entry.file_size > MAX_BYTES or entry.compress_type > zipfile.ZIP_DEFLATED:
            raise ValueError(f"{name} must be deflated, and unpack to {MAX_BYTES // 2**20} MiB at most")
        return archive.open(entry).read(entry.file_size)  # without a size, all is inflated whatever it states

    archive = zipfile.ZipFile(io.BytesIO(content))
    container = ElementTree.fromstring(read("META-INF/container.xml"))
    return read(container.findall(".//{*}rootfile")[0].attrib["full-path"])


def _prepared(root: ElementTree.Element) -> ElementTree.Element:
    """Refuse what music21 would not finish, and take out what it would play though it is only printed."""
    if root.tag != "score-partwise" or root.find("part/measure") is None:
        raise ValueError(f"it must be a <score-partwise> with bars, and is a <{root.tag}>")
    repeats = root.findall("part[1]//repeat")
    depths = accumulate((each.get("direction") == "forward" for each in repeats), _deeper, initial=0)
    if max(depths) > _MAX_DEPTH or any(int(each.get("times", 2)) > _MAX_TIMES for each in repeats):
        raise ValueError(f"a repeat may be played {_MAX_TIMES} times, and nested {_MAX_DEPTH} deep")
    for pitch in root.iterfind(".//note[cue]/pitch"):
        pitch.tag = "rest"
    for mark in root.findall(".//direction/sound[@tempo]/../direction-type/metronome"):
        mark.tag = "other-direction"
    return root


def _deeper(depth: int, opens: bool) -> int:
    return depth + 1 if opens else max(0, depth - 1)


def _clock(staves: list[list[Any]], edges: list[float]) -> tuple[list[float], np.ndarray]:
    """Places in the written score, in quarter notes, and their seconds. Any staff's tempo holds for all."""
    tempos = {0.0: 120.0} | {
        edge + float(mark.getOffsetInHierarchy(bar)): tempo
        for bars in staves
        for edge, bar in zip(edges, bars, strict=False)
        for mark in bar["MetronomeMark"]
        if (tempo := mark.getQuarterBPM())
    }
    places = sorted({*tempos, edges[-1]})
    return places, np.cumsum([0, *(np.diff(places) * 60 / [tempos[place] for place in places[:-1]])])


def _performed(bars: list[Any], order: list[int], edges: list[float], clock: Any) -> tuple[list[Note], str]:
    """The notes and lyrics of a staff's bars in that order. A bar's second time takes its second verse."""
    notes: list[Note] = []
    now, lyrics, passes = 0.0, [], Counter[int]()
    for index in order:
        begins, ends = np.interp(edges[index : index + 2], *clock)
        passes[index] += 1
        for note in bars[index].recurse().getElementsByClass(["Note", "Chord"]):
            place = edges[index] + float(note.getOffsetInHierarchy(bars[index]))
            start, end = now - begins + np.interp([place, place + float(note.quarterLength)], *clock)
            for pitch in note.pitches if start < end else ():  # a grace note or a chord symbol has no length
                is_tied = note.tie is not None and note.tie.type in ("stop", "continue")
                if is_tied and notes and notes[-1][2] == pitch.ps and abs(notes[-1][1] - start) < 1e-6:
                    start = notes.pop()[0]
                notes.append((float(start), float(end), pitch.ps))
            verses = {verse.number: verse for verse in note.lyrics if verse.text}
            if verse := verses.get(passes[index]) or verses.get(1):
                lyrics += [verse.text, "" if verse.syllabic in ("begin", "middle") else " "]
        now += ends - begins
    return notes, "".join(lyrics).strip()
