import csv
import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lightning_vocal import UsageError
from lightning_vocal.audio import Clip, save_audio
from lightning_vocal.cli import main
from lightning_vocal.evaluation import compare
from lightning_vocal.metrics import ClipMetric, FrechetDistance, NoReference, mcd
from tests.metrics.sounds import sing

RATE = 16000
MELODIES = {f"clip{index}": [57 + index, 61 + index] for index in range(6)}
SYSTEMS = {"good": "good", "twin": "twin", "flat": "flat"}


@pytest.fixture(autouse=True)
def folders(isolated):
    for index, (name, melody) in enumerate(MELODIES.items()):
        save_audio(f"real/{name}.wav", sing(melody), RATE)
        save_audio(f"good/{name}.wav", sing(melody, vibrato=0.2 + 0.1 * (index % 2), seed=1), RATE)
        save_audio(f"twin/{name}.wav", sing(melody, vibrato=0.3 - 0.11 * (index % 2), seed=2), RATE)
        save_audio(f"flat/{name}.wav", sing([pitch - 2 for pitch in melody], seed=3), RATE)


def run(command):
    main([*shlex.split(command), "--out", "out", "--device", "cpu"])
    return json.loads(Path("out/summary.json").read_text())


def test_means_are_over_the_clips_that_all_have_and_the_rest_is_named(capsys):
    Path("twin/clip0.wav").unlink()
    save_audio("flat/clip1.wav", torch.zeros(RATE), RATE)
    save_audio("good/clip2.wav", sing(MELODIES["clip2"], 0.4), RATE)
    summary = run("compare good=good twin=twin flat=flat --reference real --metrics mel_l1 mstft")

    rows = list(csv.DictReader(Path("out/scores.csv").read_text().splitlines()))
    assert list(rows[0]) == ["system", "name", "mel_l1", "mstft"] and len(rows) == 12
    for system, entry in summary["systems"].items():
        own = [row for row in rows if row["system"] == system]
        for key, shared in ("mel_l1", own), ("mstft", own[1:]):
            mean = entry["scores"][key]
            assert (mean["mean"], mean["count"]) == (
                pytest.approx(np.mean([float(r[key]) for r in shared])),
                len(shared),
            )
    left_out = {
        name: [(e["name"], e["reason"]) for e in own["skipped"]] for name, own in summary["systems"].items()
    }
    assert left_out == {"good": [], "twin": [("clip0", "unpaired")], "flat": [("clip1", "silent")]}
    assert summary["systems"]["good"]["undefined"] == {"mstft": ["clip2"]}
    assert [set(pair) for pair in summary["pairs"]] == [
        {"a", "b", "score", "difference", "interval", "p"}
    ] * 6
    assert "Skipped as silent because of flat: 1" in capsys.readouterr().out


def test_the_tables_mark_the_best_and_its_equals_and_keep_names_as_text():
    hostile = r"[a_b] 5% & {x}|*y* \z"
    systems = {"good": "good", hostile: "twin", "=flat": "flat"}
    summary = compare(systems, "real", metrics=["mcd"], out="out").summary
    good, twin, flat = (f"{own['scores']['mcd']['mean']:.2f}" for own in summary["systems"].values())
    best, tied = sorted([good, twin], key=float)
    markdown, latex = Path("out/table.md").read_text("utf-8"), Path("out/table.tex").read_text("ascii")
    assert all(
        cell in markdown for cell in (f"| **{best}** ±", f"| *{tied}* ±", f"| {flat} ±", "| MCD (dB) ↓ |")
    )
    assert all(cell in latex for cell in (rf"\textbf{{{best}}}", rf"\underline{{{tied}}}", f"& {flat}$"))
    assert r"| \[a_b\] 5% \& {x}\|\*y\* \\z |" in markdown
    assert r"{[}a\_b{]} 5\% \& \{x\}\textbar{}{*}y{*} \textbackslash{}z &" in latex
    assert "\n'=flat," in Path("out/scores.csv").read_text()


def test_each_reference_is_analysed_once_and_each_model_loaded_once(monkeypatch):
    analysed, loads, analyse = [], [], mcd.mel_cepstra
    monkeypatch.setattr(mcd, "mel_cepstra", lambda *sound: analysed.append(1) or analyse(*sound))
    monkeypatch.setattr("lightning_vocal.evaluation.scoring._BATCH_SECONDS", 1)
    level = NoReference(lambda: loads.append(1) or torch.std, RATE, "level")
    compare(SYSTEMS, "real", metrics=["mcd", level], out="out")
    assert (len(analysed), len(loads)) == (4 * len(MELODIES), 1)
    assert "| (reference) | – | 0." in Path("out/table.md").read_text("utf-8")


def frames(audio, _):
    return audio.unfold(0, 3, 7)


