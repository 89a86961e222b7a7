"""The batch size that Tuner finds goes on to train, as in stock Lightning. The GPU is limited to 2 GB."""

import time

import lightning as L
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.gpu.common import DEVICE, each, trainer

if DEVICE == "cuda":
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
SIDE, COUNT = (256, 12_000) if DEVICE == "cuda" else (8, 64)
images = TensorDataset(torch.rand(1, 3, SIDE, SIDE).expand(COUNT, -1, -1, -1), torch.zeros(COUNT).long())


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(True), nn.Conv2d(32, 64, 3, 2), nn.ReLU(True)]
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def training_step(self, batch):
        time.sleep(0.5 * (self.global_step == 5))  # Any pause, as for a checkpoint, lets the queue fill.
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Stock(L.LightningDataModule):
    batch_size = 2

    def train_dataloader(self):
        return DataLoader(images, self.batch_size)


def tuned(data, *callbacks):
    run, model = trainer(*callbacks, max_steps=10), Net()
    size = Tuner(run).scale_batch_size(model, datamodule=data, mode="binsearch", init_val=64 if DEVICE == "cuda" else 2)
    print("found", size, flush=True)
    run.fit(model, data)


each(
    {
        "control: stock": lambda: tuned(Stock()),
        "the callback": lambda: tuned(Stock(), PrefetchCallback(report=False)),
        "the DataModule": lambda: tuned(PrefetchDataModule(images, report=False)),
    }
)
