"""After torch.set_default_device("cuda"), a shuffled DataLoader gives stock's batches under the callback and
a Prefetcher.
"""

import torch
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import PrefetchCallback, Prefetcher
from tests.gpu.common import DEVICE, Watcher, each, trainer

torch.set_default_device(DEVICE)
rows = torch.arange(96.0).view(48, 2)


class Shifted:
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return (rows[index] + torch.ones(2),)


def shuffled():
    return DataLoader(TensorDataset(rows), 4, shuffle=True, generator=torch.Generator(DEVICE).manual_seed(0))


def fit(loader, *callbacks):
    trainer(*callbacks, max_epochs=2).fit(model := Watcher(lambda batch: batch[0].tolist()), loader)
    return model.seen


def same_fit(make):
    stock = fit(make())
    return fit(make(), PrefetchCallback(report=False)) != stock and "other batches"


def same_loop():
    stock = [x.tolist() for (x,) in shuffled()]
    return [x.tolist() for (x,) in Prefetcher(shuffled())] != stock and "other batches"


each(
    {
        "shuffled TensorDataset": lambda: same_fit(shuffled),
        "a dataset that makes a tensor": lambda: same_fit(lambda: DataLoader(Shifted(), 4)),
        "Prefetcher": same_loop,
        "a random device_transform": lambda: (
            not list(Prefetcher([rows] * 6, device_transform=lambda x: x + torch.rand(2)))
        ),
    }
)
