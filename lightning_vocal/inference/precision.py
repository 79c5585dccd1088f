"""Running in a model's own arithmetic, whatever the caller has switched on, and leaving no trace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@contextmanager
def own_math(device: torch.device, tf32: bool) -> Iterator[None]:
    """No gradients, no autocast, TF32 as asked, and `device` current.

    Inference mode is off, so that buffers made during one call can be written during the next, and
    results are ordinary tensors.
    """
    current = torch.cuda.device(device if device.type == "cuda" else -1)  # -1 changes nothing
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast, current, float32_precision(device, tf32):
        yield


@contextmanager
def float32_precision(device: torch.device, tf32: bool) -> Iterator[None]:
    """Set how PyTorch's libraries multiply float32 on `device`; the switches are global, so put them back.

    A switch that was never set reads as its parent does, and writing that value back would pin it. So
    parents go first, and only a switch that does not follow them is written.
    """
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        yield from _switches_of_torch_2_8(tf32 and device.type == "cuda")
        return
    if device.type == "cuda":  # `cudnn` is the parent of all three
        switches = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        wanted = ["tf32" if tf32 else "ieee"]
    else:
        switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        wanted = ["ieee", "none"]
    with ExitStack() as stack:
        if any(switch.fp32_precision not in wanted for switch in switches):
            for switch, values in [(backends, ["none"]), *((switch, wanted) for switch in switches)]:
                if switch.fp32_precision not in values:
                    stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                    switch.fp32_precision = values[0]
        yield


def _switches_of_torch_2_8(tf32: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]
