from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.gan.resuming import Counting, SaveEverywhere, Stateful, outcome
from tests.gan.toys import SGD, History, Toy, assert_close, batches, fit, join, plain_loop, weights

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def mixed(device, scale=1024.0):
    """The Trainer turns "16-mixed" into bf16 on the CPU, unless it is given the plugin."""
    plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=scale))
    return {"accelerator": device, "plugins": plugin}


@devices
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("generator_first", [False, True])
def test_16_mixed_clips_and_shows_unscaled_gradients(device, fused, generator_first):
    norms = []

    class Watched(Toy):
        def generate(self, batch):
            fake = super().generate(batch)
            assert fake.dtype == torch.float16
            return fake

        def on_after_backward(self):
            assert not torch.is_autocast_enabled(device)

        def on_before_optimizer_step(self, optimizer):
            assert not torch.is_autocast_enabled(device)
            norms.append(torch.nn.utils.get_total_norm(p.grad for p in optimizer.param_groups[0]["params"]))

    data = batches([2, 5] * 3)
    options = {
        "optimizer": partial(SGD, fused=fused),
        "max_grad_norm": 0.3,
        "generator_first": generator_first,
    }
    fit(module := Watched(accumulate_batches=2, **options), data, **mixed(device))
    # The weights move by about 3e-2.
    assert_close(weights(module), plain_loop([join(data[i : i + 2]) for i in (0, 2, 4)], **options), 3e-4)
    assert all(0.3 < norm < 10 for norm in norms)


@devices
def test_bf16_mixed_equals_a_plain_loop_under_autocast(device):
    data, options = batches([4] * 4), {"optimizer": SGD, "max_grad_norm": 0.3}
    fit(module := Toy(**options), data, accelerator=device, precision="bf16-mixed")
    # Not equal: the plain loop's autocast shares a cast weight between uses, and sums its gradient in bf16.
    assert_close(weights(module), plain_loop(data, device=device, autocast=torch.bfloat16, **options), 3e-4)


@devices
def test_overflow_is_skipped_and_lowers_the_scale_without_stopping_the_run(device):
    history = History()
    trainer = fit(module := Toy(), batches([3]), max_epochs=12, callbacks=history, **mixed(device, 2.0**24))
    skipped = history["generator/skipped_steps"][-1] + history["discriminator/skipped_steps"][-1]
    assert 2 < skipped < 20
    assert trainer.precision_plugin.scaler.get_scale() == 2.0 ** (24 - skipped)
    assert all(value.isfinite().all() for value in weights(module).values())


@devices
def test_a_16_mixed_run_resumes_with_its_scale_and_random_numbers(device, tmp_path):
    saver = SaveEverywhere(tmp_path)
    fit(
        first := Stateful(), Counting(), batches([2]), max_epochs=3, callbacks=saver, **mixed(device, 2.0**18)
    )
    path = tmp_path / "4-batch.ckpt"
    fit(second := Stateful(), Counting(), batches([2]), path, max_epochs=3, **mixed(device, 2.0**18))
    assert_close(outcome(second), outcome(first), 0 if device == "cpu" else 1e-5)
