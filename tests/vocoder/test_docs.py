import soundfile
import torch

from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.vocoder import export_vocoder
from tests.manual import snippets
from tests.vocoder.networks import GENERATORS


def test_the_snippet_runs():
    export_vocoder(GENERATORS["standard"](), "nsf_hifigan", format="openvpi")
    soundfile.write("song.wav", sing_phrase(0, 22050, 0.5)[0], 22050)
    (snippet,), names = snippets("docs/vocode.md"), {}
    exec(snippet, names)
    torch.testing.assert_close(names["chunked"], names["whole"])
