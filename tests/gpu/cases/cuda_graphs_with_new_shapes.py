"""mode="reduce-overhead" records a graph for each new shape while our threads pin, copy, draw and wait for the GPU."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lit_prefetch import PrefetchCallback
from tests.gpu.common import DEVICE, Watcher, trainer


class Net(Watcher):
    def __init__(self):
        super().__init__()
        options = {"mode": "reduce-overhead"} if DEVICE == "cuda" else {"backend": "aot_eager"}
        self.net = torch.compile(
            nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1), nn.Linear(64, 1)), dynamic=True, **options
        )

    def training_step(self, batch):
        self.seen.append(batch.sum())
        return self.net(batch).square().mean()


def jitter(batch):
    assert (batch + torch.randn_like(batch)).isfinite().all()  # This waits for the side stream.
    return v2.RandomHorizontalFlip()(batch)


batches = [torch.ones(64 * (2 + n // 4) ** 2, 64) for n in range(48)]
trainer(PrefetchCallback(device_transform=jitter, resume=True, report=False)).fit(
    model := Net(), DataLoader(batches, None)
)
assert torch.stack(model.seen).tolist() == [batch.numel() for batch in batches]
