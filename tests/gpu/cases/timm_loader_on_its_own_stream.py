"""timm's loader makes its batches on a stream of its own. The step gets their bytes even where we do not move
batches.
"""

import sys

import numpy as np
import torch
from timm.data.loader import PrefetchLoader, fast_collate
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.gpu import SKIPPED
from tests.gpu.common import DEVICE, Watcher, busy, each, trainer


class Flat:
    def __len__(self):
        return 32 * 30

    def __getitem__(self, index):
        return np.full((3, 224, 224), index // 32, np.uint8), index // 32


class WithHook(Watcher):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch


def look(batch):
    busy(20)  # As the first layer's backward pass does, this reads the images late in the step.
    return torch.stack(batch[0].aminmax())


def wrong(kind, *callbacks, pin=False):
    inner = DataLoader(Flat(), 32, num_workers=2, collate_fn=fast_collate, pin_memory=pin)
    loader = PrefetchLoader(inner, (0,) * 3, (1 / 255,) * 3, device=torch.device(DEVICE))
    trainer(*callbacks).fit(model := kind(look), loader)
    bad = [(n, pair) for n, pair in enumerate(torch.stack(model.seen).round().tolist()) if pair != [n, n]]
    return bad and f"{len(bad)} of 30 batches hold another's pixels, such as {bad[0]}"


if wrong(WithHook):
    sys.exit(SKIPPED)  # timm 1.0.29 has this race by itself, and 1.0.32 does not.
each(
    {
        "control: no hook": lambda: wrong(Watcher, PrefetchCallback(report=False)),
        "on_before_batch_transfer": lambda: wrong(WithHook, PrefetchCallback(report=False)),
        "the same, pinned": lambda: wrong(WithHook, PrefetchCallback(report=False), pin=True),
        "transfer=False": lambda: wrong(Watcher, PrefetchCallback(report=False, transfer=False)),
    }
)
