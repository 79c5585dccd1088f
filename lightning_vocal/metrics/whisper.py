"""Whisper, through transformers: a transcript and the encoder's frames for sounds of any length."""

from collections.abc import Iterator, Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import resample
from lightning_vocal.errors import UsageError, import_extra
from lightning_vocal.kernels import PackedConv2d, can_pack
from lightning_vocal.metrics.cache import Sound

WHISPER_SOURCE = "openai/whisper-small"

_RATE = 16000
_FRAME = 320  # samples in a frame of the encoder
_WINDOW = 30 * _RATE
_CUT_FROM, _SHORTEST_END, _PAUSE = 20 * _RATE, 2 * _RATE, _RATE // 5
_BATCH_WINDOWS = 8
_STEP = _RATE // 10  # silence is found in steps of this length
_SILENT, _SILENT_SHARE = 1e-3, 0.01  # a clip below -60 dBFS, and a step 40 dB below the clip's loudest
_LONGEST_REST, _MARGIN = 20, 5  # in steps
_BASE_TOKENS, _TOKENS_A_SECOND = 10, 15  # more than rap needs; on a held vowel Whisper would never stop

_LOADED: WeakValueDictionary[tuple[str, torch.device], "Whisper"] = WeakValueDictionary()


def load_whisper(source: str | Path, device: torch.device) -> "Whisper":
    """Load a Whisper model. Metrics that name the same one share it, for as long as any of them holds it."""
    key = str(source), device
    whisper = _LOADED[key] = _LOADED.get(key) or Whisper(*key)
    return whisper


