"""A second device, "second", that computes on the CPU and follows a GPU's rules.

It refuses what CUDA refuses, which is an operation on tensors of two devices, and on request what Apple's
MPS refuses, which is float64. It counts the operations that it is given, and the host syncs: the places
where the program would stand still until a GPU had caught up.

Importing this file claims PyTorch's one slot for a new backend for good, so it needs a process of its own.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as clipping_foreach_types
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPIES = {aten.copy_, aten._foreach_copy_}
NOT_LAUNCHED = {aten._unsafe_view, aten._local_scalar_dense, aten.empty_like, aten.new_empty}
READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Counts:
    """Host syncs by the line that made them; launched operations and views, which launch nothing, by name."""

    syncs: Counter = field(default_factory=Counter)
    operations: Counter = field(default_factory=Counter)
    views: Counter = field(default_factory=Counter)


_counts = []
_refused_dtypes = set()


@contextmanager
def counting():
    """Yield the `Counts` of what the device does inside the block. Blocks may be nested."""
    _counts.append(Counts())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


@contextmanager
def without_float64():
    _refused_dtypes.update({torch.float64, torch.complex128})
    try:
        yield
    finally:
        _refused_dtypes.clear()


def trainer_options():
    """What puts a `Trainer` on the device."""
    return {"strategy": SingleDeviceStrategy(DEVICE, accelerator=SecondAccelerator()), "devices": 1}


class SecondAccelerator(Accelerator):
    setup_device = teardown = staticmethod(lambda *_: None)
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "second")


class SecondTensor(torch.Tensor):
    """Reports `DEVICE`, and keeps its numbers in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if host.dtype in _refused_dtypes:
            raise TypeError(f"The second device has no {host.dtype}, as MPS has none.")
        self = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Only in inference mode does a composite get here whole. Some have a kernel in Python alone.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE):
            return op._op_dk(COMPOSITE, *args, **kwargs)
        _require_one_device(op, args, kwargs)
        if _syncs(op, args, kwargs):
            _count_sync(op.overloadpacket.__name__)
        launches = not (op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in NOT_LAUNCHED)
        for counts in _counts:
            (counts.operations if launches else counts.views)[op.overloadpacket.__name__] += 1
        with torch.inference_mode(
            args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()
        ):
            return _compute(op, args, kwargs)

    # PyTorch does not dispatch these, as they read a tensor's memory themselves.
    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"{self.host!r} on {DEVICE}"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _on_host(nest):
    return [tensor for tensor in _tensors(nest) if not isinstance(tensor, SecondTensor)]


def _leaves_device(kwargs):
    return torch.device(kwargs.get("device") or DEVICE).type != DEVICE.type


def _require_one_device(op, args, kwargs):
    """As on CUDA, only copies, indices and scalars that are not written to may be on the CPU."""
    if op.overloadpacket in COPIES:
        return
    if op.overloadpacket in INDEXING and not _on_host(args[0]):
        args = args[2:]
    written = _on_host(args[:1]) if op._schema.is_mutable else []
    if written or kwargs.get("generator") or any(tensor.dim() for tensor in _on_host((args, kwargs))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {DEVICE} and cpu.")


def _syncs(op, args, kwargs):
    """Whether CUDA would wait: for a blocking copy either way, or for a result that the host must know."""
    if op.overloadpacket in COPIES:
        return bool(_on_host(args)) and not any(args[2:])
    if op.overloadpacket is aten._to_copy:
        return _leaves_device(kwargs) and not kwargs.get("non_blocking")
    if op.overloadpacket in INDEXING:
        return bool(_on_host(args[1])) or any(index.dtype == torch.bool for index in _tensors(args[1]))
    return not READ_BY_HOST.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _count_sync(cause):
    """Blame the innermost line of this package or, failing that, of Lightning."""
    frames = [frame for frame, _ in traceback.walk_stack(None)] if _counts else []
    places = [f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames]
    for counts in _counts:
        known = [f"{root}{place.split(root)[-1]}" for root in _ROOTS for place in places if root in place]
        counts.syncs[f"{known[0] if known else 'elsewhere'} ({cause})"] += 1


_ROOTS = "lightning_vocal/", "lightning/"


def _compute(op, args, kwargs):
    host_args, host_kwargs = tree_map_only(SecondTensor, lambda tensor: tensor.host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    if op.overloadpacket is aten._to_copy:
        host_kwargs.pop("pin_memory", None)
    result = ON_THE_CPU.get(op.overloadpacket, op)(*host_args, **host_kwargs)
    if _leaves_device(kwargs):
        return result
    given = {}
    if op._schema.is_mutable:
        for tensor in _tensors((args, kwargs)):
            host = getattr(tensor, "host", tensor)
            given[id(host)] = tensor
            if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                tensor.data = SecondTensor(host)
    return tree_map_only(
        torch.Tensor,
        lambda out: given[id(out)] if id(out) in given else SecondTensor(out.resolve_conj()),
        result,
    )


def _convolution_backward(gradient, x, weight, *rest):
    return aten.convolution_backward(gradient, x, weight, [gradient.shape[1]], *rest)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = from_input + from_hidden + sum(_tensors(biases))
    keep, forget, candidate, output = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


# What PyTorch calls on other devices only.
ON_THE_CPU = {
    aten.convolution_overrideable: aten.convolution,
    aten.convolution_backward_overrideable: _convolution_backward,
    aten._thnn_fused_lstm_cell: _lstm_cell,
}


def _create(op, *args, **kwargs):
    if op not in (aten.empty.memory_format, aten.empty_strided.default):
        for counts in _counts:
            counts.operations[op.overloadpacket.__name__] += 1
    return SecondTensor(op(*args, **kwargs | {"device": "cpu", "pin_memory": False}))


def _copy_literal(source, target, non_blocking=False):
    """`torch.tensor(values, device=...)` comes here."""
    _count_sync("torch.tensor")
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


class _Backend(_DummyBackendModule):
    """`torch.second`. The device draws from the CPU's generator, so it has no random state of its own."""

    manual_seed = set_rng_state = synchronize = staticmethod(lambda *_, **__: None)
    get_rng_state = staticmethod(lambda device=None: torch.zeros(1, dtype=torch.uint8))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


_setup_privateuseone_for_python_backend("second", _Backend())
DEVICE = torch.device("second", 0)
torch.__future__.set_swap_module_params_on_conversion(True)  # or `module.to` would make new parameters
optimizer_foreach_types.append(SecondTensor)  # as on CUDA, one operation for a list of tensors
clipping_foreach_types.append(SecondTensor)

# These take no tensor, so `__torch_dispatch__` never sees them.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_literal, "PrivateUse1")
for _op in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default),
    *(aten.hann_window.default, aten.hann_window.periodic, aten.hamming_window.periodic),
    aten.fft_rfftfreq.default,
):
    _library.impl(_op, partial(_create, _op), "PrivateUse1")
