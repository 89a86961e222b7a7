"""A run that waits for the GPU is not told that loading competes for the CPU, and keeps the queue that hides
a slow batch.

It needs the GPU to itself.
"""

import logging
import os
import sys
import time
import zlib

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.gpu.timing import Net, ms_a_step


class Files:
    """A batch takes 8 ms of CPU without the GIL. Now and then one waits 60 ms for the disk."""

    noise = os.urandom(20_000)

    def __len__(self):
        return 140

    def __getitem__(self, index):
        end = time.thread_time() + 0.008
        while time.thread_time() < end:
            zlib.compress(self.noise)
        time.sleep(0.06 * (index > 20 and index % 10 == 0))
        return torch.ones(4, 64), 0


said, listener = [], logging.Handler()
listener.emit = lambda record: said.append(record.getMessage())
logging.getLogger("lit_prefetch").addHandler(listener)
loader = DataLoader(Files(), None, pin_memory=True)
stock, ours = (ms_a_step(Net(20), loader, *callbacks) for callbacks in ([], [PrefetchCallback()]))
print(found := f"{ours} ms a step against stock's {stock}; it said {said}")
sys.exit(f"FAULT: {found}" if ours > 1.05 * stock or any("competes" in text for text in said) else 0)
