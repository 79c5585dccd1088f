"""The Segmenter's weights are real. The Embedder's are seeded random numbers: they check arithmetic only."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.inference import Embedder, Segmenter
from lightning_vocal.metrics import SingerSimilarity, VoiceActivity
from lightning_vocal.metrics.waveforms import LengthWarning

RATE = 16000


@pytest.fixture(scope="module")
def seeded(data):
    return data / "reference/resnet34_seeded.safetensors"


@pytest.fixture(scope="module")
def speech(data):
    return load_audio(data / "speech/sample.wav", RATE)[0]


@pytest.fixture(scope="module")
def song(data):
    return load_audio(data / "singing/vocadito_1.wav", RATE)[0]


@pytest.fixture(scope="module")
def activity():
    return VoiceActivity()


@pytest.fixture(scope="module")
def similarity(seeded):
    return SingerSimilarity(seeded)


def test_the_scores_follow_the_annotated_turns_of_a_dialogue(activity, speech, data):
    times, speakers = torch.arange(3000) / 100, torch.zeros(3000)
    for line in (data / "speech/sample.rttm").read_text().splitlines():
        start, seconds = map(float, line.split()[3:5])
        speakers += (start <= times) & (times < start + seconds)
    clips = [Clip(speech, RATE, reference) for reference in (speech, torch.zeros_like(speech))]
    itself, silence = activity.score(clips)
    assert itself["voice_agreement"] == 1
    assert silence["voice_agreement"] == pytest.approx((speakers == 0).float().mean().item(), abs=0.02)
    assert itself["overlap_share"] == pytest.approx(
        int((speakers > 1).sum()) / int((speakers > 0).sum()), abs=0.02
    )


def test_a_dropped_phrase_and_a_second_singer_are_noticed(activity, song, data):
    solo = song[: 10 * RATE]
    dropped = F.pad(solo[: 5 * RATE], (0, 5 * RATE))
    other = load_audio(data / "singing/vocadito_14.wav", RATE)[0][: len(solo)]
    duet = solo + other * solo.std() / other.std()
    rows = activity.score([Clip(audio, RATE, solo) for audio in (solo, dropped, duet)])
    assert rows[0] == {"voice_agreement": 1, "overlap_share": 0}
    assert 0.5 < rows[1]["voice_agreement"] < 0.7
    assert rows[2]["overlap_share"] > 0.3


def test_a_short_solo_is_heard_as_one_voice(activity, data):
    """Padded to a window, the first is heard as nobody and the others as two voices."""
    sounds = [
        load_audio(data / f"singing/{name}.wav") for name in ("singing-female", "vignesh", "soprano-E4")
    ]
    rows = activity.score([Clip(audio, rate, torch.zeros_like(audio)) for audio, rate in sounds])
    assert max(row["voice_agreement"] for row in rows) < 0.15
    assert [row["overlap_share"] for row in rows[1:]] == [0, 0]


def test_undefined_activity_is_left_out(activity, song):
    silence = torch.zeros(RATE)
    clips = [
        Clip(silence, RATE, silence),
        Clip(silence[:9], RATE, silence[:9]),
        Clip(song[: 2 * RATE], RATE, song),
    ]
    with pytest.warns(LengthWarning, match="voice_agreement"):
        assert activity.score(clips) == [{"voice_agreement": 1}, {}, {"overlap_share": 0}]
    assert activity.score([]) == []


def test_similarity_is_the_cosine_of_pyannotes_embeddings_over_the_voiced_frames(
    similarity, speech, data, seeded
):
    answers = load_file(data / "reference/resnet34_seeded_outputs.safetensors")
    windows = torch.stack(
        [speech[int(start * RATE) :][: 10 * RATE] for start in answers["start_seconds"][:2]]
    )
    with Segmenter.from_pretrained() as segmenter, Embedder.from_pretrained(seeded) as embedder:
        voiced = torch.stack([segmenter.activity(window).voice[:592] for window in windows]).float()
        expected = F.cosine_similarity(*embedder(answers["fbank"][:2], voiced[:, None])).item()
    assert abs(expected - F.cosine_similarity(*answers["unmasked"][:2], dim=0)) > 0.01  # the masks matter
    assert similarity.score([Clip(windows[0], RATE, windows[1])]) == [
        {"singer_similarity": pytest.approx(expected, abs=1e-4)}
    ]


def test_the_prompt_comes_before_the_reference_and_silence_has_no_singer(similarity, song, speech):
    sung, spoken, silence = song[: 3 * RATE], speech[7 * RATE : 10 * RATE], torch.zeros(RATE)
    clips = [
        Clip(sung, RATE, spoken, prompt=sung),
        Clip(sung, RATE, spoken),
        Clip(silence, RATE, sung),
        Clip(sung, RATE),
    ]
    prompted, plain, *undefined = similarity.score(clips)
    assert prompted["singer_similarity"] == pytest.approx(1, abs=1e-9)
    assert plain["singer_similarity"] < 0.99
    assert undefined == [{}, {}]


def test_a_reference_is_heard_once_and_a_score_ignores_the_other_clips(monkeypatch, song, seeded):
    clips = [
        Clip(song[a * RATE : b * RATE], RATE, song[(a + 1) * RATE : (b + 1) * RATE])
        for a, b in ((1, 2), (3, 6))
    ]
    calls, hear = [], Segmenter.activity
    monkeypatch.setattr(Segmenter, "activity", lambda *a, **k: calls.append(1) or hear(*a, **k))
    for metric in VoiceActivity(), SingerSimilarity(seeded):
        calls.clear()
        together = metric.score(clips)
        assert metric.score(clips[1:]) == [pytest.approx(together[1], abs=1e-6)]
        assert len(calls) == 5


def test_models_are_read_by_load_and_closed_by_unload(monkeypatch, seeded, tmp_path):
    missing = SingerSimilarity(tmp_path / "missing.safetensors")
    with pytest.raises((OSError, ValueError), match=r"missing\.safetensors"):
        missing.load("cpu")
    missing.unload()

    closed = []
    for model in Segmenter, Embedder:
        monkeypatch.setattr(model, "close", lambda self: closed.append(type(self)))
    for metric in VoiceActivity(), SingerSimilarity(seeded):
        metric.load("cpu")
        assert not metric.state_dict()
        metric.unload()
    assert closed == [Segmenter, Segmenter, Embedder]
