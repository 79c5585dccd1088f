"""Finding which row of a batch each item became, since many collate functions sort a batch by length."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def rows_of_items(batch: Any, singles: Sequence[Any]) -> Sequence[int]:
    """Each item's row, given a batch of each item alone. Where no tensor tells, they stay in order.

    A tensor tells if each item's values begin exactly one of its rows, as the lengths of sorted items do.
    """
    for whole, *alone in zip(_tensors(batch), *map(_tensors, singles), strict=False):
        if whole.ndim and len(whole) == len(singles):
            rows = [[at for at, row in enumerate(whole) if _begins(row[None], item)] for item in alone]
            if sorted(rows) == [[at] for at in range(len(singles))]:
                return [at for (at,) in rows]
    return range(len(singles))


def _begins(padded: Tensor, item: Tensor) -> bool:
    return padded.ndim == item.ndim and torch.equal(padded[tuple(map(slice, item.shape))], item)


def _tensors(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)
    else:  # a dataclass or the like
        yield from (part for part in getattr(batch, "__dict__", {}).values() if isinstance(part, Tensor))
