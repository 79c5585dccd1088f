"""`lightning-vocal export`: a generator and its mel specification, without the rest of a checkpoint."""

from pathlib import Path
from typing import Literal


def export(
    checkpoint: str,
    out: Path,
    *,
    format: Literal["safetensors", "openvpi"] = "safetensors",
    overwrite: bool = False,
) -> None:
    """Write a vocoder's generator and mel specification alone: its moving average, if training kept one.

    Args:
        checkpoint: A run's folder, a checkpoint, an export or an openvpi folder.
        out: A .safetensors file, or a folder for openvpi.
        format: openvpi is what DiffSinger, DDSP-SVC and so-vits-svc read.
        overwrite: Replace an earlier export.
    """
    from lightning_vocal.vocoder import export_vocoder, load_vocoder

    generator = load_vocoder(checkpoint)
    export_vocoder(generator, out, format=format, overwrite=overwrite)
    spec, millions = generator.mel_spec, sum(weight.numel() for weight in generator.parameters()) / 1e6
    print(
        f"Wrote {out}: {type(generator).__name__}, {millions:.3g} million parameters, "
        f"{spec.sample_rate} Hz, {spec.n_mels} bins, hop {spec.hop_length}."
    )
