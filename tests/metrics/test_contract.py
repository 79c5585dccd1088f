"""What every metric promises, whatever it measures."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import MetricCollection
from torchmetrics.audio import SignalNoiseRatio

from lightning_vocal.audio import Clip
from lightning_vocal.metrics import (
    ClipMetric,
    Duration,
    FromTorchMetrics,
    MelCepstralDistortion,
    MelDistance,
    PitchAccuracy,
)
from lightning_vocal.metrics.cache import ReferenceCache, Sound
from lightning_vocal.metrics.waveforms import LengthWarning
from tests.metrics.bundled import FRAME_WISE, METRICS, take
from tests.metrics.sounds import sing
from tests.ranks import run_ranks

HIGHEST_IS_ONE = {"pitch_accuracy", "chroma_accuracy", "f0_correlation", "semitone_accuracy"}

every_metric = pytest.mark.parametrize("build", METRICS.values(), ids=METRICS)
seeded = settings(derandomize=True, deadline=None, max_examples=8, database=None)
rates = st.sampled_from([16000, 22050, 44100])
melodies = st.lists(st.none() | st.integers(45, 84), max_size=3).map(lambda rest: [60, *rest])


def everything():
    return [build() for build in METRICS.values()] + [FromTorchMetrics(SignalNoiseRatio(), 16000, "snr")]


@every_metric
@seeded
@given(melodies, rates, st.integers(0, 5000))
def test_a_clip_against_itself_is_perfect(build, melody, rate, silence):
    audio = F.pad(sing(melody, 0.2, rate), (silence, silence))
    (scores,) = build().score([Clip(audio, rate, audio.clone())])
    assert scores
    assert scores == pytest.approx({name: float(name in HIGHEST_IS_ONE) for name in scores}, abs=1e-12)


@every_metric
@seeded
@given(melodies, melodies, rates, rates)
def test_a_score_depends_on_neither_the_batch_nor_the_padding_that_it_was_cut_from(
    build, first, other, rate, other_rate
):
    clip = take(first, rate)
    (alone,) = build().score([clip])
    padded = F.pad(clip.audio[:, None].expand(-1, 2), (0, 0, 0, 999), value=math.nan)
    view = replace(clip, audio=padded[: len(clip.audio), 0])
    batch = build().score([take(other, other_rate), view, Clip(torch.randn(50), rate), clip])
    assert batch[1] == batch[3] == alone
    assert batch[2] == {}


@every_metric
def test_autocast_gradients_and_dtype_change_nothing(build):
    clip = take([60, 64])
    audio = clip.audio.bfloat16()
    expected = build().score([replace(clip, audio=audio.float())])
    metric = build()
    with torch.autocast("cpu"):
        assert metric.score([Clip(audio.requires_grad_(), 16000, clip.reference.double())]) == expected
    with torch.inference_mode():
        assert metric.score([replace(clip, audio=audio.detach())]) == expected
    torch.set_default_dtype(torch.bfloat16)  # as inside a step under Lightning's "bf16-true"
    try:
        assert build().score([replace(clip, audio=audio.detach())]) == expected
    finally:
        torch.set_default_dtype(torch.float32)


@every_metric
@pytest.mark.filterwarnings("ignore::lightning_vocal.metrics.waveforms.LengthWarning")
def test_empty_tiny_and_silent_clips_give_finite_scores_or_none(build):
    sounds = [torch.zeros(0), torch.ones(1), torch.randn(300), torch.zeros(4800), sing([60])]
    rows = build().score([Clip(audio, 16000, reference) for audio in sounds for reference in sounds])
    assert all(type(value) is float and math.isfinite(value) for row in rows for value in row.values())
    assert rows[-2]  # singing against silence
    assert build().score([]) == []


@pytest.mark.parametrize("build", FRAME_WISE.values(), ids=FRAME_WISE)
def test_a_small_length_difference_is_trimmed_and_a_large_one_is_reported(build, recwarn):
    audio = sing([60, 64, None])
    (scores,) = build().score([Clip(audio[:-1600], 16000, audio)])
    assert scores == pytest.approx({name: float(name in HIGHEST_IS_ONE) for name in scores}, abs=1e-6)
    assert scores and not recwarn
    with pytest.warns(LengthWarning, match="more than 0.1 s"):
        assert build().score([Clip(audio[:-1601], 16000, audio)]) == [{}]


def test_a_clip_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match="The audio of verse holds NaN"):
        MelDistance().score([Clip(torch.tensor([math.inf]), 16000, torch.zeros(1), "verse")])


def test_a_misspelt_alignment_is_refused():
    with pytest.raises(ValueError, match="'dtw', 'none', not None"):
        MelCepstralDistortion(align=None)


class FirstSample(ClipMetric):
    def score(self, clips):
        return [{clip.name: clip.audio[0].item()} for clip in clips]


def named(**values):
    return [
        Clip(torch.tensor([value], dtype=torch.float64), 16000, name=name) for name, value in values.items()
    ]


def test_means_are_float64_and_leave_undefined_scores_out():
    metric = torch.nn.ModuleList([FirstSample()]).to(torch.bfloat16)[0]
    assert metric(named(a=1e9, b=math.nan)) == {"a": 1e9}
    assert metric(named(a=1e-3, 音=2)) == {"a": 1e-3, "音": 2}
    metric.update(named(a=0.0, b=math.nan))
    assert metric.compute() == {"a": (1e9 + 1e-3) / 3, "音": 2}
    assert metric.counts() == {"clips": 6, "a": 3, "音": 1}
    metric.reset()
    assert metric.counts() == {"clips": 0}


def test_a_collection_keeps_its_metrics_apart_even_if_the_first_batch_has_no_score():
    collection = MetricCollection([MelDistance(), Duration()])
    collection.update([Clip(torch.zeros(9), 16000)])
    collection.update([take([60])])
    expected = MelDistance().score([take([60])])[0] | {"duration_error": 100 / 16000}
    assert collection.compute() == expected


def means_on_this_rank(clips):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    results = []
    for metric in everything():
        for clip in clips[rank::ranks]:
            metric.update([clip])
        results.append(({name: mean.item() for name, mean in metric.compute().items()}, metric.counts()))
    return results


def means_of_each_set(sets):
    return [means_on_this_rank(clips) for clips in sets]


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_means_do_not_depend_on_the_number_of_ranks(ranks):
    with_notes = replace(take([62]), notes=[(0, 0.2, 62)])  # one rank alone meets note_accuracy
    sets = [
        [take([60])],
        [take([50, 70]), with_notes, Clip(torch.zeros(9), 16000), take([64]), take([55, None])],
    ]
    expected = [
        (pytest.approx(means, rel=1e-6), counts) for one in means_of_each_set(sets) for means, counts in one
    ]
    for results in run_ranks(means_of_each_set, ranks, sets):
        assert [result for one in results for result in one] == expected


@every_metric
def test_nothing_of_a_metric_reaches_a_checkpoint(build):
    metric, clips = build(), [take([60, 62])]
    size = len(pickle.dumps(metric))
    scores = metric.score(clips)
    assert len(pickle.dumps(metric)) == pytest.approx(size, abs=50)
    assert not metric.state_dict()
    assert pickle.loads(pickle.dumps(metric)).score(clips) == scores


def test_a_reference_is_analysed_once_and_found_by_content():
    seen = []
    metric = PitchAccuracy(lambda audio, rate: seen.append(audio[0].item()) or audio, align="none")
    reference = torch.tensor([220.0, 230.0])
    for generated in (1, 2):
        metric.score([Clip(torch.full((2,), float(generated)), 100, reference.clone())])
    metric.score([Clip(torch.full((2,), 3.0), 100, reference.add_(1))])
    assert seen == [1, 220, 2, 3, 221]


def test_the_cache_drops_the_least_recently_used_and_never_passes_its_bound():
    cache, made = ReferenceCache(max_bytes=12000), []
    for size in (1000, 1001, 1000, 1002, 1000, 1001, 9000, 9000, 1000):  # two of the small ones fit
        (value,) = cache.analysed(
            lambda new: [made.append(len(sound.audio)) or sound.audio + 1 for sound in new],
            [Sound(torch.zeros(size), 8000, is_reference=True)],
        )
        assert value.tolist() == [1] * size
        assert cache.currsize <= 12000
    assert made == [1000, 1001, 1002, 1001, 9000, 9000]
