"""Add prefetching to a module that you already have: one line."""

import time

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from lit_prefetch import PrefetchCallback


class SlowDisk(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        time.sleep(0.001)
        x = torch.full((8,), index / 256)
        return x, x.sum(0, keepdim=True)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=2, callbacks=[PrefetchCallback()])
    trainer.fit(Regression(), DataLoader(SlowDisk(), batch_size=16, shuffle=True))
