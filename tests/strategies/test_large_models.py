"""Sharded checkpoints, averages, gathered types and recomputed activations under FSDP2Strategy."""

import errno
import os
import pickle
import re
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from lightning_vocal import FSDP2Strategy, SVSValidation, UsageError
from lightning_vocal.checkpoints import generator_state
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO
from lightning_vocal.vocoder import load_vocoder
from tests.cli.runs import VOCODER, load, run, write_project
from tests.conftest import LIGHTNING
from tests.gan.toys import SGD, Block, Stream, Toy, assert_close, batches, fit, plain_loop, weights
from tests.manual import snippets
from tests.ranks import run_ranks
from tests.strategies.test_training import Regressor

DATA = batches([4])  # the same on every rank, so that every world size takes the same steps
SCRIPT = snippets("docs/cluster.md", "sh")[0]
SHARDED = "--trainer.strategy lightning_vocal.FSDP2Strategy --trainer.strategy.sharded_checkpoints true"


def sharded(**options):
    return FSDP2Strategy(wrap=[Block], sharded_checkpoints=True, **options)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def on_four_ranks(folder):
    saver = ModelCheckpoint(folder / "four", "{step}", save_last=True)
    options = {"callbacks": saver, "enable_checkpointing": True, "max_steps": 3}
    fit(Toy(ema_decay=0.6), DATA, strategy=sharded(shard_size=2), **options)


def failed_save(trainer, path, target):
    """Save over `path` with a full disk at `target`, and return this rank's error."""
    with mock.patch(target, side_effect=OSError(errno.ENOSPC, "full")), pytest.raises(OSError) as caught:
        trainer.strategy.save_checkpoint({"state_dict": trainer.model.state_dict()}, path)
        raise OSError("not on this rank")
    dist.barrier()
    return caught.value.errno


class WithFrozenNetwork(Regressor):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)


def averaged(strategy, path=None, start=None, meta=False):
    """The weights after four steps, which are the average, and its loss on a stream."""
    with torch.device("meta" if meta else "cpu"):
        module = WithFrozenNetwork()
    average = callbacks.EMAWeightAveraging("meta" if meta else None, decay=0.7)
    saver = ModelCheckpoint(path, "{step}", save_top_k=-1 if path else 0)
    options = {"callbacks": [average, SVSValidation(), saver], "enable_checkpointing": True}
    trainer = fit(module, DATA, Stream(DATA), start, strategy=strategy, max_steps=4, **options)
    return weights(module), trainer.callback_metrics["val/loss/squared"]


def watched(**options):
    """The trained weights, and the types of a block's weight and input at each of its calls."""
    module, calls, precision = Toy(SGD, ema_decay=0.5), [], options.pop("precision", 32)
    module.generator[1][0].register_forward_pre_hook(lambda m, _: calls.append(m.weight.dtype))
    module.generator[0].register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].dtype))
    fit(module, DATA * 2, strategy=sharded(**options), precision=precision)
    return weights(module), calls


class SignalOnce(callbacks.Callback):
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step, trainer.ckpt_path) == (1, 1, None):
            os.kill(os.getpid(), getattr(signal, re.search(r"--signal=(\w+)", SCRIPT)[1]))


