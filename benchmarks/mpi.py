"""For the tests and benchmarks, which build their own Trainers."""

from lightning.pytorch.plugins.environments import MPIEnvironment


def hide_broken_mpi():
    """Where mpi4py is installed without an MPI library, as in many GPU images, every `Trainer()` raises."""
    try:
        MPIEnvironment.detect()
    except RuntimeError:
        MPIEnvironment.detect = staticmethod(lambda: False)
