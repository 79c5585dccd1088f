import torch

from lightning_vocal import Clip
from lightning_vocal.metrics import ClipMetric, Failure, Runner


class Samples(ClipMetric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, clips):
        for clip in clips:
            self.total += len(clip.audio)
            if len(clip.audio) == 13:
                raise ValueError("unlucky")

    def compute(self):
        return self.total


def test_a_clip_that_fails_in_one_set_counts_in_none_and_costs_no_other():
    sets = {
        name: [Clip(torch.zeros(n), 8000) for n in sizes]
        for name, sizes in {"a": [1, 2, 4], "b": [10, 13, 40]}.items()
    }
    runner = Runner([Samples()])
    first, failure, last = runner.score(sets, [0])
    assert isinstance(failure, Failure) and failure.name == "b" and len(first) == len(last) == 2
    totals = [runner.compute(0, names, [runner.states])["samples"] for names in (["a"], ["b"], ["a", "b"])]
    assert totals == [5, 50, 55]
