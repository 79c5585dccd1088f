"""A listening test as a static site, and the key that stays behind: what `listen` does."""

import json
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from random import SystemRandom
from typing import Any

import torch
from torch import Tensor

from lightning_vocal.audio import resample
from lightning_vocal.errors import UsageError
from lightning_vocal.evaluation.display import REFERENCE
from lightning_vocal.evaluation.listening.ratings import ANCHORS, FORMAT_VERSION, KEY_NAME
from lightning_vocal.evaluation.loudness import at_loudness
from lightning_vocal.evaluation.pairing import Pair, Side, Skipped, pair_sources, read_sounds
from lightning_vocal.evaluation.remarks import left_out
from lightning_vocal.evaluation.report import EXCERPT_SECONDS, PAGES, clear, encoded
from lightning_vocal.evaluation.summary import entries
from lightning_vocal.outputs import Outputs

_LUFS, _PEAK = -26.0, 0.7  # the level falls for all sounds if one would pass this peak
_MAX_MUSHRA_SYSTEMS = 9  # BS.1534 allows 12 sounds in a trial
_RANDOM = SystemRandom()

Trial = dict[str, Any]  # the names of its `sounds`, and of its open `reference`


def write_test(
    systems: Mapping[str, str],
    reference: str | None,
    kind: str,
    out: Path,
    question: str | None,
    clips: int | None,
    overwrite: bool,
) -> dict[str, Any]:
    """Write `out/site` and the key, and return the key. Each rater hears `clips` of the clips, or all."""
    sources: dict[Side, str] = {**systems} | ({None: reference} if reference else {})
    if taken := systems.keys() & {REFERENCE, *ANCHORS}:
        raise UsageError(f"The name {min(taken)} is the test's own. Give the system another.")
    if kind == "mushra" and (not reference or len(systems) > _MAX_MUSHRA_SYSTEMS):
        raise UsageError(f"MUSHRA needs --reference, and takes at most {_MAX_MUSHRA_SYSTEMS} systems.")
    if kind == "cmos" and len(sources) < 2:
        raise UsageError("CMOS compares the first system with the others, so it needs two, or --reference.")
    if any((out / "ratings").glob("[!.]*")):
        raise UsageError(
            f"{out / 'ratings'} holds ratings, which need this test's key. Write to another place."
        )
    pairs, skipped = pair_sources(sources, None)
    inputs = [each.path for pair in pairs for each in pair.recordings.values()]
    outputs = Outputs(out, "listen", overwrite=overwrite, inputs=inputs)
    outputs.check([out / KEY_NAME, out / "site/index.html"])
    seconds, rate, lufs = _survey(pairs, skipped)
    if len(seconds) < (clips or 1):
        causes = "".join(f"\n  {each.detail}" for each in skipped[:10])
        raise UsageError(f"Only {len(seconds)} clips can be played, and the test needs {clips or 1}.{causes}")

    clear(outputs)
    site = _Site(outputs, kind, rate, lufs)
    trials = [site.trials(pair) for pair in seconds]
    test, per_rater = secrets.token_hex(8), clips or len(seconds)
    plan = {"test": test, "kind": kind, "perRater": per_rater, "checks": site.checks(list(seconds))}
    plan["clips"] = _RANDOM.sample(trials, len(trials))
    heard = sum(len(trial["sounds"]) for trial in trials[0]) * per_rater
    minutes = heard * sum(seconds.values()) / len(seconds) / 60
    shared = entries(skipped, None)
    by_system = {system: {"skipped": entries(skipped, system)} for system in systems}
    key = {"format_version": FORMAT_VERSION, "test": test, "kind": kind, "question": question}
    key |= {"sample_rate": rate, "lufs": lufs, "clips_per_rater": per_rater, "minutes": minutes}
    key |= {"systems": by_system, "skipped": shared, "sounds": site.sounds, "checks": site.answers}
    notes = [note for note, _ in left_out(shared, by_system, len(seconds))]
    cut = [f"Clips are cut to their first {EXCERPT_SECONDS} s."] * (max(seconds.values()) >= EXCERPT_SECONDS)
    key["notes"] = notes + cut
    outputs.write(out / KEY_NAME, json.dumps(key, indent=2) + "\n")
    page = PAGES.get_template("listening/site.html")
    outputs.write(out / "site/index.html", page.render(plan=plan, question=question, version=FORMAT_VERSION))
    (out / "ratings").mkdir(exist_ok=True)
    return key


