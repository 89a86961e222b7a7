"""Several loaders on one side stream, validation in mid-epoch and a step that takes dataloader_iter get
stock's batches.
"""

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, Prefetcher
from tests.gpu.common import Watcher, busy, each, trainer


def loader(first, count):
    return DataLoader([torch.full((1 << 18,), float(first + n)) for n in range(count)], None)


def look(batch):
    busy(3)
    return [torch.stack(x.aminmax()) for x in (batch.values() if isinstance(batch, dict) else [batch])]


class Validates(Watcher):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append(look(batch))


class Iterates(Watcher):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0].to(self.device))


def same(kind, data, wrap=lambda x: x, **options):
    def fit(data, *callbacks):
        trainer(*callbacks, max_epochs=2, **options).fit(model := kind(look), *data)
        return [pair.tolist() for step in model.seen for pair in step]

    stock = fit(data())
    callbacks = PrefetchCallback(report=False), PrefetchCallback(report=False, device_transform=torch.clone)
    return any(fit(map(wrap, data()), callback) != stock for callback in callbacks) and "other batches"


each(
    {
        "a dict of loaders": lambda: same(
            Validates,
            lambda: [{"a": loader(0, 12), "b": loader(50, 5)}, [loader(100, 3), loader(200, 4)]],
            val_check_interval=5,
        ),
        "dataloader_iter": lambda: same(Iterates, lambda: [loader(0, 12)]),
        "a Prefetcher under the callback": lambda: same(Watcher, lambda: [loader(0, 12)], Prefetcher),
    }
)
