"""A device_transform sees what on_train_epoch_start wrote to its buffer, however far the host is ahead of the GPU."""

import sys

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.gpu.common import Watcher, busy, trainer


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("strength", torch.zeros(()))

    def forward(self, batch):
        return batch * self.strength


class Scheduled(Watcher):
    def on_train_epoch_start(self):
        scale.strength.fill_(self.current_epoch + 1)


def look(batch):
    busy(30)
    return batch.max()


scale = Scale()
callback = PrefetchCallback(report=False, device_transform=scale)
trainer(callback, max_epochs=4).fit(model := Scheduled(look), DataLoader(torch.ones(24), 4))
seen = torch.stack(model.seen).int().view(4, 6).tolist()
sys.exit(0 if seen == [[n] * 6 for n in (1, 2, 3, 4)] else f"FAULT: the strength by epoch and step was {seen}")
