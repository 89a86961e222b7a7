"""A batch of the user's own class reaches the step as in stock Lightning: its `to` runs once."""

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.gpu.common import Watcher, each, trainer


class Pixels:
    """Sends bytes, and scales them on the device."""

    def __init__(self, images):
        self.images = images

    def to(self, device):
        return Pixels(self.images.to(device) / 255)


def same(collate, look):
    def fit(*callbacks):
        loader = DataLoader(
            torch.full((16, 3), 255, dtype=torch.uint8), 4, collate_fn=lambda rows: collate(torch.stack(rows))
        )
        trainer(*callbacks).fit(model := Watcher(look), loader)
        return model.seen

    stock, ours = fit(), fit(PrefetchCallback(report=False))
    return stock != ours and f"stock gives {stock[0]}, and the callback {ours[0]}"


each(
    {
        "control: a dict": lambda: same(lambda x: {"x": x}, lambda batch: batch["x"].device.type),
        "to() that scales": lambda: same(Pixels, lambda batch: batch.images.max().item()),
    }
)
