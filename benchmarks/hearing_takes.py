"""Real recordings with what is known of them, and the ways in which `benchmarks.hearing` spoils them."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.signal
import soundfile
import soxr

HOP = 0.01
VOWELS = set("aiueo")


class Take(NamedTuple):
    """`f0` and `sung` have a value every 10 ms, which is NaN where nothing is known."""

    audio: np.ndarray
    rate: int
    f0: np.ndarray  # in Hz, and 0 in a rest
    sung: np.ndarray  # 1 in a vowel or a consonant, and 0 in a rest
    cents: float = 50  # how far from `f0` a right answer may be


def read(path: Path) -> tuple[np.ndarray, int, np.ndarray]:
    """The samples, their rate, and the times of the frames."""
    audio, rate = soundfile.read(path, always_2d=True)
    return audio.mean(1), rate, np.arange(1 + int(len(audio) / rate / HOP)) * HOP


def labelled_song(data: Path) -> Take:
    """Its vowels should be within a semitone of the written note."""
    audio, rate, times = read(data / "labelled/nitech_004.flac")
    f0, sung = np.full((2, len(times)), np.nan)
    with (data / "labelled/nitech_004_phones.csv").open() as file:
        for row in csv.DictReader(file):
            during = (times >= float(row["start"])) & (times < float(row["end"]))
            sung[during] = row["phone"] != "pau"
            if row["phone"] in VOWELS:
                f0[during] = 440 * 2 ** ((int(row["midi"]) - 69) / 12)
    return Take(audio, rate, np.where(sung == 0, 0, f0), sung, cents=100)


def annotated_song(data: Path) -> Take:
    audio, rate, times = read(data / "singing/vocadito_1.wav")
    at, hertz = np.loadtxt(data / "annotations/vocadito_1_f0.csv", delimiter=",").T
    f0 = hertz[np.interp(times, at, np.arange(len(at))).round().astype(int)]
    return Take(audio, rate, f0, (f0 > 0).astype(float))


def agreed_song(path: Path, trackers: list[Callable[[np.ndarray, int], np.ndarray]]) -> Take:
    """For a recording with no labels: the pitch on which two of three trackers agree when it is clean."""
    audio, rate, _ = read(path)
    curves = np.stack([track(audio, rate) for track in trackers])
    median = np.median(curves, axis=0)
    agreed = (np.abs(curves - median) < 0.015 * median).sum(0) >= 2
    f0 = np.where(agreed, median, np.where(median == 0, 0, np.nan))
    return Take(audio, rate, f0, np.where(f0 >= 0, f0 > 0, np.nan))


def noise(take: Take, snr: float, slope: float = 0) -> Take:
    """Its power falls as frequency to the power of `slope`: 0 is white, 1 pink and 2 a rumble."""
    samples = len(take.audio)
    hertz = np.fft.rfftfreq(samples, 1 / take.rate).clip(20)
    white = np.random.default_rng(0).standard_normal(samples)
    return _add(take, np.fft.irfft(np.fft.rfft(white) * hertz ** (-slope / 2), samples), snr)


def hum(take: Take, snr: float, mains: float) -> Take:
    angle = 2 * np.pi * mains * np.arange(len(take.audio)) / take.rate
    return _add(take, sum(np.sin(k * angle + k * k) / k for k in range(1, 9)), snr)


def reverb(take: Take, seconds: float = 0.8, direct: float = 6) -> Take:
    """A room that decays by 60 dB in `seconds`, and is `direct` dB quieter than the voice itself."""
    time = np.arange(round(seconds * take.rate)) / take.rate
    room = np.random.default_rng(0).standard_normal(len(time)) * 1e-3 ** (time / seconds) * (time > 0.01)
    room *= 10 ** (-direct / 20) / np.linalg.norm(room)
    room[0] = 1
    return take._replace(audio=scipy.signal.fftconvolve(take.audio, room)[: len(take.audio)])


def backing(take: Take, semitones: float, down: float = 12) -> Take:
    """The singer's own voice at an interval, a moment late, as a separated stem keeps a backing voice."""
    import librosa

    voice = librosa.effects.pitch_shift(take.audio, sr=take.rate, n_steps=semitones)
    return _add(take, np.roll(voice, take.rate // 50), down)


def accompaniment(take: Take, down: float = 40) -> Take:
    """A chord of A major, strummed twice a second."""
    time = np.arange(len(take.audio)) / take.rate
    chord = sum(np.sin(2 * np.pi * hertz * k * time) / k for hertz in (110, 165, 277) for k in (1, 2, 3))
    sung = np.mean(take.sung == 1)
    return _add(take, chord * np.exp(-6 * (time % 0.5)), down + 10 * np.log10(sung))


def knock(take: Take) -> Take:
    """A thud at 70 Hz in the middle, 20 dB over the peak."""
    time = (np.arange(len(take.audio)) - len(take.audio) // 2).clip(0) / take.rate
    thud = np.sin(2 * np.pi * 70 * time) * np.exp(-time / 0.03)
    return take._replace(audio=take.audio + 10 * np.abs(take.audio).max() * thud / thud.max())


def quiet_half(take: Take, half: int) -> Take:
    audio = take.audio.copy()
    np.array_split(audio, 2)[half][:] *= 10 ** (-30 / 20)
    return take._replace(audio=audio)


def between_rests(take: Take, seconds: int = 5, down: float = 45) -> Take:
    """With room tone throughout, so many dB under the singing."""
    f0, sung = (np.pad(each, round(seconds / HOP)) for each in (take.f0, take.sung))
    padded = take._replace(audio=np.pad(take.audio, seconds * take.rate), f0=f0, sung=sung)
    return noise(padded, down + 10 * np.log10(len(take.f0) / len(f0)), slope=1)


def slowed(take: Take, times: int = 3) -> Take:
    """By a phase vocoder, which keeps the pitch."""
    import librosa

    return _stretch(take, librosa.effects.time_stretch(take.audio, rate=1 / times), times)


def transposed(take: Take, octaves: int) -> Take:
    """As a tape is, so an octave up also makes every ornament twice as fast."""
    speed = 2.0**octaves
    faster = _stretch(take, soxr.resample(take.audio, take.rate * speed, take.rate), 1 / speed)
    return faster._replace(f0=np.where((faster.f0 > 0) & (faster.f0 * speed < 52), np.nan, faster.f0 * speed))


def vowel(hertz: float, seconds: float = 2, vibrato: float = 0.5, rate: int = 44100) -> Take:
    """A made-up "ah", with a vibrato of so many semitones to each side."""
    time = np.arange(round(seconds * rate)) / rate
    f0 = hertz * 2 ** (vibrato / 12 * np.sin(2 * np.pi * 5.5 * time))
    angle = 2 * np.pi * f0.cumsum() / rate
    audio = sum(np.sin(k * angle) / k for k in range(1, int(8000 / hertz) + 1))
    for formant, width in [(750, 90), (1200, 110), (2700, 170)]:
        pole = np.exp(np.pi * (2j * formant - width) / rate)
        audio = scipy.signal.lfilter([1], [1, -2 * pole.real, abs(pole) ** 2], audio)
    f0 = np.interp(np.arange(1 + int(seconds / HOP)) * HOP, time, f0)
    return Take(0.3 * audio / np.abs(audio).max(), rate, f0, np.ones(len(f0)))


def _add(take: Take, sound: np.ndarray, snr: float) -> Take:
    return take._replace(audio=take.audio + sound * take.audio.std() / sound.std() * 10 ** (-snr / 20))


def _stretch(take: Take, audio: np.ndarray, times: float) -> Take:
    frames = (np.arange(1 + int(len(audio) / take.rate / HOP)) / times).round().astype(int)
    frames = frames.clip(max=len(take.f0) - 1)
    return take._replace(audio=audio, f0=take.f0[frames], sung=take.sung[frames])


CONDITIONS: dict[str, Callable[[Take], Take]] = {
    "clean": lambda take: take,
    "white noise at 0 dB": lambda take: noise(take, 0),
    "pink noise at 5 dB": lambda take: noise(take, 5, slope=1),
    "rumble at 0 dB": lambda take: noise(take, 0, slope=2),
    "50 Hz hum at 20 dB": lambda take: hum(take, 20, 50),
    "reverb": reverb,
    "a knock": knock,
    "first half 30 dB down": lambda take: quiet_half(take, 0),
    "second half 30 dB down": lambda take: quiet_half(take, 1),
    "between 5 s rests": between_rests,
    "rests with 60 Hz hum": lambda take: hum(between_rests(take), 25, 60),
    "rests with accompaniment 40 dB down": lambda take: accompaniment(between_rests(take, down=60)),
    "backing a third above, 12 dB down": lambda take: backing(take, 4),
    "backing a fifth above, 12 dB down": lambda take: backing(take, 7),
    "backing a fourth below, 12 dB down": lambda take: backing(take, -5),
    "slowed threefold": slowed,
    "an octave down": lambda take: transposed(take, -1),
    "an octave up": lambda take: transposed(take, 1),
}
