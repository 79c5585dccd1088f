"""Real Gloo ranks on loopback, forked from a server that has already imported torch and Lightning."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from benchmarks.mpi import hide_broken_mpi

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "lightning.pytorch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
)


def run_ranks(function, world_size, *args, nodes=1, timeout=300):
    """Call the module-level `function(*args)` on each rank and return the results by rank.

    The process group is up, and the environment is an outside launcher's, so that
    `Trainer(accelerator="cpu", devices=world_size // nodes, num_nodes=nodes)` joins it, any number of times.
    A rank that raises, dies or hangs fails the test, and the others are killed.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers, results = {}, {}
    try:
        for rank in range(world_size):
            node, local_rank = divmod(rank, world_size // nodes)
            environment = os.environ | {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "GLOO_SOCKET_IFNAME": "lo",
                "WORLD_SIZE": str(world_size),
                "RANK": str(rank),
                "NODE_RANK": str(node),
                "LOCAL_RANK": str(local_rank),
            }
            reader, writer = _context.Pipe(duplex=False)
            process = _context.Process(target=_work, args=(writer, environment, timeout, function, args))
            process.start()
            writer.close()
            workers[reader] = rank, process
        deadline = time.monotonic() + timeout
        while waiting := [reader for reader, (rank, _) in workers.items() if rank not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[workers[reader][0] for reader in waiting]} hang"
            for reader in ready:
                rank = workers[reader][0]
                error, results[rank] = pickle.loads(reader.recv_bytes())
                assert error is None, f"rank {rank} failed:\n{error}"
        return [results[rank] for rank in range(world_size)]
    finally:
        for _, process in workers.values():
            process.kill()
            process.join()


def _work(writer, environment, timeout, function, args):
    os.environ.update(environment)
    hide_broken_mpi()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
        message = pickle.dumps((None, function(*args)))
    except BaseException:
        message = pickle.dumps((traceback.format_exc(), None))
    writer.send_bytes(message)
    time.sleep(timeout)  # the others may still be reading from this rank; the parent ends it
