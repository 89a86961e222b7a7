"""Whether the step gets the right bytes, with no synchronisation to hide a race."""

import time
from contextlib import ExitStack
from unittest.mock import patch

import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import RandomErasing

from benchmarks.gpu_check.common import Floats, Model
from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._prefetch.transfer import Transfer
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, RandomResizedCrop

CYCLES = 40_000_000


def _wrong_batches(setting, slow, first):
    """`first` differs between runs, so that memory left by an earlier one cannot pass for right."""

    def transform(batch):
        setting.busy(CYCLES * (slow == "copy"))
        return batch + 1

    source, peaks = [torch.full((1 << 20,), float(first + n)) for n in range(30)], []
    for batch in Prefetcher(source, setting.device, device_transform=transform):
        setting.busy(CYCLES * (slow == "step"))
        peaks.append(torch.stack(batch.aminmax()))
    return sum(pair != [first + n + 1] * 2 for n, pair in enumerate(torch.stack(peaks).tolist()))


def races(setting):
    """Pacing makes a race rare but not impossible, so each guard is also tried, and then removed, without it."""
    guards = {"copy": "_wait_for", "step": "_keep_alive"}
    runs = [(slow, ["_keep_pace", guards[slow]][:count]) for count in range(2 + setting.gpu) for slow in guards]
    for number, (slow, removed) in enumerate(runs):
        with ExitStack() as patches:
            for name in removed:
                patches.enter_context(patch.object(Transfer, name, lambda *_: None))
            wrong = _wrong_batches(setting, slow, 100 * number)
        yield f"wrong batches of 30, slow {slow}, without {removed}", wrong
        assert bool(wrong) == (guards[slow] in removed), "a guard has failed, or its absence went unnoticed"


def fused_batches(setting):
    def batches(*callbacks):
        seed_everything(0, workers=True)
        photos = setting.stock_photos(RandomErasing(0.1))  # Erased images travel as floats, beside the bytes.
        seen, loader = [], DataLoader(photos, setting.batch, True, num_workers=2, pin_memory=True)
        model = Model(watch=lambda _, batch: seen.append(batch[0].clone()))
        setting.fit(model, loader, callbacks=list(callbacks), limit_train_batches=6)
        return seen

    pairs = list(zip(batches(), batches(PrefetchCallback(report=False)), strict=True))
    yield "equal batches of 6", (equal := sum(torch.equal(a, b) and a.stride() == b.stride() for a, b in pairs))
    assert equal == 6


def no_synchronisation(setting):
    photos = ImageFolder(setting.photos, RandomResizedCrop(setting.size))
    on_device = TensorDataset(torch.arange(setting.batch * 6, device=setting.device))
    strict = torch.cuda.set_sync_debug_mode if setting.gpu else str
    for name, data, transform in (("photos", photos, Normalize()), ("GPU tensors", on_device, None)):
        with Prefetcher(Loader(data, setting.batch, True), setting.device, device_transform=transform) as loader:
            next(batches := iter(loader))
            strict("error")
            yield f"batches of {name}", len([next(batches)[0] * 2 for _ in range(5)])
            strict("default")

    def watch(model, _):  # From the second step to the last but one, so that Lightning's set-up is left out.
        strict("error" if 0 < model.global_step < setting.steps // 2 - 1 else "default")

    data = PrefetchDataModule(photos, batch_size=setting.batch, device_transform=Normalize(), report=False)
    yield "steps of fit", setting.fit(Model(watch=watch), data, max_steps=setting.steps // 2).global_step


class _Late:
    def __init__(self, batch, count, seconds):
        self.batch, self.count, self.seconds = batch, count, seconds

    def __iter__(self):
        for _ in range(self.count):
            time.sleep(self.seconds)
            yield self.batch


def known_wait(setting):
    """A batch takes twice as long as the GPU's part of a step, so the GPU idles half the time."""
    batch, cycles = next(iter(DataLoader(Floats(2, 32), 2))), 3 * CYCLES
    setting.fit(Model(), _Late(batch, 3, 0))
    setting.busy(cycles)
    began = setting.now()
    setting.busy(cycles)
    step, callback = setting.now() - began, PrefetchCallback(report=False)
    model = Model(watch=lambda *_: setting.busy(cycles))
    setting.fit(model, _Late(batch, 60, 2 * step), callbacks=[callback])
    yield "wait_fraction, where about 0.5 is right", (found := round(callback.stats["train"].wait_fraction, 3))
    assert 0.35 < found < 0.6 or not setting.gpu
