"""Gather each batch from the columns of a Parquet file, with their types."""

import lightning as L
import torch

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ParquetRecords

FEATURES = ["age", "income"]


class Churn(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(len(FEATURES), 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def training_step(self, batch):
        logits = self.net(torch.stack([batch[name].float() for name in FEATURES], 1))
        return torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], batch["churned"].float())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    rows = ParquetRecords("customers.parquet", columns=[*FEATURES, "churned"])
    train, val = torch.utils.data.random_split(rows, [0.9, 0.1], torch.Generator().manual_seed(0))
    L.Trainer(max_epochs=10).fit(Churn(), PrefetchDataModule(train, val, batch_size=2048))
