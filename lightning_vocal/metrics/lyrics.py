"""Whether the words can be understood."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import MissingExtraError, import_extra
from lightning_vocal.metrics.base import Row, ScoreInfo, Weighted
from lightning_vocal.metrics.cache import Sound
from lightning_vocal.metrics.models import ModelMetric
from lightning_vocal.metrics.text import sounds_of, spoken_in, units
from lightning_vocal.metrics.whisper import WHISPER_SOURCE, Whisper, load_whisper


class LyricsError(ModelMetric):
    """`lyrics_error`: the error rate of Whisper's transcript against `Clip.lyrics`. Needs the `lyrics` extra.

    It counts words, or characters where the script has no spaces, and its mean is all clips' edits over
    their total length. Whisper mishears real singers too, so read it beside `lyrics_error_reference`, the
    reference's own rate. A clip without lyrics is compared with its reference's transcript, with a warning.

    For Mandarin, Japanese and Korean, `lyrics_sound_error` counts toneless pinyin, kana or Hangul syllables,
    so that another spelling of the same sounds is no error. It has a `_reference` too.

    The text columns are `transcript`, `transcript_reference`, `language`, and `lyrics_source`, which says
    what the clip was compared with.

    Args:
        model: A Whisper model that transformers can load: a hub name or a folder.
        language: That of clips which name none. By default it is detected in the reference, or else the clip.
    """

    score_info: ClassVar = {
        "lyrics_error": ScoreInfo("Lyrics error", False),
        "lyrics_sound_error": ScoreInfo("Lyrics sound error", False),
    }

    def __init__(
        self, model: str | Path = WHISPER_SOURCE, language: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        for module in ("regex", "opencc", "unicode_rbnf", "rapidfuzz"):
            import_extra(module, "lyrics")
        self.model, self.language = model, language

    def _build(self, device: torch.device) -> Whisper:
        whisper = load_whisper(self.model, device)
        if self.language:
            whisper.language_code(self.language)
        return whisper

    def check_language(self, language: str) -> None:
        """Raise a `UsageError` unless the model, which this loads if need be, knows the language."""
        self._move(torch.device("cpu"))
        self._loaded.language_code(language)

    def _score_batch(self, clips: Sequence[Clip]) -> Sequence[Row]:
        whisper: Whisper = self._loaded
        sounds, references = {}, {}  # by clip
        for clip in clips:
            if clip.lyrics or clip.reference is not None:
                language = whisper.language_code(named) if (named := clip.language or self.language) else None
                sounds[clip] = Sound(clip.audio, clip.sample_rate, language=language)
            if clip.reference is not None:
                references[clip] = sounds[clip]._replace(audio=clip.reference, is_reference=True)
        texts = {}
        real = self._references.analysed(whisper.transcribe, list(references.values()))
        for clip, (language, text) in zip(references, real, strict=True):
            sounds[clip], texts[clip] = sounds[clip]._replace(language=language or None), text
        heard = dict(zip(sounds, whisper.transcribe(list(sounds.values())), strict=True))
        return [_row(clip.lyrics, *heard[clip], texts.get(clip)) if clip in heard else {} for clip in clips]


def _row(lyrics: str | None, language: str, transcript: str, of_reference: str | None) -> Row:
    row: dict[str, float | str] = {"transcript": transcript, "language": language, "lyrics_source": "lyrics"}
    if not lyrics or lyrics.isspace():
        warnings.warn(
            "Clips without written lyrics are compared with Whisper's transcript of their reference, so "
            "their lyrics_error_reference is 0 by definition.",
            stacklevel=2,
        )
        lyrics, row["lyrics_source"] = of_reference or "", "reference's transcript"
    rates = {"lyrics_error": partial(error_rate, lyrics, language=language)}
    if spoken := spoken_in(lyrics, language):
        rates["lyrics_sound_error"] = partial(error_rate, lyrics, language=spoken, split=sounds_of)
    for suffix, text in (("", transcript), ("_reference", of_reference)):
        if text is not None:
            row[f"transcript{suffix}"] = text
            row |= {key + suffix: rate for key, of in rates.items() if (rate := of(text)) is not None}
    return row


def error_rate(
    lyrics: str, transcript: str, language: str, split: Callable[[str, str], list[str]] = units
) -> Weighted | None:
    """The fewest edits that turn one into the other, over the lyrics' length. None if they hold no word."""
    from rapidfuzz.distance import Levenshtein

    try:
        expected, heard = split(lyrics, language), split(transcript, language)
    except MissingExtraError as error:  # the extra of an earlier release is enough for lyrics_error
        warnings.warn(f"lyrics_sound_error is left out. {error}", stacklevel=2)
        return None
    return (
        Weighted(Levenshtein.distance(expected, heard) / len(expected), len(expected)) if expected else None
    )
