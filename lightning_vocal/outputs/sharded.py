"""Checkpoints that are folders, in which each rank writes and reads its own shards.

The folder's index is the checkpoint as Lightning made it, with a meta tensor for each sharded one, and with
the name of the subfolder where `torch.distributed.checkpoint` has their values. So replacing the index, which
is one rename, replaces the whole checkpoint.
"""

import copy
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_vocal.errors import require_readable
from lightning_vocal.files import atomic_path
from lightning_vocal.outputs.record import INDEX_NAME, delete, is_sharded

SHARDS_KEY = "sharded_tensors"
FORMAT_VERSION = 1

_METADATA_NAMES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    dcp.metadata.__name__: {*dcp.metadata.__all__, "_MEM_FORMAT_ENCODING"},
    "pathlib": {"PosixPath"},
}


def map_tensors(value: Any, function: Callable[[str, Tensor], Any], key: str = "") -> Any:
    """A copy of nested dicts and lists, with `function(key, tensor)` in place of each tensor."""
    if type(value) in (dict, OrderedDict):
        value = copy.copy(value)  # which keeps the versions that a state dict has as an attribute
        value.update({name: map_tensors(each, function, f"{key}/{name}") for name, each in value.items()})
    elif type(value) in (list, tuple):
        value = type(value)(map_tensors(each, function, f"{key}/{at}") for at, each in enumerate(value))
    return function(key, value) if isinstance(value, Tensor) else value


def write_shards(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Write this rank's shards into a new folder, and return the index. All ranks must call it."""
    shards = {}

    def set_aside(key: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        shards[key] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    index = map_tensors(checkpoint, set_aside)
    with _first_failure():
        written = dcp.save(shards, checkpoint_id=folder).storage_data.values()
    files = {folder / each.relative_path for each in written}
    if torch.distributed.get_rank() == 0 and not all(map(Path.exists, files)):
        raise OSError(f"A sharded checkpoint needs a disk that all ranks share, and {folder} is not on one.")
    return index | {SHARDS_KEY: {"format_version": FORMAT_VERSION, "folder": folder.name}}


@contextmanager
def atomic_index(path: Path, shards: Path) -> Iterator[Path]:
    """Yield a temporary path for the index. With it, `shards` in their hidden parent become `path`."""
    home = path if is_sharded(path) and not path.is_symlink() else shards.parent
    with atomic_path(home / INDEX_NAME) as temporary:
        yield temporary
        shards = shards.rename(home / shards.name)
    for earlier in {*home.glob("shards-*"), *home.glob(".*.part")} - {shards}:
        delete(earlier)
    if home != path:
        path.unlink(missing_ok=True)
        home.rename(path)


def read_shards(path: Path, index: dict[str, Any], empty: Callable[..., Tensor] = torch.empty) -> Any:
    """The checkpoint that `index` stands for. Only the parts that the tensors of `empty` hold are read."""
    entry, tensors = index.pop(SHARDS_KEY), dict[str, Tensor]()
    require_readable(str(path), entry["format_version"], FORMAT_VERSION)

    def allocate(key: str, tensor: Tensor) -> Tensor:
        return tensors.setdefault(key, empty(tensor.shape, dtype=tensor.dtype)) if tensor.is_meta else tensor

    checkpoint, reader = map_tensors(index, allocate), dcp.FileSystemReader(path / entry["folder"])
    with (path / entry["folder"] / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]
    with _first_failure(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* single process")
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return checkpoint


@contextmanager
def _first_failure() -> Iterator[None]:
    """Raise a rank's own error. PyTorch wraps them in one that `except Exception` does not catch."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch's reader would run any code that the shards' metadata names."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_NAMES.get(module.replace("pathlib._local", "pathlib"), ()):
            raise RuntimeError(f"Its metadata names {module}.{name}, which is never loaded.")
        return super().find_class(module, name)