class Whisper:
    """A Whisper model in float32. No result depends on the other sounds of a batch, but for rounding."""

    def __init__(self, source: str, device: torch.device) -> None:
        transformers = import_extra("transformers", "lyrics")
        try:
            self._processor = transformers.WhisperProcessor.from_pretrained(source)
            model = transformers.WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The Whisper model {source} cannot be loaded from the hub or from a folder: {error}"
            ) from error
        self._model, self._device, self._settings = model.to(device).eval(), device, model.generation_config
        if device.type == "cpu" and can_pack(torch.float32):
            # For so few rows, the product with the vocabulary takes a third of the time as a convolution.
            words = PackedConv2d(model.proj_out.weight.detach()[:, None, None], None)
            model.proj_out.forward = lambda x: words(x[:, :, None], relu=False)[:, :, 0]
        tokens = getattr(self._settings, "lang_to_id", None) or {}  # none in a model of English alone
        self._languages: dict[str, int] = {token.strip("<|>"): value for token, value in tokens.items()}

    def language_code(self, language: str) -> str:
        """The code for "zh", "zh-CN", "Chinese" and the like."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = language.strip().lower().replace("_", "-").partition("-")[0]
        code, known = TO_LANGUAGE_CODE.get(name, name), self._languages or ["en"]
        if code not in known:
            raise UsageError(f"This Whisper model has no language {language!r}, only {', '.join(known)}.")
        return code

    def embed(self, sounds: Sequence[Sound]) -> list[Tensor]:
        """The encoder's output for each sound, `(frames, features)` on the CPU, without that for padding."""
        parts: list[list[Tensor]] = [[] for _ in sounds]
        for owners, samples, encoded in self._encode(dict(enumerate(map(_resampled, sounds)))):
            for owner, length, frames in zip(owners, samples, encoded.cpu(), strict=True):
                parts[owner].append(frames[: length // _FRAME])
        return [torch.cat(frames) for frames in parts]

    def transcribe(self, sounds: Sequence[Sound]) -> list[tuple[str, str]]:
        """Each sound's language and text. A language that is None is detected in the sound's first window.

        Whisper invents words for silence, so that is cut out first. A silent sound has no text or language.
        """
        audible = [without_silence(_resampled(sound)) for sound in sounds]
        codes = [sound.language for sound in sounds]
        texts: list[list[str]] = [[] for _ in sounds]
        for owners, samples, encoded in self._encode({i: x for i, x in enumerate(audible) if len(x)}):
            if any(codes[owner] is None for owner in owners):
                for owner, heard in zip(owners, self._detect(encoded), strict=True):
                    codes[owner] = codes[owner] or heard
            limits = [_BASE_TOKENS + _TOKENS_A_SECOND * length // _RATE for length in samples]
            rows = self._decode(encoded, [self._prompt(codes[owner]) for owner in owners], limits)
            decode = partial(self._processor.tokenizer.decode, clean_up_tokenization_spaces=False)
            for owner, row in zip(owners, rows, strict=True):
                texts[owner].append(decode(row, skip_special_tokens=True).strip())
        return [(codes[owner] or "", " ".join(filter(None, parts))) for owner, parts in enumerate(texts)]

    def _encode(self, sounds: dict[int, Tensor]) -> Iterator[tuple[Sequence[int], list[int], Tensor]]:
        """Yield batches of windows: whose they are, their lengths, and `(windows, frames, features)`."""
        windows = [(owner, window) for owner, audio in sounds.items() for window in cut_at_pauses(audio)]
        for first in range(0, len(windows), _BATCH_WINDOWS):
            owners, batch = zip(*windows[first : first + _BATCH_WINDOWS], strict=True)
            mels = self._processor.feature_extractor(
                [window.numpy() for window in batch], sampling_rate=_RATE, return_tensors="pt"
            ).input_features
            # On the CPU a window at a time, which nearly stays in its cache.
            parts = mels.to(self._device).split(1 if self._device.type == "cpu" else len(mels))
            encoded = torch.cat([self._model.model.encoder(part).last_hidden_state for part in parts])
            yield owners, [len(window) for window in batch], encoded

    def _detect(self, encoded: Tensor) -> list[str]:
        if not self._languages:
            return ["en"] * len(encoded)
        start = torch.full((len(encoded), 1), self._settings.decoder_start_token_id, device=self._device)
        logits = self._model(encoder_outputs=(encoded,), decoder_input_ids=start, use_cache=False).logits
        best = logits[:, 0].cpu()[:, list(self._languages.values())].argmax(1)
        return [list(self._languages)[index] for index in best.tolist()]

    def _prompt(self, code: str | None) -> list[int]:
        settings = self._settings
        task = [self._languages[code], settings.task_to_id["transcribe"]] if code in self._languages else []
        return [settings.decoder_start_token_id, *task, settings.no_timestamps_token_id]

    def _decode(self, encoded: Tensor, prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        """Greedy decoding. `generate` would encode again, and has one limit for the whole batch."""
        settings, end = self._settings, self._processor.tokenizer.eos_token_id
        banned = torch.zeros(self._model.config.vocab_size)
        banned[settings.suppress_tokens or []] = -torch.inf
        banned[end + 1 :] = -torch.inf  # the special tokens
        banned, tokens = banned.to(self._device), torch.tensor(prompts, device=self._device)
        room = self._model.config.max_target_positions - len(prompts[0])
        rows: list[list[int]] = [[] for _ in prompts]
        running, cache = list(range(len(rows))), None
        # The argument's name depends on the version of transformers.
        name = "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"
        for step in range(room):
            output: Any = self._model(
                encoder_outputs=(encoded,), decoder_input_ids=tokens, use_cache=True, **{name: cache}
            )
            logits, cache = output.logits[:, -1] + banned, output[name]
            if step == 0:
                logits[:, settings.begin_suppress_tokens or []] = -torch.inf
            tokens = logits.argmax(1, keepdim=True)
            latest = tokens[:, 0].tolist()
            kept = [i for i, index in enumerate(running) if latest[i] != end and step < limits[index]]
            if not kept:
                break
            if len(kept) < len(running):  # most of a step is reading each row's keys and values
                cache.batch_select_indices(torch.tensor(kept, device=self._device))
                running, tokens, encoded = [running[i] for i in kept], tokens[kept], encoded[kept]
            for index, i in zip(running, kept, strict=True):
                rows[index].append(latest[i])
        return rows


def _resampled(sound: Sound) -> Tensor:
    return resample(sound.audio, sound.sample_rate, _RATE)


def without_silence(audio: Tensor) -> Tensor:
    """16 kHz audio in which a silence of more than 2 s keeps only the half second next to a sound."""
    if len(audio) < _STEP:
        return audio[:0]
    levels = audio.unfold(0, _STEP, _STEP).std(1)
    if levels.max() < _SILENT:
        return audio[:0]
    silent = levels < _SILENT_SHARE * levels.max()
    lengths = silent.unique_consecutive(return_counts=True)[1]
    near_sound = F.max_pool1d((~silent).float()[None], 2 * _MARGIN + 1, 1, _MARGIN)[0] > 0
    kept = near_sound | (lengths <= _LONGEST_REST).repeat_interleave(lengths)
    return audio[torch.cat([kept, kept[-1:]]).repeat_interleave(_STEP)[: len(audio)]]


def cut_at_pauses(audio: Tensor) -> Iterator[Tensor]:
    """Cut 16 kHz audio into windows of at most 30 s, each at the quietest moment after its 20th second."""
    while len(audio) > _WINDOW:
        stretch = audio[_CUT_FROM : min(_WINDOW, len(audio) - _SHORTEST_END)]
        quietest = int(stretch.square().unfold(0, _PAUSE, _FRAME).sum(1).argmin())
        cut = _CUT_FROM + quietest * _FRAME + _PAUSE // 2
        yield audio[:cut]
        audio = audio[cut:]
    yield audio