class Picky(ClipMetric):
    def score(self, clips):
        if any(clip.name == "clip3" and not torch.equal(clip.audio, clip.reference) for clip in clips):
            torch.empty(2**60, dtype=torch.uint8)
        return [{"word": "=la"} for _ in clips]


def test_a_clip_that_exhausts_memory_costs_only_itself_in_scores_of_the_whole_set_too():
    results = compare({"real": "real", "flat": "flat"}, "real", metrics=[FrechetDistance(frames), Picky()])
    flat = results.summary["systems"]["flat"]
    assert flat["skipped"] == [
        {"name": "clip3", "reason": "failed", "detail": "Picky: There is not enough memory."}
    ]
    kept = [melody for name, melody in MELODIES.items() if name != "clip3"]
    clips = [Clip(sing([pitch - 2 for pitch in melody], seed=3), RATE, sing(melody)) for melody in kept]
    fad = FrechetDistance(frames)(clips)["fad"].item()
    assert flat["scores"] == {"fad": {"mean": pytest.approx(fad), "count": 5, "interval": None}}
    assert results.rows[0] == {"system": "real", "name": "clip0", "word": "=la"}


def test_a_file_past_the_limit_is_refused_unread():
    with soundfile.SoundFile("good/clip0.wav", "w", 8000, 1, "PCM_U8") as file:
        file.write(np.zeros(31 * 60 * 8000, np.int16))
    (skipped,) = compare("good", "real", metrics=["duration"]).summary["skipped"]
    assert skipped["reason"] == "long" and "more than 30 minutes" in skipped["detail"]


def write_items():
    for name, (first, second) in MELODIES.items():
        Path(f"{name}.csv").write_text(f"start,end,pitch\n0,0.3,{first}\n0.3,0.6,{second}\n")
    rows = [f"{name};{name}.csv;song{index // 2}" for index, name in enumerate(MELODIES)]
    Path("items.csv").write_text("\n".join(["Name;Notes;Group", *rows]))


def test_notes_need_no_reference_and_a_transposition_can_be_meant():
    write_items()
    summary = run("compare good=good flat=flat --items items.csv")
    assert [own["scores"]["score_pitch"]["mean"] for own in summary["systems"].values()] == [1, 0]
    assert (summary["clips"], summary["groups"]) == (6, 3)
    scores = compare("flat", "real", items="items.csv", semitones=-2).summary["scores"]
    assert scores["score_pitch"]["mean"] == 1 and scores["pitch_accuracy"]["mean"] > 0.9
    assert compare("flat", items="items.csv", out="one", worst=1).summary["reference"] is None


def test_a_config_adds_metrics_and_replaces_a_default_of_its_class(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("loud.py").write_text("import torch\ndef build():\n    return torch.std\n")
    Path("more.yaml").write_text(
        "metrics:\n- class_path: lightning_vocal.metrics.NoReference\n"
        "  init_args: {factory: loud.build, sample_rate: 16000, name: level}\n"
        "- class_path: lightning_vocal.metrics.MelDistance\n"
    )
    assert {"mcd", "mel_l1", "level"} <= run("evaluate good real -c more.yaml --worst 0")["scores"].keys()
    assert list(run("evaluate good -c more.yaml --worst 0 --overwrite")["scores"]) == ["level"]
    with pytest.raises(SystemExit, match="both have a column named 'mel_l1'"):
        run("evaluate good real -c more.yaml --metrics mel_l1 --overwrite")


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        (None, {}, "nothing to score against"),
        (None, {"metrics": ["mcd"]}, "mcd needs a reference"),
        ("real", {"metrics": ["score"]}, "score needs a `notes` column"),
        ("real", {"metrics": ["mos"]}, "not 'mos'"),
        ("real", {"whisper": "openai/whisper-tiny"}, "--whisper is only for the metrics lyrics, fad"),
        ("real", {"metrics": ["mcd"], "semitones": 2}, "--semitones is only for"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(reference, options, message):
    with pytest.raises(UsageError, match=message):
        compare(SYSTEMS, reference, **options)


def test_overwriting_replaces_only_earlier_results():
    compare(SYSTEMS, "real", metrics=["duration"], out="out")
    Path("out/report_audio/mine.flac").touch()
    compare({"good": "good"}, "real", metrics=["duration"], out="out", overwrite=True)
    assert len(list(Path("out/report_audio").iterdir())) == 2 * len(MELODIES) + 1
    Path("out/table.tex").write_text("edited for the paper")
    Path("scores.csv").write_text("mine")
    for systems, out in (SYSTEMS, "out"), ("good", "."):
        with pytest.raises(FileExistsError, match="even --overwrite leaves it"):
            compare(systems, "real", out=out, overwrite=True)
