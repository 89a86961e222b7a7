"""Ctrl-C in a busy fit, and a script that ends amid a pass, exit soon and without an abort."""

import os
import signal
import subprocess
import sys
import time

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, Prefetcher
from tests.gpu.common import Watcher, busy, each, trainer

rows = torch.ones(1, 1 << 16).expand(100_000, -1)


def step(_):
    busy(10)
    if len(model.seen) == 20:
        print("READY", flush=True)


if os.environ.get("KIND") == "interrupt":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer(PrefetchCallback()).fit(model := Watcher(step), DataLoader(rows, 16, num_workers=2, pin_memory=True))
elif os.environ.get("KIND") == "leave":
    batches = iter(Prefetcher(DataLoader(rows, 64), device_transform=lambda batch: batch * torch.rand_like(batch)))
    for _ in range(10):
        next(batches), busy(10)
    print("READY", flush=True)
else:

    def ends(kind, status):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        run = subprocess.Popen(
            [sys.executable, __file__], env={**os.environ, "KIND": kind}, start_new_session=True, **pipes
        )
        assert any("READY" in line for line in run.stdout)
        began = time.time()
        if kind == "interrupt":
            os.killpg(run.pid, signal.SIGINT)
        text = run.communicate(timeout=30)[0]
        print(f"{time.time() - began:.1f} s", text[-200:])
        return (
            run.returncode != status or "lit_prefetch/" in text or "terminate called" in text
        ) and f"status {run.returncode}"

    each({"Ctrl-C": lambda: ends("interrupt", 1), "amid a pass": lambda: ends("leave", 0)})
