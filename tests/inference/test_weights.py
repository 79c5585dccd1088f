import enum
import shutil
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
import torch
from asteroid_filterbanks import ParamSincFB
from safetensors.torch import load_file, save_file

from benchmarks.plain_models import PyanNet, ResNet34
from lightning_vocal.inference import Embedder, Segmenter
from lightning_vocal.inference.embedder_weights import load_embedder
from lightning_vocal.inference.segmenter_weights import load_segmenter


def assert_same(weights, expected, atol=0):
    torch.testing.assert_close(weights.tensors, expected.tensors, rtol=0, atol=atol)


def test_generated_names_do_not_matter(segmentation_onnx, speech):
    model = onnx.load(segmentation_onnx)
    tensors = list(model.graph.initializer)
    names = dict(zip([t.name for t in tensors], [t.name for t in reversed(tensors)], strict=True))
    graphs = [model.graph, *(a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))]
    for graph in graphs:
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    for tensor in tensors:
        tensor.name = names[tensor.name]
    onnx.save(model, "renamed.onnx")
    window = speech[None, 110_000:140_000]
    assert torch.equal(
        *(Segmenter.from_pretrained(source)(window) for source in ("renamed.onnx", segmentation_onnx))
    )


def test_pyannotes_checkpoint_with_its_task_objects(seeded_segmenter, monkeypatch):
    """Laid out as pyannote saves it, with the filters of the library that pyannote builds them with."""
    task = types.ModuleType("task")
    task.Problem = enum.Enum("Problem", ["MONO_LABEL"], module="task")
    task.Specifications = dataclass(type("Specifications", (), {"__annotations__": {"problem": object}}))
    task.Specifications.__module__ = "task"
    expected, bank = load_segmenter(seeded_segmenter), ParamSincFB(80, 251, stride=10).requires_grad_(False)
    bank.low_hz_ *= torch.empty(40, 1).uniform_(-1, 1)
    bank.band_hz_ *= torch.empty(40, 1).uniform_(-2, 2)
    state = PyanNet(expected.tensors).state_dict()
    del state["sincnet.conv1d.0.weight"]
    state |= bank.state_dict(prefix="sincnet.conv1d.0.filterbank.")
    about = {"versions": {"torch": torch.__version__}, "specifications": task.Specifications(task.Problem(1))}
    Path("model").mkdir()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "task", task)
        torch.save({"state_dict": state, "pyannote.audio": about}, "model/pytorch_model.bin")

    expected.tensors["sinc.weight"] = bank.filters()
    assert_same(load_segmenter("model"), expected, atol=1e-4)
    assert "task" not in sys.modules and not torch.serialization.get_safe_globals().count(task.Problem)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoints_code_is_never_run(zipped):
    class Payload:
        def __reduce__(self):
            return shutil.copyfile, (__file__, "ran")

    torch.save({"state_dict": {}, "extra": Payload()}, "model.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match="Cannot read embedding weights"):
        Embedder.from_pretrained("model.pt")
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wespeakers_checkpoint_and_onnx(seeded_embedder):
    expected, plain = load_embedder(seeded_embedder), ResNet34(load_file(seeded_embedder))
    torch.save(plain.state_dict() | {"projection.weight": torch.zeros(9, 256)}, "avg_model.pt")
    assert_same(load_embedder("avg_model.pt"), expected)
    plain.export("resnet34.onnx")
    assert_same(load_embedder("resnet34.onnx"), expected, atol=1e-5)


def test_saved_weights_open_unchanged_and_say_what_they_are(seeded_segmenter, seeded_embedder):
    Segmenter.from_pretrained(seeded_segmenter, math="fp16").save("a/segmenter.safetensors")
    Embedder.from_pretrained(seeded_embedder).save("b/embedder.safetensors")
    assert_same(load_segmenter("a"), load_segmenter(seeded_segmenter))
    assert_same(load_embedder("b/embedder.safetensors"), load_embedder(seeded_embedder))
    with pytest.raises(ValueError, match="it holds segmentation weights"):
        Embedder.from_pretrained("a")
    newer = {"lightning_vocal.model": "segmentation", "format_version": "2"}
    save_file(load_file("a/segmenter.safetensors"), "newer.safetensors", newer)
    with pytest.raises(ValueError, match="version 2, needs a newer"):
        Segmenter.from_pretrained("newer.safetensors")


def test_wrong_files_are_named(seeded_segmenter, seeded_embedder):
    with pytest.raises(ValueError, match="it has no 'sincnet"):
        Segmenter.from_pretrained(seeded_embedder)
    with pytest.raises(ValueError, match="it has 3 Conv layers"):
        Embedder.from_pretrained(seeded_segmenter)
    with pytest.raises(FileNotFoundError, match=r"models/missing\.onnx"):
        Segmenter.from_pretrained("models/missing.onnx")
    for name in ("x.onnx", "x.safetensors", "x.bin"):
        Path(name).write_text("version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(ValueError, match=f"Cannot read segmentation weights from {name}"):
            Segmenter.from_pretrained(name)
    with pytest.raises(ValueError, match=r"found x\.bin, x\.onnx, x\.safetensors"):
        Segmenter.from_pretrained(".")
