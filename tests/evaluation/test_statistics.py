import numpy as np
import pytest
from scipy import stats

from lightning_vocal.evaluation import statistics
from lightning_vocal.evaluation.statistics import estimate, holm, worst_first
from lightning_vocal.metrics import Weighted


def test_intervals_are_scipys_percentile_bootstrap_and_p_its_paired_test():
    random = np.random.default_rng(1)
    a = random.exponential(size=60)
    b = a + random.normal(0.03, 0.1, size=60)
    means, (pair,) = found = estimate({"a": a.tolist(), "b": b.tolist()}, range(60))
    for interval, values in (means["a"]["interval"], a), (pair.interval, a - b):
        low, high = stats.bootstrap(
            (values,), np.mean, method="percentile", random_state=2
        ).confidence_interval
        assert interval == pytest.approx([low, high], abs=0.04 * (high - low))
    assert (pair.difference, pair.p) == pytest.approx(
        (np.mean(a - b), stats.ttest_rel(a, b).pvalue), rel=1e-9
    )
    assert pair.p < 0.05 and means["a"]["interval"][1] > means["b"]["interval"][0]  # the intervals overlap
    assert found == estimate({"a": a.tolist(), "b": b.tolist()}, range(60))


def test_holms_correction_is_rs():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])  # p.adjust(p, "holm")
    assert holm([0.6, 0.9]) == [1, 1]


@pytest.mark.parametrize(("systems", "sizes"), [(2, [1] * 10), (2, [1, 2, 3, 4, 5, 6, 7, 8]), (4, [3] * 10)])
def test_systems_that_do_not_differ_are_told_apart_once_in_twenty(systems, sizes, monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 2)
    random, groups = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)

    def finds_a_difference():
        by_song = random.normal(size=(systems, len(sizes)))[:, groups]
        values = random.exponential(3, len(groups)) + by_song + random.normal(size=by_song.shape)
        return min(pair.p for pair in estimate(dict(enumerate(values)), groups)[1]) < 0.05

    print(share := np.mean([finds_a_difference() for _ in range(1500)]))
    assert 0.03 < share < 0.065


def test_a_mean_weighs_its_clips_and_one_group_has_no_interval():
    means, (pair,) = estimate({"a": [Weighted(1, 3), Weighted(0, 1)], "b": [0.5, 0.5]}, ["song"] * 2)
    assert means["a"] == {"mean": 0.75, "count": 2, "interval": None}
    assert pair == ("a", "b", 0.25, None, None)
    assert estimate({"a": [1, 2, 3], "b": [1, 2, 3]}, range(3))[1][0].p == 1


def test_the_worst_are_ranked_by_each_scores_own_direction():
    scores = {
        "best": {"mcd": 1, "pitch_accuracy": 0.9, "key_offset": 9},
        "worst": {"mcd": 9, "pitch_accuracy": 0.1, "key_offset": 0},
        "between": {"mcd": 5, "pitch_accuracy": None, "transcript": "la"},
    }
    assert worst_first(scores, {"mcd": False, "pitch_accuracy": True}) == ["worst", "between", "best"]


def test_each_resampled_mean_is_over_the_clips_that_were_drawn():
    means, _ = estimate({"a": [7.0] * 12}, ["long song"] * 10 + ["b", "c"])
    assert means["a"]["interval"] == pytest.approx([7, 7])


def test_a_small_but_steady_difference_is_found():
    a = 100 + np.random.default_rng(0).normal(size=20)
    b = a + np.random.default_rng(1).normal(0.01, 0.01, size=20)
    assert estimate({"a": a, "b": b}, range(20))[1][0].p == pytest.approx(stats.ttest_rel(a, b).pvalue)
