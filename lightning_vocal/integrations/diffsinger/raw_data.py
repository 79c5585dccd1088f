"""Finding an item's recording and notes in the raw data sets, which the binarized ones do not point to."""

import warnings
from functools import cache
from pathlib import Path

from torch import Tensor
from utils.hparams import hparams

from lightning_vocal.audio import load_audio
from lightning_vocal.errors import UsageError, explain
from lightning_vocal.evaluation import Item, read_items
from lightning_vocal.integrations.diffsinger.vocoder import configured_mel


def find_original(speaker: str, name: str, mel: Tensor) -> tuple[Tensor, Item] | None:
    """The recording that gave `mel` `(frames, bins)`, and its row of transcriptions.csv.

    A speaker may use one name in several data sets, so the mel decides. A recording of another length has
    been edited since it was binarized, and does not count.
    """
    spec, found = configured_mel(), []
    for folder in (Path(each["raw_data_dir"]) for each in hparams["datasets"] if each["speaker"] == speaker):
        for path in filter(Path.is_file, (folder / "wavs" / (name + end) for end in (".wav", ".flac"))):
            own = spec(audio := load_audio(path, spec.sample_rate)[0]).T
            if abs(len(own) - len(mel)) <= 1:  # resamplers round the length differently
                found.append((float((own[: len(mel)] - mel[: len(own)]).abs().mean()), audio, folder))
    if not found:
        return None
    _, audio, folder = min(found, key=lambda each: each[0])
    return audio, _rows(folder.absolute()).get(name, Item())


@cache
def _rows(folder: Path) -> dict[str, Item]:
    try:
        return read_items(folder / "transcriptions.csv")
    except (UsageError, OSError) as error:  # DiffSinger itself trains without them, and so must we
        warnings.warn(f"Validation goes without notes and lyrics. {explain(error)}", stacklevel=1)
        return {}
