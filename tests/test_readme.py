import csv
import re
import shlex
from pathlib import Path

import pytest

from lightning_vocal.cli import main
from tests.manual import ROOT, snippets
from tests.vocoder.recordings import write_tones


def test_the_snippets_run():
    names = {}
    for snippet in snippets("README.md"):
        exec(snippet.replace("Trainer(", 'Trainer(accelerator="cpu", '), names)
    assert names["scores"]["val/pitch_accuracy"] > 0.99 and names["gan"].global_step == 10


def test_the_commands_run(segmentation_onnx):
    write_tones("songs", 3, 1.0)
    extra = {
        "fit": ["--trainer.max_steps", "2", "--data.batches_per_epoch", "2"],
        "segment": ["--weights", str(segmentation_onnx)],
    }
    for line in snippets("README.md", "sh")[1].splitlines():
        _, command, *arguments = shlex.split(line)
        main([command, *arguments, *extra.get(command, [])])
    assert len(list(csv.DictReader(Path("report/scores.csv").read_text("utf-8").splitlines()))) == 3
    assert len(list(Path("phrases").rglob("*.rttm"))) == 3


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
