"""A simulation of rank 0 among many: its collectives, their bytes and its memory, with 2 billion parameters.

A real Trainer runs a GANModule under FSDP2Strategy, in PyTorch's fake process group. Operations on large
tensors run on meta tensors, so their memory is counted and never touched. Every other rank is taken to send
what rank 0 does. Nothing here is a time, and nothing has run on a GPU.

python -m benchmarks.many_ranks
"""

import argparse
import os
import pickle
import tempfile
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.distributed.checkpoint import SavePlan
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from benchmarks.mpi import hide_broken_mpi
from benchmarks.sharded_checkpoints import Large
from lightning_vocal import Clip, FSDP2Strategy, GANModule, SVSValidation
from lightning_vocal.distributed import Ranks
from tests.gan.toys import fit

WIDTH, DEPTH, HELD_OUT = 2560, 40, 2048
LARGE = 2**15  # elements; a shard of a weight has more, even on 512 ranks


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class Giant(Large):
    def __init__(self):
        with torch.device("meta"):
            networks = nn.Sequential(*(Block() for _ in range(DEPTH))), nn.Linear(WIDTH, 1)
        GANModule.__init__(self, *networks, ema_decay=0.999)

    def synthesize(self, batch):
        return [Clip(audio, 44100) for audio in self.generator(batch)]


class Counting(TorchDispatchMode):
    """Counts collectives and the memory of large tensors, and does no arithmetic on those."""

    def __init__(self):
        super().__init__()
        self.counts, self.storages = Counter(), weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the shards
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if func.namespace == "c10d":
            sizes = [sum(t.nbytes for t in tree_leaves(each) if isinstance(t, Tensor)) for each in args]
            self.add("tensor", 0 if "barrier" in str(func) else max(sizes))
            if any(map(self.is_large, tensors)):
                args = tree_map_only(Tensor, lambda tensor: tensor.new_empty(0), args)
        elif func.namespace == "_c10d_functional" and "all_gather" in str(func):  # of `full_tensor`
            self.add("tensor", args[0].nbytes * args[1])
        is_skipped = func.namespace != "c10d" and not func.is_view and any(map(self.is_large, tensors))
        result = self.skip(func, args, kwargs or {}) if is_skipped else func(*args, **kwargs or {})
        if not func.is_view and (is_skipped or "empty" in str(func) or "norm" in str(func)):
            for each in tree_leaves((result, (kwargs or {}).get("out"))):  # or stray memory would hold NaN
                if isinstance(each, Tensor) and not self.is_large(each):
                    each.zero_()
        large = [each.untyped_storage() for each in (*tensors, *tree_leaves(result)) if self.is_large(each)]
        self.storages.update(large)
        if large and not func.is_view:
            self.counts["peak"] = max(self.counts["peak"], sum(each.nbytes() for each in self.storages))
        return result

    def add(self, kind, size):
        self.counts.update({kind: 1, f"{kind} bytes": size})

    def is_large(self, value):
        return isinstance(value, Tensor) and value.numel() >= LARGE and not value.is_meta

    def skip(self, func, args, kwargs):
        if func._schema.is_mutable and "all_gather_copy_in" not in str(func):
            return kwargs.get("out", args[0]) if func._schema.returns else None
        if "all_gather_copy_in" in str(func):
            return args[1].narrow(0, 0, args[3]), args[1]
        if "wait_tensor" in str(func) or "_wrap_tensor" in str(func):
            return args[0]
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, self.allocate, func(*args, **kwargs))

    def allocate(self, like):
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


def as_from(rank, value):
    """What another rank would send. Only a checkpoint's plans and results differ: by their offsets."""

    def moved(offsets, rows):
        return torch.Size([rank * rows, *offsets[1:]])

    if isinstance(value, SavePlan):
        items = []
        for item in value.items:
            offsets = moved(item.index.offset, item.tensor_data.chunk.sizes[0])
            chunk = replace(item.tensor_data.chunk, offsets=offsets)
            if rank and offsets[0] >= item.tensor_data.size[0]:
                continue
            index = replace(item.index, offset=offsets)
            items.append(replace(item, index=index, tensor_data=replace(item.tensor_data, chunk=chunk)))
        return replace(value, items=items)
    if isinstance(value, list) and value and isinstance(value[0], WriteResult):
        copies = pickle.loads(pickle.dumps(value))
        return [
            replace(each, index=replace(each.index, offset=moved(each.index.offset, 1))) for each in copies
        ]
    return value


