"""FSDP2Strategy: data-parallel FSDP2 with ordinary checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.distributed import get_backend
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_vocal import compat
from lightning_vocal.callbacks import FSDPReshard
from lightning_vocal.compat import broadcast_from_rank_zero
from lightning_vocal.distributed import keep_lockstep, laid_out_like, reshard, shard_count, whole
from lightning_vocal.errors import UsageError, require, require_count


class FSDP2Strategy(ModelParallelStrategy):
    """Shards each of the module's child networks across the ranks; there is no `configure_model` to write.

    A checkpoint is one file, laid out as on one device, so it opens under any strategy and world size.

    Args:
        wrap: Classes whose instances inside the networks are each sharded, and gathered, by themselves.
        shard_size: Shard within groups of this many ranks, such as one node's, and replicate across them.
            By default all ranks are one group.
        process_group_backend: "nccl" or "gloo"; by default, the one for the device.
        timeout: How long a collective may wait.
    """

    def __init__(
        self,
        wrap: Sequence[type[nn.Module]] = (),
        shard_size: int | None = None,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        super().__init__(
            tensor_parallel_size=1,
            save_distributed_checkpoint=False,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self._wrap = tuple(wrap) if isinstance(wrap, Sequence | set) else (wrap,)
        if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in self._wrap):
            raise UsageError(f"wrap must list classes of nn.Module, not {wrap!r}.")
        require_count("shard_size", 1 if shard_size is None else shard_size, 1)
        self._shard_size = shard_size

    def setup_environment(self) -> None:
        ranks, size = self.num_nodes * self.num_processes, self._shard_size
        require(
            "shard_size", size, not size or ranks % size == 0, f"a divisor of the number of ranks, {ranks}"
        )
        compat.set_data_parallel_size(self, ranks)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert module is not None
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        if fitting:
            if any(compat.lightning_class(each, "WeightAveraging") for each in compat.callbacks_of(trainer)):
                raise UsageError("WeightAveraging cannot average sharded weights. A GANModule has ema_decay.")
            compat.convert_batch_norms(self, module)
        self.precision_plugin.convert_module(module)
        self._shard(module)
        compat.materialize(self, module)
        self.model_to_device()
        broadcast_from_rank_zero(list(module.buffers()))
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        compat.put_callback_first(trainer, FSDPReshard())
        keep_lockstep(trainer)

    def _shard(self, module: LightningModule) -> None:
        mesh = self.device_mesh["data_parallel"]
        if self._shard_size and self._shard_size < self.world_size:
            shape = (self.world_size // self._shard_size, self._shard_size)
            mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=("replicate", "shard"))
        for kind in self._wrap:
            if not any(isinstance(inner, kind) for inner in module.modules()):
                rank_zero_warn(f"FSDP2Strategy's wrap lists {kind.__name__}, but the module holds none.")
        for network in _networks(module):
            if isinstance(network, FSDPModule):  # by `configure_model`, or by an earlier run
                if self._shard_size not in (None, size := shard_count(next(network.parameters()))):
                    raise UsageError(
                        f"shard_size is {self._shard_size}, but a network is already sharded {size} ways."
                    )
                continue
            # One at a time, so that the device never holds a whole network.
            for parameter in network.parameters():
                if not parameter.is_meta and not isinstance(parameter, DTensor):
                    copy = parameter.detach().to(self.root_device)
                    broadcast_from_rank_zero([copy])
                    parameter.detach().copy_(copy)
            for inner in reversed(list(network.modules())):  # children before their parents
                if (inner is network or isinstance(inner, self._wrap)) and not isinstance(inner, FSDPModule):
                    fully_shard(inner, mesh=mesh)
        for inner in module.modules():  # asked for a mean, the Gloo of torch 2.8 gives the sum
            if isinstance(inner, FSDPModule) and get_backend() == "gloo":
                inner.set_force_sum_reduction_for_comms(True)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """True only for weights on the meta device, since restoring late ignores `weights_only`."""
        return self._started_on_meta

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        self._started_on_meta = any(parameter.is_meta for parameter in model.parameters())

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        reshard(self.lightning_module)
        state = self.lightning_module.state_dict()
        state.update({key: self._gather(value) for key, value in state.items()})
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        # PyTorch's get_optimizer_state_dict would take a step to fill in an optimizer that has not yet run.
        state = optimizer.state_dict()
        state["state"] = {
            index: {key: self._gather(value) for key, value in values.items()}
            for index, values in state["state"].items()
        }
        return state

    def _gather(self, value: Any) -> Any:
        """A whole tensor on rank 0's CPU. The other ranks, which write nothing, keep their shard."""
        if not isinstance(value, DTensor):
            return value
        gathered = whole(value)
        return gathered.cpu() if self.is_global_zero else value

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return Strategy.load_checkpoint(self, checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        reshard(self.lightning_module)
        current, state = self.lightning_module.state_dict(), checkpoint["state_dict"]
        for key, value in state.items():
            if isinstance(current.get(key), DTensor):
                state[key] = laid_out_like(value, current[key])
        self.lightning_module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, values in state["state"].items():
                for key, value in values.items():
                    if isinstance(value, Tensor) and value.shape == parameters[index].shape:
                        values[key] = laid_out_like(value, parameters[index])
            optimizer.load_state_dict(state)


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
