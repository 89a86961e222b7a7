"""Two ranks that share the GPU over gloo end uneven streams together, and score each validation sample once."""

import os
import socket
import subprocess
import sys

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import SumMetric

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.gpu.common import Watcher, trainer

if "NODE_RANK" not in os.environ:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "LOCAL_RANK": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
    ranks = [
        subprocess.Popen([sys.executable, __file__], env={**os.environ, **place, "NODE_RANK": rank}) for rank in "01"
    ]
    statuses = [rank.wait() for rank in ranks]
    sys.exit(any(statuses) and "FAULT: a rank failed")


class Uneven(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(20 + 12 * int(os.environ["NODE_RANK"]), 2))


class Net(Watcher):
    def __init__(self):
        super().__init__()
        self.total = SumMetric()

    def validation_step(self, batch, batch_idx):
        self.total.update(batch[0].sum())
        self.log("total", self.total, batch_size=len(batch[0]))
        self.log("mean", batch[0].mean(), sync_dist=True, batch_size=len(batch[0]))


def two(*callbacks, **options):
    strategy = L.pytorch.strategies.DDPStrategy(process_group_backend="gloo")
    return trainer(*callbacks, strategy=strategy, num_nodes=2, max_epochs=2, **options)


(run := two(PrefetchCallback(resume=True), limit_val_batches=0)).fit(Net(), DataLoader(Uneven(), 4))
assert run.global_step == 10, run.global_step
rows = TensorDataset(torch.arange(17.0))
(run := two(enable_checkpointing=True)).fit(Net(), PrefetchDataModule(rows, rows, batch_size=4))
scores = {name: round(value.item(), 4) for name, value in run.callback_metrics.items()}
assert scores == {"total": 136, "mean": 8}, scores
