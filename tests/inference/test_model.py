"""What both models promise about backends, memory, and the state of the program around them."""

import gc
import subprocess
import sys
import threading

import pytest
import torch

from lightning_vocal.inference import Embedder, Segmenter
from lightning_vocal.inference.runner import MAX_GRAPHS, Runner, plan
from lightning_vocal.inference.threads import spread

gpu = pytest.mark.gpu
backends = pytest.mark.parametrize("backend", ["triton", "torch"])


@pytest.fixture(params=[Segmenter, Embedder])
def case(request, seeded_segmenter, seeded_embedder, voice):
    """A way to load the model, and an input of nine short windows."""
    windows = voice[120_000:156_000].view(9, -1)
    source, x = (
        (seeded_segmenter, windows)
        if request.param is Segmenter
        else (seeded_embedder, torch.randn(9, 24, 80))
    )
    return lambda **options: request.param.from_pretrained(source, **options), x


def global_state():
    b = torch.backends
    switches = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn]
    legacy = b.cudnn.allow_tf32, b.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
    return (
        [s.fp32_precision for s in switches],
        legacy,
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("math", ["fp32", "tf32"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_math_mode_neither_leaks_nor_takes_on_the_callers(case, device, two_threads, math, backend):
    load, x = case
    before = global_state()
    expected = load(device=device, math=math, backend=backend)(x)
    assert global_state() == before
    torch.set_float32_matmul_precision("medium")
    try:
        before = global_state()
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(load(device=device, math=math, backend=backend)(x), expected)
        assert global_state() == before
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_inside_and_outside_inference_mode(case, device, backend):
    load, x = case
    with torch.inference_mode():
        model = load(device=device, backend=backend)
        inside = model(x.clone())
    outside = model(x.clone().requires_grad_())
    assert torch.equal(inside, outside)
    assert not inside.is_inference() and not outside.requires_grad


def test_a_closed_model_says_so(case):
    load, x = case
    with load() as model:
        assert model.backend == "torch"
    model.close()
    with pytest.raises(RuntimeError, match="is closed"):
        model(x)


def test_bad_options(seeded_segmenter, monkeypatch):
    monkeypatch.setattr("lightning_vocal.inference.model.INTERPRETED", False)
    for options, message in [
        ({"math": "bf16"}, "math must be one of 'fp32', 'tf32', 'fp16'"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"backend": "triton"}, "TRITON_INTERPRET=1"),
        ({"lstm": "persistent"}, "is a Triton kernel"),
    ]:
        with pytest.raises(ValueError, match=message):
            Segmenter.from_pretrained(seeded_segmenter, **options)


def test_it_runs_without_triton_lightning_or_audio_libraries(seeded_segmenter):
    program = f"""
import sys
absent = "triton lightning soundfile soxr av librosa jsonargparse platformdirs"
sys.modules.update(dict.fromkeys(absent.split()))
import torch
from lightning_vocal.inference import Segmenter
print(Segmenter.from_pretrained({str(seeded_segmenter)!r})(torch.zeros(1, 80_000)).shape)
"""
    assert "[1, 293, 7]" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_any_count_runs_through_the_classes():
    classes = (1, 8, 32)
    assert plan(41, classes) == [(slice(0, 32), 32), (slice(32, 41), 32)]
    assert plan(33, classes)[-1] == (slice(32, 33), 1)
    for count in range(100):
        batches = plan(count, classes)
        assert [i for rows, _ in batches for i in range(count)[rows]] == list(range(count))
        for rows, size in batches:
            assert size == min(c for c in classes if c >= rows.stop - rows.start)


def test_all_batches_share_their_memory_and_results_are_the_callers():
    runner, blocks = Runner(torch.device("cpu"), (1, 4), cuda_graph=True), set()

    def network(x):
        doubled = torch.mul(x, 2, out=runner.take("a", x.shape, x.dtype))
        result = torch.add(doubled, x, out=runner.take("b", x.shape, x.dtype))
        blocks.update(t.untyped_storage().data_ptr() for t in (x, doubled, result))
        return result

    x = torch.randn(11, 128)
    runner.run(network, x[:4])
    blocks.clear()
    results = [runner.run(network, x[-count:]) for count in range(1, 12)]
    assert all(torch.equal(result, 2 * x[-len(result) :] + x[-len(result) :]) for result in results)
    assert len(blocks) == 3 and runner.retained_bytes == 3 * 4 * 128 * 4


@gpu
def test_collecting_an_abandoned_model_does_not_break_a_capture():
    def network(x):
        if torch.cuda.is_current_stream_capturing():
            cycle = [abandoned.pop()]
            cycle.append(cycle)
            del cycle
            garbage = [[] for _ in range(100_000)]  # enough to start a collection
            del garbage
        return 2 * x

    x = torch.ones(1, 8)
    runner, *abandoned = (Runner(torch.device("cuda", 0), [1], cuda_graph=True) for _ in range(2))
    abandoned[0].run(torch.neg, x)
    assert torch.equal(runner.run(network, x).cpu(), 2 * x) and gc.isenabled()


@gpu
@backends
def test_a_graph_outlives_another_models(case, backend):
    load, x = case
    first, second = (load(device="cuda", backend=backend) for _ in range(2))
    first(x)
    expected = second(x)
    first.close()
    torch.cuda.empty_cache()
    assert torch.equal(second(x), expected)


def test_spread_leaves_the_thread_count_of_later_threads(two_threads):
    assert spread(lambda job: (job, torch.get_num_threads()), "abc") == [("a", 1), ("b", 1), ("c", 1)]
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert seen == [torch.get_num_threads()] == [2]


@gpu
@pytest.mark.filterwarnings("error:.*not its Triton kernels")
def test_auto_trusts_the_kernels_in_every_math(case, monkeypatch):
    monkeypatch.setattr("lightning_vocal.inference.backends.winner", lambda times: "triton")
    load, _ = case
    assert {load(device="cuda", math=math).backend for math in load()._MATHS} == {"triton"}


@gpu
@pytest.mark.parametrize("math", ["fp32", "fp16"])
def test_the_bits_depend_on_neither_the_graph_nor_the_batch(case, math):
    load, x = case
    expected = load(device="cuda", math=math, backend="triton", cuda_graph=False)(x)
    model = load(device="cuda", math=math, backend="triton")
    results = [model(x[-count:]) for count in (1, 9, 2, 1, 9)]  # the slots grow under the first graph
    assert all(torch.equal(result, expected[-len(result) :]) for result in results)
    assert torch.equal(model(x.repeat(30, *[1] * (x.ndim - 1)))[-9:], expected)


@gpu
@backends
def test_graphs_are_bounded_and_close_frees_everything(case, backend):
    load, x = case
    load(device="cuda", backend=backend)(x)  # the libraries keep a workspace of their own
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = load(device="cuda", backend=backend)
    for cut in range(MAX_GRAPHS + 3):
        model(x[:, cut:])
    assert len(model._runner._graphs) == MAX_GRAPHS and model.retained_bytes > 0
    model.close()
    assert model.retained_bytes == 0 and torch.cuda.memory_allocated() == before


@gpu
@backends
def test_on_the_last_gpu_and_a_side_stream(case, backend):
    """With several GPUs, this is a device that is not the current one."""
    load, x = case
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model = load(device=device, backend=backend)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        result = model(x)
        assert result.device == device and torch.cuda.current_device() == 0
        torch.testing.assert_close(result.cpu(), load()(x), rtol=0, atol=2e-3)
