"""With batches that cost nothing to load, a small model takes under 1.4 times stock's time, and the report
asks for no workers.

It needs the GPU to itself.
"""

import contextlib
import io
import sys

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.gpu.timing import Net, ms_a_step

ready = DataLoader([(torch.ones(256, 64), torch.ones(256))] * 1000, None)
with contextlib.redirect_stdout(io.StringIO()) as report:
    stock, ours = map(
        min,
        zip(*[(ms_a_step(Net(), ready), ms_a_step(Net(), ready, PrefetchCallback())) for _ in range(2)], strict=False),
    )
print(report.getvalue(), found := f"{ours} ms a step against stock's {stock}")
blames_workers = "raise num_workers" in report.getvalue()
sys.exit(
    f"FAULT: {found}; advice to raise num_workers: {blames_workers}" if ours > 1.4 * stock or blames_workers else 0
)
