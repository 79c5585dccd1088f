"""A scheduler's signals, at any moment of a GANModule's run in the user's own Trainer. SLURM is mocked."""

import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from tests.gan.resuming import Counting, Stateful, outcome
from tests.gan.toys import Toy, batches, fit
from tests.ranks import run_ranks

MOMENTS = int(os.environ.get("LIGHTNING_VOCAL_REQUEUES", 3))


class SignalAtCall(Callback):
    """Counts Python's calls up to the last batch, and sends the signal inside the chosen one."""

    def __init__(self, call=None, number=signal.SIGUSR1):
        self.call, self.number, self.calls = call, number, 0

    def on_train_start(self, *_):
        sys.setprofile(self.count)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 8:
            sys.setprofile(None)

    def on_exception(self, *_):
        sys.setprofile(None)

    def count(self, *_):
        self.calls += 1
        if self.calls == self.call:
            sys.setprofile(None)
            os.kill(os.getpid(), self.number)


def job(folder, *callbacks, seed=0, **options):
    seed_everything(seed)
    module, held_out = Stateful(), DataLoader(batches([2, 2]), batch_size=None)
    options |= {"plugins": SLURMEnvironment(), "strategy": "ddp", "default_root_dir": folder}
    fit(module, Counting(seed=dist.get_rank()), held_out, callbacks=list(callbacks), max_epochs=3, **options)
    return outcome(module)


def on_a_rank(folder):
    rank = dist.get_rank()
    tasks = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 7}
    os.environ |= {f"SLURM_{key}": str(value) for key, value in tasks.items()}
    job(folder / "first")  # which makes calls that no later run does
    expected = job(folder / "unbroken", counter := SignalAtCall())
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        for seed in range(MOMENTS):
            call = random.Random(f"{seed} {rank}").randint(1, counter.calls * 9 // 10)
            job(run := folder / str(seed), SignalAtCall(call if seed % 3 != rank else None))
            assert [path.name for path in run.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
            torch.testing.assert_close(job(run, seed=1), expected, atol=0, rtol=0)
    with pytest.raises(SIGTERMException):
        job(folder, SignalAtCall(counter.calls // 2 * rank, signal.SIGTERM), enable_checkpointing=True)
    resumed = job(folder, seed=1, ckpt_path=folder / "checkpoints/interrupted.ckpt")
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
    return [each.args[0] for each in scontrol.call_args_list]


def test_a_signal_to_one_rank_or_both_saves_once_and_the_run_resumes_exactly(tmp_path):
    assert run_ranks(on_a_rank, 2, tmp_path, timeout=800) == [[["scontrol", "requeue", "7"]] * MOMENTS, []]


def test_sigterm_writes_nothing_for_a_trainer_that_saves_no_checkpoints():
    with pytest.raises(SIGTERMException):
        fit(Toy(), batches([2, 2]), callbacks=SignalAtCall(1, signal.SIGTERM))
    assert not list(Path().rglob("*.ckpt"))
