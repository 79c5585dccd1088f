"""Both models on this GPU, in every configuration, beside plain PyTorch. Writes OUT/inference.{md,json}."""

import json
import statistics
import sys
import time
import traceback
from functools import partial
from itertools import product
from unittest import mock

import torch
from safetensors.torch import load_file

from benchmarks.inference_inputs import EMBEDDING, markdown, output_folder, recording, segmentation, windows
from benchmarks.plain_models import PyanNet, ResNet34
from lightning_vocal.inference import Embedder, Segmenter
from lightning_vocal.inference.backends import describe_machine
from lightning_vocal.inference.precision import DTYPES, own_math
from lightning_vocal.kernels.ops.conv2d import conv2d

REHEARSAL = sys.argv[-1] == "cpu"  # as in `--device cpu`: the same steps, at toy sizes
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
BATCHES = (1,) if REHEARSAL else (1, 32, 256)
SPEAKERS = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1.0]])


def maths(model):
    return ["fp32"] if REHEARSAL else model._MATHS


def measure(model, inputs, repeats=9):
    """Median milliseconds of each step, by the wall clock, from pinned memory and back to the host."""
    steps = {
        "upload ms": lambda xs: [x.to(DEVICE, non_blocking=True) for x in xs],
        "compute ms": lambda xs: model(*xs),
        "download ms": lambda result: result.cpu(),
    }
    inputs, times = [x if REHEARSAL else x.pin_memory() for x in inputs], {name: [] for name in steps}
    for _ in range(1 if REHEARSAL else 2 + repeats):
        value = inputs
        for name, step in steps.items():
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            value = step(value)
            torch.get_device_module(DEVICE).synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    row = {name: statistics.median(values[-repeats:]) for name, values in times.items()}
    return row | {"windows/s": round(1000 * len(value) / sum(row.values()))}, value


def errors(result, expected):
    row = {"max error": (result - expected).abs().max().item()}
    if result.shape[-1] == 7:
        return row | {"flips": (result.argmax(-1) != expected.argmax(-1)).sum().item()}
    return row | {"1 - cosine": 1 - torch.cosine_similarity(result.double(), expected, -1).min().item()}


def configurations(load, inputs, **choices):
    """A row for each batch in each combination of `choices`, against the PyTorch path in fp32."""
    with load(backend="torch", cuda_graph=False) as reference:
        expected = reference(*inputs).cpu()
    for values in product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        try:
            model = load(**options)
        except ValueError as error:
            yield from (options | {"batch": batch, "unsupported": str(error)} for batch in BATCHES)
            continue
        with model:
            for batch in BATCHES:
                torch.cuda.empty_cache()
                row, result = measure(model, [x[:batch] for x in inputs], 9 if batch < 256 else 3)
                free, total = (0, 0) if REHEARSAL else torch.cuda.mem_get_info()
                memory = {"process MB": (total - free) // 10**6, "buffers MB": model.retained_bytes // 10**6}
                yield options | {"batch": batch} | row | errors(result, expected[:batch]) | memory


def eager(module, math):
    def run(x):
        with (
            own_math(DEVICE, math == "tf32"),
            torch.autocast(DEVICE.type, DTYPES[math], math in ("fp16", "bf16")),
        ):
            return module(x)

    return run


def fused_cudnn(x, weight, bias, residual=None, *, stride=1, slope=0.0, dtype=None):
    """`conv2d` through cuDNN's own fusion of bias, residual and ReLU: the hardest baseline."""
    if slope:
        return conv2d.reference(x, weight, bias, stride=stride, slope=slope)
    x, weight = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
    rest = bias.to(x.dtype), (stride, stride), (1, 1), (1, 1), 1
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, *rest).permute(0, 2, 3, 1)
    y = torch.cudnn_convolution_add_relu(x, weight, residual.permute(0, 3, 1, 2), 1, *rest)
    return y.permute(0, 2, 3, 1).to(dtype or x.dtype)


def baselines(segmenter, embedder, audio, fbank):
    """32 windows: our default configuration beside the others, which may let cuDNN try its algorithms."""

    def compute(model, x):
        return measure(model, [x[:32]])[0]["compute ms"]

    plain = (
        PyanNet(segmenter(backend="torch")._weights.tensors).to(DEVICE),
        ResNet34(load_file(EMBEDDING)).to(DEVICE),
    )
    for load, module, x in zip([segmenter, embedder], plain, [audio, fbank], strict=True):
        model = load.func.__self__
        for math in maths(model):
            row = {"model": model.__name__, "math": math, "ours ms": compute(load(math=math), x)}
            torch.backends.cudnn.benchmark = True
            try:
                row["eager ms"] = compute(eager(module, math), x)
                row["cuDNN, graph ms"] = compute(load(math=math, backend="torch"), x)
                if model is Embedder:
                    with mock.patch(
                        "lightning_vocal.inference.embedder.conv2d", conv2d._replace(reference=fused_cudnn)
                    ):
                        row["fused cuDNN, graph ms"] = compute(load(math=math, backend="torch"), x)
            except RuntimeError as error:  # cuDNN has no engine for some fusions
                row["unsupported"] = str(error).partition("\n")[0]
            finally:
                torch.backends.cudnn.benchmark = False
            yield row


def hour(segmenter, embedder):
    """An hour at a 1 s step, from the host's memory through both models, three masks a window, and back."""
    audio = recording(11 if REHEARSAL else 3600)
    for math in maths(Segmenter):
        with segmenter(math=math) as first, embedder(math=math) as second:

            def both(audio, first=first, second=second):
                return second.slide(audio, SPEAKERS.to(DEVICE)[first.slide(audio).argmax(-1)].mT)

            row, _ = measure(both, [audio], repeats=3 if math == "fp16" else 1)
            yield {"math": math, "seconds": sum(row[key] for key in row if key.endswith("ms")) / 1000} | row


def main():
    out = output_folder(__doc__)
    segmenter = partial(Segmenter.from_pretrained, segmentation(), device=DEVICE)
    embedder = partial(Embedder.from_pretrained, EMBEDDING, device=DEVICE)
    audio = windows(BATCHES[-1])
    fbank = embedder(backend="torch").fbank(audio).cpu()
    masks = torch.rand(len(audio), 3, 589, generator=torch.Generator().manual_seed(0))
    common = {"backend": ("triton", "torch"), "cuda_graph": (True, False)}
    tables = {
        "Machine": [describe_machine(DEVICE)],
        "An hour": hour(segmenter, embedder),
        # Before any other use of cuDNN at these shapes: PyTorch keeps the first algorithm that it chose.
        "Baselines": baselines(segmenter, embedder, audio, fbank),
        "Segmenter": configurations(
            segmenter, [audio], math=maths(Segmenter), lstm=("persistent", "standard"), **common
        ),
        "Embedder": configurations(embedder, [fbank, masks], math=maths(Embedder), **common),
    }
    results, sections, failed = {title: [] for title in tables}, {}, []
    for title, rows in tables.items():
        try:
            for row in rows:  # written as they come, so that a run cut short leaves what it measured
                results[title].append(row)
                sections[title] = f"## {title}\n\n{markdown(results[title])}\n"
                (out / "inference.md").write_text("".join(sections.values()))
                (out / "inference.json").write_text(json.dumps(results))
        except Exception:
            traceback.print_exc()
            failed.append(title)
        print(sections.get(title, ""), end="", flush=True)
    if failed:
        sys.exit(f"Incomplete: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
