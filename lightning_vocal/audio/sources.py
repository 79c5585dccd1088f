"""Finding recordings in folders, lists and Kaldi's files: the one way that commands read input."""

import os
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_vocal.audio.decoders import COMPRESSED_SUFFIXES, SEEKABLE_SUFFIXES
from lightning_vocal.audio.lists import absolute, read_list, read_scp, read_segments
from lightning_vocal.errors import UsageError
from lightning_vocal.files import unescaped

AUDIO_SUFFIXES = SEEKABLE_SUFFIXES + COMPRESSED_SUFFIXES
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "desktop.ini", "lost+found")

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, order=True, slots=True)
class Recording:
    """A file or a part of one, and its name: its Kaldi id, or its relative path without the extension."""

    name: str
    path: Path
    segment: tuple[float, ...] = ()  # the start and end in seconds, if Kaldi's `segments` cuts it out

    def __str__(self) -> str:
        return f"{self.path} (segment {self.name})" if self.segment else str(self.path)


def find_recordings(
    paths: StrPath | Iterable[StrPath],
    *,
    suffixes: Collection[str] = AUDIO_SUFFIXES,
    missing_ok: bool = False,
    distinct: bool = True,
) -> list[Recording]:
    """The recordings in folders, files, lists and wav.scp files, sorted by name.

    A name is relative to the folder given or, in a list, to the deepest folder that holds all its files.

    Args:
        paths: One source or several. Each must hold a recording.
        suffixes: The lower-case extensions of recordings. A file with another is read as a list.
        missing_ok: Return the entries of a list that do not exist, for the caller to report.
        distinct: If false, files that share a name keep it, for the caller to report.
    """
    found: dict[Path | Recording, Recording] = {}
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not paths or "" in paths:
        raise UsageError("The path to the recordings is empty.")
    for given in paths:
        source, with_ids = absolute(given), []
        if not source.exists():
            hint = " Only local files are opened." if "://" in os.fspath(given) else ""
            raise FileNotFoundError(f"{given} does not exist.{hint}")
        if source.is_dir():
            recordings = _in_folder(source, suffixes)
        elif source.name.lower().endswith(tuple(suffixes)):
            recordings = [Recording(_name(source, source.parent), source)]
        elif source.suffix.lower() == ".scp" or source.name == "segments":
            recordings, with_ids = [], _in_kaldi_files(source, distinct)
        else:
            rows = read_list(source, suffixes)
            recordings = _named([path for name, path in rows if not name])
            with_ids = [Recording(name, path) for name, path in rows if name]
        if not (files := dict.fromkeys(recording.path for recording in recordings + with_ids)):
            raise UsageError(f"{given} holds no recordings (.wav, .flac, .mp3, .m4a and the like).")
        if not missing_ok and (missing := [str(path) for path in files if not path.exists()]):
            raise FileNotFoundError("\n  ".join([f"{given} names files that do not exist:", *missing]))
        for recording in recordings:
            found.setdefault(recording.path, recording)
        found |= {recording: recording for recording in with_ids}  # one file may have several ids
    return sorted(_tell_apart(list(found.values())) if distinct else found.values())


def _in_folder(folder: Path, suffixes: Collection[str]) -> list[Recording]:
    files = {path: path.name.lower().endswith(tuple(suffixes)) for path in _walk(folder)}
    left_out = Counter(path.suffix.lower() for path, is_wanted in files.items() if not is_wanted)
    if left_out:
        kinds = ", ".join(f"{count} {kind or 'with no extension'}" for kind, count in left_out.most_common(8))
        message = f"Files in {folder} that are left out as not recordings: {left_out.total()} ({kinds})."
        warnings.warn(message, stacklevel=1)
    return [Recording(_name(path, folder), path) for path, is_wanted in files.items() if is_wanted]


def _in_kaldi_files(source: Path, distinct: bool) -> list[Recording]:
    scp = source.with_name("wav.scp") if source.name == "segments" else source
    segments = source.with_name("segments")
    if scp.name.lower() == "wav.scp" and segments.is_file():
        return [Recording(*row) for row in read_segments(segments, dict(read_scp(scp, distinct=True)))]
    return [Recording(*row) for row in read_scp(scp, distinct)]


def _named(paths: list[Path]) -> list[Recording]:
    """A list's files. Those that are missing do not change the names of the rest."""
    root = _common_folder([path for path in paths if path.exists()] or paths) if paths else Path()
    return [Recording(_name(path, root if root in path.parents else path.parent), path) for path in paths]


def _name(path: Path, root: Path, *, extension: bool = False) -> str:
    relative = path.relative_to(root if root.parts else path.anchor)
    text = (relative if extension else relative.parent / relative.stem).as_posix()
    # macOS decomposes accents and kana, and an unpacked archive can leave bytes that are not UTF-8.
    return unicodedata.normalize("NFC", unescaped(os.fsencode(text).decode(errors="backslashreplace")))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file under `folder`, through links too, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name not in _LITTER]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        else:
            yield folder / entry.name


def _common_folder(paths: Iterable[Path]) -> Path:
    with suppress(ValueError):
        return Path(os.path.commonpath({path.parent for path in paths}))
    return Path()  # they are on several of Windows' drives


def _tell_apart(recordings: list[Recording]) -> list[Recording]:
    """Lengthen the names that several files share: by their folders and, if need be, their extensions."""
    for extension in (False, True):
        groups = defaultdict(list)
        for recording in recordings:
            groups[recording.name].append(recording)
        recordings = []
        for group in groups.values():
            if group[1:] and not any(each.segment for each in group):
                root = _common_folder(each.path for each in group)
                group = [replace(each, name=_name(each.path, root, extension=extension)) for each in group]
            recordings += group
    owners: dict[str, Recording] = {}
    for recording in recordings:
        if (owner := owners.setdefault(recording.name, recording)) is not recording:
            raise UsageError(f"{owner} and {recording} would both be named {recording.name}. Rename one.")
    return recordings
