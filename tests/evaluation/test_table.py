"""`table` joins stored results as `compare` would have scored them together."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lightning_vocal.audio import save_audio
from lightning_vocal.cli import main
from lightning_vocal.evaluation import compare
from lightning_vocal.metrics import ClipMetric, FrechetDistance, MelDistance, ScoreInfo, Weighted
from tests.metrics.sounds import sing

NAMES = ["=a", "b", "c", "歌"]


class Words(ClipMetric):
    score_info = {"Words": ScoreInfo("Word error", False, "%", 1)}  # noqa: RUF012

    def score(self, clips):
        return [{"Words": Weighted(100 * each.audio.std(), 1 + NAMES.index(each.name))} for each in clips]


@pytest.fixture(autouse=True)
def folders(isolated):
    for index, name in enumerate(NAMES):
        for shift, folder in enumerate(["real", "a", "b"]):
            save_audio(f"{folder}/{name}.wav", sing([57 + index + shift], 0.2), 16000)
    Path("items.csv").write_text("name,group\n=a,x\nb,x\nc,y\n歌,z\n", "utf-8")


def score(systems, out, metrics=("mel_l1",), reference="real", **options):
    return compare(systems, reference, metrics=metrics, out=out, worst=0, **options).summary


def table(arguments):
    main(["table", *shlex.split(arguments), "--out", "table", "--overwrite"])
    return json.loads(Path("table/summary.json").read_text())


def markdown():
    return Path("table/table.md").read_text("utf-8")


def test_separate_runs_give_the_figures_of_one_run_with_its_groups_and_weights():
    save_audio("b/c.wav", 0 * sing([60]), 16000)
    together = score({"A": "a", "B": "b"}, "both", ["mel_l1", Words()], items="items.csv")
    score("a", "first", ["mel_l1", Words()], items="items.csv")
    score({"B": "b"}, "second")
    score({"B": "b"}, "third", [Words()])
    for folder in ("a", "b", "real"):
        shutil.rmtree(folder)
    joined = table("A=first second/scores.csv third")
    assert [joined[key] for key in ("pairs", "notes")] == [together[key] for key in ("pairs", "notes")]
    assert markdown() == Path("both/table.md").read_text("utf-8") and "Word error (%) ↓" in markdown()
    assert table("both A=first")["pairs"] == together["pairs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"align": "none"}, "align of mel_l1 is dtw in one and none in the other"),
        ({"metrics": [MelDistance()]}, "align of mel_l1"),
        ({"sample_rate": 8000}, "sample_rate of clip =a is 16000 in one and 8000"),
        ({"match_loudness": True}, "match_loudness"),
        ({"reference": "a"}, "reference of clip =a"),
        ({}, "mel_l1 of A on =a"),
    ],
)
def test_results_that_were_scored_differently_are_refused(options, message):
    score({"A": "a"}, "first")
    score({"B" if options else "A": "b"}, "second", **options)
    with pytest.raises(SystemExit, match=message):
        table("first second")
    assert not Path("table").exists()


def test_a_score_of_the_whole_set_is_kept_only_for_the_same_clips():
    fad = FrechetDistance(lambda audio, _: audio.unfold(0, 3, 7))
    score({"A": "a"}, "first", ["duration", fad])
    Path("b/c.wav").unlink()
    own = score({"B": "b"}, "second", ["duration", fad])["systems"]["B"]["scores"]["fad"]
    systems = table("first second")["systems"]
    assert systems["B"]["scores"]["fad"] == own and systems["A"]["scores"]["fad"]["mean"] is None
    assert "FAD of A is left out" in markdown() and "B is missing on 1 of 4 clips" in markdown()


def test_columns_are_chosen_and_headed_and_come_from_outside_too():
    score({"A": "a", "B": "b"}, "both", ["mel_l1", "duration"])
    rows = [f"{system};{name};{mos},5" for system, mos in (("A", 4), ("B", 2)) for name in NAMES]
    Path("utmos.csv").write_text("\n".join(["System;Name;UTMOS", *rows]), "utf-8")
    Path("size.csv").write_text("system,params\nA,13.9\nB,112\nPublished,n/a\n")
    table(
        "both utmos.csv size.csv --columns 'params=Size (M)' UTMOS=UTMOS mel_l1 --higher utmos --lower params"
    )
    assert markdown().startswith("| System | Size (M) ↓ | UTMOS ↑ | Mel L1 ↓ |")
    assert "| A | **13.9** | **4.500** ± 0.000 |" in markdown() and "| B | 112.0 | 2.500 ±" in markdown()
    assert "| Published | – | – | – |" in markdown() and "without their settings" in markdown()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("system,x\nA,1\nB,12M\n", "", "line 3: '12M' is not a number"),
        ("system;x\nA;1,234\n", "", "decimals or thousands"),
        ("system,x\nA,1\nA,2\n", "", "second time"),
        ("system,x\na,1\n", "", "named 'A' and one 'a'"),
        ("system,name,x\nA,b,1\nA,,1\n", "", "line 3 names no clip"),
        ("name,x\nb,1\n", "", "names no system"),
        ("system,name,x\nA,b.wav,1\n", "", "No name in x.csv is that of a clip of A"),
        ("system,x\nA,1\n", "--columns mcd", "no column mcd, only mel_l1, x"),
    ],
)
def test_a_faulty_outside_table_is_explained(text, options, message):
    score({"A": "a"}, "first")
    Path("x.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        table(f"first x.csv {options}")


def test_a_quoted_figure_stands_beside_measured_ones_and_is_called_so():
    alone = score({"A": "a", "B": "b"}, "both")
    Path("paper.csv").write_text("system,mel_l1\nTheirs,9.5\n")
    assert table("both paper.csv")["pairs"] == alone["pairs"]
    assert "| Theirs | 9.500 |\n| (clips) | 4 |" in markdown() and "Mel L1 of Theirs is quoted" in markdown()


def test_the_first_releases_results_are_read():
    Path("old").mkdir()
    Path("old/scores.csv").write_text("name,mcd\nb,4.0\nc,6.0\n")
    summary = {"format_version": 1, "generated": "runs/sung", "clips": 2, "align": "dtw", "skipped": []}
    Path("old/summary.json").write_text(json.dumps(summary | {"scores": {"mcd": {"mean": 5.0, "count": 2}}}))
    assert table("old")["systems"]["sung"]["scores"]["mcd"]["mean"] == 5


def wide_table():
    keys = (
        "mel_l1 mstft mcd pitch_accuracy f0_rmse_cents semitone_accuracy lyrics_sound_error singer_similarity"
    )
    systems = ["DiffSinger", "VISinger 2", "NSF-HiFiGAN", "so_vits_svc_4.1", "Ours w/o pitch", "Ours"]
    random, sizes = np.random.default_rng(0), [1, 2, 9, 1, 300, 1, 1, 1]
    rows = [
        ",".join(map(str, [each, clip, *random.random(8) * sizes])) for each in systems for clip in range(12)
    ]
    Path("wide.csv").write_text("\n".join(["system,name," + keys.replace(" ", ","), *rows]))
    return table("wide.csv")


def test_no_number_breaks_at_80_columns(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    summary = wide_table()
    shown = capsys.readouterr().out
    for key, column in summary["columns"].items():
        numbers = re.findall(r"\d+\.\d+", " ".join(re.findall(rf"^ *{key} .*", shown, re.MULTILINE)))
        means = [own["scores"][key]["mean"] for own in summary["systems"].values()]
        assert numbers == [f"{mean:.{column['digits']}f}" for mean in means]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_six_systems_and_eight_columns_fit_a_two_column_paper():
    wide_table()
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs}"
    Path("paper.tex").write_text(preamble + r"\begin{document}Text.\input{table/table.tex}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    assert "Overfull" not in Path("paper.log").read_text("latin-1")
