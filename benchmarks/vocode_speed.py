"""The full-size generator on two CPU threads, beside ONNX Runtime on its own export. They take turns."""

import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch

from lightning_vocal.audio import fill_unvoiced, sing_phrase
from lightning_vocal.vocoder import NSFHiFiGAN, export_vocoder

THREADS, SECONDS, TURNS = 2, 10, 11


def main():
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    generator = NSFHiFiGAN().eval()
    generator.stochastic = False
    audio, f0 = sing_phrase(0, seconds=SECONDS)
    mel = generator.mel_spec(audio)[None]
    f0 = fill_unvoiced(f0[:: generator.mel_spec.hop_length])[None, : mel.shape[-1]]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        export_vocoder(generator, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {"mel": mel.mT.contiguous().numpy(), "f0": f0.numpy()}
    contenders = {
        "ONNX Runtime": lambda: torch.from_numpy(session.run(None, feed)[0]),
        "fp32": lambda: generator.vocode(mel, f0)[0],
    }
    if torch.cpu._is_avx512_bf16_supported():  # other processors only emulate it
        contenders["bf16"] = torch.autocast("cpu", torch.bfloat16)(contenders["fp32"])
    times, sung = {name: [] for name in contenders}, {}
    for _ in range(TURNS):
        for name, run in contenders.items():
            start = time.perf_counter()
            sung[name] = run()
            times[name].append(time.perf_counter() - start)
    theirs = statistics.median(times["ONNX Runtime"])
    for name, seconds in times.items():
        ours, error = statistics.median(seconds), (sung[name] - sung["fp32"]).norm() / sung["fp32"].std()
        decibels = 20 * (error / len(audio) ** 0.5).log10()
        print(
            f"{name}: {SECONDS / ours:.2f} × real time, {theirs / ours:.2f} × theirs, {decibels:.0f} dB off"
        )
    print(f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}")


if __name__ == "__main__":
    main()
