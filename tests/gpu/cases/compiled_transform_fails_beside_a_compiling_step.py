"""A compiled device_transform runs beside a step that is being compiled, as it would in on_after_batch_transfer."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.gpu.common import Watcher, each, trainer


class Slow:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.3)
        return nn.ReLU()(torch.ones(8 + index // 8, 64))


class Net(Watcher):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(
            nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(30)]), backend="aot_eager"
        )

    def training_step(self, batch):
        self.seen.append(batch.max())
        return self.net(batch).square().mean()


def fit(transform):
    torch.compiler.reset()
    trainer(PrefetchCallback(device_transform=transform, report=False)).fit(model := Net(), DataLoader(Slow(), None))
    assert torch.stack(model.seen).tolist() == [1] * 16


each(
    {
        "control: a module": lambda: fit(nn.ReLU()),
        "compiled": lambda: fit(torch.compile(nn.ReLU(), backend="aot_eager")),
    }
)
