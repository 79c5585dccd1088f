"""Coverage and false findings, with simulated raters. None of this says how any system sounds.

python -m benchmarks.simulated_raters [TESTS]
"""

import sys

import numpy as np

from lightning_vocal.evaluation.listening.analysis import estimate_crossed

# The deviations, on a five-point scale, of: a rater's bias, a clip's appeal, a rater's taste for a system,
# a system's luck on a clip, and a single rating.
PANELS = {"biases and tastes": (0.5, 0.4, 0.25, 0.3, 0.6), "biases alone": (0.5, 0.4, 0, 0, 0.6)}
DESIGNS = [(20, 20, 20), (8, 10, 10), (30, 8, 8), (6, 40, 40), (40, 40, 10)]  # raters, clips, clips a rater


def rate(random, deviations, raters, clips, heard):
    """Two equal systems' ratings `(2, raters, clips)`. By symmetry, the true mean of each is 3."""
    shapes = (raters, 1), (clips,), (2, raters, 1), (2, 1, clips), (2, raters, clips)
    opinions = 3 + sum(random.normal(0, each, shape) for each, shape in zip(deviations, shapes, strict=True))
    is_heard = random.random((raters, clips)).argsort(1) < heard
    return np.where(is_heard, opinions.round().clip(1, 5), np.nan)


def shares(deviations, design, tests):
    """How often an interval covers the truth, and how often a true tie has p under 0.05."""
    random, found = np.random.default_rng(0), []
    for _ in range(tests):
        a, b = rate(random, deviations, *design)
        means, (pair,) = estimate_crossed({"a": a, "b": b}, range(design[1]))
        low, high = means["a"]["interval"]
        found.append((low <= 3 <= high, pair.p < 0.05))
    return np.mean(found, 0)


if __name__ == "__main__":
    for name, deviations in PANELS.items():
        for design in DESIGNS:
            covered, false = shares(deviations, design, int(sys.argv[1]) if sys.argv[1:] else 2000)
            print(f"{name}, {design}: {covered:.1%} covered, {false:.1%} of ties have p < 0.05")
