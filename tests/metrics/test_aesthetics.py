import sys
from types import SimpleNamespace

import pytest

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.errors import UsageError
from lightning_vocal.metrics import Aesthetics
from tests.conftest import unavailable


def test_the_ratings_are_those_of_the_authors_own_predictor(data, monkeypatch):
    # They use torchaudio only to resample, which this input does not need. Its wheel may need CUDA.
    functional = SimpleNamespace(resample=lambda audio, **_: audio)
    monkeypatch.setitem(sys.modules, "torchaudio", SimpleNamespace(functional=functional))
    from audiobox_aesthetics.infer import initialize_predictor

    try:
        predictor = initialize_predictor()
    except OSError as error:
        unavailable(f"no Audiobox model: {error}", "LIGHTNING_VOCAL_REQUIRE_DATA")
    audio = load_audio(data / "singing/vocadito_14.wav", 16000)[0]  # one whole window and a part
    (theirs,) = predictor.forward([{"path": audio[None], "sample_rate": 16000}])
    (ours,) = Aesthetics().score([Clip(audio, 16000)])
    assert {axis: ours[f"aesthetics_{axis.lower()}"] for axis in theirs} == pytest.approx(theirs, abs=1e-3)


def test_a_folder_without_the_model_is_named_when_the_metric_loads(tmp_path):
    metric = Aesthetics(tmp_path)
    with pytest.raises(UsageError, match="cannot be loaded"):
        metric.load("cpu")
