"""The files of one audio pass. Each rank writes its own clips, to whatever disk it has."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from lightning_vocal.audio import Clip, save_audio
from lightning_vocal.callbacks.validation.eval_set import Item
from lightning_vocal.callbacks.validation.sampling import Result
from lightning_vocal.csv_writing import write_csv
from lightning_vocal.distributed import Ranks
from lightning_vocal.files import safe_path


@dataclass
class StepFolder:
    path: Path
    unnamed: dict[Item, str] = field(default_factory=dict)

    def write(self, item: Item, clip: Clip) -> None:
        """Write a clip under a temporary name, since one on another rank may have the same name."""
        hidden = f".{uuid.uuid4().hex}.part"
        save_audio(self.path / hidden, clip.audio, clip.sample_rate)
        self.unnamed[item] = hidden

    def name_clip(self, result: Result) -> None:
        if result.item in self.unnamed:
            path = safe_path(self.path, result.name, ".wav")
            path.parent.mkdir(parents=True, exist_ok=True)
            (self.path / self.unnamed[result.item]).replace(path)
            del self.unnamed[result.item]

    def write_scores(self, results: list[Result]) -> None:
        keys = sorted({key for result in results for key in result.scores})
        rows = [
            {"name": result.name, **{key: result.scores.get(key) for key in keys}}
            | ({"error": "; ".join(result.errors)} if result.errors else {})
            for result in results
        ]
        write_csv(self.path / "scores.csv", rows)


@contextmanager
def step_folder(output_dir: Path | None, step: int, ranks: Ranks) -> Iterator[StepFolder | None]:
    """Yield `step_<N>`, or `step_<N>_v1` and so on if any rank finds that taken. A collective."""
    if output_dir is None:
        yield None
        return
    found = ranks.share({path.name for path in output_dir.glob(f"step_{step}*")})
    names = (f"step_{step}" + (f"_v{version}" if version else "") for version in count())
    name = next(name for name in names if not any(name in taken for taken in found))
    folder = StepFolder(output_dir / name)
    try:
        yield folder
    finally:
        for hidden in folder.unnamed.values():
            (folder.path / hidden).unlink(missing_ok=True)
