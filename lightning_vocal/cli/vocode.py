"""`lightning-vocal vocode`: recordings, or mel and f0, through a vocoder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rich.console import Console
from rich.progress import Progress

from lightning_vocal.cli.arguments import check_flag, check_folder, choose_device, pitch_options
from lightning_vocal.cli.messages import Failures
from lightning_vocal.files import safe_path
from lightning_vocal.outputs import Outputs

if TYPE_CHECKING:
    from lightning_vocal.audio import Recording

_MAX_SEMITONES = 24


def vocode(
    model: str,
    paths: Sequence[str],
    *,
    out: Path,
    semitones: float = 0.0,
    f0_range: tuple[float, float] | None = None,
    tracker: Literal["builtin", "swift-f0"] = "builtin",
    device: str | None = None,
    math: Literal["fp32", "bf16"] = "fp32",
    seed: int = 0,
    no_noise: bool = False,
    mel_layout: Literal["bins-first", "frames-first"] | None = None,
    mel_base: Literal["e", "10"] | None = None,
    overwrite: bool = False,
) -> None:
    """Resynthesize recordings, .npz files of `mel` and `f0` (Hz), or DiffSinger's .mel.pt, as OUT/<name>.wav.

    Args:
        model: A run's folder, a checkpoint, an export, an openvpi folder, or anyone's .oudep or dsvocoder
            folder, which needs the `onnx` extra.
        paths: Files, folders, file lists or wav.scp.
        out: The folder to write to.
        semitones: Transpose up or down.
        f0_range: The lowest and highest pitch to look for in a recording, in Hz. Default: 50 2200.
        tracker: The pitch tracker; swift-f0 needs the `pitch` extra.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        math: bf16 is less exact, and faster where the processor has instructions for it.
        seed: The seed of the source's noise.
        no_noise: Draw no random numbers for the source's noise and phases.
        mel_layout: The order of an .npz mel's axes. By default, its shape tells.
        mel_base: The base of a stored mel's logarithm. By default, the vocoder's own.
        overwrite: Replace this command's earlier output, but never an input or any other file.
    """
    check_folder(out)
    check_flag(
        all(path.lower().endswith(".mel.pt") for path in paths if path.lower().endswith(".pt")),
        "The name of a file of DiffSinger's mels must end in .mel.pt",
    )
    check_flag(
        abs(semitones) <= _MAX_SEMITONES, f"--semitones must be from -{_MAX_SEMITONES} to {_MAX_SEMITONES}"
    )

    import torch

    from lightning_vocal.audio import AUDIO_SUFFIXES, find_recordings
    from lightning_vocal.vocoder import Generator, PackagedVocoder, is_package, load_vocoder, vocode_file

    tracking = pitch_options(tracker, f0_range)
    sources = find_recordings(paths, suffixes=(*AUDIO_SUFFIXES, ".npz", ".mel.pt"))
    is_mel = [source.path.suffix.lower() in (".npz", ".pt") for source in sources]
    check_flag(
        any(is_mel) or mel_base is None, "--mel-base is for .npz and .mel.pt files, and there are none"
    )
    check_flag(
        not all(is_mel) or (tracker, f0_range) == ("builtin", None),
        "--tracker and --f0-range are for recordings; a file of mel brings its own f0",
    )
    if is_package(package := Path(model).expanduser()):
        check_flag(
            device in (None, "cpu") and math == "fp32" and not no_noise,
            "A vocoder for OpenUtau runs on the CPU as it was exported: drop --device, --math and --no-noise",
        )
        generator: Generator = PackagedVocoder(package)
    else:
        generator = load_vocoder(model).to(choose_device(device))
    generator.stochastic = not no_noise
    taken = {source.name for source in sources}
    jobs = [(source, safe_path(out, _output_name(source, taken), ".wav")) for source in sources]
    outputs = Outputs(out, "vocode", overwrite=overwrite, inputs=[source.path for source in sources])
    outputs.check(target for _, target in jobs)

    console, failures = Console(stderr=True), Failures()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Vocoding", total=len(jobs))
        for done, (source, target) in enumerate(jobs, 1):
            torch.manual_seed(seed)  # for each file, so that it sounds the same alone or among others
            with failures.of(source), outputs.writing(target) as temporary:
                vocode_file(
                    generator,
                    source,
                    temporary,
                    semitones=semitones,
                    mel_layout=mel_layout,
                    mel_base=mel_base,
                    math=math,
                    progress=partial(bar.advance, task),
                    **tracking,
                )
            bar.update(task, completed=done)

    if written := len(jobs) - len(failures):
        print(f"Wrote {written} {'file' if written == 1 else 'files'} to {out}.")
    failures.report(len(jobs))


def _output_name(source: "Recording", taken: set[str]) -> str:
    """song.mel.pt becomes song.wav, as in DiffSinger, unless another input has that name."""
    short = source.name.removesuffix(".mel")
    return short if source.path.suffix.lower() == ".pt" and short not in taken else source.name
