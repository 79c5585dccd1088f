"""Recordings that share audio without being identical: a song and its clips, or Kaldi's segments."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from lightning_vocal.audio import Recording
from lightning_vocal.files import unescaped

_CLIP = re.compile(r".*/clips/(.+)/(\d{8})-(\d{8})(?:-overlap)?")  # as `segment --clips` writes them


class Coverage:
    """Stretches of songs, which tell whether another recording lies in them.

    A song is known by its name and by every tail of its path, since a clip's folder is one of those.
    """

    def __init__(self, stretches: Iterable[tuple[Recording, float]]) -> None:
        """Each recording counts from the given second to its end."""
        self._parts: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._songs: dict[str, float] = {}
        for recording, start in stretches:
            if part := part_of(recording):
                self._parts[part[0]].append((part[1] + start, part[2]))
            else:
                self._songs |= {key: min(start, self._songs.get(key, start)) for key in _keys(recording)}

    def overlaps(self, recording: Recording) -> bool:
        if (part := part_of(recording)) is None:
            return bool(self._parts) and any(key in self._parts for key in _keys(recording))
        song, start, end = part
        others = self._parts.get(song, ())
        return end > self._songs.get(song, math.inf) or any(a < end and start < b for a, b in others)


def part_of(recording: Recording) -> tuple[str, float, float] | None:
    """The song that a recording was cut from, and the seconds at which it starts and ends there."""
    if recording.segment:
        return _plain_path(recording), recording.segment[0], recording.segment[1]
    if "clips" in recording.path.parts and (clip := _CLIP.fullmatch(_plain_path(recording))):
        return clip[1], int(clip[2]) / 1000, int(clip[3]) / 1000
    return None


def _keys(song: Recording) -> set[str]:
    parts = _plain_path(song).split("/")
    tails = {"/".join(parts[start:]) for start in range(len(parts))}
    return {song.name, *tails, *(tail + song.path.suffix for tail in tails)}


def _plain_path(recording: Recording) -> str:
    parts = recording.path.with_suffix("").as_posix().split("/")
    return unicodedata.normalize("NFC", "/".join(map(unescaped, parts)))
