"""While gloo's thread enters Python to free a tensor, an exit aborts, and before Python 3.12 a forked child hangs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run

pytestmark = pytest.mark.slow

# Gloo's threads keep each of Python's locks for 50 ms, and not for a microsecond.
SLOW_UNLOCK = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <semaphore.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

int sem_post(sem_t *lock) {
    char thread[17] = {0};
    prctl(PR_GET_NAME, thread);
    if (strstr(thread, "gloo")) {
        clock_t end = clock() + CLOCKS_PER_SEC / 20;
        while (clock() < end) {}
    }
    int (*unlock)(sem_t *) = dlsym(RTLD_NEXT, "sem_post");
    return unlock(lock);
}
"""

SCRIPT = """
import time
import torch
import torch.distributed as dist
from lit_prefetch import Prefetcher

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
loader = torch.utils.data.DataLoader(range(4), 4, num_workers=1, timeout=30, multiprocessing_context="fork")
for _ in range(5):
    dist.all_reduce(torch.ones(1), async_op=True)
    time.sleep(0.005)
    print([batch.tolist() for batch in Prefetcher(loader)])
dist.all_reduce(torch.ones(1), async_op=True)
time.sleep(0.005)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_a_worker_starts_and_the_process_exits_just_after_a_collective():
    Path("slow.c").write_text(SLOW_UNLOCK)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "slow.so", "slow.c", "-ldl"], check=True)
    output = run("-c", SCRIPT, env={"LD_PRELOAD": str(Path("slow.so").resolve())}).stdout
    assert output.splitlines() == ["[[0, 1, 2, 3]]"] * 5
