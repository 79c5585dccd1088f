import collections
import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from torchmetrics import Metric
from torchmetrics.audio import ScaleInvariantSignalDistortionRatio, SignalNoiseRatio

from lightning_vocal import metrics
from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.metrics import ClipMetric, FromTorchMetrics, NoReference
from tests.metrics.sounds import sing

alive = weakref.WeakSet()


class Length(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ballast, self.calls = torch.nn.Linear(300, 300), 0
        alive.add(self)

    def forward(self, audio):
        assert not self.training and not torch.is_grad_enabled() and audio.shape[0] == 1
        self.calls += 1
        return torch.tensor([audio.zero_().shape[1]])


def build_length():
    return Length()


def test_a_predictor_lives_from_load_to_unload_and_is_never_saved():
    gc.collect()
    metric = NoReference(build_length, 8000, "mos")
    assert not alive
    generator_state = torch.get_rng_state()
    metric.load("cpu")
    assert len(alive) == 1
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert not metric.state_dict() and not list(metric.children())
    assert len(pickle.dumps(metric)) < 100_000
    metric.unload()
    assert not alive


def test_a_predictor_gets_its_rate_and_scores_each_reference_once():
    metric = NoReference(build_length, 8000, "mos")
    clips = [
        Clip(torch.ones(1600), 16000, torch.ones(3200)),
        Clip(torch.ones(100), 8000),
        Clip(torch.ones(0), 8000),
    ]
    for _ in range(2):
        assert metric.score(clips) == [{"mos": 800, "mos_reference": 1600}, {"mos": 100}, {}]
    assert metric._loaded.calls == 5
    assert clips[1].audio.all()  # though the predictor works in place
    metric.unload()


Axes = collections.namedtuple("Axes", ["sig", "bak"])


@pytest.mark.parametrize(
    ("predict", "names"),
    [
        (lambda audio: {"sig": audio.sum(), "bak": np.float32(7)}, ["mos_sig", "mos_bak"]),
        (lambda audio: [{"sig": audio.sum().item(), "bak": 7}], ["mos_sig", "mos_bak"]),
        (lambda audio: Axes(audio.sum(1), 7), ["mos_sig", "mos_bak"]),
        (lambda audio: torch.tensor([[audio.sum(), 7]]), ["mos_0", "mos_1"]),
        (lambda audio: (audio.sum(), np.array([7.0])), ["mos_0", "mos_1"]),
    ],
)
def test_a_predictor_may_give_several_values(predict, names):
    metric, clips = NoReference(lambda: predict, 8000, "mos"), [Clip(torch.ones(5), 8000, torch.ones(3))]
    expected = dict(zip([*names, *(f"{name}_reference" for name in names)], [5, 7, 3, 7], strict=True))
    assert metric.score(clips) == metric.score(clips) == [expected]


def test_a_predictor_that_gives_a_value_for_each_frame_is_explained():
    clips = [Clip(torch.ones(50), 8000)]
    with pytest.raises(ValueError, match="mos gave 50 values for one clip"):
        NoReference(lambda: torch.abs, 8000, "mos").score(clips)
    with pytest.raises(TypeError, match="builds the model"):
        NoReference(torch.nn.Identity(), 8000, "mos")
    assert NoReference(lambda: lambda audio: math.nan, 8000, "mos").score(clips) == [{}]


def test_dnsmos_gives_its_makers_number_and_hears_noise(data):
    from speechmos import dnsmos

    from examples.quality_predictor import build_dnsmos

    audio, rate = load_audio(data / "speech/sample.wav", 16000)
    clean = audio[10 * rate : 15 * rate]
    (scores,) = NoReference(build_dnsmos, 16000, "dnsmos").score(
        [Clip(clean + 0.05 * torch.randn_like(clean), rate, clean)]
    )
    assert scores["dnsmos_reference"] == pytest.approx(dnsmos.run(clean.numpy(), rate)["ovrl_mos"])
    assert scores["dnsmos"] < scores["dnsmos_reference"] - 0.5


def test_a_torchmetrics_metric_scores_each_clip_by_itself():
    reference = sing([60])
    clips = [Clip(reference * gain, 16000, reference) for gain in (1.1, 0.99)] + [Clip(reference, 16000)]
    metric = FromTorchMetrics(SignalNoiseRatio(), 8000, "snr")
    assert metric.score(clips) == [
        {"snr": pytest.approx(20, abs=0.01)},
        {"snr": pytest.approx(40, abs=0.01)},
        {},
    ]
    assert not list(metric.children())


def test_the_generated_clip_is_the_prediction_and_is_trimmed():
    audio, reference = np.random.default_rng(0).normal(size=(2, 4000))
    audio = audio + reference
    projection = reference * (audio @ reference) / (reference @ reference)
    expected = 10 * np.log10((projection**2).sum() / ((audio - projection) ** 2).sum())
    clip = Clip(torch.tensor([*audio, 9.0]), 16000, torch.tensor(reference))
    metric = FromTorchMetrics(ScaleInvariantSignalDistortionRatio(), 16000, "si_sdr")
    assert metric.score([clip]) == [{"si_sdr": pytest.approx(expected, abs=1e-4)}]


class Extremes(Metric):
    """Takes no target and gives several values, as torchmetrics' NISQA and DNSMOS do."""

    full_state_update = False

    def __init__(self, by_name):
        super().__init__()
        self.by_name = by_name
        self.add_state("samples", [], "cat")

    def update(self, preds):
        self.samples.append(preds)

    def compute(self):
        low, high = torch.cat(self.samples).aminmax()
        return {"low": low, "high": high} if self.by_name else torch.stack([low, high])


def test_a_metric_may_take_no_reference_and_give_several_values():
    clips = [Clip(torch.tensor([-1.0, 2.0]), 8000)]
    assert FromTorchMetrics(Extremes(True), 8000, "x").score(clips) == [{"x_low": -1, "x_high": 2}]
    assert FromTorchMetrics(Extremes(False), 8000, "x").score(clips) == [{"x_0": -1, "x_1": 2}]


def test_every_metric_can_be_built_from_a_config_without_loading_anything():
    from jsonargparse import ArgumentParser

    options = {
        name: {} for name in metrics.__all__ if name not in ("ClipMetric", "ScoreInfo", "Weighted")
    } | {
        "MelDistance": {"mel_spec": {"n_mels": 80}},
        "PitchAccuracy": {"tracker": "lightning_vocal.audio.track_pitch", "align": "none"},
        "NoReference": {"factory": f"{__name__}.build_length", "sample_rate": 8000, "name": "mos"},
        "SingerSimilarity": {"weights": "nowhere.safetensors"},
        "FromTorchMetrics": {
            "metric": {"class_path": "torchmetrics.audio.SignalNoiseRatio"},
            "sample_rate": 16000,
            "name": "snr",
        },
    }
    config = [
        {"class_path": f"lightning_vocal.metrics.{name}", "init_args": args} for name, args in options.items()
    ]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--metrics", type=list[ClipMetric])
    saved = parser.dump(parser.parse_object({"metrics": config}))  # as LightningCLI saves it with a run
    built = dict(zip(options, parser.instantiate(parser.parse_string(saved)).metrics, strict=True))
    assert [type(metric).__name__ for metric in built.values()] == list(options)
    assert all(getattr(metric, "_loaded", None) is None for metric in built.values())
    assert built["MelDistance"].mel_spec.n_mels == 80
    clips = [Clip(sing([60]), 16000, sing([60], seed=1))]
    assert built["PitchAccuracy"].score(clips)[0]["pitch_accuracy"] == 1
    assert built["NoReference"].score(clips) == [{"mos": 2400, "mos_reference": 2400}]
    built["NoReference"].unload()
