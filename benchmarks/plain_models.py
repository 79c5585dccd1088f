"""Both networks as ordinary PyTorch modules under their publishers' key names: the baselines."""

import wave

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def read_wav(path):
    """16-bit mono samples, without soundfile, which a GPU machine may lack."""
    with wave.open(str(path)) as file:
        assert (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (16_000, 1, 2)
        return torch.from_numpy(np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768))


class PyanNet(nn.Module):
    def __init__(self, tensors):
        """`tensors` are those that `Segmenter.save` writes."""
        super().__init__()
        self.sincnet = nn.Module()
        self.sincnet.wav_norm1d = nn.InstanceNorm1d(1, affine=True)
        self.sincnet.conv1d = nn.ModuleList(
            [nn.Conv1d(1, 80, 251, 10, bias=False), nn.Conv1d(80, 60, 5), nn.Conv1d(60, 60, 5)]
        )
        self.sincnet.norm1d = nn.ModuleList(nn.InstanceNorm1d(size, affine=True) for size in (80, 60, 60))
        self.lstm = nn.LSTM(60, 128, 4, batch_first=True, bidirectional=True)
        self.linear = nn.ModuleList([nn.Linear(256, 128), nn.Linear(128, 128)])
        self.classifier = nn.Linear(128, 7)

        theirs = {"wave_norm": "sincnet.wav_norm1d", "sinc": "sincnet.conv1d.0"}
        theirs |= {"conv": "sincnet.conv1d", "norm": "sincnet.norm1d"}
        state = {}
        for name, tensor in tensors.items():
            first, rest = name.split(".", 1)
            if first != "lstm":
                state[f"{theirs.get(first, first)}.{rest}"] = tensor
                continue
            layer, part = rest.split(".")
            for suffix, half in zip(["", "_reverse"], tensor, strict=True):
                parts = {"input": {"weight_ih": half}, "hidden": {"weight_hh": half}}
                parts["bias"] = {"bias_ih": half / 4, "bias_hh": half * 3 / 4}
                state |= {f"lstm.{key}_l{layer}{suffix}": value for key, value in parts[part].items()}
        self.load_state_dict(state)
        self.eval()

    def forward(self, windows):
        x = self.sincnet.wav_norm1d(windows[:, None])
        for i, (conv, norm) in enumerate(zip(self.sincnet.conv1d, self.sincnet.norm1d, strict=True)):
            with torch.autocast(x.device.type, enabled=bool(i) and torch.is_autocast_enabled(x.device.type)):
                x = conv(x) if i else conv(x).abs()
            x = F.leaky_relu(norm(F.max_pool1d(x, 3)))
        x = self.lstm(x.transpose(1, 2))[0]
        for linear in self.linear:
            x = F.leaky_relu(linear(x))
        return self.classifier(x).log_softmax(-1)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)]
        self.shortcut = nn.Sequential(*shortcut if after > before else [])

    def forward(self, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return F.relu(y)


class ResNet34(nn.Module):
    def __init__(self, state=None):
        """`state` is pyannote's state dict; without it the weights are random."""
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        for i, blocks in enumerate([3, 4, 6, 3]):
            sizes = [max(32, 16 << i)] + [32 << i] * blocks
            self.add_module(f"layer{i + 1}", nn.Sequential(*map(Block, sizes, sizes[1:])))
        self.seg_1 = nn.Linear(5120, 256)
        if state:
            self.load_state_dict({name.removeprefix("resnet."): tensor for name, tensor in state.items()})
        self.eval()

    def forward(self, fbank):
        x = F.relu(self.bn1(self.conv1(fbank.transpose(1, 2)[:, None])))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x)))).flatten(1, 2)
        return self.seg_1(torch.cat([x.mean(-1), x.std(-1)], -1))

    def export(self, path, **options):
        axes = {"fbank": {0: "batch", 1: "frames"}}
        example = (torch.zeros(1, 16, 80),)
        torch.onnx.export(
            self, example, path, input_names=["fbank"], dynamic_axes=axes, dynamo=False, **options
        )
