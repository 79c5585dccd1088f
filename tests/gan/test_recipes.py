"""Each recipe in examples/recipes against the loop that it ports, written in plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from examples.recipes import codec, lazy_r1, vits2
from lightning_vocal import GANDDPStrategy
from tests.gan.toys import assert_close, fit, weights
from tests.ranks import run_ranks


def averaged(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor


def step(optimizer, outputs, gradients=None, clip=None):
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    torch.autograd.backward(outputs, gradients, inputs=parameters)
    for parameter in parameters:
        averaged(parameter.grad)
    if clip:
        assert nn.utils.clip_grad_norm_(parameters, clip) > 0
    optimizer.step()


def plain_vits2(g, d, data):
    optimizers = [
        torch.optim.AdamW(n.parameters(), 2e-4, (0.8, 0.99), 1e-9) for n in (g, d.waveform, d.duration)
    ]
    for batch in data:
        out, real = g(batch), batch["audio"]
        true_pair, made_pair = (torch.cat([out["hidden"], each["log_durations"]], 1) for each in (batch, out))
        step(
            optimizers[1],
            (1 - d.waveform(real)).pow(2).mean() + d.waveform(out["audio"].detach()).pow(2).mean(),
        )
        step(
            optimizers[2],
            (1 - d.duration(true_pair)).pow(2).mean() + d.duration(made_pair.detach()).pow(2).mean(),
            clip=0.5,
        )
        loss = 45 * (vits2.MEL(out["audio"]) - vits2.MEL(real)).abs().mean() + out["kl"]
        loss += (out["log_durations"] - batch["log_durations"]).pow(2).mean()
        loss += 2 * (d.waveform[:2](out["audio"]) - d.waveform[:2](real)).abs().mean()
        step(
            optimizers[0],
            loss + (1 - d.waveform(out["audio"])).pow(2).mean() + (1 - d.duration(made_pair)).pow(2).mean(),
        )


def plain_codec(g, d, data):
    """The balancer as EnCodec has it: the rescaled gradients are summed, and sent back from the audio."""
    g_optimizer, d_optimizer = (torch.optim.Adam(n.parameters(), 3e-4, (0.5, 0.9)) for n in (g, d))
    totals, count = [0, 0, 0], 0
    for real in data:
        audio, commitment = g(real)
        step(d_optimizer, F.relu(1 - d(real)).mean() + F.relu(1 + d(audio.detach())).mean(), clip=0.1)
        spectra = torch.fft.rfft(audio).abs() - torch.fft.rfft(real).abs()
        losses, count, gradient = (
            [(audio - real).abs(), spectra.abs(), F.relu(1 - d(audio))],
            0.9 * count + 1,
            0,
        )
        for index, share in enumerate((0.1, 0.4, 0.5)):
            (own,) = torch.autograd.grad(losses[index].mean(), audio)
            totals[index] = 0.9 * totals[index] + averaged(own.norm(dim=(1, 2)).mean())
            gradient = gradient + share * own / (totals[index] / count)
        step(g_optimizer, [audio, commitment], [gradient, None], clip=10)


def plain_lazy_r1(g, d, data):
    g_optimizer, d_optimizer = (torch.optim.Adam(n.parameters(), 2e-4, (0.0, 0.99)) for n in (g, d))
    for index, real in enumerate(data):
        fake = g(torch.randn_like(real))
        loss = F.softplus(-d(real)).mean() + F.softplus(d(fake.detach())).mean()
        if index % 4 == 0:
            real = real.clone().requires_grad_()
            loss += (
                20 * torch.autograd.grad(d(real).sum(), real, create_graph=True)[0].pow(2).sum() / len(real)
            )
        step(d_optimizer, loss)
        step(g_optimizer, F.softplus(-d(fake)).mean())


RECIPES = {"vits2": (vits2, plain_vits2), "codec": (codec, plain_codec), "lazy_r1": (lazy_r1, plain_lazy_r1)}


def both_ways(name, strategy="auto"):
    (recipe, plain), seed = RECIPES[name], 1 + (dist.get_rank() if dist.is_initialized() else 0)

    class Seed(Callback):
        def on_train_start(self, *_):
            torch.manual_seed(seed)

    torch.manual_seed(0)
    module = recipe.build()
    torch.manual_seed(0)
    pair = nn.ModuleDict(zip(("generator", "discriminator"), recipe.networks(), strict=True))
    before = weights(pair)
    torch.manual_seed(seed)
    data = list(DataLoader(list(recipe.items(27)), 3))
    fit(module, data, data[:1], strategy=strategy, num_sanity_val_steps=1, callbacks=Seed())
    torch.manual_seed(seed)
    plain(*pair.values(), data)
    assert all(
        (before[key] - value).abs().max() > 1e-4 for key, value in weights(pair).items() if "weight" in key
    )
    assert_close({key: weights(module)[key] for key in before}, weights(pair))


@pytest.mark.parametrize("name", RECIPES)
def test_on_one_rank(name):
    both_ways(name)


def all_recipes():
    for name in RECIPES:
        both_ways(name, GANDDPStrategy())
        both_ways(name, "ddp")


def test_on_two_ranks():
    run_ranks(all_recipes, 2)
