import subprocess
import sys
from pathlib import Path

import pytest

from lightning_vocal.cli import _COMMANDS, main

WITH_OUT = ["demo", "evaluate a b", "segment a", "vocode model a"]


@pytest.mark.parametrize("command", ["", *_COMMANDS])
def test_help_does_not_wait_for_torch(command):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lightning_vocal", *command.split(), "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert run.stdout.startswith(f"usage: lightning-vocal {command}")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "lightning", "numpy"}


@pytest.mark.parametrize("command", WITH_OUT)
def test_out_expands_the_tilde_and_refuses_a_file(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("notes").write_text("mine")
    with pytest.raises(SystemExit):
        main([*command.split(), "--out=~/notes"])
    assert f"{tmp_path / 'notes'} is a file, not a folder" in capsys.readouterr().err
