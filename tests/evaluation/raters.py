"""Simulated raters, who know from the key what each sound is."""

import json
from pathlib import Path
from random import Random
from unittest import mock

from lightning_vocal.audio import save_audio
from lightning_vocal.cli import main
from tests.metrics.sounds import sing

SYSTEMS = {"Zebra": "zebra", "Quokka": "quokka"}
OPINIONS = {
    "mos": {"Zebra": 4, "Quokka": 2, "(reference)": 5},
    "cmos": {"Quokka": -2, "(reference)": 1},
    "mushra": {"Zebra": 70, "Quokka": 40, "(reference)": 100, "(3.5 kHz anchor)": 20, "(7 kHz anchor)": 60},
}
SCALES = {"mos": (1, 5), "cmos": (-3, 3), "mushra": (0, 100)}


def make_test(kind, *options, clips=2):
    """Zebra is 12 dB down, and Quokka is out of tune and at a lower rate."""
    for index in range(clips):
        save_audio(f"wombat/tune{index}.wav", sing([57 + index], 0.2, 24000), 24000)
        save_audio(f"zebra/tune{index}.wav", sing([57.1 + index], 0.2, 24000, seed=1) / 4, 24000)
        save_audio(f"quokka/tune{index}.wav", sing([60 + index], 0.2), 16000)
    systems = [f"{name}={folder}" for name, folder in SYSTEMS.items()]
    with mock.patch("lightning_vocal.evaluation.listening.site._RANDOM", Random(0)):
        main(["listen", *systems, "--reference", "wombat", "--kind", kind, "--out", kind, *options])
    return json.loads(Path(kind, "key.json").read_text())


def opinions(key):
    """An attentive rater's rating of each sound that counts."""
    rated = {sound: OPINIONS[key["kind"]][system] for sound, (_, system) in key["sounds"].items()}
    return rated | {sound: sum(bounds) // 2 for sound, bounds in key["checks"].items()}


def send(key, name, ratings, **changes):
    content = {"format_version": 1, "test": key["test"], "rater": name, "ratings": ratings} | changes
    Path(key["kind"], "ratings", f"{name}.json").write_text(json.dumps(content))


def send_attentive(key, count, random):
    """Each has a bias of their own, and is a little noisy."""
    low, high = SCALES[key["kind"]]
    for rater in range(count):
        bias, ratings = random.gauss(0, 0.05), opinions(key)
        for sound in key["sounds"]:
            ratings[sound] += round((high - low) * (bias + random.gauss(0, 0.1))) * (ratings[sound] != 100)
        ordered = random.sample(list(ratings), len(ratings))
        send(key, f"attentive{rater}", {sound: min(high, max(low, ratings[sound])) for sound in ordered})
