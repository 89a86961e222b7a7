"""`decode="gpu"`: its bytes, its memory and its speed. On the CPU, Pillow stands in for the kernels."""

import copy
import functools
import importlib.util
import itertools
import os
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.io import decode_jpeg
from torchvision.models import resnet50

from benchmarks.gpu_check.common import Model, small_net
from benchmarks.gpu_check.speed import on_device, rate
from lit_prefetch import Loader, PrefetchDataModule, Prefetcher, paused
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.datasets import ImageFolder, ImageRecords
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop, Resize, Views
from lit_prefetch.images._backends.gpu import gpu_backend
from tests.images import jpegs
from tests.images.stand_ins import WithoutKernels, using

BATCH = 256
RESNET_GOAL = 0.97
LOADER_GOAL = 30_000


def item(check):
    @functools.wraps(check)
    def run(setting):
        began = time.perf_counter()
        if setting.gpu:
            backend = gpu_backend(setting.device)
            assert not isinstance(backend, str), backend
            yield "seconds to start", round(time.perf_counter() - began, 1)
        with nullcontext() if setting.gpu else using(WithoutKernels()):
            yield from check(setting)

    return run


def keep_to(cores):
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), chosen)
    return len(chosen)


def _photos(setting, count):
    return sorted({path.resolve() for path in setting.photos.glob("*/*")})[:count]


def counts_of(batches):
    (fusing,) = batches._source.fusings
    return {"on the GPU": fusing.stats.gpu_images, **fusing.stats.cpu_images}


def _compare(setting, make_loader):
    """Return the batches that differ from the CPU's in bytes or strides, and what each side decoded."""

    def batches_of(loader):
        torch.manual_seed(0)
        return [[(x.stride(), x.cpu().numpy().tobytes()) for x in leaves(batch)] for batch in loader]

    with Prefetcher(make_loader(), setting.device, decode="gpu") as ours:
        pairs = zip(batches_of(ours), batches_of(make_loader()), strict=True)
        return {"wrong batches": sum(a != b for a, b in pairs), **counts_of(ours)}


