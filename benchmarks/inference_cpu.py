"""Both models on two CPU threads, beside ONNX Runtime and plain PyTorch on the same weights.

The contenders take turns, so that a busy moment costs them alike; each figure is a median.
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import torch
from safetensors.torch import load_file

from benchmarks.inference_inputs import EMBEDDING, markdown, recording, segmentation, windows
from benchmarks.plain_models import ResNet34
from lightning_vocal.inference import Embedder, Segmenter

THREADS = 2


def runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.contiguous().numpy()})[0])


def race(job, x, turns, calls=1, **contenders):
    """Milliseconds for each contender, and how many times faster ours is."""
    times, results = {name: [] for name in contenders}, {}
    for _ in range(turns):
        for name, run in contenders.items():
            time.sleep(0.1)  # both libraries' idle threads spin for a while
            for _ in range(calls):
                start = time.perf_counter()
                results[name] = run(x)
                times[name].append(1000 * (time.perf_counter() - start))
    medians = {name: statistics.median(values) for name, values in times.items()}
    row = {"job": job} | {f"{name} ms": round(value, 1) for name, value in medians.items()}
    row |= {
        f"× {name}": round(value / medians["ours"], 2) for name, value in medians.items() if name != "ours"
    }
    row["max error"] = (results["ours"] - results["onnxruntime"]).abs().max().item()
    if results["ours"].ndim == 2:
        row["cosine"] = torch.cosine_similarity(results["ours"], results["onnxruntime"]).min().item()
    return row


def segmenting():
    ours, session = Segmenter.from_pretrained(segmentation()), runtime(segmentation())

    def theirs(x):
        return torch.cat([session(batch[:, None]) for batch in x.split(32)])

    yield race("segment 1 window", windows(1), 40, 5, ours=ours, onnxruntime=theirs)
    yield race("segment 32 windows", windows(32), 11, ours=ours, onnxruntime=theirs)
    yield race(
        "segment 10 minutes",
        recording(600),
        1,
        ours=ours.slide,
        onnxruntime=lambda x: theirs(x.unfold(0, 160_000, 16_000)),
    )


def embedding():
    ours, plain = Embedder.from_pretrained(EMBEDDING), ResNet34(load_file(EMBEDDING))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        plain.export(Path(folder, "model.onnx"))
        theirs = runtime(Path(folder, "model.onnx"))
    fbank = ours.fbank(windows(8))
    yield race("embed 1 window", fbank[:1], 7, 3, ours=ours, onnxruntime=theirs, pytorch=plain)
    yield race("embed 8 windows", fbank, 5, ours=ours, onnxruntime=theirs, pytorch=plain)
    if torch.cpu._is_avx512_bf16_supported():  # other processors only emulate it
        yield race(
            "embed 8 windows, bf16",
            fbank,
            5,
            ours=Embedder.from_pretrained(EMBEDDING, math="bf16"),
            onnxruntime=theirs,
        )
    else:
        print("This processor has no bf16 arithmetic, so that row is left out.")


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    with torch.no_grad():
        print(markdown([*segmenting(), *embedding()]))
    print(f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}")
