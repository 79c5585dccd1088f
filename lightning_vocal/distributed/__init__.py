"""Computing across ranks."""

from lightning_vocal.distributed.cluster import cluster_plugins
from lightning_vocal.distributed.lockstep import keep_lockstep
from lightning_vocal.distributed.randomness import (
    forked_randomness,
    has_drawn_since,
    random_state,
    reseed,
    set_random_state,
)
from lightning_vocal.distributed.reductions import Ranks, gather_numbers
from lightning_vocal.distributed.shards import laid_out_like, local, shard_count, whole
from lightning_vocal.distributed.signals import SaveOnSignal
from lightning_vocal.distributed.variance import compute_var

__all__ = ["compute_var"]
