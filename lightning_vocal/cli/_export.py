"""`lightning-vocal export`: a generator and its mel specification, without the rest of a checkpoint."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning-vocal export",
        description="Write a vocoder's generator and mel specification alone. "
        "If training kept a moving average of the weights, that is what is written.",
    )
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a checkpoint, an export or an openvpi folder"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a .safetensors file, or a folder for openvpi")
    parser.add_argument(
        "--format",
        choices=["safetensors", "openvpi"],
        default="safetensors",
        help="openvpi is what DiffSinger, DDSP-SVC and so-vits-svc read (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    args = parser.parse_args(argv)

    from lightning_vocal.vocoder import export_vocoder, load_vocoder

    generator = load_vocoder(args.checkpoint)
    export_vocoder(generator, args.out, format=args.format, overwrite=args.overwrite)
    spec, millions = generator.mel_spec, sum(weight.numel() for weight in generator.parameters()) / 1e6
    print(
        f"Wrote {args.out}: {type(generator).__name__}, {millions:.3g} million parameters, "
        f"{spec.sample_rate} Hz, {spec.n_mels} bins, hop {spec.hop_length}."
    )
