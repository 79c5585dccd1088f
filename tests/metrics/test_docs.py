import re
import runpy
import sys

import pytest
import torch

from lightning_vocal.audio import Clip
from lightning_vocal.audio.io import save_audio
from tests.manual import ROOT, snippets
from tests.metrics.sounds import sing


@pytest.fixture(autouse=True)
def recordings(isolated):
    save_audio("generated.wav", sing([61]), 16000)
    save_audio("reference.wav", sing([60]), 16000)


def test_the_snippets_run():
    names = {}
    for snippet in snippets("docs/metrics.md"):
        exec(snippet, names)
    assert names["metric"].counts() == {"clips": 1, "mcd": 1}
    assert names["Clipping"]()([Clip(torch.tensor([0.5, -1.0]), 8000)]) == {"clipped_share": 0.5}


def test_the_quality_predictor_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "generated.wav", "reference.wav"])
    runpy.run_path(str(ROOT / "examples/quality_predictor.py"), run_name="__main__")
    assert re.fullmatch(r"\{'dnsmos': \d\.\d+, 'dnsmos_reference': \d\.\d+\}\n", capsys.readouterr().out)
