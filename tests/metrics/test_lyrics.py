import random

import jiwer
import pytest
import torch

from lightning_vocal import UsageError
from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.metrics import LyricsError
from lightning_vocal.metrics.lyrics import error_rate
from lightning_vocal.metrics.text import units
from lightning_vocal.metrics.whisper import cut_at_pauses
from tests.metrics.sounds import sing

BIRTHDAY = "Happy birthday to you, happy birthday to you, happy birthday dear Daniel, happy birthday to you."


@pytest.fixture(scope="module")
def metric(whisper):
    return LyricsError(whisper, "en")


@pytest.fixture(scope="module")
def birthday(data):
    return load_audio(data / "singing/vocadito_14.wav", 16000)[0]


@pytest.mark.parametrize(
    ("language", "symbols", "separator", "oracle"),
    [("en", ["la", "lu", "li", "oh"], " ", jiwer.wer), ("zh", "你好我们", "", jiwer.cer)],
)
def test_edit_rates_are_jiwers_over_the_whole_set(language, symbols, separator, oracle):
    draw = random.Random(0)
    lyrics, heard = (
        [separator.join(draw.choices(symbols, k=draw.randint(1, 12))) for _ in range(30)] for _ in "ab"
    )
    rates = [error_rate(*pair, language) for pair in zip(lyrics, heard, strict=True)]
    assert rates == pytest.approx([oracle(*pair) for pair in zip(lyrics, heard, strict=True)])
    total = sum(rate * rate.weight for rate in rates) / sum(rate.weight for rate in rates)
    assert total == pytest.approx(oracle(lyrics, heard))


@pytest.mark.parametrize(
    ("language", "one", "other"),
    [
        ("en", "[Chorus] Don’t stop — 21 GUNS!", "dont stop twenty-one guns"),
        ("zh", "我們有3個，夢。", "我们有三个梦"),
        ("ja", "サクラ、ｻｸﾗ", "さくらさくら"),
    ],
)
def test_spelling_that_is_not_sung_does_not_count(language, one, other):
    assert units(one, language) == units(other, language) != []


def test_a_song_is_near_its_own_lyrics_and_far_from_anothers(metric, birthday):
    other = "Twinkle, twinkle, little star, how I wonder what you are, up above the world so high."
    own, wrong = metric.score([Clip(birthday, 16000, birthday, lyrics=text) for text in (BIRTHDAY, other)])
    assert own["lyrics_error"] == own["lyrics_error_reference"] < 0.3, own
    assert wrong["lyrics_error"] > 0.7 and wrong["transcript"] == own["transcript"]


def test_without_lyrics_it_says_what_it_compares_with_and_a_held_vowel_ends(metric, birthday):
    with pytest.warns(UserWarning, match="transcript of their reference"):
        (row,) = metric.score([Clip(sing([64], 3), 16000, birthday)])
    assert row["lyrics_source"] == "reference's transcript" and row["lyrics_error"] > 0.9
    assert len(row["transcript"].split()) <= 55
    with pytest.raises(UsageError, match="no language 'Klingon'"):
        metric.check_language("Klingon")


def test_a_long_clip_is_cut_at_a_pause_and_loses_nothing():
    audio = torch.randn(70 * 16000)
    audio[25 * 16000 : 26 * 16000] = 0
    windows = list(cut_at_pauses(audio))
    assert 25 < len(windows[0]) / 16000 < 26 and max(map(len, windows)) <= 30 * 16000
    assert torch.equal(torch.cat(windows), audio)
