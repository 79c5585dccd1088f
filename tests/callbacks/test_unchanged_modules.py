"""SVSValidation on modules that were not written for it, under either package's Trainer."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import soundfile
import torch
from lightning.pytorch import LightningModule
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_vocal import Clip, SVSValidation, UsageError
from tests.callbacks import toys
from tests.callbacks.toys import Level, validate, warned
from tests.test_reference_runs import Curves


class Returns(LightningModule):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def validation_step(self, batch, batch_idx):
        return self.step(batch)


VALUES = DataLoader([1.0, 2.0, 6.0], 2)


def hum(module, batch):
    return [Clip(torch.full((8,), float(value)), 8000) for value in batch]


@pytest.mark.parametrize(
    ("step", "weights", "expected"),
    [
        (lambda x: x.mean(), None, {"total": 3}),
        (
            lambda x: {"mel": x.mean(), "accuracy": 0.5, "predictions": x, "name": "a"},
            None,
            {"mel": 3, "accuracy": 0.5},
        ),
        (lambda x: {"mel": x.mean(), "total": 1.0}, None, {"mel": 3, "total": 1}),
        (lambda x: {"mel": x.mean(), "accuracy": 0.5}, {"mel": 2}, {"mel": 3, "accuracy": 0.5, "total": 6}),
        (lambda x: {"loss/mel": x.mean()} if len(x) == 2 else {"index": 2}, None, {"mel": 1.5, "total": 1.5}),
    ],
)
def test_plain_dicts_and_bare_tensors_are_read_as_they_are(step, weights, expected):
    values = validate(SVSValidation(loss_weights=weights), VALUES, Returns(step))
    assert values == {f"val/loss/{name}": value for name, value in expected.items()}


@pytest.mark.parametrize("synthesize", [hum, f"{__name__}.hum", f"{__name__}:hum"])
def test_synthesize_is_a_function_or_its_path(synthesize):
    assert (
        validate(SVSValidation(synthesize=synthesize, metrics=[Level()]), VALUES, LightningModule())[
            "val/level"
        ]
        == 3
    )


@pytest.mark.parametrize("synthesize", ["no_such_module.sing", "torch.pi", "not a path", 3])
def test_a_synthesize_that_is_no_function_is_refused(synthesize):
    with pytest.raises(UsageError, match="synthesize"):
        SVSValidation(synthesize=synthesize)


def test_two_callbacks_need_two_prefixes():
    def louder(module, batch):
        return hum(module, 2 * batch)

    first, second = (SVSValidation(synthesize=each, metrics=[Level()]) for each in (hum, louder))
    with pytest.raises(UsageError, match="both log val/audio/clips"):
        toys.trainer(first, second).validate(LightningModule(), VALUES)
    second = SVSValidation(synthesize=louder, metrics=[Level()], prefix="loud")
    (values,) = toys.trainer(first, second).validate(LightningModule(), VALUES, verbose=False)
    assert (values["val/level"], values["loud/level"]) == (3, 6)


def test_a_validation_that_the_module_skips_is_neither_sampled_nor_warned_of():
    class Skips(toys.Toy):
        def validation_step(self, batch, batch_idx):
            return [{}, {"mel": 1.0}, None, {"mel": 2.0}][self.current_epoch]

    with warned() as texts:
        toys.trainer(SVSValidation(output_dir="out"), max_epochs=4).fit(
            Skips(), toys.loader(2), toys.loader(2)
        )
    assert sorted(path.name for path in Path("out").iterdir()) == ["step_2", "step_4"]
    assert not [text for text in texts if "SVSValidation" in text]
    with pytest.warns(UserWarning, match="only empty dicts"):
        validate(SVSValidation(), VALUES, Returns(lambda _: {}))


@dataclass
class Padded:
    noise: torch.Tensor
    audio: torch.Tensor
    lengths: torch.Tensor


def longest_first(items):
    items = sorted(items, key=len, reverse=True)
    return Padded(
        torch.rand(len(items)), pad_sequence(items, True), torch.tensor([len(item) for item in items])
    )


def test_a_collate_that_sorts_by_length_misnames_no_clip():
    def sing(module, batch):
        return [Clip(audio[:length], 8000) for audio, length in zip(batch.audio, batch.lengths, strict=True)]

    items = [torch.rand(length) for length in (10, 30, 20, 30, 40)]
    validate(
        SVSValidation(synthesize=sing, output_dir="out"),
        DataLoader(items, 5, collate_fn=longest_first),
        LightningModule(),
    )
    for index, item in enumerate(items):
        assert soundfile.read(f"out/step_0/item_{index:05d}.wav")[0].tolist() == item.tolist()


UNDER_THE_OTHER_PACKAGE = """
from lightning_vocal import Clip, FSDPReshard, SVSValidation, UsageError, VarianceMonitor
import pytorch_lightning as pl, torch
from pathlib import Path

class Host(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 4)
    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def synthesize(self, batch):
        return [Clip(row.repeat(999), 8000) for row in self.net(batch)]

def fit(*callbacks, **options):
    trainer = pl.Trainer(accelerator="cpu", max_epochs=9, callbacks=list(callbacks), **options)
    trainer.fit(Host(), *[torch.utils.data.DataLoader(torch.randn(4, 4), 4)] * 2)
    return trainer

ours = SVSValidation(audio_every_n_runs=2, logged_samples=1), SVSValidation(prefix="b", logged_samples=0)
stopper = pl.callbacks.EarlyStopping("val/audio/clips", patience=2)
trainer = fit(*ours, FSDPReshard(), VarianceMonitor("net", every_n_steps=1), stopper)
assert trainer.current_epoch == 5, "it counted validations that gave no score"
assert {"val/audio/clips", "b/audio/clips", "train/variance/net"} <= set(trainer.callback_metrics)
assert any(b"/generated" in path.read_bytes() for path in Path("lightning_logs").rglob("events.*"))
pl.__version__ = "2.1.0"
try:
    fit(FSDPReshard())
except UsageError as error:
    print(error)
"""


def test_the_callbacks_serve_a_pytorch_lightning_trainer_and_name_one_that_is_too_old():
    done = subprocess.run([sys.executable, "-c", UNDER_THE_OTHER_PACKAGE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "needs pytorch_lightning 2.3 or later, not 2.1.0" in done.stdout


@pytest.mark.parametrize(("to_logger", "steps"), [(False, [4, 8]), (True, [1, 3])])
def test_our_keys_are_at_global_step_unless_the_module_has_curves_to_join(to_logger, steps):
    class TwoOptimizers(Returns):
        def configure_optimizers(self):
            return [torch.optim.SGD([torch.zeros(1, requires_grad=True)]) for _ in range(2)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

        def on_validation_epoch_end(self):  # later than any callback's
            self.log("own", 1.0, logger=to_logger)

    module, log = TwoOptimizers(torch.mean), Curves()
    module.automatic_optimization = False
    toys.trainer(SVSValidation(), max_epochs=2, logger=log).fit(module, VALUES, VALUES)
    assert (
        log.curves["val/loss/total"][::2] == log.curves.get("own", log.curves["val/loss/total"])[::2] == steps
    )


def test_a_stream_whose_batches_change_between_readings_is_sampled_as_it_was_validated():
    seen = []

    class Stream:
        def __iter__(self):
            return map(torch.ones, (1, 3) if seen else (3, 1))

    scores = validate(SVSValidation(synthesize=hum), Stream(), Returns(lambda x: seen.append(x) or 1.0))
    assert (scores["val/audio/clips"], scores["val/audio/failed"]) == (4, 0)
