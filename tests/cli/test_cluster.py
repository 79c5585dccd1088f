"""A run's folder on a cluster: after a requeue, on a disk without locks, and under another path."""

import errno
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.cli.runs import MINE, USERS_MODULE, load, run

pytestmark = pytest.mark.usefixtures("project")


def test_overwrite_starts_afresh_under_slurm_but_not_in_a_requeued_job(monkeypatch):
    run(f"fit {MINE} --out run --trainer.max_epochs 2")
    shutil.copy("run/checkpoints/epoch=1-step=8.ckpt", "run/hpc_ckpt_1.ckpt")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(SystemExit, match="was requeued"):
        run(f"fit {MINE} --out run --overwrite --trainer.max_epochs 1")
    for key, value in {"RESTART_COUNT": "0", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    run(f"fit {MINE} --out run --overwrite --trainer.max_epochs 1")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_disk_without_locks_is_used_with_a_warning(code):
    with mock.patch("fcntl.flock", side_effect=OSError(code, "no locks")), pytest.warns(match="be locked"):
        run(f"fit {MINE} --out run --trainer.max_epochs 1")
    assert Path("run/checkpoints/epoch=0-step=4.ckpt").exists() and not list(Path("run").glob("*.lock"))


def test_a_moved_run_keeps_its_best_checkpoint():
    Path("overfits.py").write_text(
        USERS_MODULE.replace("pass", "self.log('error', 1.0 + self.current_epoch)")
    )
    best = "--trainer.callbacks ModelCheckpoint --trainer.callbacks.monitor error"
    run(f"fit {MINE.replace('my_module', 'overfits')} {best} --out run --trainer.max_epochs 1")
    Path("run").rename("moved")
    run("fit --out moved --resume --trainer.max_epochs 2")
    assert [load(path)["epoch"] for path in Path("moved/checkpoints").iterdir()] == [0]
