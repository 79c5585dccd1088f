import pytest
import torch
from safetensors.torch import load_file

from benchmarks.plain_models import read_wav


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def speech(data):
    return read_wav(data / "speech" / "sample.wav")


@pytest.fixture(scope="session")
def embedding_answers(data):
    return load_file(data / "reference" / "resnet34_seeded_outputs.safetensors")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
