"""Count each kernel's launches, bytes and arithmetic for 32 windows in fp16. It needs no GPU.

Bytes are those of its arguments and its result, each once. Arithmetic is that of its matrix products.
"""

from collections import Counter, defaultdict
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from benchmarks.inference_inputs import EMBEDDING, markdown, segmentation
from lightning_vocal.inference import Embedder, Segmenter
from lightning_vocal.inference.model import Model


def record(math, device):
    """`(model, op's name, arguments, options, tf32, result)` for each launch; no kernel is run."""
    calls, run = [], Model._op

    def spy(model, op, slot, *args, exact=False, **options):
        result = run(model, op, slot, *args, exact=exact, **options)
        name = op.kernel.__module__.rsplit(".")[-1]
        calls.append((type(model).__name__, name, args, options, model._tf32 and not exact, result))
        return result

    with (
        mock.patch.object(Model, "_op", spy),
        mock.patch.object(JITFunction, "run"),
        mock.patch("lightning_vocal.inference.model._require_triton"),
    ):
        options = {"device": device, "math": math, "backend": "triton", "cuda_graph": False}
        Segmenter.from_pretrained(segmentation(), **options)(torch.zeros(32, 160_000))
        Embedder.from_pretrained(EMBEDDING, **options)(torch.zeros(32, 998, 80), torch.ones(32, 3, 125))
    return calls


def work(name, args, result):
    products = {"conv_pool": 3, "instance_norm": 0, "stats_pool": 0}.get(name, 1)  # for each row of results
    return {
        "MB": sum(x.nbytes for x in [*args, result] if x is not None) / 1e6,
        "GFLOP": 2 * products * result[..., 0].numel() * args[1].numel() / 1e9,
    }


if __name__ == "__main__":
    totals = defaultdict(Counter)
    for model, name, args, _, _, result in record("fp16", "cpu"):
        totals[model, name].update({"launches": 1} | work(name, args, result))
    print(markdown([{"model": model, "kernel": name, **row} for (model, name), row in totals.items()]))
