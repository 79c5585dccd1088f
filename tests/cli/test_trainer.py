import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.cli.runs import MINE, VOCODER, contents, load, run

pytestmark = pytest.mark.usefixtures("project")


def test_the_vocoder_is_fitted_resumed_and_validated_from_its_folder(capsys):
    run("fit -c vocoder.yaml --out run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["format_version"] == 2 and config["data"]["init_args"]["mel_spec"] is None
    assert list(Path("run/logs").glob("events.*"))

    run("fit --out run --resume --trainer.max_steps 4")
    run("fit --out run --resume")  # nothing is left to do, and no setting is new
    run("fit -c run/config_2.yaml --out unbroken")
    resumed, unbroken = (load(f"{folder}/checkpoints/last.ckpt") for folder in ("run", "unbroken"))
    assert resumed["global_step"] == 4
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=0, rtol=0)

    run("validate --run run")
    assert "val/loss/generator/mel" in capsys.readouterr().out
    assert sorted(path.name for path in Path("run").glob("*.yaml")) == ["config.yaml", "config_2.yaml"]


def test_an_earlier_run_is_replaced_only_when_asked_and_once_the_new_one_can_start():
    run(f"fit {MINE} --out run --trainer.max_steps 3")
    Path("run/config_notes.yaml").write_bytes(Path("run/config.yaml").read_bytes())
    before = contents("run")
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run(f"fit {MINE} --out run")
    with pytest.raises(SystemExit, match="would delete"):
        run(f"fit {MINE} --out run --overwrite --ckpt_path run/checkpoints/epoch=0-step=3.ckpt")
    with pytest.raises(SystemExit, match="nowhere does not exist"):
        run("fit -c vocoder.yaml --data.paths nowhere --out run --overwrite")
    assert contents("run") == before

    run(f"fit {MINE} --out run --overwrite --trainer.max_steps 1")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["epoch=0-step=1.ckpt"]
    assert sorted(path.name for path in Path("run").glob("*.yaml")) == ["config.yaml", "config_notes.yaml"]
    assert len(list(Path("run/logs").glob("events.*"))) == 1


def test_a_users_module_without_a_folder_gets_lightnings_versions():
    run(f"fit {MINE} --trainer.max_epochs 1")
    start = "lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"
    run(
        f"fit -c lightning_logs/version_0/config.yaml --ckpt_path {start} --trainer.max_epochs 2 --model.lr 1"
    )
    assert load("lightning_logs/version_1/checkpoints/epoch=1-step=8.ckpt")["hyper_parameters"]["lr"] == 1
    run(f"test {MINE} --ckpt_path {start}")
    assert float(Path("tested").read_text()) == pytest.approx(1 - 0.9**4)


@pytest.mark.parametrize(
    "logger", ["false", "'{class_path: CSVLogger, init_args: {save_dir: l, version: 1}}'"]
)
def test_a_run_is_guarded_wherever_its_logger_puts_it(logger):
    command = f"fit {MINE} --trainer.max_steps 1 --trainer.logger {logger}"
    run(command)
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run(command)


def test_resuming_passes_over_a_damaged_checkpoint_and_never_starts_over():
    run(f"fit {MINE} --out run --resume --trainer.max_steps 2")
    (whole,) = Path("run/checkpoints").iterdir()
    Path("run/checkpoints/last.ckpt").write_bytes(whole.read_bytes()[:-100])
    with pytest.warns(UserWarning, match=r"Passing over .*last\.ckpt"):
        run("test --run run")
    assert float(Path("tested").read_text()) == pytest.approx(1 - 0.9**2)
    whole.unlink()
    with pytest.warns(UserWarning, match="Passing over"), pytest.raises(SystemExit, match="No checkpoint"):
        run("fit --out run --resume")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_checkpoint_runs_no_code_unless_it_is_trusted():
    run(f"fit {MINE} --out run --trainer.max_steps 1")
    (path,) = Path("run/checkpoints").iterdir()
    Path("named.py").write_text("import os; os.mkdir('ran')")
    checkpoint = load(path)
    checkpoint["hyper_parameters"]["_class_path"] = "named.Module"
    torch.save(checkpoint, path)
    run(f"test {MINE} --ckpt_path {path}")

    torch.save(checkpoint | {"extra": Trap()}, path)
    for command in (f"test {MINE} --ckpt_path {path}", "fit --out run --resume"):
        with pytest.raises(SystemExit, match="could run code"):
            run(command)
    assert not Path("ran").exists()
    run(f"test {MINE} --ckpt_path {path} --weights_only false")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit -c vocoder.yaml --data.paths '[songs, bad.wav]'", r"bad\.wav cannot be read"),
        ("fit -c vocoder.yaml --data.mel_spec.n_mels 64", "sample_rate|n_mels"),
        ("fit -c vocoder.yaml --data.batch_size 0", "fit: batch_size must be at least 1, not 0.$"),
        ("fit -c vocoder.yaml --model.generator.mel_spec.n_mels 0", "fit: MelSpec.n_mels must be .*not 0.$"),
        ("fit -c vocoder.yaml --trainer.max_steps -5", "max_steps"),
        ("fit -c vocoder.yaml --ckpt_path gone.ckpt", r"gone\.ckpt"),
        ("fit -c vocoder.yaml --ckpt_path bad.wav", r"bad\.wav cannot be read as a checkpoint"),
        ("fit -c vocoder.yaml --resume", "--resume needs --out"),
        ("fit -c vocoder.yaml --out bad.wav", "is a file"),
        ("fit -c newer.yaml", "has format 3.*Upgrade"),
        ("validate --run songs", "holds no run's config"),
        ("validate -c vocoder.yaml --run songs", "holds no checkpoint"),
    ],
)
def test_bad_input_ends_with_a_message(command, message):
    Path("bad.wav").touch()
    Path("newer.yaml").write_text(f"{VOCODER}new_key: 1\nformat_version: 3\n")
    with pytest.raises(SystemExit, match=message):
        run(command)


