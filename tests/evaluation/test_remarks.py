"""Whatever changed a score, or left clips out, stands under every table."""

import math
from pathlib import Path

import pytest
import soundfile
import torch

from lightning_vocal.audio import save_audio
from lightning_vocal.evaluation import compare
from lightning_vocal.evaluation.loudness import loudness
from lightning_vocal.metrics import ClipMetric
from lightning_vocal.outputs import Outputs
from tests.metrics.sounds import sing

RATE = 16000


def write(folder, change=lambda audio: audio, rate=RATE):
    for index in range(3):
        save_audio(f"{folder}/歌{index}.wav", change(sing([57 + index, None], 0.2, rate)), rate)


def run(*systems, metrics=("duration",), **options):
    systems = {name: name for name in systems}
    return compare(systems, "real", metrics=metrics, out="out", overwrite=True, **options).summary


def in_every_table(text):
    return all(
        text in Path("out", name).read_text("utf-8") for name in ("table.md", "table.tex", "report.html")
    )


@pytest.fixture(autouse=True)
def folders(isolated):
    write("real")
    write("good")


def test_a_system_that_was_not_tested_is_not_called_a_tie():
    write("long", lambda audio: audio.repeat(2))
    Path("items.csv").write_text("name,group\n歌0,me\n歌1,me\n歌2,me\n", "utf-8")
    run("good", "long", items="items.csv")
    assert r"\underline" not in Path("out/table.tex").read_text("ascii")
    assert in_every_table("no interval and no test")


def test_silence_and_a_lower_rate_are_noted_and_players_keep_their_rates():
    write("narrow", rate=8000)
    save_audio("narrow/歌0.wav", torch.zeros(RATE), RATE)
    run("good", "narrow")
    assert in_every_table("narrow is silent on 1 of 3 clips")
    assert in_every_table("scored at 8000 Hz") and in_every_table("8000 Hz for narrow; 16000 Hz for good")
    rates = [soundfile.info(f"out/report_audio/1-{side}.flac").samplerate for side in (1, 2, 3)]
    assert rates == [RATE, RATE, 8000]


class Ratio(ClipMetric):
    def score(self, clips):
        return [{"snr": -math.inf if clip.name == "歌1" else 1.0} for clip in clips]


def test_an_infinite_score_is_noted_and_names_stay_out_of_the_paper():
    summary = run("good", metrics=[Ratio()])
    assert in_every_table("snr of good is infinite on 1 of 3 clips")
    assert "歌1" in summary["remarks"][0] and Path("out/table.tex").read_text("utf-8").isascii()


def test_levels_and_offsets_are_noted_or_else_taken_out():
    write("quiet", lambda audio: audio * 10**-0.5)
    write("shifted", lambda audio: audio + 0.01)
    plain = run("good", "quiet", "shifted", metrics=["mel_l1", "mcd"])["systems"]
    assert in_every_table(": quiet by 10.0 dB.") and in_every_table(": shifted on 3 clips.")
    assert plain["quiet"]["scores"]["mel_l1"]["mean"] > 1 and plain["shifted"]["scores"]["mcd"]["mean"] > 0.3
    matched = run("good", "quiet", "shifted", metrics=["mel_l1", "mcd"], match_loudness=True)["systems"]
    assert all(mean["mean"] < 0.01 for own in matched.values() for mean in own["scores"].values())
    assert in_every_table("loudness was matched") and not in_every_table("10.0 dB")


@pytest.mark.parametrize(("seconds", "gain_db"), [(2, 0), (0.1, -75)])
def test_a_full_scale_sine_has_the_standards_loudness_however_short_or_quiet(seconds, gain_db):
    sine = torch.sin(2 * math.pi * 997 * torch.arange(int(seconds * 48000)) / 48000)
    assert loudness(sine * 10 ** (gain_db / 20), 48000) == pytest.approx(gain_db - 3.01, abs=0.1)


def test_an_interrupted_overwrite_leaves_nothing_of_the_earlier_run(monkeypatch):
    run("good", "real")
    written, original = [], Outputs.write

    def interrupted(self, path, content):
        if path.name == "2-1.flac":
            raise KeyboardInterrupt
        written.append(path)
        original(self, path, content)

    monkeypatch.setattr(Outputs, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("real", "good")
    assert set(Path("out").rglob("[!.]*.*")) == set(written) and not Path("out/report.html").exists()


def test_periodicity_is_offered_by_name():
    assert run("good", metrics=["periodicity"])["higher_is_better"]["periodicity_error"] is False
