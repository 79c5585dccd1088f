"""What `listen` writes, and what `table` makes of simulated ratings."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pyloudnorm
import pytest
import soundfile
from scipy import signal, stats

from benchmarks.simulated_raters import PANELS, shares
from lightning_vocal.cli import main
from lightning_vocal.evaluation import compare
from lightning_vocal.evaluation.listening.analysis import estimate_crossed
from lightning_vocal.evaluation.listening.ratings import read_ratings
from tests.evaluation.raters import OPINIONS, SCALES, SYSTEMS, make_test, opinions, send, send_attentive

every_kind = pytest.mark.parametrize("kind", OPINIONS)


def table(*arguments):
    main(["table", *arguments, "--out", "table"])
    return json.loads(Path("table/summary.json").read_text())


@every_kind
def test_the_site_gives_nothing_away_by_name_level_rate_or_size(kind):
    key = make_test(kind)
    for path in filter(Path.is_file, Path(kind, "site").rglob("*")):
        content = (path.name.encode() + path.read_bytes()).lower()
        assert not any(word in content for word in (b"zebra", b"quokka", b"wombat", b"tune0", b"anchor"))
    files = [Path(kind, f"site/audio/{sound}.wav") for sound in key["sounds"]]
    assert len({path.stat().st_size for path in files}) == 1
    for audio, rate in map(soundfile.read, files):
        assert rate == 24000
        assert pyloudnorm.Meter(rate).integrated_loudness(np.tile(audio, 4)) == pytest.approx(-26, abs=0.3)


def test_the_anchors_are_filtered_as_the_standard_asks_and_a_spike_lowers_every_sound():
    noise = np.random.default_rng(0).normal(0, 0.01, 96000)
    soundfile.write("noise.wav", noise, 48000, "FLOAT")
    soundfile.write("spiky.wav", noise + (np.arange(96000) == 9000), 48000, "FLOAT")
    main(["listen", "A=spiky.wav", "--reference", "noise.wav", "--kind", "mushra", "--out", "test"])
    key = json.loads(Path("test/key.json").read_text())
    heard = {
        system: soundfile.read(f"test/site/audio/{name}.wav")[0]
        for name, (_, system) in key["sounds"].items()
    }
    assert key["lufs"] < -30 and abs(heard["A"]).max() < 0.75
    for anchor, edge in ("(3.5 kHz anchor)", 3500), ("(7 kHz anchor)", 7000):
        hertz, (power, whole) = signal.welch(
            np.stack([heard[anchor], heard["(reference)"]]), 48000, nperseg=2048
        )
        gain = 10 * np.log10(power / whole)
        assert np.ptp(gain[(hertz > 100) & (hertz < edge)]) < 0.2 and gain[hertz > edge + 500].max() < -45


@every_kind
def test_ratings_stand_beside_the_scores_with_their_correlation(kind):
    send_attentive(make_test(kind, clips=4), 8, Random(0))
    rows = compare(SYSTEMS, "wombat", metrics=["mel_l1"], out="scores", match_loudness=True).rows
    summary = table("scores", "--ratings", kind)
    scores = {system: own["scores"] for system, own in summary["systems"].items()}
    means = {system: own[kind]["mean"] for system, own in scores.items()}
    means["(reference)"] = scores["Zebra"][f"{kind}_reference"]["mean"]
    low, high = SCALES[kind]
    assert means == pytest.approx(
        {name: OPINIONS[kind].get(name, 0) for name in means}, abs=(high - low) / 12
    )
    assert all(pair["p"] < 0.05 for pair in summary["pairs"] if pair["score"] == kind)
    rated, scored = (
        read_ratings(Path(kind)).values[:2].mean(1),
        np.reshape([row["mel_l1"] for row in rows], (2, 4)),
    )
    points = (rated[1], scored[1] - scored[0]) if kind == "cmos" else (rated.flatten(), scored.flatten())
    correlation = summary["correlations"][f"(ρ, {kind.upper()}, clips)"]["mel_l1"]
    assert correlation == pytest.approx(stats.spearmanr(*points).statistic)
    assert "8 raters each heard 4 of 4 clips" in Path("table/table.tex").read_text("ascii")


@every_kind
def test_nine_of_ten_random_clickers_are_dropped_and_no_attentive_rater(kind):
    key, random = make_test(kind, clips=4), Random(0)
    send_attentive(key, 20, random)
    for rater in range(200):
        ratings = {sound: random.randint(*SCALES[kind]) for sound in opinions(key)}
        for clip in range(4 * (kind == "mushra")):  # the page asks for one 100 in each trial
            ratings[random.choice([each for each, of in key["sounds"].items() if of[0] == f"tune{clip}"])] = (
                100
            )
        send(key, f"clicker{rater}", ratings)
    send(key, "clicker_of_the_middle", dict.fromkeys(opinions(key), sum(SCALES[kind]) // 2))
    dropped = read_ratings(Path(kind)).dropped
    assert dropped.pop("clicker_of_the_middle.json")
    print(len(dropped))
    assert len(dropped) >= 180
    assert all(name.startswith("clicker") for name in dropped)


@pytest.mark.parametrize(("fooled", "dropped"), [(1, 1), (3, 0)])
def test_the_7_khz_anchor_drops_a_rater_unless_many_cannot_hear_it(fooled, dropped):
    key = make_test("mushra")
    for rater in range(8):
        anchor = 95 if rater < fooled else 60
        send(
            key,
            str(rater),
            {
                sound: anchor - rater % 3 if value == 60 else value - rater
                for sound, value in opinions(key).items()
            },
        )
    assert len(read_ratings(Path("mushra")).dropped) == dropped


def test_every_file_that_does_not_count_is_named(capsys):
    key = make_test("mos")
    right, sound = opinions(key), next(iter(key["sounds"]))
    send(key, "ann", right)
    send(key, "ann again", right | {sound: 1}, rater="ann")
    send(key, "copied", right)
    send(key, "partial", {each: right[each] for each in right if each != sound})
    send(key, "other", right, test="0")
    send(key, "newer", right, format_version=2)
    send(key, "scale", right | {sound: 500})
    send(key, "truth", right | {sound: True})
    send(key, "shape", [right])
    send(key, "deaf", right | {check: 1 + low % 5 for check, (low, _) in key["checks"].items()})
    for name, content in {
        "cut": b'{"format_version": 1, "te',
        "deep": b"[" * 10**5,
        "list": b"[1]",
        "doc": b"\xff\0",
    }.items():
        Path(f"mos/ratings/{name}.json").write_bytes(content)
    found = table("mos")["ratings"]["mos"]
    causes = {
        "ann again": "duplicate of ann.json",
        "copied": "duplicate",
        "partial": "partial",
        "other": "another test",
        "newer": "Upgrade",
    }
    causes |= {
        "scale": "scale",
        "truth": "scale",
        "shape": "not a rater's",
        "doc": "damaged",
    } | dict.fromkeys(["cut", "deep", "list"], "damaged")
    assert {
        name: cause in found["unusable"][f"{name}.json"] for name, cause in causes.items()
    } == dict.fromkeys(causes, True)
    assert (found["raters"], found["dropped"]) == (1, {"deaf.json": "Missed 4 of 4 attention checks."})
    assert "Dropped deaf.json" in capsys.readouterr().out and "±" not in Path("table/table.md").read_text(
        "utf-8"
    )


def test_a_test_is_replaced_whole_but_never_once_it_has_ratings():
    make_test("mos")
    key = make_test("mos", "--overwrite")
    assert {path.stem for path in Path("mos/site/audio").iterdir()} == opinions(key).keys()
    with pytest.raises(SystemExit, match="holds no ratings"):
        table("mos")
    send(key, "ann", opinions(key))
    with pytest.raises(SystemExit, match="need this test's key"):
        make_test("mos", "--overwrite")


@pytest.mark.parametrize("panel", PANELS)
def test_intervals_cover_the_truth_and_ties_are_told_apart_once_in_twenty(panel):
    covered, false = shares(PANELS[panel], (12, 16, 12), 800)
    assert 0.92 < covered < 0.98 and 0.03 < false < 0.07


def test_the_interval_is_a_t_tests_when_only_raters_or_only_songs_differ():
    values = np.random.default_rng(0).normal(size=9)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    by_raters = estimate_crossed({"a": np.tile(values[:, None], 200)}, range(200))
    by_songs = estimate_crossed({"a": np.tile(values.repeat(3), (200, 1))}, np.arange(9).repeat(3))
    for means, _ in by_raters, by_songs:
        assert means["a"]["interval"] == pytest.approx(list(expected), abs=0.01)
