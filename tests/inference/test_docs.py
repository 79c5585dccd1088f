from lightning_vocal.audio.io import save_audio
from tests.manual import snippets


def test_the_snippet_runs(speech, segmentation_onnx, embedding_weights):
    save_audio("song.wav", speech[100_000:270_000], 16_000)
    (snippet,), names = snippets("docs/inference.md"), {"weights": [segmentation_onnx, embedding_weights]}
    exec(snippet.replace("from_pretrained()", "from_pretrained(weights.pop(0))"), names)
    assert names["embedding"].shape == (1, 256) and names["voice"].any()
