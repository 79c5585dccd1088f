"""The tutorials and the architecture page, run as a reader would run them."""

import os
from pathlib import Path
from unittest import mock

import torch

from lightning_vocal.cli import main
from tests.manual import ROOT, snippets
from tests.vocoder.recordings import write_tones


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
