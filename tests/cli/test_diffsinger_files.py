"""DiffSinger's own files in our commands: .mel.pt, transcriptions.csv and a raw data set's folder."""

import math
from pathlib import Path

import pytest
import torch

from lightning_vocal import UsageError
from lightning_vocal.audio import load_audio, save_audio
from lightning_vocal.cli import main
from lightning_vocal.evaluation import read_items
from lightning_vocal.vocoder import Generator, SourceFilter, export_vocoder, vocode_file

HOP, RATE = 512, 44100


class Echo(Generator):
    """Holds each frame's first bin, so that the output shows which segment is where."""

    context_frames = 0

    def __init__(self):
        super().__init__(None)
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def render(self, mel, f0, phases):
        return mel[:, :1].repeat_interleave(HOP, -1)


def segment(frame, frames, level=0.5):
    mel = torch.full((1, frames, 128), -9.0).index_fill(-1, torch.tensor(0), level)
    return {"offset": frame * HOP / RATE, "mel": mel, "f0": torch.full((1, frames), 220.0)}


def sung(segments, **options):
    torch.save(segments, "song.mel.pt")
    vocode_file(Echo(), "song.mel.pt", "song.wav", **options)
    return load_audio("song.wav")[0]


def test_segments_stand_at_their_offsets_and_fade_into_each_other():
    audio = sung([segment(14, 6, 0.75), segment(-1, 3, 0.125), segment(4, 2), segment(6, 10, 0.25)])
    levels = [0.125] * 2 + [0] * 2 + [0.5] * 2 + [0.25] * 10 + [0.75] * 4
    expected = torch.tensor(levels).repeat_interleave(HOP)
    expected[14 * HOP : 16 * HOP] = torch.linspace(0.25, 0.75, 2 * HOP)
    torch.testing.assert_close(audio, expected)


def test_as_many_frames_as_bins_and_an_older_models_log10():
    audio = sung([segment(0, 128, 0.1)], mel_base="10")
    torch.testing.assert_close(audio, torch.full((128 * HOP,), 0.1 * math.log(10)))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([segment(0, 4) | {"more": Trap()}], "must hold a list of segments"),
        ([], "must hold a list of segments"),
        ({"state_dict": {}}, "must hold a list of segments"),
        ([segment(0, 4) | {"offset": 1e9}], r"offset 1e\+09. It must be in seconds"),
        ([segment(0, 4) | {"offset": math.nan}], "offset nan"),
        ([segment(0, 4) | {"mel": torch.zeros(1, 4, 80)}], r"mel of \(4, 80\). With this vocoder's 128 bins"),
        ([segment(0, 4, math.inf)], "NaN or infinity in its mel"),
        ([segment(0, 90), segment(43, 4)], "one segment inside another, at 0.50 s"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_its_code_is_not_run(content, message):
    with pytest.raises(UsageError, match=message):
        sung(content)
    assert not Path("ran").exists() and not Path("song.wav").exists()


@pytest.mark.filterwarnings("ignore:Files in")
def test_in_a_folder_it_is_named_as_diffsinger_would_and_other_weights_are_left():
    export_vocoder(SourceFilter(rounds=1), "v.safetensors")
    save_audio("in/both.wav", torch.zeros(2000), RATE)
    for name in "song.mel.pt", "both.mel.pt", "model.pt":
        torch.save([segment(0, 4, -5)], f"in/{name}")
    main(["vocode", "v.safetensors", "in", "--out", "out"])
    assert sorted(path.name for path in Path("out").glob("*.wav")) == ["both.mel.wav", "both.wav", "song.wav"]
    with pytest.raises(SystemExit):
        main(["vocode", "v.safetensors", "in/model.pt", "--out", "other"])


def transcribe(*rows):
    Path("raw").mkdir(exist_ok=True)
    header = "name,ph_seq,ph_dur,ph_num,note_seq,note_dur,note_glide"
    Path("raw/transcriptions.csv").write_text("\n".join([header, *rows]))
    return Path("raw/transcriptions.csv")


@pytest.mark.filterwarnings("error")
def test_transcriptions_give_their_notes():
    table = transcribe("a,a,1,1,rest A4+25 C#4/Db4 B3,0.5 0.25 0.001 1,", "breath,AP,1,1,rest,1,", "bare,a,1")
    items = read_items(table, ["a"])
    expected = [[0.5, 0.75, 69.25], [0.75, 0.751, 61], [0.751, 1.751, 59]]
    assert items["a"].notes == [pytest.approx(note) for note in expected]
    assert items["breath"].notes is items["bare"].notes is None


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("A4 B4,1", "2 notes and 1 durations"), ("H4,1", "'H4' is not a number"), ("A4,500", "in seconds")],
)
def test_faulty_notes_are_refused_by_their_line(cells, cause):
    with pytest.raises(UsageError, match=f"line 2: note_seq and note_dur .*{cause}"):
        read_items(transcribe(f"a,a,1,1,{cells}"), ["a"])


@pytest.mark.filterwarnings("ignore:Files in")
@pytest.mark.parametrize(("sung_as", "name"), [("sung/a.wav", "a"), ("sung/wavs/a.wav", "wavs/a")])
def test_a_raw_data_set_is_a_reference_and_still_pairs_with_a_copy_of_its_layout(sung_as, name):
    tone = 0.3 * (torch.arange(16000) * 2 * math.pi * 440 / 16000).sin()
    save_audio("raw/wavs/a.wav", tone, 16000)
    save_audio(sung_as, tone, 16000)
    items = transcribe(f"{name},a,1,1,A4,1")
    main(f"evaluate sung raw --items {items} --metrics pitch score --worst 0 --out o".split())
    header, row = (line.split(",") for line in Path("o/scores.csv").read_text("utf-8-sig").splitlines())
    scores = dict(zip(header, row, strict=True))
    assert (scores["name"], float(scores["pitch_accuracy"]), float(scores["score_pitch"])) == (name, 1, 1)
