"""A learned quality predictor as a metric: Microsoft's DNSMOS, whose weights come in its package.

    pip install speechmos onnxruntime requests
    python examples/quality_predictor.py GENERATED.wav REFERENCE.wav

DNSMOS was trained on speech. Read its score of singing beside its score of the reference.
"""

import sys

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.metrics import NoReference


def build_dnsmos():
    from speechmos import dnsmos

    return lambda audio: dnsmos.run(audio[0].clamp(-1, 1).cpu().numpy(), 16000)["ovrl_mos"]


if __name__ == "__main__":
    generated, reference = (load_audio(path, 16000)[0] for path in sys.argv[1:])
    metric = NoReference(build_dnsmos, sample_rate=16000, name="dnsmos")
    print(metric.score([Clip(generated, 16000, reference)])[0])
