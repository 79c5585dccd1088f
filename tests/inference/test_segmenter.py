"""The published weights on real audio, and seeded ones on made-up audio, against ONNX Runtime."""

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from lightning_vocal.inference import Segmenter

BOUND = {"fp32": 2e-3, "tf32": 0.5, "fp16": 0.1}
STAGES = {  # our name: the operator that makes it in the ONNX graph, and which of them
    "sinc": ("MaxPool", 0),
    "norm.0": ("LeakyRelu", 0),
    "conv.1": ("MaxPool", 1),
    "norm.1": ("LeakyRelu", 1),
    "conv.2": ("MaxPool", 2),
    "norm.2": ("LeakyRelu", 2),
    **{f"lstm.{i}": ("LSTM", i) for i in range(4)},
    "linear.0": ("LeakyRelu", 3),
    "linear.1": ("LeakyRelu", 4),
    "log_probs": ("LogSoftmax", 0),
}


@pytest.fixture(scope="module", params=["published", "seeded"])
def source(request):
    """The weights and the audio, by the names of their fixtures."""
    names = ("segmentation_onnx", "speech") if request.param == "published" else ("seeded_segmenter", "voice")
    return [request.getfixturevalue(name) for name in names]


@pytest.fixture(scope="module")
def weights(source):
    return source[0]


@pytest.fixture(scope="module")
def sound(source):
    return source[1]


def on_gpu(math, backend, lstm):
    options = {"device": "cuda", "math": math, "backend": backend, "lstm": lstm}
    return pytest.param(options, marks=pytest.mark.gpu, id=f"cuda-{math}-{backend}-{lstm}")


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param({"math": math}, id=f"cpu-{math}") for math in ("fp32", "fp16")),
        *(on_gpu(math, "triton", lstm) for math in BOUND for lstm in ("persistent", "standard")),
        *(on_gpu(math, "torch", "standard") for math in BOUND),
    ],
)
def segmenter(request, weights):
    with Segmenter.from_pretrained(weights, **request.param) as model:
        yield model


@pytest.fixture(scope="module")
def oracle(weights):
    """Maps windows to the named stages' outputs, each `(batch, steps, channels)`."""
    model = onnx.load(weights)
    outputs = {
        name: [node.output[0] for node in model.graph.node if node.op_type == kind][index]
        for name, (kind, index) in STAGES.items()
    }
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in list(outputs.values())[:-1])
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(windows, name="log_probs"):
        x = torch.from_numpy(
            session.run([outputs[name]], {"input_values": windows[:, None].numpy().copy()})[0]
        )
        if name.startswith("lstm"):
            return x.permute(2, 0, 1, 3).flatten(2)
        return x.mT if name.startswith(("sinc", "norm", "conv")) else x

    return run


@pytest.fixture(scope="module")
def batch(sound, oracle):
    windows = sound.unfold(0, 160_000, 8000)[:32]
    return windows, oracle(windows)


@pytest.fixture(scope="module")
def assert_agrees(weights, seeded_segmenter):
    def check(result, expected, math):
        assert result.dtype == torch.float32
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=BOUND[math])
        if weights != seeded_segmenter:  # an untrained network's classes are nearly tied in many frames
            flipped = (result.cpu().argmax(-1) != expected.argmax(-1)).float().mean()
            # TF32 keeps fp16's digits, and the sinc stage is exact in both, so it may flip no more often.
            assert flipped <= {"fp32": 0, "fp16": 0.0005, "tf32": 0.0005}[math]

    return check


def test_a_batch_of_32(segmenter, batch, assert_agrees):
    windows, expected = batch
    assert expected.shape == (32, 589, 7)
    assert_agrees(segmenter(windows), expected, segmenter.math)


@pytest.mark.parametrize(("samples", "frames"), [(160_000, 589), (80_000, 293), (1801, 4)])
def test_one_window(segmenter, sound, oracle, two_threads, samples, frames, assert_agrees):
    window = sound[None, 110_000 : 110_000 + samples]
    result = segmenter(window)
    assert result.shape == (1, frames, 7) and Segmenter.num_frames(samples) == frames
    assert_agrees(result, oracle(window), segmenter.math)


@pytest.mark.parametrize(
    ("samples", "step", "count"), [(201_234, 1.0, 4), (50_000, 1.0, 1), (165_920, 0.37, 2)]
)
def test_slide_pads_the_last_window(
    segmenter, sound, oracle, two_threads, samples, step, count, assert_agrees
):
    audio = sound[100_000 : 100_000 + samples]
    windows = F.pad(audio, (0, 160_000)).unfold(0, 160_000, round(step * 16_000))[:count]
    assert_agrees(segmenter.slide(audio, step), oracle(windows), segmenter.math)


def test_every_stage(segmenter, sound, oracle):
    window = sound[None, 110_000:190_000]
    stages = segmenter.intermediates(window)
    assert list(stages) == list(STAGES)
    for name, result in stages.items():
        expected = oracle(window, name)
        assert result.shape == expected.shape
        error = (result.cpu() - expected).norm() / expected.norm()
        assert error < (1e-4 if segmenter.math == "fp32" or name == "sinc" else 1e-2), name


@pytest.mark.parametrize("source", ["published"], indirect=True)
def test_a_silent_window_beside_loud_ones_with_an_offset(weights, sound, oracle, assert_agrees):
    """The hard case for a first convolution that windows share."""
    audio = torch.cat([torch.zeros(160_000), sound[110_000:270_000] + 0.3])
    model = Segmenter.from_pretrained(weights)
    silent, loud = model.slide(audio, 10).split(1)
    assert_agrees(loud, oracle(audio[None, 160_000:]), "fp32")
    # Three norms of a constant magnify rounding so much that ONNX Runtime is 1.0 away from float64 here.
    assert_agrees(silent, model(audio[None, :160_000]), "fp32")
    assert not silent.argmax(-1).any()


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("math", "lstm"), [("fp32", "auto"), ("fp16", "auto"), ("fp32", "standard")])
def test_short_windows_through_the_kernels(kernel_device, weights, sound, oracle, math, lstm, assert_agrees):
    model = Segmenter.from_pretrained(weights, device=kernel_device, math=math, backend="triton", lstm=lstm)
    windows = sound[120_000:124_200].view(2, -1)
    first = model(windows)
    assert model.backend == "triton"
    assert_agrees(first, oracle(windows), math)
    # The first run sized the slots; this one reuses them.
    assert_agrees(model(windows[1:]), first[1:].cpu(), math)


def test_no_windows_and_no_samples(segmentation_onnx):
    model = Segmenter.from_pretrained(segmentation_onnx)
    assert model(torch.zeros(0, 80_000)).shape == (0, 293, 7)
    assert model.slide(torch.zeros(0)).argmax(-1).tolist() == [[0] * 589]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(torch.zeros(2, 1, 16_000)), r"shape \(batch, samples\)"),
        (lambda m: m(torch.zeros(1, 16_000, dtype=torch.int16)), "float tensor"),
        (lambda m: m(torch.zeros(1, 990)), "from 991"),
        (lambda m: m(torch.zeros(1, 960_001)), "`slide` takes"),
        (lambda m: m.slide(torch.zeros(1, 16_000)), r"shape \(samples\)"),
        (lambda m: m.slide(torch.zeros(16_000), 0), "multiple of 0.01"),
        (lambda m: m.slide(torch.zeros(16_000), 0.125), "multiple of 0.01"),
    ],
)
def test_bad_input(seeded_segmenter, call, message):
    with pytest.raises(ValueError, match=message):
        call(Segmenter.from_pretrained(seeded_segmenter))
