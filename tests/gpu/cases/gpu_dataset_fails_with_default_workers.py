"""The DataModule's defaults load a dataset that lives on the GPU, as DataLoader's do."""

import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

from lit_prefetch import PrefetchDataModule
from tests.gpu.common import DEVICE, Watcher, each, trainer

rows, labels = torch.arange(256.0, device=DEVICE), torch.arange(256, device=DEVICE) % 2


class Table(torch.utils.data.Dataset):
    def __init__(self, rows, labels):
        self.rows, self.labels = rows, labels

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], self.labels[index]


def serves(data, count=256):
    trainer(max_epochs=2).fit(model := Watcher(lambda batch: batch[0].tolist()), data)
    return sum(map(len, model.seen)) != 2 * count and "samples are missing"


def module(dataset, **options):
    return PrefetchDataModule(dataset, report=False, **options)


each(
    {
        "control: DataLoader": lambda: serves(DataLoader(Table(rows, labels), 32, True)),
        "control: TensorDataset": lambda: serves(module(TensorDataset(rows, labels))),
        "control: random_split": lambda: serves(module(random_split(TensorDataset(rows, labels), [192, 64])[0]), 192),
        "control: num_workers=0": lambda: serves(module(Table(rows, labels), num_workers=0)),
        "control: threads": lambda: serves(module(Table(rows, labels), worker_type="thread")),
        "a dataset class": lambda: serves(module(Table(rows, labels))),
        "a list of samples": lambda: serves(module(list(zip(rows, labels, strict=False)))),
    }
)
