"""FSDP2Strategy: data-parallel FSDP2, with checkpoints that are one file or a folder of shards."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.distributed import get_backend
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, empty
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint as recompute

from lightning_vocal import compat
from lightning_vocal.callbacks import FSDPReshard
from lightning_vocal.distributed import keep_lockstep, laid_out_like, local, shard_count, whole
from lightning_vocal.errors import UsageError, require, require_choice, require_count
from lightning_vocal.files import part_prefix
from lightning_vocal.outputs import delete
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO, is_url
from lightning_vocal.outputs.sharded import map_tensors, write_shards


class FSDP2Strategy(ModelParallelStrategy):
    """Shards each of the module's child networks across the ranks; there is no `configure_model` to write.

    A checkpoint is one file, laid out as on one device, so it opens under any strategy and world size.

    Args:
        wrap: Classes whose instances inside the networks are each sharded, and gathered, by themselves.
        shard_size: Shard within groups of this many ranks, such as one node's, and replicate across them.
            By default all ranks are one group.
        sharded_checkpoints: Each rank writes and reads its own shards, in a folder on a disk that all share.
        param_dtype: Gather the weights in this type. Gradients are still reduced in float32.
        checkpoint_activations: Classes whose instances compute their activations again in the backward pass.
        process_group_backend: "nccl" or "gloo"; by default, the one for the device.
        timeout: How long a collective may wait.
    """

    saves_shards = True  # wherever they are in a checkpoint, so a GANModule does not gather its average

    def __init__(
        self,
        wrap: Sequence[type[nn.Module]] = (),
        shard_size: int | None = None,
        *,
        sharded_checkpoints: bool = False,
        param_dtype: torch.dtype | None = None,
        checkpoint_activations: Sequence[type[nn.Module]] = (),
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        super().__init__(tensor_parallel_size=1, process_group_backend=process_group_backend, timeout=timeout)
        require_count("shard_size", 1 if shard_size is None else shard_size, 1)
        require_choice("sharded_checkpoints", sharded_checkpoints, (False, True))
        require_choice("param_dtype", param_dtype, (None, torch.bfloat16, torch.float16, torch.float32))
        self._wrap = _classes("wrap", wrap)
        self._recomputed = _classes("checkpoint_activations", checkpoint_activations)
        self._shard_size, self._writes_folders, self._dtype = shard_size, sharded_checkpoints, param_dtype

    def setup_environment(self) -> None:
        ranks, size = self.num_nodes * self.num_processes, self._shard_size
        require(
            "shard_size", size, not size or ranks % size == 0, f"a divisor of the number of ranks, {ranks}"
        )
        self._data_parallel_size = ranks
        super().setup_environment()
        mesh, self._is_sharded = self.device_mesh["data_parallel"], False
        if size and size < ranks:
            names = "replicate", "shard"
            mesh = init_device_mesh(self.root_device.type, (ranks // size, size), mesh_dim_names=names)
        self._mesh, placements = mesh, [Replicate(), Shard(0)][-mesh.ndim :]
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io = AtomicCheckpointIO()
        if isinstance(self.checkpoint_io, AtomicCheckpointIO):
            self.checkpoint_io.empty_shard = partial(empty, device_mesh=mesh, placements=placements)
        elif self._writes_folders:
            raise UsageError("sharded_checkpoints cannot be used with a CheckpointIO of your own.")

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._sharded_module()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        compat.put_callback_first(trainer, FSDPReshard())
        keep_lockstep(trainer)

    def _sharded_module(self) -> nn.Module:
        """The module, with no parameter gathered. A run's first call shards it and puts it on the device."""
        module = self.lightning_module
        assert module is not None
        if not self._is_sharded:
            self._is_sharded, fitting = True, module.trainer.state.fn == "fit"
            if fitting and self._layer_sync:  # `Trainer(sync_batchnorm=True)`
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            self._shard(module)
            compat.materialize(module, self.root_device)
            self.model_to_device()
            compat.broadcast_from_rank_zero(list(module.buffers()))
            for averager in compat.weight_averagers(module.trainer) if fitting else ():
                compat.shard_average(averager, module)
        compat.reshard(module)
        return module

    def _shard(self, module: nn.Module) -> None:
        for kind in (*self._wrap, *self._recomputed):
            if not any(isinstance(inner, kind) for inner in module.modules()):
                rank_zero_warn(f"FSDP2Strategy lists {kind.__name__}, but the module holds none.")
        # Autocast rounds only what each operation can bear. Rounded to bfloat16, a pitch is 7 cents off.
        casts = not self.precision_plugin.precision.endswith("mixed")
        policy = MixedPrecisionPolicy(self._dtype, self._dtype and torch.float32, cast_forward_inputs=casts)
        for network in _networks(module):
            if isinstance(network, FSDPModule):  # by `configure_model`, or by an earlier run
                size, dtype = shard_count(next(network.parameters())), compat.gathered_dtype(network)
                if self._shard_size not in (None, size) or self._dtype not in (None, dtype):
                    raise UsageError(f"A network is already sharded {size} ways, with param_dtype={dtype}.")
                continue
            # One at a time, so that the device never holds a whole network.
            for parameter in network.parameters():
                if not parameter.is_meta and not isinstance(parameter, DTensor):
                    copy = parameter.detach().to(self.root_device)
                    compat.broadcast_from_rank_zero([copy])
                    parameter.detach().copy_(copy)
            for inner in reversed(list(network.modules())):  # children before their parents
                if (inner is network or isinstance(inner, self._wrap)) and not isinstance(inner, FSDPModule):
                    fully_shard(inner, mesh=self._mesh, mp_policy=policy)
        for inner in module.modules():
            if isinstance(inner, self._recomputed) and getattr(inner.forward, "func", None) is not recompute:
                inner.forward = partial(recompute, inner.forward, use_reentrant=False)
            if isinstance(inner, FSDPModule) and get_backend() == "gloo":
                inner.set_force_sum_reduction_for_comms(True)  # asked for a mean, torch 2.8 gives the sum

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """Restoring late would ignore `weights_only`, so `load_model_state_dict` shards the module."""
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._to_save(self._sharded_module().state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        # PyTorch's get_optimizer_state_dict would take a step to fill in an optimizer that has not yet run.
        return self._to_save(optimizer.state_dict())

    def _to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        """For one file, whole tensors on rank 0's CPU. The other ranks, which write nothing, keep a shard."""

        def gather(_: str, tensor: Tensor) -> Tensor:
            gathered = whole(tensor)
            return gathered.cpu() if self.is_global_zero and gathered is not tensor else local(tensor)

        return state if self._writes_folders else map_tensors(state, gather)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        io = self.checkpoint_io
        if not (self._writes_folders and isinstance(io, AtomicCheckpointIO)):
            return Strategy.save_checkpoint(self, self._to_save(checkpoint), filepath, storage_options)
        if is_url(filepath) or storage_options is not None:
            raise UsageError(f"A sharded checkpoint needs a local path and no storage_options: {filepath}")
        path = Path(filepath).absolute()
        shards = self.broadcast(path.parent / f"{part_prefix(path)}.part" / f"shards-{uuid.uuid4().hex}")
        try:
            index = write_shards(checkpoint, shards)
            if self.is_global_zero:
                io.write(index, path, shards)
        finally:
            if self.is_global_zero:
                delete(shards.parent)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = Strategy.load_checkpoint(self, checkpoint_path, *args, **kwargs)
        # Steps and scores are kept as they come, and must outlive a file that is only mapped.
        return map_tensors(checkpoint, lambda _, tensor: tensor if tensor.ndim else tensor.clone())

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self._sharded_module()
        # WeightAveraging keeps its average as the first, and loads the second by itself.
        for state in (checkpoint["state_dict"], checkpoint.get("current_model_state", {})):
            for key, current in module.state_dict().items():
                if key in state and isinstance(current, Tensor):
                    state[key] = laid_out_like(state[key], current)
        module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, values in state["state"].items():
                for key, value in values.items():
                    if isinstance(value, Tensor) and value.shape == parameters[index].shape:
                        values[key] = laid_out_like(value, parameters[index])
            optimizer.load_state_dict(state)


def _classes(name: str, given: Any) -> tuple[type[nn.Module], ...]:
    kinds = tuple(given) if isinstance(given, Sequence | set) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds):
        raise UsageError(f"{name} must list classes of nn.Module, not {given!r}.")
    return kinds


def _networks(module: nn.Module) -> list[nn.Module]:
    """The children to shard, after checking that every trainable parameter is in exactly one of them."""
    networks = list(dict.fromkeys(_callable_children(module)))
    owners: dict[Tensor, int] = {}
    for network in networks:
        for parameter in network.parameters():
            owners[parameter] = owners.get(parameter, 0) + 1
    for name, parameter in module.named_parameters():
        if owners.get(parameter, 0) > 1:
            raise UsageError(
                f"FSDP2Strategy cannot shard {name}, which two networks share. Join them in one."
            )
        if parameter not in owners and parameter.requires_grad:
            raise UsageError(f"FSDP2Strategy cannot train {name}: move it into the network that uses it.")
    return networks


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """The children that have weights and a `forward`, found also inside containers that have none."""
    for child in module.children():
        if type(child).forward is nn.Module.forward and "forward" not in vars(child):
            yield from _callable_children(child)
        elif any(True for _ in child.parameters()):
            yield child
