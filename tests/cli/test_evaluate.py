import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.audio.io import resample, save_audio
from lightning_vocal.cli import main
from lightning_vocal.inference.segmenter import SEGMENTER_SOURCE
from lightning_vocal.metrics import MelCepstralDistortion, PitchAccuracy
from tests.metrics.sounds import sing

RATE = 16000
PHRASE = sing([60, 64])


def write(files, rate=RATE):
    for path, audio in files.items():
        save_audio(path, audio, rate)


def evaluate(*options, sources=("generated", "reference")):
    main(["evaluate", *sources, "--out", "out", "--worst", "0", "--device", "cpu", *options])
    with Path("out/scores.csv").open(encoding="utf-8", newline="") as file:
        return {row.pop("name"): row for row in csv.DictReader(file)}, json.loads(
            Path("out/summary.json").read_text()
        )


def test_scores_every_pair_with_the_default_metrics(capsys):
    flat = sing([59, 64], seed=1)
    write({"generated/a.wav": PHRASE / 2, "generated/b/a.wav": flat, "generated/c.wav": sing([60, 64], 0.5)})
    write({f"reference/{name}.wav": PHRASE for name in ("a", "b/a", "c")})
    rows, summary = evaluate()

    assert list(rows) == ["a", "b/a", "c"]
    assert float(rows["a"]["mel_l1"]) == pytest.approx(math.log(2), abs=0.01)
    for metric in MelCepstralDistortion(), PitchAccuracy():
        (expected,) = metric.score([Clip(flat, RATE, PHRASE)])
        assert {name: float(rows["b/a"][name]) for name in expected} == expected
    assert (rows["c"]["mstft"], rows["c"]["duration_error"]) == ("", "0.4")
    assert 0 < float(rows["c"]["mel_l1"]) < float(rows["b/a"]["mel_l1"])  # warped, as the default is dtw

    assert (summary["format_version"], summary["clips"], summary["unequal_lengths"]) == (1, 3, ["c"])
    assert list(summary["scores"]) == list(rows["a"])
    for name, mean in summary["scores"].items():
        values = [float(row[name]) for row in rows.values() if row[name]]
        assert (mean["mean"], mean["count"]) == (pytest.approx(np.mean(values)), len(values))
        assert min(values) - 1e-9 <= mean["interval"][0] <= mean["interval"][1] <= max(values) + 1e-9
    shown = " ".join(capsys.readouterr().out.split())
    assert f"{summary['scores']['mcd']['mean']:.3f}" in shown
    assert (
        "3 scored, 0 skipped" in shown and "off the reference's, on 1 of 3 clips" in shown and "(c)" in shown
    )


def test_what_cannot_be_scored_is_listed_and_the_rest_is_scored(capsys):
    names = ("fine", "sub/twice", "broken", "quiet", "blip", "nan")
    write({f"{side}/{name}.wav": PHRASE for side in ("generated", "reference") for name in names})
    write(
        {"generated/fine_2.wav": PHRASE, "reference/Fine.x.wav": PHRASE, "generated/sub/twice.flac": PHRASE}
    )
    write({"generated/quiet.wav": torch.full((RATE,), 0.1), "reference/blip.wav": PHRASE[:1599]})
    write({"generated/nan.wav": PHRASE * math.nan})
    Path("reference/broken.wav").write_text("not audio")
    rows, summary = evaluate("--metrics", "duration")

    assert rows == {"fine": {"duration_error": "0.0"}}
    assert summary["scores"] == {"duration_error": {"mean": 0, "count": 1, "interval": None}}
    reasons = {entry["name"]: entry["reason"] for entry in summary["skipped"]}
    assert reasons == {
        "fine_2": "unpaired",
        "Fine.x": "unpaired",
        "sub/twice": "duplicate",
        "broken": "unreadable",
        "nan": "unreadable",
        "quiet": "silent",
        "blip": "short",
    }
    shown = capsys.readouterr().out
    assert all(f"  {name}: " in shown for name in reasons)
    assert "Skipped as unpaired: 2" in shown and "1 scored, 7 skipped" in shown


def test_pairs_whatever_the_extension_rate_or_channels(capsys):
    phrase = sing([60, 64], rate=44100)
    write({"reference/low.WAV": phrase, "reference/stereo.wav": phrase}, 44100)
    write({"generated/low.wav": resample(phrase, 44100, 24000)}, 24000)
    soundfile.write("generated/stereo.flac", torch.stack([phrase, phrase], 1).numpy(), 44100, "PCM_24")
    rows, summary = evaluate("--metrics", "MCD,mcd_c0", "mcd")
    assert all(float(value) < 0.05 for row in rows.values() for value in row.values())
    assert list(rows["low"]) == ["mcd", "mcd_c0"]
    assert summary["sample_rates"] == {"24000": 1, "44100": 1}
    assert "1 at 24000 Hz" in " ".join(capsys.readouterr().out.split())
    assert evaluate("--metrics", "mcd", "--sample-rate", "16000", "--overwrite")[1]["sample_rates"] == {
        "16000": 2
    }


