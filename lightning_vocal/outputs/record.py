"""The record of what a command wrote. It may replace or remove only those files, and never an input."""

import hashlib
import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_vocal.errors import UsageError, require_readable
from lightning_vocal.files import PART_NAME, atomic_path, naming, part_prefix, require_writable

RECORD_NAME = ".lightning-vocal.jsonl"
INDEX_NAME = "index.pt"  # in the folder of a sharded checkpoint
FORMAT_VERSION = 1

_STALE_SECONDS = 24 * 3600  # a temporary file that has not changed for this long has lost its writer


class Outputs:
    """A folder that a command writes to, with a hidden record of the files that it wrote there.

    A file counts as ours only while its content is what was recorded. The record has a line for each file
    and is only appended to, so several processes can share a folder, and a kill costs one line at most.

    Args:
        folder: It is made when the first file is written.
        command: Whose files these are. One command never replaces another's.
        overwrite: Whether `check` lets earlier output be replaced.
        inputs: Files that are never replaced or removed, whoever wrote them.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        command: str,
        *,
        overwrite: bool = False,
        inputs: Iterable[Path] = (),
    ) -> None:
        self.folder, self.command, self.overwrite = Path(folder), command, overwrite
        self._inputs, self._record = _identities(inputs), _read_record(self.folder / RECORD_NAME)
        self.lines = [line for line in self._record if line.get("command") == command]
        self._parts: dict[Path, dict[str, list[Path]]] = {}  # temporary files, by folder and by prefix
        self._versions: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for line in self.lines:
            if "path" in line:
                self._versions[line["path"]].append(line)

    def check(self, paths: Iterable[Path] = ()) -> None:
        """Refuse, before the work, unless the folder can be written and each path is free or replaceable.

        It also deletes the temporary files that a killed command left of these paths.
        """
        paths = list(paths)
        for folder in {self.folder, *(path.parent for path in paths)}:
            require_writable(folder)
        for path in filter(os.path.lexists, paths):
            if self.is_input(path):
                raise UsageError(f"{path} is an input and would be overwritten. Write to another place.")
            if not self.owns(path):
                raise FileExistsError(
                    f"{path} exists, and this command did not write it as it is now, so even --overwrite "
                    "leaves it. If it is yours or an older release's, move it, or write to another place."
                )
            if not self.overwrite:
                raise FileExistsError(f"{path} exists. Write to another place, or pass --overwrite.")
        for path in paths:
            self._remove_parts(path)

    def is_input(self, path: Path) -> bool:
        return bool(_identities([path]) & self._inputs)

    def owns(self, path: Path) -> bool:
        """Whether this command wrote the file, and nobody has changed it since."""
        if not (file := main_file(path)).is_file() or path.is_symlink():
            return False
        status = file.stat()
        lines = [line for line in self._versions.get(self._key(path), []) if line["size"] == status.st_size]
        if any(line["mtime_ns"] == status.st_mtime_ns for line in lines):
            return True
        return bool(lines) and _digest(file) in (line["sha256"] for line in lines)  # a copy has other times

    def earlier(self) -> list[Path]:
        """The recorded files that are still as they were written."""
        return list(filter(self.owns, (self.folder / key for key in self._versions)))

    @contextmanager
    def writing(self, path: Path, **facts: Any) -> Iterator[Path]:
        """Yield a temporary path to write. It is recorded before it is renamed, in case of a kill between."""
        with atomic_path(path) as temporary:
            yield temporary
            self.add(path, temporary, **facts)

    def write(self, path: Path, content: str | bytes | dict[str, Any]) -> None:
        """Write and record bytes, a dict of tensors, or text in UTF-8 with any stray bytes spelt out."""
        with self.writing(path) as temporary:
            if isinstance(content, dict):
                return save_tensors(content, temporary)
            temporary.write_bytes(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )

    def add(self, path: Path, written: Path | None = None, **facts: Any) -> None:
        """Record a file that has just been written, or that `written` is about to be renamed to."""
        file = written or main_file(path)
        status, key = file.stat(), self._key(path)
        content = {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "sha256": _digest(file)}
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
            if self.owns(path) and not self.is_input(path):
                path.unlink()
                with suppress(OSError):
                    for parent in path.parents:
                        if self.folder not in parent.parents:
                            break
                        parent.rmdir()

    def _key(self, path: Path) -> str:
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            path = Path(os.path.relpath(path, self.folder))
        return path.as_posix()

    def _remove_parts(self, path: Path) -> None:
        """Another process may be writing here, so those of other files go only once they are a day old."""
        if path.parent not in self._parts:
            parts = self._parts.setdefault(path.parent, defaultdict(list))
            for part in path.parent.glob(".*.part"):
                with suppress(OSError):
                    if name := re.fullmatch(PART_NAME, part.name):
                        parts[name[1]].append(part)
                        if part.stat().st_mtime < time.time() - _STALE_SECONDS:
                            part.unlink()
        for part in self._parts[path.parent].pop(part_prefix(path), []):
            part.unlink(missing_ok=True)


def save_tensors(contents: dict[str, Any], path: Path) -> None:
    """`torch.save`, which by itself would report a full disk as a failed assertion."""
    import torch  # here, as the commands read configs before they load it

    try:
        with path.open("wb") as file:
            torch.save(contents, file)
    except RuntimeError as error:
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def is_sharded(path: Path) -> bool:
    return (path / INDEX_NAME).is_file()


def main_file(path: Path) -> Path:
    """`path`, or the index that stands for it if it is a sharded checkpoint."""
    return path / INDEX_NAME if path.is_dir() else path


def delete(path: Path) -> None:
    """Delete a file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Each file's device and inode, which are the same under every link to it and every spelling."""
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
