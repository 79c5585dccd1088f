"""The size of a batch, which is its weight among others unless the user gives one."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def count_items(batch: Any) -> int | None:
    """The length of the first tensor, array, or list of names or dicts in `batch`.

    Lightning's `extract_batch_size` counts a scalar tensor as a batch of 1, and does not count names.
    """
    if hasattr(batch, "shape"):
        return batch.shape[0] if len(batch.shape) else None
    if isinstance(batch, list) and set(map(type, batch)) in ({str}, {dict}):
        return len(batch)
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in fields(batch)]
    elif not isinstance(batch, list | tuple):
        return None
    return next((count for count in map(count_items, batch) if count is not None), None)