@contextmanager
def fake_world(ranks, counting):
    """The fake group moves no data, so collectives of Python objects are played here."""

    def gather(into, value, *_, **__):
        counting.add("object", ranks * len(pickle.dumps(value)))
        into[:] = [as_from(rank, value) for rank in range(ranks)]

    def send(objects, *_, **__):
        counting.add("object", len(pickle.dumps(objects)))

    def scatter(scatter_object_output_list, scatter_object_input_list, **_):
        send(scatter_object_input_list)
        scatter_object_output_list[0] = scatter_object_input_list[0]

    def of(trainer):
        counting.add("object", ranks * len(pickle.dumps(0)))
        return Ranks(0, ranks, 0, ranks, tuple(range(ranks)))

    def write(tensor, file, save=torch.save, **options):
        counting.counts["written"] += tensor.nbytes if isinstance(tensor, Tensor) else 0
        save(None if isinstance(tensor, Tensor) else tensor, file, **options)

    os.environ.update(WORLD_SIZE=str(ranks), RANK="0", LOCAL_RANK="0", NODE_RANK="0")
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    played = {
        "all_gather_object": gather,
        "gather_object": lambda obj, object_gather_list, **_: gather(object_gather_list, obj),
        "broadcast_object_list": lambda object_list, *_, **__: send(object_list),
        "scatter_object_list": scatter,
    }
    with (
        mock.patch.multiple(dist, **played),
        mock.patch.object(Ranks, "of", of),
        mock.patch("torch.save", write),
    ):
        yield
    dist.destroy_process_group()


class Phases(Callback):
    """Keeps the counts of the last step, of the last validation and of a save."""

    def __init__(self, counting, folder):
        self.counting, self.folder, self.rows = counting, folder, {}

    def begin(self, name):
        self.rows[name] = self.counting.counts = Counter()

    def on_train_batch_start(self, *_):
        self.begin("step")

    def on_train_start(self, _, module):
        module.on_validation_model_zero_grad = lambda: self.begin("validation")  # before any callback's hook

    def on_train_end(self, trainer, _):
        self.begin("save")
        trainer.save_checkpoint(self.folder / "last.ckpt")
        self.counting.counts = Counter()


def simulate(ranks):
    with ExitStack() as stack:
        folder, counting = Path(stack.enter_context(tempfile.TemporaryDirectory())), Counting()
        stack.enter_context(fake_world(ranks, counting))
        stack.enter_context(counting)
        phases, validation = Phases(counting, folder), SVSValidation(audio_samples=32)
        strategy = FSDP2Strategy([Block], sharded_checkpoints=True, param_dtype=torch.bfloat16)
        held_out = DataLoader([torch.zeros(WIDTH)] * HELD_OUT, 4)
        options = {"devices": 8, "num_nodes": ranks // 8, "limit_val_batches": 1}
        fit(
            Giant(),
            [torch.zeros(1, WIDTH)] * 2,
            held_out,
            strategy=strategy,
            callbacks=[phases, validation],
            **options,
        )
    for name, row in phases.rows.items():
        print(
            f"| {ranks} | {name} | {row['tensor']} | {row['tensor bytes'] / 1e9:.2f} | {row['object']} "
            f"| {row['object bytes'] / 1e6:.2f} | {row['peak'] / 1e9:.2f} | {row['written'] / 1e9:.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    hide_broken_mpi()
    print(f"{sum(each.numel() for each in Giant().parameters()):,} parameters")
    print("| ranks | in a | collectives of tensors | GB | of objects | MB | peak memory, GB | written, GB |")
    for ranks in parser.parse_args().ranks:
        simulate(ranks)


if __name__ == "__main__":
    main()
