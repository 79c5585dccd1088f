"""FSDP2 outside a training step. Each function does nothing to a model that FSDP2 has not sharded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_vocal.compat import (
    clear_forward_state,
    has_gathered,
    initialize_as_root,
    is_initialized,
    no_reshard_after_forward,
)


def reshard(model: nn.Module) -> None:
    """Leave `model` as a training step does: sharded, with no forward waiting for its backward.

    This is no collective, so one rank may call it alone. It keeps gradients. It does not empty the CUDA
    cache, as FSDP2's side streams may still be using what was just freed.
    """
    forget_forwards(model)
    for module in _sharded_modules(model):
        module.reshard()


def forget_forwards(model: nn.Module) -> None:
    """Drop FSDP2's record of the forwards, which would steer the next backward's prefetching."""
    for module in _sharded_modules(model):
        clear_forward_state(module)


def prepare_for_inference(model: nn.Module) -> None:
    """Make forward passes under `torch.inference_mode` safe for later training. All ranks must call it.

    FSDP2 makes the tensors for its whole parameters in the first forward and keeps them for good. Made in
    inference mode they could never be trained, so they are made here, one module at a time.
    """
    reshard(model)
    with torch.inference_mode(False), torch.no_grad():
        for module in _sharded_modules(model):
            # Outermost first: or a `generate` method that calls the blocks would make each of them a root.
            if not any(map(is_initialized, _sharded_modules(module))):  # type: ignore[arg-type]
                initialize_as_root(module)
            if not has_gathered(module):
                module.unshard()
                module.reshard()


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Give every rank the whole model, so that its forwards are no collectives. All ranks must enter."""
    prepare_for_inference(model)
    modules = _sharded_modules(model)
    try:
        with no_reshard_after_forward(modules):
            for module in modules:
                module.unshard()
            yield
    finally:
        reshard(model)


def _sharded_modules(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]
