"""Time the steps of a fit."""

import time

import torch

from tests.gpu.common import DEVICE, Watcher, busy, trainer


class Net(Watcher):
    def __init__(self, gpu_ms=0, layers=3):
        super().__init__()
        self.gpu_ms, self.times = gpu_ms, []
        self.net = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(layers)])

    def training_step(self, batch):
        if self.global_step in (20, self.trainer.num_training_batches - 1):
            DEVICE == "cuda" and torch.cuda.synchronize()
            self.times.append(time.perf_counter())
        self.gpu_ms and busy(self.gpu_ms)
        return self.net(batch[0]).mean()


def ms_a_step(model, loader, *callbacks, **options):
    trainer(*callbacks, **options).fit(model, loader)
    return round(1000 * (model.times[1] - model.times[0]) / (len(loader) - 21), 2)
