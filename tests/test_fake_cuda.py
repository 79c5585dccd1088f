"""The networks, losses and metrics on fake "cuda" tensors, under CUDA's own autocast rules.

Fake tensors have a shape, a type and a device, but no values. They need a CUDA build of PyTorch, but no GPU.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_vocal import metrics
from lightning_vocal.audio import Clip, mel
from lightning_vocal.metrics import mcd
from lightning_vocal.metrics.cache import Sound
from lightning_vocal.vocoder import SingingDiscriminator, SingingVocoder
from tests.vocoder.networks import GENERATORS

pytestmark = pytest.mark.skipif(
    not torch.version.cuda, reason='fake "cuda" tensors need a CUDA build of torch'
)

CUDA = torch.device("cuda", 0)
HALVES = {torch.float16, torch.bfloat16, torch.complex32}
# In 16 bits a phase drifts within milliseconds, a quiet bin is 0, and a sum over a clip overflows.
NEVER_IN_16_BITS = {"cumsum", "sin", "cos", "remainder", "log", "log2", "log10", "exp", "sum"}


class Types(TorchDispatchMode):
    """Records the types that each operation returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__.strip("_")
        self.seen |= {(name, x.dtype) for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result

    def in_16_bits(self):
        return {name for name, dtype in self.seen if dtype in HALVES}


class Answers(TorchFunctionMode):
    """Answers the metrics' two questions about values: the audio is finite, and no frame is still moving."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__bool__:
            return True
        if function is torch.Tensor.nonzero:
            return args[0].new_zeros(0, 1, dtype=torch.long)
        return function(*args, **kwargs or {})


@pytest.fixture(params=[torch.float16, torch.bfloat16])
def autocast(request, monkeypatch):
    """CUDA's autocast, which would switch itself off for want of a GPU."""
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda: True)
    caches = mel._window_and_filters, mcd._Fit  # no real test may find a fake tensor there
    yield torch.autocast("cuda", request.param)
    for cache in caches:
        cache.cache_clear()


def on_cuda(module):
    for owner in module.modules():
        for tensors in (owner._parameters, owner._buffers):
            for name, x in tensors.items():
                if x is not None:
                    fake = torch.empty(x.shape, dtype=x.dtype, device=CUDA)
                    tensors[name] = torch.nn.Parameter(fake) if x.requires_grad else fake


@pytest.mark.parametrize("name", ["standard", "mini", "source-filter", "source-filter-2", "light"])
def test_a_step_of_each_vocoder(name, autocast, monkeypatch):
    """With every kind of discriminator, and every loss."""
    discriminator = SingingDiscriminator((2,), (4, 8), (256,), 4, scales=2, normalize_input=True)
    options = {"pitch_control_prob": 0.5, "mel_blur_prob": 0.5, "loss_weights": {"stft": 1}}
    module = SingingVocoder(GENERATORS[name](), discriminator, **options)
    monkeypatch.setattr(SingingVocoder, "adversarial", True)
    shapes = {"audio": (2, 8 * 512), "mel": (2, 128, 8), "f0": (2, 8)}
    with FakeTensorMode(allow_non_fake_inputs=True):
        on_cuda(module)
        batch = {key: torch.empty(shape, device=CUDA) for key, shape in shapes.items()}
        with autocast, Types() as types:
            fake = module.generate(batch)
            losses = module.generator_loss(batch, fake) | module.discriminator_loss(batch, fake.detach())
        assert ("convolution", autocast.fast_dtype) in types.seen
        assert not {op for op in types.in_16_bits() if op in NEVER_IN_16_BITS or "fft" in op}
        assert {(loss.dtype, loss.device) for loss in losses.values()} == {(torch.float32, CUDA)}
        assert fake.shape == (2, 1, 8 * 512)
        assert losses.keys() >= {"mel", "stft", "adversarial", "feature_matching", "real", "fake"}
        if torch.cuda.is_available():  # autograd asks the driver for the device's streams
            sum(losses.values()).backward()
            assert {weight.grad.dtype for weight in module.discriminator.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    "build",
    [
        metrics.MelDistance,
        metrics.MelCepstralDistortion,
        metrics.PitchAccuracy,
        metrics.ScoreAccuracy,
        metrics.MultiResolutionSTFT,
        metrics.Periodicity,
    ],
)
def test_what_a_metric_does_on_the_device_is_never_in_16_bits(build, autocast):
    metric = build()
    with (
        autocast,
        metric._scoring([]),
        FakeTensorMode(allow_non_fake_inputs=True),
        Answers(),
        Types() as types,
    ):
        metric._move(CUDA)
        audio, found = torch.empty(8000), []
        if build is not metrics.MultiResolutionSTFT:
            found += metric._analyse_batch([Sound(audio, 16000)] * 2)
        if build in (metrics.MultiResolutionSTFT, metrics.Periodicity):
            found += metric._score(Clip(audio, 16000, audio), *found).values()
    assert {x.device for x in found} == {CUDA}
    assert not types.in_16_bits()
