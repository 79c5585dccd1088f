"""Finding recordings in folders, file lists and Kaldi's wav.scp: the one way that commands read input."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_vocal.errors import UsageError
from lightning_vocal.files import unescaped

# The last three cannot be decoded. They are found so that they are reported, not silently left out.
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".caf", ".w64"),
    *(".m4a", ".aac", ".wma"),
)

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, order=True, slots=True)
class Recording:
    """A file or a part of one, and its name: its Kaldi id, or its relative path without the extension."""

    name: str
    path: Path
    segment: tuple[float, ...] = ()  # the start and end in seconds, if Kaldi's `segments` cuts it out

    def __str__(self) -> str:
        return f"{self.path} (segment {self.name})" if self.segment else str(self.path)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.path))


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
        source = _absolute(given)
        is_scp = source.is_file() and source.suffix.lower() == ".scp"
        if not source.exists():
            raise FileNotFoundError(f"{given} does not exist.")
        if source.is_dir():
            recordings = [Recording(_name(path, source), path) for path in _walk(source, suffixes)]
        elif source.suffix.lower() in suffixes:
            recordings = [Recording(_name(source, source.parent), source)]
        else:
            recordings = _read_scp(source, distinct) if is_scp else _read_list(source, suffixes)
        if not recordings:
            raise UsageError(f"{given} holds no recordings ({', '.join(suffixes)}).")
        if not missing_ok and (missing := [str(path) for _, path in recordings if not path.exists()]):
            raise FileNotFoundError("\n  ".join([f"{given} names files that do not exist:", *missing]))
        for recording in recordings:  # a wav.scp may give one file several ids
            found.setdefault(recording if is_scp else recording.path, recording)
    return sorted(_tell_apart(found.values()) if distinct else found.values())


def _absolute(path: StrPath) -> Path:
    """An absolute path without "..". Links are otherwise kept, since users name files by them."""
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises on a name like "~take.wav")
    return path.parent.resolve().joinpath(path.name) if ".." in path.parent.parts else path


def _name(path: Path, root: Path, *, extension: bool = False) -> str:
    relative = path.relative_to(root)
    text = (relative if extension else relative.parent / relative.stem).as_posix()
    # macOS decomposes accents and kana, and an unpacked archive can leave bytes that are not UTF-8.
    return unicodedata.normalize("NFC", unescaped(os.fsencode(text).decode(errors="backslashreplace")))


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def _walk(folder: Path, suffixes: Collection[str], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every recording under `folder`, through links too, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not _is_litter(entry.name)]
    for entry in entries:
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, suffixes, (*above, real))
        elif path.suffix.lower() in suffixes:
            yield path


def _lines(source: Path) -> Iterator[tuple[str, str]]:
    """Yield where each line is, for messages, and its text. Blank lines and empty rows are left out."""
    try:
        with source.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UnicodeError
                if re.search(r'[^\s|,;"]', line):
                    yield f"{source}, line {number}", line.strip()
    except UnicodeError:
        raise UsageError(
            f"{source} has no recording's extension and is not UTF-8 text. If it is a list, save it as UTF-8."
        ) from None


def _read_list(source: Path, suffixes: Collection[str]) -> list[Recording]:
    """Lines that start with a path. It ends at its extension, so it may hold spaces and commas."""
    extension = "|".join(map(re.escape, suffixes))
    entry = re.compile(rf"""(["']?)([^|\t]+?(?:{extension}))\1\s*(?:[|\t,;]|$)""", re.IGNORECASE)
    paths: list[Path] = []
    for where, line in _lines(source):
        if match := entry.match(line):
            path = _locate(match[2].replace('""', '"') if match[1] else match[2], source, where)
            is_comment = line.startswith("#") and not path.exists()
            if not is_comment and not path.name.startswith("._"):
                paths.append(path)
        elif line.startswith("#") or line.endswith(".DS_Store"):
            continue
        elif paths or re.search(r"\.[A-Za-z]\w{1,3}\b", line):  # anything else above the entries is a heading
            raise UsageError(
                f"{where}: expected a recording's path first, as in `path|text`, but found {line[:200]!r}. "
                "A list of `id path` lines must have a name that ends in .scp."
            )
    root = _common_folder([path for path in paths if path.exists()] or paths) if paths else source
    return [Recording(_name(path, root if root in path.parents else path.parent), path) for path in paths]


def _read_scp(source: Path, distinct: bool) -> list[Recording]:
    """Lines of `id path`."""
    recordings = []
    paths: dict[str, Path] = {}
    for where, line in _lines(source):
        if line.startswith("#"):
            continue
        name, *rest = line.split(maxsplit=1)
        name = unicodedata.normalize("NFC", name)
        if not rest:
            raise UsageError(f"{where}: expected `id path`, but found {line[:200]!r}.")
        if rest[0].endswith("|"):
            raise UsageError(
                f"{where}: {name} is a command, and commands are never run. List a file instead."
            )
        path = _locate(re.sub(r"""^(["'])(.*)\1$""", r"\2", rest[0]), source, where)
        if paths.setdefault(name, path) != path and distinct:
            raise UsageError(f"{where}: the id {name} already stands for {paths[name]}.")
        recordings.append(Recording(name, path))
    return recordings


def _locate(text: str, source: Path, where: str) -> Path:
    """The file that a list means. People write it relative to the list, Kaldi to the working folder."""
    portable = text.replace("\\", "/")
    spellings = [
        text,
        portable,
        unicodedata.normalize("NFC", portable),
        unicodedata.normalize("NFD", portable),
    ]
    for spelling in dict.fromkeys(spellings):
        candidates = dict.fromkeys([_absolute(source.parent / spelling), _absolute(spelling)])
        existing = [path for path in candidates if os.path.exists(path)]  # noqa: PTH110 (never raises)
        if len(existing) == 2 and not existing[0].samefile(existing[1]):
            raise UsageError(f"{where}: {text} could be {existing[0]} or {existing[1]}. Give its full path.")
        if existing:
            return existing[0]
    return _absolute(source.parent / portable)


def _common_folder(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in paths}))


def _tell_apart(recordings: Iterable[Recording]) -> list[Recording]:
    """Lengthen the names that several files share: by their folders and, if need be, their extensions."""
    for extension in (False, True):
        groups = defaultdict(list)
        for name, path in recordings:
            groups[name].append(path)
        recordings = []
        for name, paths in groups.items():
            root = _common_folder(paths)
            recordings += [
                Recording(_name(path, root, extension=extension) if paths[1:] else name, path)
                for path in paths
            ]
    owners: dict[str, Path] = {}
    for name, path in recordings:
        if name in owners:
            raise UsageError(f"{owners[name]} and {path} would both be named {name}. Rename one.")
        owners[name] = path
    return list(recordings)
