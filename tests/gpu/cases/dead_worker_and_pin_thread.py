"""A worker that dies, or a sample that raises, ends a fit with an error although torch's pin thread stands in
between.
"""

import os
import time

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.gpu.common import Watcher, each, trainer


class Failing:
    def __init__(self, fail):
        self.fail = fail

    def __len__(self):
        return 400

    def __getitem__(self, index):
        index == 200 and self.fail()
        return torch.ones(3, 64, 64)


def ends(data, *callbacks):
    began = time.time()
    try:
        trainer(*callbacks).fit(Watcher(torch.sum), data)
    except (RuntimeError, ZeroDivisionError) as error:
        print(f"after {time.time() - began:.1f} s:", str(error)[:150])
    else:
        return "no error"


def loader(fail):
    return DataLoader(Failing(fail), 8, num_workers=2, pin_memory=True, persistent_workers=True)


each(
    {
        "a dead worker": lambda: ends(loader(lambda: os._exit(9)), PrefetchCallback(resume=True)),
        "an error": lambda: ends(loader(lambda: 1 / 0), PrefetchCallback()),
        "the DataModule": lambda: ends(PrefetchDataModule(Failing(lambda: os._exit(9)), num_workers=2)),
    }
)