def test_lists_pair_by_name_and_not_by_line():
    write({"x/1.wav": PHRASE, "x/2.wav": sing([60]), "reference/a.wav": PHRASE, "reference/b.wav": PHRASE})
    Path("wav.scp").write_text("b x/2.wav\r\na x/1.wav\r\ngone x/3.wav\r\ntwice x/1.wav\r\ntwice x/2.wav\r\n")
    Path("list.txt").write_text("reference/a.wav|la la\n\nreference/b.wav|lu\nreference/gone.wav|li\n")
    rows, summary = evaluate("--metrics", "duration", sources=("wav.scp", "list.txt"))
    assert rows == {"a": {"duration_error": "0.0"}, "b": {"duration_error": "0.3"}}
    assert [entry["reason"] for entry in summary["skipped"]] == ["unreadable", "duplicate"]


def test_two_files_are_a_pair_whatever_their_names():
    write({"mine.wav": sing([60]), "theirs.wav": PHRASE})
    rows, summary = evaluate("--metrics", "mcd", "--align", "none", sources=("mine.wav", "theirs.wav"))
    assert rows == {"mine": {"mcd": ""}}
    assert summary["scores"] == {"mcd": {"mean": None, "count": 0, "interval": None}}


def test_names_stay_text_in_the_table_and_the_terminal(capsys):
    names = ["=1+1", '歌, "live"']
    write({f"{side}/{name}.wav": PHRASE for side in ("generated", "reference") for name in names})
    write({"generated/[red]\x1b[2J:smile:.wav": PHRASE})
    assert list(evaluate("--metrics", "duration")[0]) == ["'=1+1", '歌, "live"']
    assert r"  [red]\x1b[2J:smile:: " in capsys.readouterr().out
    assert sorted(path.name for path in Path("out").iterdir()) == [
        ".lightning-vocal.jsonl",
        "report.html",
        "scores.csv",
        "scores_excel.csv",
        "summary.json",
    ]
    assert Path("out/scores_excel.csv").read_bytes() == b"\xef\xbb\xbf" + Path("out/scores.csv").read_bytes()


def test_an_earlier_run_is_kept_unless_asked():
    write({"generated/a.wav": PHRASE, "reference/a.wav": PHRASE})
    evaluate("--metrics", "duration")
    with pytest.raises(SystemExit, match="--overwrite"):
        evaluate("--metrics", "mstft")
    assert "duration_error" in Path("out/scores.csv").read_text()
    assert evaluate("--metrics", "mstft", "--overwrite")[0] == {"a": {"mstft": "0.0"}}


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (("nowhere", "reference"), [], "nowhere does not exist"),
        (("other", "reference"), [], r"No name is in both other \('a_gen', ...\) and reference \('a', ...\)"),
        (("silent", "reference"), [], "No pair could be scored"),
        (("reference", "reference"), ["--device", "gpu"], "--device gpu cannot be used"),
        (("reference", "reference"), ["--device", "cuda:99"], "--device cuda:99 cannot be used"),
        (
            ("reference", "reference"),
            ["--metrics", "singer", "--embedder", "./gone.safetensors"],
            "gone.safetensors",
        ),
    ],
)
def test_bad_input_gets_one_message_and_no_results(sources, options, message):
    write({"reference/a.wav": PHRASE, "other/a_gen.wav": PHRASE, "silent/a.wav": PHRASE * 0})
    with pytest.raises(SystemExit, match=message):
        evaluate(*options, sources=sources)
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize("option", [("--metrics", "mos"), ("--worst", "-1"), ("--sample-rate", "44")])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        evaluate(*option)
    assert f"error: {option[0]} " in capsys.readouterr().err


def test_the_model_based_metrics_take_their_weights_from_options(data):
    audio = load_audio(data / "singing/vignesh.wav", RATE)[0]
    write({"generated/a.wav": audio, "reference/a.wav": audio})
    weights = (
        "--segmenter",
        SEGMENTER_SOURCE,
        "--embedder",
        str(data / "reference/resnet34_seeded.safetensors"),
    )
    rows, _ = evaluate("--metrics", "voice", "singer", *weights)
    scores = {name: float(value) for name, value in rows["a"].items()}
    assert scores == pytest.approx({"voice_agreement": 1, "overlap_share": 0, "singer_similarity": 1})
