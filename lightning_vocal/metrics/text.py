"""Lyrics and transcripts as lists of units that are equal when the same thing was sung."""

import functools
import re
import unicodedata
from typing import Any

from lightning_vocal.errors import import_extra

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_UNIT = rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
_TO_HIRAGANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヶ") + 1)}
_SPELLING = {"tl": "fil", "yue": "zh"}  # where CLDR has the numbers of a language of Whisper's
_SAME_SOUND = str.maketrans("はへをぢづぁぃぅぇぉ", "わえおじずあいうえお")  # the first two as particles
_VOWELS = dict(zip("AIUEO", "あいうえお", strict=True))
_HAN = "[\u3400-\u9fff々]"


def units(text: str, language: str) -> list[str]:
    """Words, or characters where the script has no spaces.

    Letter case, punctuation and notes in square brackets are dropped, whole numbers are spelled out, Chinese
    is simplified and katakana becomes hiragana.
    """
    regex = import_extra("regex", "lyrics")
    text = regex.sub(r"\[[^][]*\]|\p{Cf}|['’ʼ`´]", "", text)
    text = unicodedata.normalize("NFKC", text)
    text = regex.sub(r"\d{1,3}(?:,\d{3})+(?!\d)|\d+", lambda match: _spelled(match[0], language), text)
    if language in ("zh", "yue"):
        text = _simplifier().convert(text).replace("〇", "零")
    return regex.findall(_UNIT, text.casefold().translate(_TO_HIRAGANA))


def spoken_in(lyrics: str, language: str) -> str | None:
    """Which of "ja", "ko" and "zh" the lyrics are read in. Their script outweighs a detected language."""
    lyrics = "".join(units(lyrics, language))
    if re.search("[ぁ-ゖ]", lyrics):
        return "ja"
    if re.search("[가-힣]", lyrics):
        return "ko"
    if re.search(_HAN, lyrics) and language != "yue":
        return "ja" if language == "ja" else "zh"
    return "zh" if language == "zh" else None  # lyrics in pinyin


def sounds_of(text: str, language: str) -> list[str]:
    """Toneless pinyin, kana or Hangul syllables. Words in other scripts stay words."""
    text = "".join(
        each if re.match(f"{_HAN}|[ぁ-ー]", each) else f" {each} " for each in units(text, language)
    )
    if language == "zh":
        return import_extra("pypinyin", "lyrics").lazy_pinyin(text, errors=str.split)
    if language == "ko":
        return re.findall(r"[가-힣]|[^\s가-힣]+", text)
    words = (word for part in re.findall(r".{1,4000}", text) for word in _kanji_reader().tokenize(part))
    read = ((re.search(_HAN, word.surface()) and word.reading_form()) or word.surface() for word in words)
    kana: list[str] = []
    for each in units("".join(read), language):
        vowel = _VOWELS.get(unicodedata.name(kana[-1][-1], " ")[-1], "") if kana else ""
        is_long = vowel and (each == "ー" or vowel + each in ("おう", "えい"))
        kana.append(vowel if is_long else each.translate(_SAME_SOUND))
    return kana


@functools.cache
def _kanji_reader() -> Any:
    import_extra("sudachidict_core", "lyrics")
    return import_extra("sudachipy", "lyrics").Dictionary().tokenizer()


def _spelled(digits: str, language: str) -> str:
    speller = _speller(_SPELLING.get(language, language))
    if speller is None or len(digits) > 15:
        return digits
    words = speller.format_number(int(digits.replace(",", ""))).text
    return " " + words.replace("\xad", "") + " "  # CLDR puts soft hyphens in German's long numbers


@functools.cache
def _speller(language: str) -> Any:
    engine = import_extra("unicode_rbnf", "lyrics").RbnfEngine
    return engine.for_language(language) if language in engine.get_supported_languages() else None


@functools.cache
def _simplifier() -> Any:
    return import_extra("opencc", "lyrics").OpenCC("t2s")
