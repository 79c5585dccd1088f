"""Short runs that must log the stored numbers at the stored steps, and end with the stored weights.

A change that is meant to move them stores new ones with `python -m tests.test_reference_runs`.
"""

import json
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_vocal import FSDP2Strategy, GANDDPStrategy, SVSValidation
from tests.callbacks import toys as plain
from tests.gan import toys as gan
from tests.ranks import run_ranks

STORED = Path(__file__).with_name("reference_runs.json")


class Curves(Logger):
    name, version = "curves", 0

    def __init__(self):
        self.curves = {}

    def log_hyperparams(self, *_, **__):
        pass

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            if "seconds" not in key:
                self.curves.setdefault(key, []).extend([step, value])


def outcome(module, log):
    """Each curve as step, value, step, value, ..., and each tensor's norm and one projection of it."""
    tensors = {key: value.double().flatten() for key, value in gan.weights(module).items()}
    return log.curves | {
        key: [x.norm().item(), (x @ torch.arange(len(x)).double().cos()).item()] for key, x in tensors.items()
    }


def scheduled_and_resumed():
    def start(steps, ckpt_path=None):
        module = gan.Toy(
            gan.SGD,
            norm=True,
            noise=True,
            accumulate_batches=2,
            discriminator_start_step=2,
            max_grad_norm=0.5,
            ema_decay=0.8,
            generator_scheduler=partial(ExponentialLR, gamma=0.7),
            discriminator_scheduler=partial(ReduceLROnPlateau, patience=0, threshold=0.5),
            scheduler_monitor="val/loss/total",
        )
        data = gan.batches([3, 5, 4, 2, 6]), gan.batches([4, 3], seed=1)
        options = {"max_steps": steps, "logger": log, "log_every_n_steps": 1}
        return module, gan.fit(module, *data, ckpt_path, **options)

    log = Curves()
    start(5)[1].save_checkpoint("step_5.ckpt")
    return outcome(start(10, "step_5.ckpt")[0], log)


def validated_with_audio():
    validation = SVSValidation(
        metrics=[plain.Level()], audio_every_n_runs=2, at_start=True, logged_samples=0, seed=0
    )
    monitors = ModelCheckpoint("kept", monitor="val/level", save_top_k=2), EarlyStopping("val/level", 9, 2)
    options = {"logger": (log := Curves()), "max_epochs": 9, "enable_checkpointing": True}
    module = plain.Toy()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.05)
    plain.trainer(validation, *monitors, **options).fit(
        module, plain.loader(6, shuffle=True), [plain.loader(5), plain.loader(3)]
    )
    return outcome(module, log) | {path.name: [] for path in Path("kept").iterdir()}


def _on_a_rank(strategy):
    module, log = gan.Toy(gan.SGD, generator_first=True, skip_discriminator_prob=0.3, ema_decay=0.5), Curves()
    rank = torch.distributed.get_rank()
    data = gan.batches([3 + rank, 4, 2], seed=rank), gan.batches([4, 3], seed=2 + rank)
    gan.fit(module, *data, strategy=strategy(), max_epochs=2, logger=log, log_every_n_steps=1)
    return outcome(module, log)


RUNS = {
    "scheduled_and_resumed": scheduled_and_resumed,
    "validated_with_audio": validated_with_audio,
    "ddp": lambda: run_ranks(_on_a_rank, 2, GANDDPStrategy)[0],
    "fsdp2": lambda: run_ranks(_on_a_rank, 2, FSDP2Strategy)[0],
}


def run(name):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(variable, "0")  # so that what `seed_everything` writes there is undone
        seed_everything(0)
        return RUNS[name]()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_as_it_was(name):
    stored, found = json.loads(STORED.read_text())[name], run(name)
    assert sorted(found) == sorted(stored)
    for key, numbers in stored.items():
        assert found[key] == pytest.approx(numbers, rel=1e-4, abs=1e-5), key


if __name__ == "__main__":
    from tests.test_reference_runs import run  # under the name by which the ranks import it

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        runs = {name: run(name) for name in RUNS}
    lines = (",\n".join(f'  "{key}": {json.dumps(x)}' for key, x in each.items()) for each in runs.values())
    STORED.write_text(
        "{" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in zip(runs, lines, strict=True)) + "}\n"
    )
