"""Seeded weights, against a plain ResNet34, torchaudio's Kaldi filter bank and pyannote's embeddings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from benchmarks.plain_models import ResNet34
from lightning_vocal.inference import Embedder


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="cpu"),
        *(
            pytest.param(
                {"device": "cuda", "math": math, "backend": backend},
                marks=pytest.mark.gpu,
                id=f"cuda-{math}-{backend}",
            )
            for math in Embedder._MATHS
            for backend in ("triton", "torch")
        ),
    ],
)
def load(request, seeded_embedder):
    return lambda weights=seeded_embedder: Embedder.from_pretrained(weights, **request.param)


def assert_alike(result, expected):
    assert result.shape == expected.shape and result.dtype == torch.float32
    assert F.cosine_similarity(result.cpu(), expected.cpu(), dim=-1).min() >= 0.999


def test_the_reference_outputs(load, speech, embedding_weights, embedding_answers):
    model, answers = load(embedding_weights), embedding_answers
    fbank = model.fbank(speech.unfold(0, 160_000, 16_000)[answers["start_seconds"]])
    torch.testing.assert_close(fbank.cpu(), answers["fbank"], rtol=0, atol=5e-3)
    result = model(fbank, answers["masks"])
    assert_alike(result, answers["embeddings"])
    assert_alike(model(fbank[:2]), answers["unmasked"][:2])
    if model.math == "fp32":
        torch.testing.assert_close(result.cpu(), answers["embeddings"], rtol=0, atol=1e-3)


def test_every_count_from_1_to_32(load, fbanks):
    model = load()
    frames = 998 if model.device.type == "cuda" else 9
    fbank = torch.stack([fbanks[i % 4].roll(31 * i, 0)[:frames] for i in range(32)])
    masks = torch.rand(32, 3, 589)
    singly = torch.cat([model(fbank[i : i + 1], masks[i : i + 1]) for i in range(32)])
    for count in range(1, 33):
        assert_alike(model(fbank[-count:], masks[-count:]), singly[-count:])


def test_a_reused_embedder_equals_a_fresh_one(load, fbanks, two_threads):
    fbank, masks = fbanks[:, :200], torch.rand(4, 3, 589)
    reused = load()
    reused(fbank, masks)
    reordered = fbank[[2, 0, 3]], masks[[2, 0, 3]].flip(1)
    assert torch.equal(reused(*reordered), load()(*reordered))


@pytest.mark.parametrize("frames", [449, 463, 480])
def test_a_lone_window_is_cut_in_halves_with_no_seam(seeded_embedder, fbanks, two_threads, frames):
    model, fbank = Embedder.from_pretrained(seeded_embedder), fbanks[:2, :frames].clone()
    middle = frames // 16 * 8
    fbank[:, middle - 112] = fbank[:, middle + 104] = 1e6  # loud, at the edges of the overlap
    masks = torch.eye(-(-frames // 8))[None, middle // 8 - 1 : middle // 8 + 1].expand(2, -1, -1)
    alone, whole = model(fbank[:1], masks[:1]), model(fbank, masks)[:1]
    assert (alone - whole).norm() <= 1e-6 * whole.norm()


def test_slide_equals_its_windows(load, voice):
    model, audio, masks = load(), voice[100_000:270_000], torch.rand(2, 2, 589) > 0.5
    windows = F.pad(audio, (0, 6000)).unfold(0, 160_000, 16_000)
    assert_alike(model.slide(audio, masks), model(model.fbank(windows), masks))


@pytest.mark.parametrize("math", ["fp16", "bf16"])
def test_16_bits_on_the_cpu(seeded_embedder, fbanks, math):
    fbank = fbanks[:1, 700:764]
    result = Embedder.from_pretrained(seeded_embedder, math=math)(fbank)
    assert_alike(result, ResNet34(load_file(seeded_embedder))(fbank))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_bf16_keeps_its_cosine_on_a_hard_window(embedding_weights, speech, device, backend):
    """With every layer and bias in bf16, this one comes out at 0.998."""
    model = Embedder.from_pretrained(embedding_weights, device=device, math="bf16", backend=backend)
    fbank = model.fbank(speech[None, 96_000:256_000]).cpu()
    assert_alike(model(fbank), ResNet34(load_file(embedding_weights))(fbank))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("math", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
def test_with_and_without_packed_weights(seeded_embedder, fbanks, monkeypatch, math, tolerance, packed):
    if not packed:
        monkeypatch.setattr("lightning_vocal.inference.embedder.can_pack", lambda dtype: False)
    fbank = fbanks[:1, 700:764]
    result = copy.deepcopy(Embedder.from_pretrained(seeded_embedder, math=math))(fbank)
    expected = ResNet34(load_file(seeded_embedder))(fbank)
    assert (result - expected).norm() < tolerance * expected.norm()


def test_a_short_window_through_the_kernels(kernel_device, seeded_embedder, fbanks):
    model = Embedder.from_pretrained(seeded_embedder, device=kernel_device, backend="triton")
    fbank = fbanks[:1, 700:709]
    expected = ResNet34(load_file(seeded_embedder))(fbank)
    for _ in range(2):  # the first run sizes the slots, and the second reuses them
        torch.testing.assert_close(model(fbank).cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("math", "limit"), [("fp32", 1_144_586_240), ("fp16", 572_293_120)])
def test_31_windows_fit_where_32_did(kernel_device, seeded_embedder, monkeypatch, math, limit):
    if kernel_device.type == "cpu":  # the memory is planned, but the interpreter would take hours to fill it
        for op in ("conv2d", "stats_pool"):
            monkeypatch.setattr(f"lightning_vocal.kernels.ops.{op}.launch", lambda *args, **constants: None)
    model = Embedder.from_pretrained(seeded_embedder, device=kernel_device, math=math, backend="triton")
    fbank, masks = torch.randn(32, 998, 80), torch.rand(32, 3, 589)
    model(fbank, masks)
    retained = model.retained_bytes
    for count in (31, 5, 1):
        model(fbank[:count], masks[:count])
        assert limit / 2 < model.retained_bytes == retained <= limit


def test_shapes_at_the_edges(seeded_embedder):
    model = Embedder.from_pretrained(seeded_embedder)
    assert model(model.fbank(torch.zeros(0, 16_000))).shape == (0, 256)
    assert model(torch.zeros(2, 50, 80), torch.zeros(2, 0, 9)).shape == (2, 0, 256)
    assert model(model.fbank(torch.zeros(1, 400))).isfinite().all()
    with pytest.raises(ValueError, match="80 bins, not 50"):
        model(torch.zeros(2, 80, 50))
    with pytest.raises(ValueError, match=r"\(2, speakers, length\), not \(2, 9\)"):
        model(torch.zeros(2, 50, 80), torch.zeros(2, 9))
    with pytest.raises(ValueError, match="from 400"):
        model.fbank(torch.zeros(1, 399))
