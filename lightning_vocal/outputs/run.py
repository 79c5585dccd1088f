"""A run's folder: its lock, the configs and checkpoints that `fit` wrote there, and where the run stands.

A fit that has trained a batch notes in the folder's record which earlier checkpoints it descends from. The
current checkpoint is the one with the most steps among those and the ones written since. So checkpoints that
were abandoned by going back to an earlier one, and a user's files, are never resumed by accident.
"""

import math
import os
import pickle
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_vocal import locks
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path, require_writable
from lightning_vocal.outputs.record import Outputs, main_file

CONFIG_HEADER = "# Saved by lightning-vocal fit."
UNTRUSTED = (
    "{} is damaged, or holds objects that could run code when loaded. "
    "If you trust it, add `--weights_only false`."
)
DAMAGE = (RuntimeError, EOFError, IndexError, KeyError, OSError)  # from torch.load, by where a file is cut

_LOCK_NAME = ".lightning-vocal.lock"
_LOCK_WAIT = 6  # seconds; a killed run's loading processes hold the lock for up to 5


class RunFolder(Outputs):
    """The outputs of `fit`. `homes` are the folders for checkpoints; by default `checkpoints` inside it."""

    def __init__(self, folder: Path, homes: Sequence[Path] = ()) -> None:
        super().__init__(folder, "fit")
        self.homes = list(homes) or [folder / "checkpoints"]
        self._since = min((line["mtime_ns"] for line in self._record if "path" in line), default=math.inf)

    def owns(self, path: Path) -> bool:
        """As the record says or, for a file older than the record, whether release 0.1.0 wrote it."""
        if self._key(path) in self._versions or not path.is_file() or path.is_symlink():
            return super().owns(path)
        return path.stat().st_mtime_ns < self._since and _is_first_release_output(self.folder, path)

    @property
    def starts(self) -> list[dict[str, Any]]:
        """The record's lines for each start of `fit`, since the run last began afresh."""
        notes = [line for line in self.lines if "keeps" in line]
        return notes[max((at for at, note in enumerate(notes) if note["afresh"]), default=0) :]

    def files(self, pattern: str = "*.ckpt") -> list[Path]:
        return sorted({path for home in self.homes for path in home.glob(pattern)})

    def branch(self) -> list[Path]:
        """The checkpoints that the run descends from, deleted ones too. Without a record, all that exist."""
        if not self.starts:
            return self.files()
        lines, start = self.lines, self.starts[-1]
        since = lines[max(at for at, line in enumerate(lines) if line is start) :]
        names = [*start["keeps"], *(line["path"] for line in since if "step" in line)]
        return [Path(os.path.normpath(self.folder / name)) for name in dict.fromkeys(names)]

    def current(self, weights_only: bool = True) -> Path | None:
        """The checkpoint with the most steps that training can go on from; None if there never was one."""
        branch = self.branch()
        for path in self.files():
            if path not in branch and not path.is_symlink() and not self.owns(path):
                warnings.warn(f"Passing over {path}, which this run did not write.", stacklevel=1)
        steps = checkpoint_steps(branch, weights_only)
        if branch and not steps:
            raise UsageError(
                f"No checkpoint of the run in {self.folder} is whole and has optimizers. "
                "Name one with --ckpt_path, or start again with --overwrite."
            )
        return max(steps, key=lambda path: (steps[path], path.stat().st_mtime_ns), default=None)

    def began_from(self, checkpoint: Path) -> bool:
        return bool(self.starts) and self.starts[0]["origin"] == self._place(checkpoint)

    def note_start(self, start: Path | None, keeps: Sequence[Path], afresh: bool) -> None:
        names = [self._place(path) for path in (*keeps, start) if path]
        self.note(keeps=names, afresh=afresh, origin=self._place(start) if start and afresh else None)

    def free_path(self, path: Path) -> Path:
        """`path`, or a name like it if a file that is not ours is there."""
        free, number = path, 0
        while free.exists() and not free.is_symlink() and not self.owns(free):
            number += 1
            free = path.with_stem(f"{path.stem}-v{number}")
        return free

    def _place(self, path: Path) -> str:
        """A checkpoint's path, relative if it is inside the folder, so that the folder can be moved."""
        path = path.resolve()
        return (path.relative_to(self.folder) if path.is_relative_to(self.folder) else path).as_posix()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Refuse a folder that cannot be written, or that another fit is using. A kill frees the lock."""
    require_writable(folder)
    try:
        held = locks.acquire(folder / _LOCK_NAME, _LOCK_WAIT)
    except TimeoutError:
        raise UsageError(f"Another fit is running in {folder}. Stop it, or choose another --out.") from None
    with held:
        yield


def current_checkpoint(folder: Path) -> Path | None:
    """The checkpoint that `fit --resume` would go on from, or None if `folder` is no run's or has none."""
    run = RunFolder((folder.parent if folder.name == "checkpoints" else folder).resolve())
    try:
        return run.current()
    except UsageError:
        if run.starts and not any(map(Path.exists, run.branch())):
            raise
        return None  # weights alone will do for the caller, who looks for them itself


def checkpoint_steps(paths: Sequence[Path], weights_only: bool) -> dict[Path, int]:
    """The step of each checkpoint that exists, is whole and has optimizers."""
    steps = {}
    for path in filter(Path.exists, paths):
        try:
            checkpoint = _peek(path, weights_only)
        except pickle.UnpicklingError:  # passing over it would silently lose its steps
            raise UsageError(UNTRUSTED.format(path)) from None
        except DAMAGE:
            warnings.warn(f"Passing over {path}, which cannot be read as a checkpoint.", stacklevel=1)
        else:
            if isinstance(checkpoint, dict) and "optimizer_states" in checkpoint:
                steps[path] = checkpoint["global_step"]
    return steps


def saved_configs(folder: Path) -> list[Path]:
    """The configs that `fit` saved in a folder, oldest first. A user's own are not among them."""
    paths = [path for path in folder.glob("config*.yaml") if re.fullmatch(r"config(_\d+)?", path.stem)]
    return [path for path in sorted(paths, key=_number) if CONFIG_HEADER.encode() in path.read_bytes()]


def save_config(folder: Path, text: str) -> Path | None:
    """Write config.yaml, or else config_2.yaml and so on, unless the latest is the same."""
    content, configs = f"{CONFIG_HEADER}\n{text}".encode(), saved_configs(folder)
    if configs and configs[-1].read_bytes() == content:
        return None
    number = _number(configs[-1]) if configs else 1
    while (path := folder / (f"config_{number}.yaml" if number > 1 else "config.yaml")).exists():
        number += 1
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)
    return path


def _number(config: Path) -> int:
    return int(config.stem.partition("_")[2] or 1)


def _peek(path: Path, weights_only: bool = True) -> Any:
    import torch  # here, as the commands read configs before they load it

    return torch.load(main_file(path), map_location="cpu", mmap=True, weights_only=weights_only)


def _is_first_release_output(folder: Path, path: Path) -> bool:
    """Whether release 0.1.0 wrote a file: its configs have a header, and a checkpoint holds its own path."""
    if path.suffix != ".ckpt":
        return path in saved_configs(folder)
    try:
        states = [state for state in _peek(path)["callbacks"].values() if isinstance(state, dict)]
    except (*DAMAGE, pickle.UnpicklingError, TypeError):
        return False
    return any(str(path) in (state.get("best_model_path"), state.get("last_model_path")) for state in states)
