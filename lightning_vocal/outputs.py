"""What a command may replace or remove: only files that an earlier one of ours wrote, and never an input."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_vocal.errors import UsageError, require_readable
from lightning_vocal.files import naming, require_writable

RECORD_NAME = ".lightning-vocal.jsonl"
FORMAT_VERSION = 1


class Outputs:
    """A folder that a command writes to, with a hidden record of the files that it wrote there.

    A file counts as ours only while its content is what was recorded. The record has a line for each file
    and is only appended to, so several processes can share a folder, and a kill costs one line at most.

    Args:
        folder: It is made when the first file is written.
        command: Whose files these are. One command never replaces another's.
        overwrite: Whether `check` lets earlier output be replaced.
        inputs: Files that are never replaced or removed, whoever wrote them.
        recognize: Tells by its content whether a file is the output of a release that kept no record. It is
            asked only about files that are older than the folder's record.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        command: str,
        *,
        overwrite: bool = False,
        inputs: Iterable[Path] = (),
        recognize: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        self.folder, self.command, self.overwrite = Path(folder), command, overwrite
        self._inputs, self._recognize = _identities(inputs), recognize
        lines = _read_record(self.folder / RECORD_NAME)
        self._since = min((line["mtime_ns"] for line in lines if "path" in line), default=float("inf"))
        self.lines = [line for line in lines if line.get("command") == command]
        self._versions: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for line in self.lines:
            if "path" in line:
                self._versions[line["path"]].append(line)

    def check(self, paths: Iterable[Path] = ()) -> None:
        """Before the work: refuse unless the folder can be written, and each path is free or replaceable."""
        paths = list(paths)
        for folder in {self.folder, *(path.parent for path in paths)}:
            require_writable(folder)
        for path in paths:
            _check_replaceable(path, self.overwrite, self._inputs, self.owns)

    def owns(self, path: Path) -> bool:
        """Whether this command wrote the file, and nobody has changed it since."""
        if not path.is_file() or path.is_symlink():
            return False
        if self._key(path) in self._versions:
            return self.line_of(path) is not None
        return path.stat().st_mtime_ns < self._since and self._recognize(path)

    def line_of(self, path: Path) -> dict[str, Any] | None:
        """What the record says of the file as it is now."""
        status = path.stat()
        lines = [line for line in self._versions.get(self._key(path), []) if line["size"] == status.st_size]
        same = [line for line in lines if line["mtime_ns"] == status.st_mtime_ns]
        if lines and not same:  # a copy of the folder has other times
            digest = _digest(path)
            same = [line for line in lines if line["sha256"] == digest]
        return same[-1] if same else None

    def earlier(self, under: Path | None = None) -> list[Path]:
        """The recorded files that are still as they were written, in the whole folder or `under` a part."""
        paths = (self.folder / key for key in self._versions)
        return [path for path in paths if path.is_relative_to(under or self.folder) and self.owns(path)]

    def add(self, path: Path, written: Path | None = None, **facts: Any) -> None:
        """Record a file that has just been written, or that `written` is about to be renamed to."""
        status, key = (written or path).stat(), self._key(path)
        content = {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "sha256": _digest(written or path)}
        self._versions[key].append(self.note(path=key, **content, **facts))

    def note(self, **facts: Any) -> dict[str, Any]:
        """Append a line to the record."""
        line = {"format_version": FORMAT_VERSION, "command": self.command, **facts}
        record = self.folder / RECORD_NAME
        with naming(record), record.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(line)}".encode())  # the break comes first, to end a line that was cut
        self.lines.append(line)
        return line

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete those of the paths that are ours and no input, and the subfolders that this leaves empty."""
        for path in paths:
            if self.owns(path) and not _identities([path]) & self._inputs:
                path.unlink()
                with suppress(OSError):
                    for parent in path.parents:
                        if self.folder not in parent.parents:
                            break
                        parent.rmdir()

    def _key(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.folder)).as_posix()


def check_output(
    path: Path, *, overwrite: bool, inputs: Iterable[Path] = (), recognize: Callable[[Path], bool]
) -> None:
    """`Outputs.check` for a single file that says itself who wrote it, so that no record lies beside it."""
    require_writable(path.parent)
    _check_replaceable(path, overwrite, _identities(inputs), recognize)


def _check_replaceable(
    path: Path, overwrite: bool, inputs: set[tuple[int, int]], is_ours: Callable[[Path], bool]
) -> None:
    if not os.path.lexists(path):
        return
    if _identities([path]) & inputs:
        raise UsageError(f"{path} is an input and would be overwritten. Write to another place.")
    if not (path.is_file() and is_ours(path)):
        raise FileExistsError(
            f"{path} exists, and this command did not write it as it is now, so even --overwrite leaves it. "
            "Move it away, or write to another place."
        )
    if not overwrite:
        raise FileExistsError(f"{path} exists. Write to another place, or pass --overwrite.")


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """The same for one file under any link or, where the file system ignores it, any letter case."""
    return {(status.st_dev, status.st_ino) for status in (path.stat() for path in paths if path.exists())}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _read_record(path: Path) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(json.JSONDecodeError, UnicodeError):  # cut by a kill or a full disk
            lines.append(json.loads(text))
            require_readable(str(path), lines[-1]["format_version"], FORMAT_VERSION)
    return lines
