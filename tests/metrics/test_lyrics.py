import random

import jiwer
import pytest
import torch

from lightning_vocal import UsageError
from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.metrics import LyricsError
from lightning_vocal.metrics.lyrics import _row, error_rate
from lightning_vocal.metrics.text import units
from lightning_vocal.metrics.whisper import cut_at_pauses, without_silence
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


@pytest.mark.parametrize(
    ("language", "lyrics", "heard", "edits", "length"),
    [
        ("zh", "他在银行做事", "她再銀航作是", 0, 6),
        ("zh", "liang zhi lao hu", "两只老鼠", 1, 4),
        ("ja", "まめが ほしいか", "豆が欲しいか", 0, 7),
        ("ja", "きょーわ そらお とぶ", "今日は空を飛べ", 1, 9),
        ("ko", "나는 너를 사랑해", "나는너를 사랑 해요", 1, 7),
        ("en", "さくら", "thank you", 3, 3),  # the language was misheard too
        ("", "两只老虎", "", 4, 4),
    ],
)
def test_another_spelling_of_the_same_sounds_is_no_error(language, lyrics, heard, edits, length):
    row = _row(lyrics, language, heard, lyrics)
    assert (row["lyrics_sound_error"], row["lyrics_sound_error"].weight) == (edits / length, length)
    assert row["lyrics_sound_error_reference"] == 0 and row["lyrics_error"] >= row["lyrics_sound_error"]


def test_other_languages_have_no_error_by_sound():
    assert "lyrics_sound_error" not in _row("la la", "en", "la", None) | _row("你好", "yue", "你好", None)


def test_long_silences_are_cut_and_short_rests_are_kept():
    note, rest, gap = sing([60], 1), 1e-4 * torch.randn(24000), 0.01 + 1e-4 * torch.randn(31 * 16000)
    phrase = torch.cat([rest, note, rest, note, rest[:777]])
    assert torch.equal(without_silence(phrase), phrase)
    kept = torch.cat([gap[-8000:], note, gap[:8000], gap[-8000:], note, gap[:8000]])
    assert torch.equal(without_silence(torch.cat([gap, note, gap, note, gap])), kept)


def test_whisper_invents_no_words_for_silence(metric):
    (row,) = metric.score([Clip(1e-4 * torch.randn(48000), 16000, lyrics="thank you")])
    assert (row["transcript"], row["lyrics_error"]) == ("", 1)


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
