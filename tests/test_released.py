"""The two promises: what a release offered still works, and what it stored still opens.

Each folder of `released/`, beside the test data, records one release; its README gives the bounds used here.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from lightning_vocal.cli import main
from lightning_vocal.vocoder import load_vocoder
from tests.conftest import DATA

# Listed when the tests are collected. Without the folder, a placeholder lets the `data` fixture say so.
RELEASED = DATA.parent / "released"
RELEASES = sorted(path.parent.name for path in RELEASED.glob("*/surface.json")) or ["absent"]
RUNS = sorted("/".join(path.parts[-3:-1]) for path in RELEASED.glob("*/*/config.yaml")) or ["absent"]


@pytest.fixture(scope="module")
def released(data):
    return data.parent / "released"


@pytest.fixture(scope="module", params=RELEASES)
def surface(request, released):
    return json.loads((released / request.param / "surface.json").read_text())


def test_every_name_takes_the_arguments_that_it_took(surface):
    for key, before in surface["names"].items():
        module, path = key.split(":")
        found = reduce(getattr, path.split("."), import_module(module))
        if before is None:
            continue
        now = inspect.signature(found).parameters
        assert [(name, now[name].kind.name) for name, _, _ in before if name in now] == [
            (name, kind) for name, kind, _ in before
        ], key
        positional = [name for name, kind, _ in before if kind == "POSITIONAL_OR_KEYWORD"]
        assert list(now)[: len(positional)] == positional, key
        required = {
            name for name, each in now.items() if each.default is each.empty and "VAR" not in each.kind.name
        }
        assert required <= {name for name, _, default in before if default == "required"}, key


def test_every_command_has_the_flags_that_it_had(surface, capsys):
    for command, flags in surface["flags"].items():
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        shown = capsys.readouterr().out
        assert [flag for flag in flags if flag not in shown] == [], command


@pytest.mark.parametrize("file", ["checkpoints/last.ckpt", "export.safetensors"])
@pytest.mark.parametrize("run", RUNS)
def test_a_stored_vocoder_sings_as_it_did(data, released, run, file):
    inputs = load_file(data / "reference/openvpi_outputs.safetensors")
    expected = load_file(released / run / "expected.safetensors")["waveform"]
    generator = load_vocoder(released / run / file)
    generator.stochastic = False
    mel, f0 = inputs["mel"].reshape(1, 128, -1), inputs["f0"].reshape(1, -1)
    waveform = generator.vocode(mel[..., :20], f0[..., :20]).view_as(expected)
    torch.testing.assert_close(waveform, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes_to_the_same_weights(data, released, run):
    for folder, names in {"songs": ["singing-female", "vignesh"], "held_out": ["soprano-E4"]}.items():
        Path(folder).mkdir()
        for name in names:
            shutil.copyfile(data / f"singing/{name}.wav", f"{folder}/{name}.wav")
    Path("run/checkpoints").mkdir(parents=True)
    for name in ("config.yaml", "checkpoints/last.ckpt"):
        shutil.copyfile(released / run / name, f"run/{name}")
    with mock.patch.dict(os.environ):  # seed_everything writes to it
        main(["fit", "--out", "run", "--resume", "--trainer.max_steps", "8"])
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 8
    weights = torch.cat([value.flatten() for _, value in sorted(checkpoint["state_dict"].items())])
    expected = load_file(released / run / "expected.safetensors")["weights_at_step_8"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=2e-3)


def test_opening_vocoding_exporting_and_scoring_never_import_lightning(data, released):
    checkpoint, song = released / RUNS[0] / "checkpoints/last.ckpt", data / "singing/soprano-E4.wav"
    program = f"""
import sys
from lightning_vocal.cli import main
main(["export", {str(checkpoint)!r}, "vocoder.safetensors"])
main(["vocode", "vocoder.safetensors", {str(song)!r}, "--out", "sung"])
main(["evaluate", "sung/soprano-E4.wav", {str(song)!r}, "--out", "report"])
assert not {{"lightning", "pytorch_lightning"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
