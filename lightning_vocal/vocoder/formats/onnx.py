"""A generator as one ONNX graph, with the inputs of DiffSinger's vocoders, checked against PyTorch."""

import copy
import json
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_vocal.audio import MelSpec, fill_unvoiced, sing_phrase
from lightning_vocal.errors import UsageError, import_extra
from lightning_vocal.vocoder.formats import fourier
from lightning_vocal.vocoder.formats.description import DESCRIPTION_KEY, describe
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.layers import WeightNormed

TOLERANCE = 1e-4
_OPSET = 18  # the oldest that PyTorch's exporter writes without converting
_TRACED_FRAMES, _CHECKED_FRAMES = 24, (1, 37, 90)
_RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def convert(generator: Generator) -> bytes:
    """The graph from `mel` `(1, n_frames, bins)` and `f0` `(1, n_frames)` to `waveform` `(1, n_samples)`."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    reference = _FramesFirst(copy.deepcopy(generator).cpu().float(), _NoNoise).eval().requires_grad_(False)
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        model = _trace(reference)
        model.metadata_props.add(key=DESCRIPTION_KEY, value=json.dumps(describe(generator)))
        _check(model, reference)
    return model.SerializeToString()


class _FramesFirst(nn.Module):
    def __init__(self, generator: Generator, mode: type[TorchFunctionMode]) -> None:
        super().__init__()
        self.generator, self.mode = generator, mode

    def forward(self, mel: Tensor, f0: Tensor) -> Tensor:
        with self.mode():
            return self.generator(mel.mT, f0)[:, 0]


class _Folded(nn.Module):
    def __init__(self, layer: WeightNormed) -> None:
        super().__init__()
        self.convolve, self.bias = layer.convolve, layer.bias
        self.weight = nn.Parameter(layer.normalized(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight, self.bias)


def _trace(reference: _FramesFirst) -> Any:
    network = _FramesFirst(copy.deepcopy(reference.generator), _Portable).eval()
    for name, layer in list(network.named_modules()):
        if isinstance(layer, WeightNormed):
            network.set_submodule(name, _Folded(layer))
    frames, logger = torch.export.Dim("n_frames"), logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # both are about the exporter's own insides
            program = torch.onnx.export(
                network,
                _example(network.generator.mel_spec, _TRACED_FRAMES),
                input_names=["mel", "f0"],
                output_names=["waveform"],
                dynamic_shapes=({1: frames}, {1: frames}),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    graph.output[0].type.tensor_type.shape.dim[1].dim_param = "n_samples"
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # tracebacks, with the paths of the exporting machine
    for node in graph.node:
        if node.op_type == "Reshape":  # DirectML never resolves a -1 under `allowzero`, and no size here is 0
            del node.attribute[:]
    return model


def _example(spec: MelSpec, frames: int) -> tuple[Tensor, Tensor]:
    """A stretch of a made-up phrase, with a pitch in every frame."""
    audio, f0 = sing_phrase(frames, spec.sample_rate, 1.5 + frames * spec.hop_length / spec.sample_rate)
    mel, f0 = spec(audio), fill_unvoiced(f0[:: spec.hop_length])
    middle = slice((len(f0) - frames) // 3, (len(f0) - frames) // 3 + frames)
    return mel.T[None, middle].contiguous(), f0[None, middle].contiguous()


def _check(model: Any, reference: _FramesFirst) -> None:
    """Compare the two with every random draw replaced by 0, then see that the graph runs with its noise."""
    quiet, noisy = (cpu_session(each.SerializeToString()) for each in (_without_noise(model), model))
    for frames in _CHECKED_FRAMES:
        mel, f0 = _example(reference.generator.mel_spec, frames)
        feed = {"mel": mel.numpy(), "f0": f0.numpy()}
        expected = reference(mel, f0)
        try:
            actual, with_noise = (torch.from_numpy(each.run(None, feed)[0]) for each in (quiet, noisy))
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            raise _refusal(reference, frames, f"fails ({error})") from None
        if actual.shape != expected.shape or not with_noise.isfinite().all():
            raise _refusal(reference, frames, "gives another length than PyTorch, or NaN")
        difference = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
        if not difference <= TOLERANCE:
            fault = f"differs from PyTorch by {difference:.1e}, over {TOLERANCE:.0e}"
            raise _refusal(reference, frames, fault)


def _refusal(reference: _FramesFirst, frames: int, fault: str) -> UsageError:
    name = type(reference.generator).__name__
    return UsageError(f"Nothing was written: at a length of {frames}, this {name}'s ONNX graph {fault}.")


def cpu_session(graph: bytes) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def _without_noise(model: Any) -> Any:
    """A copy in which each random tensor is subtracted from itself."""
    quiet, make_node = copy.deepcopy(model), import_extra("onnx", "onnx").helper.make_node
    for index, node in reversed(list(enumerate(quiet.graph.node))):
        if node.op_type in _RANDOM_OPS:
            name, node.output[0] = node.output[0], f"{node.output[0]}_drawn"
            quiet.graph.node.insert(index + 1, make_node("Sub", [node.output[0]] * 2, [name]))
    return quiet


class _Portable(TorchFunctionMode):
    """Respells the calls that the exporter or an older ONNX Runtime gets wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.fft.rfft, torch.fft.irfft) and not kwargs and len(args) <= 2:
            length = args[0].shape[-1]
            size = args[1] if args[1:] else length if func is torch.fft.rfft else 2 * length - 2
            if isinstance(size, int) and func is torch.fft.rfft and size == length:
                return fourier.rfft(args[0])
            if isinstance(size, int) and func is torch.fft.irfft:
                return fourier.irfft(args[0], size)
        if func is Tensor.clamp and args[0].is_floating_point():  # clamp(0, 0.5) fails to export
            args = [float(each) if isinstance(each, int) else each for each in args]
        return func(*args, **(kwargs or {}))


class _NoNoise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_random = func in (torch.rand, torch.rand_like, torch.randn, torch.randn_like)
        return result.zero_() if is_random else result