def the_manuals_job(folder, rank):
    """Run the script, and again as SLURM would after the requeue. Its `srun` hands the command back."""
    tasks = {"NNODES": 1, "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank, "NODEID": 0}
    os.environ |= {f"SLURM_{key}": str(value) for key, value in tasks.items()}
    os.environ |= {"SLURM_JOB_ID": "7", "SCRATCH": str(folder / "scratch")}
    command = subprocess.check_output(["bash", "-c", f'srun() {{ echo "${{@:2}}"; }}\n{SCRIPT}'], text=True)
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        for steps in (2, 5):
            run(f"{command} --trainer.max_steps {steps}")
            dist.barrier()
    return [each.args[0] for each in scontrol.call_args_list]


def on_two_ranks(folder):
    os.chdir(folder)
    trainer = fit(Toy(ema_decay=0.6), DATA, ckpt_path="four/last.ckpt", max_steps=5, strategy=sharded())
    trainer.save_checkpoint("two/5.ckpt")
    targets = (
        "torch.distributed.checkpoint.filesystem._write_item",
        "lightning_vocal.outputs.checkpoint_io.save_tensors",
    )
    results = {"errors": [failed_save(trainer, "two/5.ckpt", target) for target in targets]}
    with pytest.raises(UsageError, match="CheckpointIO of your own"):
        fit(Toy(), DATA, strategy=sharded(), plugins=AsyncCheckpointIO())
    with pytest.raises(UsageError, match="already sharded 2 ways, with param_dtype=None"):
        fit(trainer.lightning_module, DATA, strategy=sharded(param_dtype=torch.bfloat16))
    results["recomputed"] = watched(checkpoint_activations=[Block])
    results["bfloat16"] = watched(param_dtype=torch.bfloat16, precision="bf16-mixed")
    if LIGHTNING >= (2, 6):
        results["averaged"] = [
            averaged(sharded(), "folders"),
            averaged(FSDP2Strategy(), "files", "folders/step=2.ckpt", meta=True),
            averaged(sharded(), None, "files/step=3.ckpt"),
        ]
    common = "--out run --trainer.devices 2"
    run(f"fit -c vocoder.yaml {common} {SHARDED} --trainer.max_steps 3")
    dist.barrier()
    run(f"fit {common} --overwrite -c vocoder.yaml {SHARDED} --trainer.strategy.param_dtype torch.float32")
    dist.barrier()
    run(f"fit {common} --resume --trainer.max_steps 4")
    return results | {"scontrol": the_manuals_job(folder, dist.get_rank())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("large")


@pytest.fixture(scope="module")
def results(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_project()
    # No checkpoint comes before the signal's, so the second start has only that to go on from.
    config = VOCODER.replace("every_n_train_steps: 1, save_last: true", "every_n_train_steps: 5")
    (folder / "model.yaml").write_text(f"{config}    - class_path: {__name__}.SignalOnce\n")
    run_ranks(on_four_ranks, 4, folder)
    return run_ranks(on_two_ranks, 2, folder)


def test_four_ranks_checkpoint_resumes_on_two_and_becomes_one_file(results, folder):
    run(f"export {folder}/two/5.ckpt whole.ckpt --format checkpoint")
    assert_close(dict(load("whole.ckpt")["state_dict"]), plain_loop(DATA * 5))
    assert_close(generator_state(load("whole.ckpt")), plain_loop(DATA * 5, ema_decay=0.6))
    fit(module := Toy(), DATA, ckpt_path="whole.ckpt", max_steps=7)
    assert_close(weights(module), plain_loop(DATA * 7))
    with pytest.raises(SystemExit, match="a sharded one"):
        run("export whole.ckpt again.ckpt --format checkpoint")


def test_model_checkpoint_replaces_and_removes_folders_and_a_failed_save_leaves_nothing(results, folder):
    assert [each["errors"] for each in results] == [[errno.ENOSPC] * 2, [errno.ENOSPC, None]]
    assert names(folder / "four") == ["last.ckpt", "step=3.ckpt"] and names(folder / "two") == ["5.ckpt"]
    for path in ("four/last.ckpt", "two/5.ckpt"):
        assert [name.partition("-")[0] for name in names(folder / path)] == ["index.pt", "shards"]


def test_the_commands_overwrite_resume_and_open_a_sharded_run(results, folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    assert "epoch=0-step=3.ckpt" not in names("run/checkpoints")
    run("export run whole.ckpt --format checkpoint")
    run("export run mine.safetensors")
    assert load("whole.ckpt")["global_step"] == 4
    for path in ("run/checkpoints/last.ckpt", "mine.safetensors"):
        assert_close(dict(load_vocoder(path).state_dict()), generator_state(load("whole.ckpt")), 0)
    run("fit --out run --resume --trainer.strategy auto --trainer.devices 1 --trainer.max_steps 5")
    assert load(max(Path("run/checkpoints").glob("last*"), key=os.path.getmtime))["global_step"] == 5


def test_the_manuals_job_saves_shards_requeues_once_and_goes_on(results, folder):
    assert [each["scontrol"] for each in results] == [[["scontrol", "requeue", "7"]], []]
    saved = [*folder.glob("scratch/run/**/*.ckpt/index.pt")]
    assert sorted(load(path)["global_step"] for path in saved) == [2, 5]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("file", [".metadata", "__1_0.distcp"])
def test_a_damaged_folder_is_named_and_runs_no_code(results, folder, file):
    shutil.copytree(folder / "two/5.ckpt", "5.ckpt")
    next(Path("5.ckpt").glob(f"*/{file}")).write_bytes(pickle.dumps(Trap()))
    for read in (AtomicCheckpointIO().load_checkpoint, load_vocoder):
        with pytest.raises(UsageError, match=r"5\.ckpt (cannot be read|is damaged)"):
            read("5.ckpt")
    assert not Path("ran").exists()


@pytest.mark.skipif(LIGHTNING < (2, 6), reason="EMAWeightAveraging needs Lightning 2.6")
def test_weight_averaging_gives_one_devices_average_also_when_resumed(results):
    expected = averaged("auto")
    for each in results:
        assert_close(each["averaged"], [expected] * 3)


def test_recomputed_activations_give_the_same_weights(results):
    trained, calls = results[0]["recomputed"]
    assert_close(trained, plain_loop(DATA * 2, SGD))
    assert len(calls) == 2 * 3  # in each step, the first layer once and the block twice


def test_param_dtype_rounds_the_gathered_weights_but_not_the_shards_or_the_inputs(results):
    trained, calls = results[0]["bfloat16"]
    assert calls == [torch.float32, torch.bfloat16] * 2
    assert_close(trained, plain_loop(DATA * 2, SGD, autocast=torch.bfloat16), 1e-3)
