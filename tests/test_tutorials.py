"""The tutorials and the architecture page, run as a reader would run them."""

import json
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lightning_vocal.cli import main
from tests.evaluation.raters import send
from tests.manual import ROOT, snippets
from tests.vocoder.recordings import write_tone, write_tones


def run(page):
    names = {}
    for snippet in snippets(f"docs/{page}.md"):
        exec(snippet, names)
    return names


@mock.patch.dict(os.environ)  # seed_everything writes to it
def test_adding_validation():
    names = run("tutorials/validation")
    assert names["trainer"].callback_metrics["val/pitch_accuracy"] > 0.95
    assert 0 < names["scores"]["val/level_error_db"] < 1
    written = sorted(path.name for path in Path("clips/step_48").iterdir())
    assert written == [*(f"midi_{pitch}.wav" for pitch in range(49, 72, 4)), "scores.csv"]


@mock.patch.dict(os.environ)  # LightningCLI seeds everything
def test_adding_it_to_another_project_in_code_and_from_a_config(monkeypatch):
    names = run("tutorials/existing")
    assert names["scores"]["val/loss/error"] == pytest.approx(names["scores"]["val_error"])
    Path("ours.yaml").write_text(snippets("docs/tutorials/existing.md", "yaml")[0])
    monkeypatch.setitem(sys.modules, "glue", SimpleNamespace(sing=names["sing"]))
    monkeypatch.setattr(sys, "argv", ["theirs"])
    theirs = ["--trainer.devices=1", "--trainer.callbacks+=LearningRateMonitor", "--config=ours.yaml"]
    cli = LightningCLI(names["TheirModel"], args=theirs, run=False, save_config_callback=None)
    assert cli.trainer.validate(cli.model, names["DataLoader"](names["notes"], 2))[0]["val/mel_l1"] > 0
    assert "LearningRateMonitor" in {type(each).__name__ for each in cli.trainer.callbacks}


def run_commands(page, lines=slice(None), **more):
    for line in "".join(snippets(f"docs/{page}.md", "sh")).splitlines()[lines]:
        _, command, *arguments = shlex.split(line)
        main([command, *arguments, *more.get(command, "").split()])


@mock.patch.dict(os.environ)  # seed_everything writes to it
def test_from_songs_to_a_package_for_openutau():
    write_tones("songs", 3)
    write_tones("new_songs", 1)
    small = "--model.generator.rounds 1 --model.generator.layers 1"
    run_commands("tutorials/vocoder", fit=f"--trainer.max_steps 2 --data.batches_per_epoch 2 {small}")
    assert b"pitch_controllable: true" in zipfile.ZipFile("my_vocoder.oudep").read("vocoder.yaml")
    assert Path("report/report.html").exists() and Path("higher/0.wav").exists()


def test_from_folders_to_a_latex_table(whisper):
    for index, name in enumerate(snippets("docs/tutorials/results.md", "text")[0].split()):
        write_tone(name, 200 + index // 3 * 10 + 20 * name.startswith("baseline"), 0.3)
    Path("items.csv").write_text(snippets("docs/tutorials/results.md", "csv")[0], "utf-8")
    run_commands("tutorials/results", slice(2), compare=f"--whisper {whisper}")
    key = json.loads(Path("mos/key.json").read_text())
    for rater in (0, 1):  # simulated
        ratings = {sound: 2 + rater + (system != "Baseline") for sound, (_, system) in key["sounds"].items()}
        send(key, str(rater), ratings | {sound: low for sound, (low, _) in key["checks"].items()})
    run_commands("tutorials/results", slice(2, None))
    table = Path("paper/table.tex").read_text()
    assert re.search(r"Ours & .textbf.3\.50.* & .textbf.0\.00", table) and "(reference) & 3.50" in table


def test_the_recipes_page_shows_the_examples_that_are_tested():
    for name, snippet in zip(("vits2", "codec", "lazy_r1"), snippets("docs/recipes.md"), strict=True):
        assert snippet in (ROOT / f"examples/recipes/{name}.py").read_text("utf-8")


def test_porting_a_gan():
    names = run("tutorials/gan")  # the page itself compares the port with the loop
    assert not torch.equal(names["generator"][0].weight, names["untrained"][0][0].weight)
    assert names["resumed"].global_step == 10 and names["audio"].shape == (1, 1024)


@mock.patch.dict(os.environ)  # seed_everything writes to it
def test_adding_a_loss_and_a_generator(monkeypatch):
    assert run("architecture")["generator"].layer.kernel_size == (5,)
    Path("mine.py").write_text(snippets("docs/architecture.md")[0])
    monkeypatch.syspath_prepend(Path.cwd())
    write_tones("songs", 3, 1.0)
    command = "fit --recipe light --model mine.MyVocoder --data.paths songs --out run"
    assert command in (ROOT / "docs/architecture.md").read_text("utf-8")
    main([*command.split(), "--trainer.max_steps", "1", "--data.batches_per_epoch", "1"])
    (events,) = Path("run/logs").glob("events*")
    assert b"val/loss/generator/offset" in events.read_bytes()
    assert "NSFHiFiGAN" not in Path("run/config.yaml").read_text("utf-8")  # the recipe's generator was kept
