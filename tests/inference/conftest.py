import pytest
import torch
from safetensors.torch import load_file

from benchmarks.plain_models import read_wav
from tests.inference import stand_ins


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def speech(data):
    return read_wav(data / "speech" / "sample.wav")


@pytest.fixture(scope="session")
def voice():
    return stand_ins.voice()


@pytest.fixture(scope="session")
def fbanks():
    return stand_ins.fbanks()


@pytest.fixture(scope="session")
def seeded_segmenter(tmp_path_factory):
    return stand_ins.write_segmenter(tmp_path_factory.mktemp("segmenter") / "model.onnx")


@pytest.fixture(scope="session")
def seeded_embedder(tmp_path_factory):
    return stand_ins.write_embedder(tmp_path_factory.mktemp("embedder") / "model.safetensors")


@pytest.fixture(scope="session")
def embedding_answers(data):
    return load_file(data / "reference" / "resnet34_seeded_outputs.safetensors")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
