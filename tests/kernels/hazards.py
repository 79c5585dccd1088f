"""Two faults that Triton's interpreter hides: races between programs, and offsets that overflow."""

import sys
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

LARGEST_GRID = (2**31 - 1, 65_535, 65_535)


class Race(AssertionError):
    """A launch whose result would depend on the order of its programs."""


def refuse_races(monkeypatch):
    """Make a launch raise if one program writes an element that another writes or reads.

    The interpreter runs programs one by one, so it gives such a kernel one of its many possible results.
    """
    loads, stores, run = defaultdict(list), defaultdict(list), GridExecutor.__call__

    def watch(name, accesses, mask_at):
        access = getattr(InterpreterBuilder, name)

        def watched(builder, *args):
            pointers, mask = np.broadcast_arrays(args[0].data, args[mask_at].data)
            accesses[builder.grid_idx].append(pointers[mask.astype(bool)])
            return access(builder, *args)

        monkeypatch.setattr(InterpreterBuilder, name, watched)

    def checked(executor, *args, **kwargs):
        loads.clear()
        stores.clear()
        run(executor, *args, **kwargs)
        own = {program: np.unique(np.concatenate(parts)) for program, parts in stores.items()}
        written, writers = np.unique(np.concatenate([*own.values()]), return_counts=True)
        if (writers > 1).any():
            raise Race(f"Two programs of {executor.fn.__name__} write one element.")
        for program, parts in loads.items():
            near = np.concatenate([part[(written[0] <= part) & (part <= written[-1])] for part in parts])
            if not np.isin(near[np.isin(near, written)], own.get(program, [])).all():
                raise Race(f"Program {program} of {executor.fn.__name__} reads what another writes.")

    watch("create_masked_load", loads, 1)
    watch("create_masked_store", stores, 2)
    monkeypatch.setattr(GridExecutor, "__call__", checked)


def run_last_program(kernel, grid, args, options):
    """Do the integer arithmetic of a launch's last program, exactly, and raise if 32 bits do not hold it.

    It touches no memory, so the tensors may be fake. Offsets rise with a program's place and move one way
    with a loop's counter, so it takes only the first and the last turn of a long loop.
    """
    assert all(size <= most for size, most in zip(grid, LARGEST_GRID, strict=False)), f"grid {grid}"
    compute = InterpreterBuilder.binary_op

    def exact(builder, left, right, op):
        result = compute(builder, left, right, op)
        may_wrap = result.data.dtype == np.int32 and op in (np.add, np.subtract, np.multiply)
        if may_wrap and (op(left.data.astype(np.int64), right.data) != result.data).any():
            raise OverflowError(f"An offset of {kernel.__name__} passes 32 bits.")
        return result

    def last(builder, *_):
        builder.grid_idx = tuple(size - 1 for size in (*grid, 1, 1)[:3])

    def zeros(builder, pointers, *_):
        kind = pointers.get_element_ty()
        return TensorHandle(np.zeros(pointers.data.shape, kind.name.replace("fp", "float")), kind)

    def ends(*bounds):
        turns = range(*bounds)
        return turns if len(turns) <= 8 else (turns[0], turns[-1])

    replaced = {"create_masked_load": zeros, "create_masked_store": lambda *_: None}
    with (
        mock.patch.multiple(InterpreterBuilder, binary_op=exact, set_grid_idx=last, **replaced),
        mock.patch.object(sys.modules[kernel.fn.__module__], "range", ends, create=True),
        mock.patch.object(sys.modules[GridExecutor.__module__], "range", ends, create=True),
    ):
        stand_ins = [torch.zeros(1, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in args]
        kernel[(1,)](*stand_ins, **options)
