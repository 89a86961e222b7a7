"""Workers of a DataLoader that a hook iterates by itself, as for a kNN score, survive finding an old batch
among the garbage.
"""

import torch
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import PrefetchCallback
from tests.gpu.common import DEVICE, Watcher, each, trainer


class AttrDict(dict):
    """A common idiom. It refers to itself, so only the garbage collector frees it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


class Bank:
    """Its samples are many small objects, as annotations are, so a worker soon collects."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return len([{"box": [n] * 4} for n in range(5000)])


class Scored(Watcher):
    def on_train_epoch_end(self):
        assert len(list(DataLoader(Bank(), 4, num_workers=2, multiprocessing_context="fork"))) == 2


def fit(*callbacks):
    loader = DataLoader(TensorDataset(torch.randn(64, 8)), 8, pin_memory=DEVICE == "cuda")
    trainer(*callbacks, max_epochs=3).fit(Scored(lambda batch: AttrDict(x=batch[0]).x.sum()), loader)


each({"control: stock": fit, "the callback": lambda: fit(PrefetchCallback(report=False))})
