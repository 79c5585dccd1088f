"""`lightning-vocal export`: a generator and its mel specification, without the rest of a checkpoint."""

from pathlib import Path
from typing import Literal

from lightning_vocal.cli.arguments import check_flag

Format = Literal["safetensors", "openvpi", "onnx", "openutau", "dsvocoder", "espnet", "checkpoint"]


def export(
    checkpoint: str,
    out: Path,
    *,
    format: Format | None = None,
    no_noise: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a vocoder's generator and mel specification alone: its moving average, if training kept one.

    Args:
        checkpoint: A run's folder, a checkpoint, an export or an openvpi folder.
        out: A .safetensors, .onnx, .oudep (OpenUtau) or .pth (ESPnet) file, or a folder.
        format: By default, OUT's extension tells. openvpi is what DiffSinger, DDSP-SVC and so-vits-svc read.
            dsvocoder is the folder that a voicebank ships its vocoder in. It, onnx and openutau need the
            `onnx` extra. espnet is for an ESPnetGANModule's checkpoint. checkpoint makes one ordinary file
            of any module's sharded checkpoint.
        no_noise: For onnx, openutau and dsvocoder, write a graph that draws no random numbers.
        overwrite: Replace an earlier export, but never an input or any other file.
    """
    is_graph = format == "dsvocoder" or out.suffix.lower() in (".onnx", ".oudep")
    check_flag(is_graph or not no_noise, "--no-noise is for onnx and openutau, and for dsvocoder")

    from lightning_vocal import vocoder

    weights = vocoder.find_weights(checkpoint)
    if format == "espnet" or format == "checkpoint" or (format is None and out.suffix.lower() == ".pth"):
        for_espnet = format != "checkpoint"
        vocoder.export_checkpoint(weights, out, overwrite, for_espnet)
        print(f"Wrote {out} from {weights}{', for ESPnet' * for_espnet}.")
        return
    vocoder.check_export(out, format, overwrite, inputs=[weights, weights.with_name("config.json")])
    generator = vocoder.load_vocoder(weights)
    generator.stochastic = not no_noise
    vocoder.export_vocoder(generator, out, format=format, overwrite=overwrite)
    spec, count = generator.mel_spec, sum(weight.numel() for weight in generator.parameters())
    control = ", pitch-controllable" if generator.arguments.get("pitch_controllable") else ""
    print(
        f"Wrote {out} from {weights}: {type(generator).__name__}{control}, {count:,} parameters, "
        f"{spec.sample_rate} Hz, {spec.n_mels} bins, hop {spec.hop_length}."
    )