def _twelve_megapixels(setting):
    """With the detail of the photos throughout."""
    sheet = Image.new("RGB", (4000, 3000) if setting.gpu else (400, 300))
    for place, path in zip(range(64), itertools.cycle(_photos(setting, 64))):
        sheet.paste(Image.open(path).convert("RGB").resize((500, 375)), (place % 8 * 500, place // 8 * 375))
    return jpegs.jpeg(sheet, quality=92)


@item
def exact(setting):
    rng, size, workers = np.random.default_rng(0), setting.size, min(8, setting.cpus)
    sides = (375, 500) if setting.gpu else (20, 30)
    groups = {
        "photos": _photos(setting, 2 * BATCH),
        "every kind": jpegs.for_the_gpu(rng, *sides) + [data for data, _ in jpegs.for_the_cpu(rng, *sides)],
        "damaged": jpegs.damaged_files(rng, 1000 if setting.gpu else 20, 120, 160),
        "12 megapixels": [_twelve_megapixels(setting)] * 4,
    }
    crops = [RandomResizedCrop(size, interpolation=name) for name in ("bilinear", "bicubic", "lanczos")]
    views = Views([*crops, CenterCrop(size), Resize((97, 33), interpolation="lanczos")])
    loaders = {}
    for (name, files), (kind, transform) in itertools.product(
        groups.items(), {"a crop": crops[0], "views": views}.items()
    ):
        data = ImageRecords([(file, 0) for file in files], transform)
        options = {"num_workers": workers, "seed": 0, "max_bad_samples": len(files)}
        loaders[f"{name}, {kind}"] = functools.partial(Loader, data, BATCH, **options)
    data = ImageRecords([(file, 0) for file in groups["every kind"]], views)
    loaders["DataLoader with pin_memory"] = functools.partial(
        DataLoader, data, 8, num_workers=2, pin_memory=setting.gpu
    )
    results = {name: _compare(setting, make_loader) for name, make_loader in loaders.items()}
    yield from results.items()
    assert all(result["on the GPU"] and not result["wrong batches"] for result in results.values())


@item
def memory(setting):
    from lit_prefetch.images._backends.triton.backend import SCRATCH_BYTES

    groups = {"photos": (_photos(setting, BATCH), BATCH), "12 megapixels": ([_twelve_megapixels(setting)], 64)}
    for name, (files, batch_size) in groups.items():
        batch_size = batch_size if setting.gpu else 2
        records = [(file, 0) for file in itertools.islice(itertools.cycle(files), 12 * batch_size)]
        loader = Loader(ImageRecords(records, RandomResizedCrop(setting.size)), batch_size)
        if setting.gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with Prefetcher(loader, setting.device, decode="gpu") as batches:
            batch_bytes = max(images.nbytes for images, _ in batches)
        peaks = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()] if setting.gpu else [0, 0]
        yield name, {"allocated MiB": peaks[0] >> 20, "reserved MiB": peaks[1] >> 20, **counts_of(batches)}
        # Two batches wait on the device, and up to three more are in use.
        assert peaks[0] <= SCRATCH_BYTES + 5 * batch_bytes


@item
def beside_graphs(setting):
    """A step that compiles, and a CUDA graph that is captured by hand, while a thread decodes."""
    photos = Subset(ImageFolder(setting.photos, RandomResizedCrop(setting.size)), range(6 * setting.batch))

    def sums_in_fit(decode):
        torch.compiler.reset()
        net = torch.compile(small_net(), **({"mode": "reduce-overhead"} if setting.gpu else {"backend": "eager"}))
        options = {"batch_size": setting.batch, "seed": 0, "device_transform": Normalize(), "report": False}
        sums = []
        model = Model(net, lambda _, batch: sums.append(batch[0].sum()))
        setting.fit(model, PrefetchDataModule(photos, decode=decode, **options), max_epochs=2)
        return torch.stack(sums).tolist()

    sums = sums_in_fit("gpu")
    assert sums == sums_in_fit("cpu")
    yield "compiled steps with the CPU's batches", len(sums)
    if setting.gpu:
        with Prefetcher(Loader(photos, setting.batch, seed=0), setting.device, decode="gpu") as prefetcher:
            batches, graph, totals = iter(prefetcher), torch.cuda.CUDAGraph(), []
            static = next(batches)[0].clone()
            with paused(), torch.cuda.graph(graph):
                total = static.sum()
            for images, _ in batches:
                static.copy_(images)
                graph.replay()
                totals.append(total.item())
        assert totals == [images.sum().item() for images, _ in Loader(photos, setting.batch, seed=0)][1:]
        yield "replays", len(totals)


@item
def resnet(setting):
    setting = copy.copy(setting)
    if setting.gpu:
        setting.batch, setting.steps = BATCH, setting.batch * setting.steps // BATCH
    net = (resnet50() if setting.gpu else small_net()).to(memory_format=torch.channels_last)
    yield "already on the device", (limit := rate(setting, net, on_device(setting)))
    yield "cores", (cores := keep_to(2))
    photos = ImageFolder(setting.photos, RandomResizedCrop(setting.size))
    options = {"num_workers": cores, "device_transform": Normalize(channels_last=True), "report": False}
    found = rate(setting, net, PrefetchDataModule(photos, batch_size=setting.batch, decode="gpu", **options))
    yield "ours", {"images/s": found, "of the limit": round(found / limit, 3), "goal met": found >= RESNET_GOAL * limit}


def _images_a_second(setting, counts):
    """`counts` does one batch at each step, and yields its size."""
    for _ in range(3):
        next(counts)
    began, total = setting.now(), 0
    for count in counts:
        total += count
        if time.perf_counter() - began > (3 if setting.gpu else 0.1):
            break
    return round(total / (setting.now() - began))


def _nvjpeg(setting, batch_size):
    """It only decodes, from files in memory."""
    paths = itertools.islice(itertools.cycle(_photos(setting, batch_size)), batch_size)
    files = [torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8) for path in paths]
    while True:
        yield len(decode_jpeg(files, device=setting.device))


def _dali(setting, batch_size, threads):
    from nvidia.dali import Pipeline, fn, types

    with (pipeline := Pipeline(batch_size, threads, 0 if setting.gpu else None)):
        encoded, _ = fn.readers.file(file_root=str(setting.photos), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(encoded, device="mixed" if setting.gpu else "cpu")
        images = fn.resize(images, size=[setting.size] * 2, interp_type=types.INTERP_LINEAR, antialias=True)
        pipeline.set_outputs(fn.flip(images, horizontal=fn.random.coin_flip()))
    while True:
        yield len(pipeline.run()[0])


@item
def loader_alone(setting):
    yield "cores", (cores := keep_to(4))
    batch_size = BATCH if setting.gpu else setting.batch
    photos = ConcatDataset([ImageFolder(setting.photos, RandomResizedCrop(setting.size))] * 10)
    with Prefetcher(Loader(photos, batch_size, True, num_workers=cores), setting.device, decode="gpu") as batches:
        ours = _images_a_second(setting, (len(images) for images, _ in batches))
    yield "ours", {"images/s": ours, "goal met": ours >= LOADER_GOAL, **counts_of(batches)}
    theirs = _images_a_second(setting, _nvjpeg(setting, batch_size))
    yield (
        "nvJPEG's decoding alone",
        {"images/s": theirs, "ours over it": round(ours / theirs, 2), "goal met": ours >= 2 * theirs},
    )
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        theirs = _images_a_second(setting, _dali(setting, batch_size, cores))
        yield "DALI", {"images/s": theirs, "ours over it": round(ours / theirs, 2)}
