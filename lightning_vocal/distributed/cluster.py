"""Starting a Trainer where mpi4py is installed without an MPI library, as it is in many GPU images."""

from lightning.pytorch.plugins import environments


def cluster_plugins() -> list[environments.ClusterEnvironment]:
    """Nothing, unless Lightning's search for a cluster would raise: then the plugin for no cluster."""
    clusters = (
        environments.TorchElasticEnvironment,
        environments.SLURMEnvironment,
        environments.LSFEnvironment,
    )
    try:
        any(each.detect() for each in (*clusters, environments.MPIEnvironment))  # in Lightning's order
    except RuntimeError:
        return [environments.LightningEnvironment()]
    return []
