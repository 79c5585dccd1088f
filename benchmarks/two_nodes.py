"""Two torchrun nodes of two CPU ranks each, on the loopback address, and a restart after one is killed.

Each node has its own working folder. They train a tiny vocoder with hybrid sharding, sharded checkpoints and
validation with audio, and the run that lost a node must end as the unbroken one does.

python -m benchmarks.two_nodes  (Linux)
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import torch

from lightning_vocal.cli import main as lightning_vocal
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO
from tests.cli.runs import write_project
from tests.ranks import run_ranks
from tests.vocoder.recordings import write_tone

STEPS, PATIENCE = 6, 900
SETTINGS = "-c vocoder.yaml -c cluster.yaml --data.val_paths held_out --data.batches_per_epoch 2"
CLUSTER = f"""\
trainer:
  devices: 2
  num_nodes: 2
  max_steps: {STEPS}
  strategy:
    class_path: lightning_vocal.FSDP2Strategy
    init_args: {{shard_size: 2, sharded_checkpoints: true}}
  callbacks:
    - class_path: lightning_vocal.SVSValidation
      init_args: {{audio_samples: 8, output_dir: audio, audio_batch_size: 1, logged_samples: 0}}
    - class_path: ModelCheckpoint
      init_args: {{every_n_train_steps: 2, save_last: true}}
"""


@contextmanager
def node(folder, port, run, is_host):
    """Start a node's torchrun, and kill it and its ranks at the end of the block."""
    launch = "--nnodes 2 --nproc-per-node 2 --max-restarts 3 --local-addr 127.0.0.1 --rdzv-backend c10d "
    launch += f"--rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host={is_host},read_timeout={PATIENCE}"
    fit = f"-m lightning_vocal fit {SETTINGS} --out {run} --resume"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), *fit.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (folder / "log").open("a") as log:
        agent = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield agent
    finally:
        if agent.poll() is None:
            ranks = [
                pid
                for each in Path(f"/proc/{agent.pid}/task").glob("*/children")
                for pid in each.read_text().split()
            ]
            for pid in (agent.pid, *map(int, ranks)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        agent.wait()


def unbroken(folders, run):
    os.chdir(folders[int(os.environ["NODE_RANK"])])
    lightning_vocal(["fit", *SETTINGS.split(), "--out", str(run)])


def with_a_kill(folders, run):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with node(folders[0], port, run, is_host=True) as survivor:
        with node(folders[1], port, run, is_host=False) as doomed:
            while doomed.poll() is None and not (run / "checkpoints/last.ckpt").exists():
                time.sleep(0.05)
        print("Killed a node, after", *sorted(path.name for path in run.glob("checkpoints/e*")), flush=True)
        with node(folders[1], port, run, is_host=False) as replacement:
            codes = [agent.wait(PATIENCE) for agent in (survivor, replacement)]
    logs = "".join((folder / "log").read_text() for folder in folders)
    assert codes == [0, 0] and "Restored all states" in logs, logs
    clips = [len(list(folder.glob(f"audio/step_{STEPS}/**/*.wav"))) for folder in folders]
    print(f"The last validation left {clips} clips on the two nodes.", flush=True)


def final_state(run):
    checkpoint = AtomicCheckpointIO().load_checkpoint(next(run.glob(f"checkpoints/*step={STEPS}.ckpt")))
    return dict(checkpoint["state_dict"]), checkpoint["gan"]["ema"]


def main():
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        folders = [root / "node0", root / "node1"]
        for folder in folders:
            folder.mkdir()
            with chdir(folder):
                write_project()
                for index in range(5):
                    write_tone(f"held_out/take{index}.wav", 300 + 20 * index, 0.25)
                Path("cluster.yaml").write_text(CLUSTER)
        with_a_kill(folders, root / "restarted")
        run_ranks(unbroken, 4, folders, root / "unbroken", nodes=2, timeout=PATIENCE)
        torch.testing.assert_close(
            final_state(root / "restarted"), final_state(root / "unbroken"), atol=0, rtol=0
        )
    print("The restarted run has the unbroken one's weights and average, bit for bit.")


if __name__ == "__main__":
    main()
