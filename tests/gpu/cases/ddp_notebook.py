"""Building our objects does not keep ddp_notebook from forking its ranks."""

import torch
from torch.utils.data import TensorDataset

from lit_prefetch import Loader, PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, RandomResizedCrop
from tests.gpu.common import Watcher, each, photos, trainer

rows = TensorDataset(torch.randn(64, 4))


def module():
    return PrefetchDataModule(ImageFolder(photos(), RandomResizedCrop(64)), batch_size=8, device_transform=Normalize())


def forked():
    data = module()
    len(Loader(rows, 8, pin_memory=True)), data.setup("fit"), next(iter(data.train_dataloader()))
    trainer(strategy="ddp_notebook").fit(model := Watcher(lambda _: None), data)
    return model.weight.item() == 1 and "it did not train"


each({"ddp_notebook": forked})