def _survey(pairs: list[Pair], skipped: list[Skipped]) -> tuple[dict[Pair, float], int, float]:
    """The playable clips' lengths, the highest rate, and a loudness at which nothing clips."""
    seconds, highest, peak = {}, 0, _PEAK
    for pair in pairs:
        if isinstance(sounds := read_sounds(pair, EXCERPT_SECONDS), list):
            skipped += sounds
            continue
        seconds[pair] = max(len(audio) / rate for audio, rate in sounds.values())
        highest = max(highest, *(rate for _, rate in sounds.values()))
        peak = max(peak, *(at_loudness(*sound, _LUFS).abs().max().item() for sound in sounds.values()))
    return seconds, highest, round(_LUFS + 20 * math.log10(_PEAK / peak), 1)


@dataclass
class _Site:
    """Writes sounds under random names, and remembers what each is."""

    outputs: Outputs
    kind: str
    rate: int
    lufs: float
    sounds: dict[str, tuple[str, str]] = field(default_factory=dict)  # a rated sound's clip and system
    answers: dict[str, tuple[int, int]] = field(default_factory=dict)  # a check's range of right ones

    def trials(self, pair: Pair) -> list[Trial]:
        heard = self._read(pair)
        if self.kind == "mushra":
            edges = {name: edge for name, edge in ANCHORS.items() if edge + 500 < self.rate / 2}
            heard |= {name: self._low_pass(heard[REFERENCE], edge) for name, edge in edges.items()}
        first, *others = heard
        alone, against_first = [[each] for each in heard], [[first, each] for each in others]
        sets = {"mos": alone, "cmos": against_first, "mushra": [list(heard)]}[self.kind]
        trials = []
        for systems in _RANDOM.sample(sets, len(sets)):  # or the order of the files' times would name them
            names = {system: self._write(heard[system]) for system in _RANDOM.sample(systems, len(systems))}
            rated = systems[self.kind == "cmos" :]
            self.sounds |= {names[system]: (pair.name, system) for system in rated}
            reference = self._write(heard[REFERENCE]) if self.kind == "mushra" else None
            trials.append({"sounds": list(names.values()), "reference": reference})
        return trials

    def checks(self, pairs: list[Pair]) -> list[Trial]:
        """Trials with a right answer. In MUSHRA, the hidden reference makes every trial one."""
        trials, count = [], {"mos": 4, "cmos": 5, "mushra": 0}[self.kind]
        for place, beeps in enumerate(_RANDOM.sample(range(1, 6), count)):
            audio = _RANDOM.choice(list(self._read(_RANDOM.choice(pairs)).values()))
            if self.kind == "mos":
                beep = self._level(torch.arange(self.rate // 4).mul(2 * math.pi * 880 / self.rate).sin())
                start = self._faded(audio[: 2 * self.rate])
                sounds, answer = [torch.cat([start, *[beep * 0, beep * 0, beep] * beeps])], (beeps, beeps)
            elif place < 2:
                sounds, answer = [audio, audio], (-1, 1)
            else:
                noise = self._level(torch.randn(len(audio), generator=torch.Generator()))
                sounds, answer = [audio, self._level(audio + noise)], (2, 3)
            names = list(map(self._write, sounds))
            self.answers[names[0]] = answer
            trials.append({"sounds": sorted(names), "reference": None})
        return trials

    def _read(self, pair: Pair) -> dict[str, Tensor]:
        if isinstance(sounds := read_sounds(pair, EXCERPT_SECONDS), list):
            raise UsageError(f"A file changed while the test was made: {sounds[0].detail}")
        return {side or REFERENCE: self._level(resample(*sound, self.rate)) for side, sound in sounds.items()}

    def _level(self, audio: Tensor) -> Tensor:
        return self._faded(at_loudness(audio, self.rate, self.lufs))

    def _faded(self, audio: Tensor) -> Tensor:
        """With 5 ms fades, since a click at either end would be heard as a system's fault."""
        ramp = (torch.arange(len(audio)) / (0.005 * self.rate)).clamp(max=1)
        return audio * ramp * ramp.flip(0)

    def _low_pass(self, audio: Tensor, edge: int) -> Tensor:
        """Flat up to `edge`, and 60 dB down 500 Hz above it."""
        from scipy import signal

        taps, beta = signal.kaiserord(60, 500 / (self.rate / 2))
        kernel = signal.firwin(taps | 1, edge + 250, window=("kaiser", beta), fs=self.rate)
        return self._level(torch.from_numpy(signal.fftconvolve(audio.numpy(), kernel, "same")).float())

    def _write(self, audio: Tensor) -> str:
        """As WAV, since a compressed file's size would tell the systems apart."""
        name = secrets.token_hex(8)
        self.outputs.write(self.outputs.folder / f"site/audio/{name}.wav", encoded(audio, self.rate, "WAV"))
        return name
