"""Seeding, saving and restoring the global random generators of Python, NumPy and PyTorch."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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


def random_state(device: torch.device) -> dict[str, Any]:
    """The global generators' states, in types that `weights_only=True` loads."""
    numpy: Any = np.random.get_state()
    if isinstance(numpy, tuple):  # a bit generator other than the default gives a dict
        numpy = (numpy[0], numpy[1].tolist(), *numpy[2:])
    state = {"python": random.getstate(), "numpy": numpy, "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def has_drawn_since(state: Mapping[str, Any], device: torch.device) -> bool:
    """Whether any generator has moved on from `state`."""
    pairs = zip(state.values(), random_state(device).values(), strict=True)
    return not all(torch.equal(a, b) if isinstance(a, torch.Tensor) else repr(a) == repr(b) for a, b in pairs)


@contextmanager
def forked_randomness(device: torch.device) -> Iterator[None]:
    """Leave every generator as the block found it."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
