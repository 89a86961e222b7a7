"""Images a second, against the limit of data that is already on the device."""

import itertools
import time

import torch
from torch.utils.data import DataLoader
from torchvision.models import resnet50

from benchmarks.gpu_check.common import Floats, Model, small_net
from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, RandomResizedCrop

GOAL = 0.98


def rate(setting, net, data, *callbacks):
    """The first third of the steps warms up, and uses up what workers loaded meanwhile."""
    first, last, times = setting.steps // 3, setting.steps - 1, []

    def watch(model, _):
        if model.global_step in (first, last):
            times.append(setting.now())

    precision = "bf16-mixed" if setting.gpu else "32-true"
    setting.fit(Model(net, watch), data, precision=precision, benchmark=True, callbacks=list(callbacks))
    return round((last - first) * setting.batch / (times[1] - times[0]))


def on_device(setting):
    batch = [x.to(setting.device) for x in next(iter(DataLoader(Floats(setting.batch, setting.size), setting.batch)))]
    batch[0] = batch[0].contiguous(memory_format=torch.channels_last)
    return DataLoader([batch] * setting.steps, None)


def resnet(setting):
    net = (resnet50() if setting.gpu else small_net()).to(memory_format=torch.channels_last)
    yield "already on the device", (limit := rate(setting, net, on_device(setting)))
    counts = sorted({min(count, setting.cpus) for count in (4, 8, setting.cpus)}, reverse=True)
    ours, enough = ImageFolder(setting.photos, RandomResizedCrop(setting.size)), {}
    for count, name in itertools.product(counts, ("DataModule", "callback", "stock")):
        if name == "DataModule":
            options = {"num_workers": count, "device_transform": Normalize(), "report": False}
            data = PrefetchDataModule(ours, batch_size=setting.batch, **options)
        else:
            data = DataLoader(setting.stock_photos(), setting.batch, True, num_workers=count, pin_memory=True)
        found = rate(setting, net, data, *[PrefetchCallback(report=False)] * (name == "callback"))
        enough |= {name: count} if found >= GOAL * limit else {}
        yield f"{name}, {count} workers", {"images/s": found, "of the limit": round(found / limit, 3)}
    yield f"fewest workers for {GOAL:.0%} of the limit", enough


def loader_alone(setting):
    photos = ImageFolder(setting.photos, RandomResizedCrop(setting.size))
    for threads in (1, 2, 4, 8, 16) if setting.gpu else (1, 2):
        batches = iter(loader := Loader(photos, setting.batch, True, num_workers=threads, device=setting.device))
        next(batches)
        began, count = time.perf_counter(), 0
        for images, _ in batches:
            count += len(images)
            if time.perf_counter() - began > 3:
                break
        yield f"images/s on {threads} threads", round(count / (time.perf_counter() - began))
        loader.close()


def _memory(setting):
    if not setting.gpu:
        return {}
    pinned = getattr(torch.cuda, "host_memory_stats", dict)()
    peaks = {f"pinned MiB ({key})": value >> 20 for key, value in pinned.items() if key.endswith("_bytes.peak")}
    return {"reserved MiB": torch.cuda.max_memory_reserved() >> 20, **peaks}


def copy_bound(setting):
    data, workers = Floats(setting.batch * setting.steps, setting.size), min(8, setting.cpus)

    def ours():
        options = {"num_workers": workers, "worker_type": "thread", "report": False}
        return PrefetchDataModule(data, batch_size=setting.batch, **options)

    def stock():
        return DataLoader(data, setting.batch, num_workers=workers, pin_memory=True)

    # Ours comes first, as the peaks are those of the process so far.
    yield "DataModule", {"images/s": rate(setting, small_net(), ours()), **_memory(setting)}
    before = _memory(setting).get("reserved MiB", 0)
    reloads = {"max_epochs": 40, "limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}
    setting.fit(Model(), ours(), precision="bf16-mixed" if setting.gpu else "32-true", **reloads)
    yield "after forty reloads", (after := _memory(setting))
    yield "callback", rate(setting, small_net(), stock(), PrefetchCallback(report=False))
    yield "stock", rate(setting, small_net(), stock())
    yield "already on the device", rate(setting, small_net(), on_device(setting))
    assert after.get("reserved MiB", 0) <= 1.5 * before, "device memory grew with the reloads"
