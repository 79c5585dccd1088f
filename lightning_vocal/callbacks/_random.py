"""Python's, NumPy's and PyTorch's global random numbers, taken together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def reseed(device: torch.device, *key: object) -> None:
    """Seed every generator from `key`. Of the accelerators, only this rank's is touched."""
    random.seed(repr(key))  # text is hashed with SHA-512: the same in every process
    np.random.seed(random.getrandbits(32))
    seed = random.getrandbits(63)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def forked_randomness(device: torch.device) -> Iterator[None]:
    """Leave every generator as the block found it."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    on_cpu, on_accelerator = torch.get_rng_state(), accelerator and accelerator.get_rng_state(device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_cpu)
        if accelerator:
            accelerator.set_rng_state(on_accelerator, device)