def test_an_error_in_a_users_code_keeps_its_traceback():
    with pytest.raises(ValueError, match="my own mistake"):
        run(f"fit {MINE} --model.broken true")
    with pytest.raises(ValueError, match=r"^my own check$"):
        run(f"fit {MINE} --model.lr -1")


def test_a_config_saved_on_windows_is_the_same_config(capsys):
    Path("windows.yaml").write_bytes(VOCODER.replace("\n", "\r\n").encode("utf-8-sig"))
    printed = []
    for name in ("vocoder", "windows"):
        with pytest.raises(SystemExit, match="0"):
            run(f"fit -c {name}.yaml --print_config")
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and "n_mels: 20" in printed[0]


def test_the_long_help_has_the_trainer(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("fit --help-all")
    assert "--trainer.max_steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("launcher", "strategy"),
    [
        ([Path(sys.executable).with_name("lightning-vocal")], "ddp"),
        ([sys.executable, "-m", "lightning_vocal"], "GANDDPStrategy"),
    ],
)
def test_ddp_starts_its_own_ranks_and_they_resume_together(launcher, strategy):
    run(f"fit {MINE} --out run --trainer.max_epochs 1")
    settings = "fit --out run --resume --trainer.devices 2 --trainer.max_epochs 2 --trainer.strategy"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*launcher, *settings.split(), strategy], check=True, timeout=300, env=environment)
    assert [float(Path(f"rank_{rank}").read_text()) for rank in (0, 1)] == pytest.approx([1 - 0.9**6] * 2)
    assert len(list(Path("run").glob("config*.yaml"))) == 2


@pytest.mark.parametrize(
    ("settings", "steps", "batch_size"),
    [
        ("--recipe light", 1000, 4),
        ("--recipe multi_gpu", 1_000_000, 8),  # an overlay alone goes on nsf_hifigan
        ("--recipe light --recipe multi_gpu", 1000, 8),
        ("-c steps.yaml --recipe light", 7, 4),  # a recipe is under every config, wherever it stands
    ],
)
def test_recipes_lie_under_the_other_settings(settings, steps, batch_size, capsys):
    Path("steps.yaml").write_text("trainer: {max_steps: 7}")
    with pytest.raises(SystemExit, match="0"):
        run(f"fit {settings} --data.paths songs --print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["trainer"]["max_steps"], config["data"]["init_args"]["batch_size"]) == (steps, batch_size)


FASTER = "--model.generator_optimizer torch.optim.AdamW --model.generator_optimizer.lr 0.5"


def resumed_rate(settings, steps):
    run(f"fit --out run --resume {settings} --trainer.max_steps {steps}")
    return load("run/checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"]


def test_a_chosen_resume_settings_holds_for_the_next_resume():
    run("fit -c vocoder.yaml --out run --model.resume_settings checkpoint")
    with pytest.warns(UserWarning, match="stay in force"):
        assert resumed_rate(FASTER, 3) == 2e-4
    assert resumed_rate("--model.resume_settings new", 4) == 0.5


def test_a_comment_does_not_choose_resume_settings():
    Path("vocoder.yaml").write_text(Path("vocoder.yaml").read_text() + "# resume_settings: checkpoint\n")
    run("fit -c vocoder.yaml --out run")
    assert resumed_rate(f"-c vocoder.yaml {FASTER}", 3) == 0.5


@pytest.mark.parametrize("named", ["", "-c run/config.yaml"])
def test_the_value_that_format_1_saved_unasked_is_no_choice(named):
    run("fit -c vocoder.yaml --out run")
    text = Path("run/config.yaml").read_text().replace("format_version: 2", "format_version: 1")
    assert "resume_settings: null" in text
    Path("run/config.yaml").write_text(text.replace("resume_settings: null", "resume_settings: checkpoint"))
    assert resumed_rate(f"{named} {FASTER}", 3) == 0.5
