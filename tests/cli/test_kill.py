"""`fit` is killed outright, again and again, and must end where an unbroken run does."""

import io
import itertools
import os
import random
import signal
import threading
from pathlib import Path

import torch

from lightning_vocal.cli import main
from lightning_vocal.vocoder import SingingVocoder
from tests.cli.runs import load, write_project
from tests.ranks import _context

STEPS = 24


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fit(environment, out, moment=None, when=None):
    os.environ.update(environment)
    torch.set_num_threads(1)
    calls, save, write_bytes = itertools.count(1), torch.save, Path.write_bytes

    def save_half(checkpoint, file):
        if next(calls) != when:
            return save(checkpoint, file)
        save(checkpoint, buffer := io.BytesIO())
        file.write(buffer.getvalue()[: buffer.tell() // 2])
        file.flush()
        die()

    def write_half(path, content):
        if "pitch-v" not in str(path) or next(calls) != when:
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        die()

    def start_the_clock(module, *_):
        if module.global_step == STEPS - 1:  # a machine that is faster than the clock
            die()
        if next(calls) == 2:
            threading.Timer(when, die).start()

    if moment == "checkpoint":
        torch.save = save_half
    elif moment == "cache":
        Path.write_bytes = write_half
    elif moment == "clock":
        SingingVocoder.on_train_batch_start = start_the_clock
    main(["fit", "-c", "vocoder.yaml", "--out", out, "--resume", "--trainer.max_steps", str(STEPS)])


def exit_code(*args):
    process = _context.Process(target=fit, args=(dict(os.environ), *args))
    process.start()
    try:
        process.join(200)
        return process.exitcode
    finally:
        process.kill()


def test_fit_killed_at_any_moment_resumes_from_a_whole_checkpoint():
    write_project()
    delays = random.Random(0)
    kills = [("cache", 2), ("checkpoint", 1), ("checkpoint", 4)]  # the fourth write replaces last.ckpt
    kills += [("clock", delays.uniform(0, 0.15)) for _ in range(3)]
    reached = 0
    for moment, when in kills:
        assert exit_code("run", moment, when) == -signal.SIGKILL, moment
        assert moment == "clock" or list(Path().rglob(".*.part"))
        steps = max((load(path)["global_step"] for path in Path("run").rglob("*.ckpt")), default=0)
        assert steps >= reached
        reached = steps
    assert reached > 2

    assert exit_code("run") == exit_code("unbroken") == 0
    killed, unbroken = (load(f"{out}/checkpoints/epoch=4-step={STEPS}.ckpt") for out in ("run", "unbroken"))
    torch.testing.assert_close(killed["state_dict"], unbroken["state_dict"], atol=0, rtol=0)
    torch.testing.assert_close(killed["gan"]["ema"], unbroken["gan"]["ema"], atol=0, rtol=0)
    assert not list(Path("run").rglob(".*.part"))
