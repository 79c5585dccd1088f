"""Seeded weights and audio, so that most of the inference tests need nothing from outside the repository."""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from benchmarks.plain_models import PyanNet, ResNet34
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.inference.segmenter_weights import SHAPES


def voice():
    """Thirty seconds at 16 kHz: made-up phrases by six singers."""
    return torch.cat([sing_phrase(seed, 16_000, 5.0)[0] for seed in range(6)])


def write_segmenter(path):
    """An ONNX file with the published one's operators and input."""
    random = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=random) for name, shape in SHAPES.items()}
    for name, tensor in tensors.items():
        if "norm" in name and name.endswith("weight"):
            tensor.mul_(0.1).add_(1)
        else:
            inputs = tensor.shape[-1] if name.startswith("lstm") else tensor[0].numel()
            tensor *= 0.1 if name.endswith("bias") else 1.5 * inputs**-0.5
    axes = {"input_values": {0: "batch", 2: "samples"}}
    example = (torch.zeros(1, 1, 4000),)
    network = torch.nn.Sequential(torch.nn.Flatten(), PyanNet(tensors))
    torch.onnx.export(network, example, path, input_names=["input_values"], dynamic_axes=axes, dynamo=False)
    return path


def write_embedder(path):
    """ResNet34 under pyannote's key names, with its norms calibrated so that no layer dies or blows up."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = ResNet34().train()
        for norm in network.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = None
                norm.weight.uniform_(0.3, 0.7)
                norm.bias.normal_(std=0.1)
        network(fbanks()[:, :200])
    save_file({f"resnet.{name}": value for name, value in network.state_dict().items()}, path)
    return path


def fbanks():
    """Four windows of filter-bank frames, as smooth and as widely spread as real ones."""
    noise = torch.randn(4, 1002, 84, generator=torch.Generator().manual_seed(0))
    return 12 * F.avg_pool2d(noise, 5, stride=1)
