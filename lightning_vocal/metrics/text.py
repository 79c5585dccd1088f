"""Lyrics and transcripts as lists of units that are equal when the same thing was sung."""

import functools
import unicodedata
from typing import Any

from lightning_vocal.errors import import_extra

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_UNIT = rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
_TO_HIRAGANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヶ") + 1)}
_SPELLING = {"tl": "fil", "yue": "zh"}  # where CLDR has the numbers of a language of Whisper's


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
