"""The machine that every test sees, on whichever it runs: two CPUs and no GPU. Only `tests/gpu` sees the real one."""

import os

_REAL_GPUS = "LIT_PREFETCH_TEST_REAL_GPUS"
_ALL = "all"


def hide_gpus():
    """Call before CUDA is first used. New processes inherit it."""
    os.environ.setdefault(_REAL_GPUS, os.environ.get("CUDA_VISIBLE_DEVICES", _ALL))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Triton reads this as it is imported. The CPU then stands in for the GPU of `decode="gpu"`.
    os.environ["TRITON_INTERPRET"] = "1"


def show_two_cpus():
    os.sched_getaffinity = lambda _: {0, 1}
    os.environ["SLURM_CPUS_ON_NODE"] = "2"  # It comes before the count of the machine's CPUs.


def wait_less_for_workers():
    """A `DataLoader` that the garbage collector frees cannot reach its workers, and waits this long for each."""
    from torch.utils.data import _utils

    _utils.MP_STATUS_CHECK_INTERVAL = 1.0


def real_environment():
    """Return the variables with which a new process sees the real GPUs and CPUs."""
    hiding = ("CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "PYTHONPATH", "TRITON_INTERPRET")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    if os.environ[_REAL_GPUS] != _ALL:
        environment["CUDA_VISIBLE_DEVICES"] = os.environ[_REAL_GPUS]
    return environment
