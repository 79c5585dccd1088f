"""Both models on two CPU threads, beside ONNX Runtime, OpenVINO and plain PyTorch on the same weights.

    pip install openvino
    python -m benchmarks.inference_cpu [FOLDER]

The contenders take turns, so that a busy moment costs them alike; each figure is a median. The ten minutes
are the recordings in FOLDER end to end, or else speech.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import openvino
import torch
from safetensors.torch import load_file

from benchmarks.inference_inputs import EMBEDDING, markdown, recording, segmentation, windows
from benchmarks.plain_models import ResNet34
from lightning_vocal.audio import find_recordings, load_audio
from lightning_vocal.inference import Embedder, Segmenter

THREADS = 2


def runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.contiguous().numpy()})[0])


def vino(path, shape):
    """OpenVINO in fp32, in its two modes: one request on all threads, and a part of the batch on each."""
    model = openvino.Core().read_model(path)
    model.reshape([-1, *shape])
    options = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    alone, apart = (openvino.compile_model(model, "CPU", options | {"NUM_STREAMS": n}) for n in (1, THREADS))
    requests = [apart.create_infer_request() for _ in range(THREADS)]

    def whole(x):
        return torch.from_numpy(alone(x.contiguous().numpy())[0])

    def in_parts(x):
        if len(x) < THREADS:
            return whole(x)
        for request, part in zip(requests, x.tensor_split(THREADS), strict=True):
            request.start_async(part.contiguous().numpy())
        for request in requests:
            request.wait()
        return torch.cat([torch.from_numpy(request.get_output_tensor(0).data) for request in requests])

    return {"openvino": whole, "openvino streams": in_parts}


def race(job, x, turns, calls=1, **contenders):
    """Milliseconds for each contender, and how many times faster ours is."""
    times, results = {name: [] for name in contenders}, {}
    for _ in range(turns):
        for name, run in contenders.items():
            time.sleep(0.1)  # the libraries' idle threads spin for a while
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


def segmenting(long):
    ours = Segmenter.from_pretrained(segmentation())
    engines = {"onnxruntime": runtime(segmentation())} | vino(segmentation(), (1, 160_000))

    def in_batches(run, cut=lambda x: x):
        return lambda x: torch.cat([run(batch[:, None]) for batch in cut(x).split(32)])

    theirs = {name: in_batches(run) for name, run in engines.items()}
    yield race("segment 1 window", windows(1), 15, 5, ours=ours, **theirs)
    yield race("segment 32 windows", windows(32), 5, ours=ours, **theirs)
    theirs = {name: in_batches(run, lambda x: x.unfold(0, 160_000, 16_000)) for name, run in engines.items()}
    yield race("segment 10 minutes", long, 1, ours=ours.slide, **theirs)


def embedding():
    ours, plain = Embedder.from_pretrained(EMBEDDING), ResNet34(load_file(EMBEDDING))
    fbank = ours.fbank(windows(8))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        plain.export(path := Path(folder, "model.onnx"))
        theirs = {"onnxruntime": runtime(path)} | vino(path, fbank.shape[1:])
    yield race("embed 1 window", fbank[:1], 5, 3, ours=ours, **theirs, pytorch=plain)
    yield race("embed 8 windows", fbank, 3, ours=ours, **theirs, pytorch=plain)
    if torch.cpu._is_avx512_bf16_supported():  # other processors only emulate it
        yield race(
            "embed 8 windows, bf16",
            fbank,
            5,
            ours=Embedder.from_pretrained(EMBEDDING, math="bf16"),
            **theirs,
        )
    else:
        print("This processor has no bf16 arithmetic, so that row is left out.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?")
    long = recording(600)
    if folder := parser.parse_args().folder:
        long = torch.cat([load_audio(path, 16_000)[0] for path in find_recordings(folder)])[: len(long)]
    torch.set_num_threads(THREADS)
    with torch.no_grad():
        print(markdown([*segmenting(long), *embedding()]))
    print(*(f"{module.__name__} {module.__version__}" for module in (torch, onnxruntime, openvino)), sep=", ")


if __name__ == "__main__":
    main()
