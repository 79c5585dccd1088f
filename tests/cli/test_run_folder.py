"""A run's folder has one owner, who removes nothing of the user's and knows where the run stands."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from lightning_vocal.outputs import current_checkpoint, locked
from lightning_vocal.vocoder import SingingVocoder, load_vocoder
from tests.cli.runs import MINE, VOCODER, contents, load, run
from tests.ranks import _context

pytestmark = pytest.mark.usefixtures("project")

KEEP_ALL = "--trainer.callbacks ModelCheckpoint --trainer.callbacks.save_top_k -1"


def step(folder="run"):
    return load(current_checkpoint(Path(folder)))["global_step"]


def test_overwrite_spares_the_users_checkpoints_and_waits_for_a_first_step():
    run("fit -c vocoder.yaml --out run")
    mine = Path(shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/mine.ckpt"))
    before = {path: content for path, content in contents("run").items() if "logs" not in path.parts}
    for settings, message in {
        "--trainer.val_check_interval 99": "val_check_interval",
        "--model.warm_start run/checkpoints/last.ckpt": "would delete",
        "--model.warm_start run": "would delete",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run(f"fit -c vocoder.yaml --out run --overwrite {settings}")
    assert before.items() <= contents("run").items()
    run(f"fit -c vocoder.yaml --out run --overwrite --model.warm_start {mine} --trainer.max_steps 1")
    assert mine.read_bytes() == before[mine] and step() == 1


def test_a_second_fit_in_the_folder_is_refused(monkeypatch):
    monkeypatch.setattr("lightning_vocal.outputs.run._LOCK_WAIT", 0)
    with locked(Path("run")), pytest.raises(SystemExit, match="Another fit is running"):
        run(f"fit {MINE} --out run --resume")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_ends_the_run_with_its_own_code(number, code):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stop:
        run(f"fit {MINE} --out run --model.signal [5,{number:d}]")
    signal.signal(signal.SIGINT, handler)
    assert (stop.value.code, step()) == (code, 6 if code == 143 else 4)


def test_sigterm_to_one_of_two_ranks_saves_a_checkpoint_of_both():
    settings = f"fit {MINE} --out run --model.signal [2,15] --trainer.devices 2"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        [sys.executable, "-m", "lightning_vocal", *settings.split()], timeout=200, env=environment
    )
    assert (ended.returncode, step()) == (143, 3)


def test_a_vocoder_that_was_terminated_resumes_to_the_same_weights(monkeypatch):
    def terminate(module, *_):
        if module.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    Path("rare.yaml").write_text(VOCODER.replace("every_n_train_steps: 1", "every_n_train_steps: 7"))
    run("fit -c rare.yaml --out unbroken --trainer.max_steps 7")
    monkeypatch.setattr(SingingVocoder, "on_train_batch_start", terminate)
    with pytest.raises(SystemExit, match="143"):
        run("fit -c rare.yaml --out run --trainer.max_steps 7")
    assert step() == 3
    run("fit --out run --resume")
    weights = (load(current_checkpoint(Path(folder)))["state_dict"] for folder in ("run", "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_after_a_rollback_the_run_stays_on_the_new_branch():
    run(f"fit {MINE} {KEEP_ALL} --out run --trainer.max_epochs 4")
    run("fit --out run --resume --ckpt_path run/checkpoints/epoch=0-step=4.ckpt --trainer.max_epochs 2")
    assert step() == 8 and Path("run/checkpoints/epoch=3-step=16.ckpt").exists()
    Path("run").rename("moved")
    run("fit --out moved --resume --trainer.max_epochs 3")
    assert step("moved") == 12


def test_a_repeated_command_starts_from_its_checkpoint_only_once():
    run(f"fit {MINE} --out first --trainer.max_epochs 1")
    command = f"fit {MINE} --out run --resume --ckpt_path first/checkpoints/epoch=0-step=4.ckpt"
    run(f"{command} --trainer.max_epochs 2")
    run(f"{command} --trainer.max_epochs 3 --model.signal [5,2]")  # it would stop, were step 5 taken again
    assert step() == 12


@pytest.mark.parametrize(
    "setting",
    ["--trainer.val_check_interval 99", "--trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor x"],
)
def test_a_setting_that_fails_is_not_kept(setting):
    run(f"fit {MINE} --out run --trainer.max_epochs 1")
    with pytest.raises((SystemExit, RuntimeError)):
        run(f"fit --out run --resume --trainer.max_epochs 2 {setting}")
    run("fit --out run --resume --trainer.max_epochs 2")
    assert step() == 8


def test_resume_applies_a_changed_rate_and_export_takes_the_latest():
    def rate():
        return load(current_checkpoint(Path("run")))["optimizer_states"][0]["param_groups"][0]["lr"]

    run("fit -c vocoder.yaml --out run --model.generator_optimizer AdamW --model.generator_optimizer.lr 0.01")
    run("fit --out run --resume --model.generator_optimizer.lr 0.002 --trainer.max_steps 3")
    assert rate() == 0.002
    kept = "--model.resume_settings checkpoint --model.generator_optimizer.lr 1 --trainer.max_steps 4"
    with pytest.warns(UserWarning, match="learning rate 0.002 in the checkpoint, 1.0 here"):
        run(f"fit --out run --resume {kept}")
    run("export run v.safetensors")
    exported, latest = (load_vocoder(path) for path in ("v.safetensors", "run/checkpoints/last.ckpt"))
    torch.testing.assert_close(exported.state_dict(), latest.state_dict())
    assert rate() == 0.002


def test_the_files_of_a_release_that_kept_no_record_are_told_from_the_users():
    run("fit -c vocoder.yaml --out run")
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/mine.ckpt")
    Path("run/.lightning-vocal.jsonl").unlink()
    run("fit -c vocoder.yaml --out run --overwrite --trainer.max_steps 1")
    names = sorted(path.name for path in Path("run/checkpoints").iterdir())
    assert names == ["epoch=0-step=1.ckpt", "last.ckpt", "mine.ckpt"]


def test_a_full_disk_is_a_message_that_names_the_checkpoint():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"step=1\.ckpt: File too large"):
            run("fit -c vocoder.yaml --out run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("run/checkpoints").iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit -c typo.yaml", "error: model.generator.mel_spec: Option 'n_mel' is not accepted\n"),
        ("fit --recipe light", "error: --data.paths is missing"),
        ("fit -c indented.yaml", "indented.yaml, line 18, is not valid YAML"),
        ("fit -c vocoder.yaml --optimizer AdamW", "--model.generator_optimizer"),
        ("fit -c vocoder.yaml --out /proc/run", "/proc/run: It cannot be written to"),
    ],
)
def test_a_slip_gets_a_line_that_names_it(command, message, capsys):
    Path("typo.yaml").write_text(VOCODER.replace("n_mels", "n_mel"))
    Path("indented.yaml").write_text(VOCODER.replace("  max_steps", "   max_steps"))
    with pytest.raises(SystemExit) as stop:
        run(command)
    said = f"{capsys.readouterr().err}{stop.value}"
    assert message in said and len(said.splitlines()) <= 3


def killed(environment, command, at):
    os.environ.update(environment)
    SingingVocoder.on_train_batch_start = lambda *_: (
        (next(at, None) is None and os.kill(os.getpid(), signal.SIGKILL)) or None
    )
    run(command)


@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize("seed", [1, 2])
def test_no_sequence_of_commands_changes_a_file_of_the_users(seed):
    draw, mine, steps = random.Random(seed), {}, 0
    run("fit -c vocoder.yaml --out other --trainer.max_steps 3")
    places = [
        "checkpoints/last.ckpt",
        "checkpoints/epoch=0-step=1.ckpt",
        "checkpoints/best.ckpt",
        "config.yaml",
    ]
    places += ["config_2.yaml", "logs/notes.txt", "v.ckpt", "model.ckpt"]
    for _ in range(8):
        if not (path := Path("run", draw.choice(places))).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            mine[path] = Path(
                "other/checkpoints/last.ckpt" if path.suffix == ".ckpt" else "vocoder.yaml"
            ).read_bytes()
            path.write_bytes(mine[path])
        flag = draw.choice(["--resume", "--resume", "--overwrite", ""])
        fit = f"fit -c vocoder.yaml --out run {flag} --trainer.max_steps {(steps := steps + 1)}"
        action = draw.choice([fit, fit, fit, "kill", "export run run/v.safetensors --overwrite"])
        if action == "kill":
            process = _context.Process(
                target=killed, args=(dict(os.environ), fit, iter(range(draw.randrange(3))))
            )
            process.start()
            process.join(100)
        else:
            with suppress(SystemExit):
                run(action)
        assert mine.items() <= contents("run").items(), action
    run("fit -c vocoder.yaml --out run --resume --trainer.max_steps 9")
    assert step() == 9 and mine.items() <= contents("run").items()
