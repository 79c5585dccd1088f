import os
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import own_module
from lightning_vocal.cli import main
from tests.manual import ROOT, snippets
from tests.ranks import run_ranks

ONE_DEVICE = ["-c", str(ROOT / "examples/singer/one_device.yaml"), "--trainer.accelerator=cpu"]
FSDP2 = [*ONE_DEVICE, "-c", str(ROOT / "examples/singer/fsdp2.yaml")]


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_the_callback_on_a_users_own_module():
    trainer = own_module.main("out")
    losses = scalars(trainer.logger.log_dir)["val/loss/squared"]
    assert losses[-1] < losses[0] / 2
    assert Path(trainer.checkpoint_callback.best_model_path).is_file()
    assert len(list(Path("out/clips/step_72").glob("midi_*.wav"))) == 6


def test_the_singer_learns_to_sing_held_out_scores_and_to_stop():
    main(["fit", *ONE_DEVICE, "--out=run", "--trainer.val_check_interval=600"])
    values = {key: values[-1] for key, values in scalars("run/logs").items()}
    assert values["val/note_accuracy"] > 0.9 and values["val/pitch_accuracy"] > 0.9
    assert values["val/duration_error"] < 0.05
    assert (values["val/audio/clips"], values["val/audio/failed"]) == (16, 0)


def fit_sharded(folder):
    os.chdir(folder)
    short = [
        "--trainer.max_steps=10",
        "--trainer.val_check_interval=10",
        "--data.songs=25",
        "--data.held_out=9",
    ]
    main(["fit", *FSDP2, "--out=run", *short])


def test_the_singer_under_fsdp2_scores_as_its_checkpoint_does_on_one_device(tmp_path):
    run_ranks(fit_sharded, 2, tmp_path)
    (checkpoint,) = Path("run/checkpoints").glob("*.ckpt")
    alone = ["--data.songs=25", "--data.held_out=9", "--trainer.default_root_dir=alone"]
    main(["validate", *ONE_DEVICE, f"--ckpt_path={checkpoint}", *alone])
    sharded, alone = scalars("run/logs"), scalars("alone/lightning_logs/version_0")
    keys = [key for key in sharded if key.startswith("val/") and "seconds" not in key]
    assert {"val/loss/diff", "val/loss/stop", "val/mcd"} <= set(keys)
    for key in keys:
        assert sharded[key] == pytest.approx(alone[key], rel=1e-4), key


def test_the_snippets_in_the_docs():
    scope = {}
    for snippet in snippets("docs/validation.md"):
        exec(snippet, scope)
    assert scope["trainer"].callback_metrics["val/audio/clips"] == 5
    assert scope["prompted"][0]["prompt"].shape == torch.Size([8000])
