import os
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

LIGHTNING = tuple(map(int, version("lightning").split(".")[:2]))
DATA = Path(os.environ.get("LIGHTNING_VOCAL_TEST_DATA", Path(__file__).parents[2] / "shared/data")).resolve()

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so set before any import of one


def pytest_configure():
    from benchmarks.mpi import hide_broken_mpi

    hide_broken_mpi()


def unavailable(reason, required_by):
    """Skip a test that lacks something, or fail it where the variable `required_by` is 1."""
    if os.environ.get(required_by) == "1":
        pytest.fail(f"{reason} ({required_by}=1)", pytrace=False)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        unavailable("no CUDA device", "LIGHTNING_VOCAL_REQUIRE_GPU")


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings and of answers computed by other people's code."""
    if not DATA.is_dir():
        unavailable(f"no test data in {DATA}: set LIGHTNING_VOCAL_TEST_DATA", "LIGHTNING_VOCAL_REQUIRE_DATA")
    return DATA


@pytest.fixture(scope="session", autouse=True)
def interpreter_loops():
    """Triton 3.6's interpreter takes `int` of a loop bound that is a 1-D array, which NumPy 2.4 refuses."""
    if not torch.cuda.is_available() and find_spec("triton") and version("triton").startswith("3.6."):
        from triton.runtime import interpreter

        patch = interpreter._patch_lang_tensor

        def mended(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = mended


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Start every test seeded, in an empty folder, with an empty cache."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIGHTNING_VOCAL_CACHE", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def segmentation_onnx():
    """The real weights: from the folder in LIGHTNING_VOCAL_WEIGHTS, or else from the hub."""
    from benchmarks.inference_inputs import segmentation

    try:
        return segmentation()
    except OSError as error:
        unavailable(f"no segmentation weights: {error}", "LIGHTNING_VOCAL_REQUIRE_DATA")


@pytest.fixture(scope="session")
def whisper():
    """The smallest Whisper's name, once it is known to download."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("openai/whisper-tiny", "model.safetensors")
    except OSError as error:
        unavailable(f"no Whisper model: {error}", "LIGHTNING_VOCAL_REQUIRE_DATA")
    return "openai/whisper-tiny"


@pytest.fixture(scope="session")
def embedding_weights(data):
    """Seeded, not trained: they check the arithmetic and say nothing about voices."""
    return data / "reference" / "resnet34_seeded.safetensors"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """Where kernels run: under the interpreter, which is made to refuse races, and on a GPU."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("kernels are compiled for the GPU here, not interpreted")
    if request.param == "cpu":
        from tests.kernels.hazards import refuse_races

        refuse_races(monkeypatch)
    return torch.device(request.param)
