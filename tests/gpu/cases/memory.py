"""Device and pinned memory level off with batches of many sizes, and a finished or failed fit leaves no batch
on the GPU.
"""

import gc

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.gpu.common import DEVICE, Watcher, busy, each, trainer

SCALE = 1 << (16 if DEVICE == "cuda" else 4)


class Clips:
    """Batches of 4 to 32 MB, of new sizes in each epoch."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.ones(int(torch.randint(16 * SCALE, 128 * SCALE, ())))


def megabytes():
    if DEVICE == "cpu":
        return 0, 0, 0
    pinned = torch.cuda.host_memory_stats()
    pinned = pinned.get("allocated_bytes.current", pinned.get("reserved_bytes.current", 0))
    return torch.cuda.memory_allocated() >> 20, torch.cuda.memory_reserved() >> 20, pinned >> 20


class Net(Watcher):
    def validation_step(self, batch, batch_idx):
        batch.sum()

    def on_train_epoch_end(self):
        self.by_epoch = [*getattr(self, "by_epoch", ()), megabytes()]


def levels_off(data, *callbacks):
    trainer(*callbacks, max_epochs=20, limit_val_batches=4).fit(model := Net(lambda _: busy(1)), *data)
    early, late, after = model.by_epoch[6], model.by_epoch[-1], megabytes()
    print("allocated, reserved and pinned MB: epoch 7", early, "epoch 20", late, "afterwards", after)
    return (after[0] > 1 or any(b > 1.5 * a + 128 for a, b in zip(early[1:], late[1:], strict=True))) and "memory grew"


def left_after_out_of_memory(where, *callbacks):
    def too_much(batch):
        return batch.new_empty(1 << 40) if model.global_step > 3 else batch.sum()

    model = Watcher(too_much if where == "step" else lambda _: None)
    callbacks = [
        PrefetchCallback(report=False, device_transform=None if where == "step" else too_much) for _ in callbacks
    ]
    try:
        trainer(*callbacks).fit(model, DataLoader(torch.ones(12, 64 * SCALE), None))
    except torch.OutOfMemoryError:
        pass
    else:
        raise AssertionError("no error")
    gc.collect()
    return megabytes()[0]


def out_of_memory(where):
    stock, ours = left_after_out_of_memory("step"), left_after_out_of_memory(where, PrefetchCallback)
    print("MB left: stock", stock, "ours", ours)
    return ours > stock and f"{ours} MB stay allocated, and {stock} in stock Lightning"


each(
    {
        "stock": lambda: levels_off([DataLoader(Clips(), None, pin_memory=True)] * 2),
        "the callback": lambda: levels_off(
            [DataLoader(Clips(), None), DataLoader(Clips(), None)], PrefetchCallback(report=False)
        ),
        "the DataModule": lambda: levels_off(
            [PrefetchDataModule(Clips(), Clips(), batch_size=1, num_workers=2, worker_type="thread", report=False)]
        ),
        **{
            f"out of memory in the {where}": lambda where=where: out_of_memory(where)
            for where in ("step", "transform")
            if DEVICE == "cuda"
        },
    }
)
