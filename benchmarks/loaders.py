"""Loaders alone: a random resized 224 crop and a flip, batch 64, two workers. Each peer has its best settings."""

import itertools
import random
import time

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import Loader, Prefetcher
from lit_prefetch.datasets import ImageFolder, TFRecordImages
from lit_prefetch.images import Normalize, RandomResizedCrop

BATCH, WORKERS, SIZE = 64, 2, 224
LATENCY = 0.02


def ours(work, folder="photos", cache=None):
    return Loader(ImageFolder(work / folder, RandomResizedCrop(SIZE), cache), BATCH, True, num_workers=WORKERS)


def ours_normalized(work):
    return Prefetcher(ours(work), "cpu", device_transform=Normalize())


def ours_tfrecord(work):
    return Loader(TFRecordImages(work / "records", RandomResizedCrop(SIZE)), BATCH, True, num_workers=WORKERS)


def _stock(dataset, workers=WORKERS):
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def torchvision_io(work, folder="photos"):
    from torchvision import datasets, io
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])
    return _stock(datasets.ImageFolder(work / folder, transform, loader=lambda path: io.decode_image(path, "RGB")))


def pillow(work):
    from torchvision import datasets
    from torchvision import transforms as t

    steps = [t.RandomResizedCrop(SIZE), t.RandomHorizontalFlip(), t.ToTensor()]
    return _stock(
        datasets.ImageFolder(work / "photos", t.Compose([*steps, t.Normalize(Normalize().mean, Normalize().std)]))
    )


def dali(work, folder="photos", tfrecord=False):
    from nvidia.dali import Pipeline, fn, types
    from nvidia.dali import tfrecord as spec
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    with (pipeline := Pipeline(BATCH, WORKERS, None)):
        if tfrecord:
            features = {
                "image/encoded": spec.FixedLenFeature((), spec.string, ""),
                "image/class/label": spec.FixedLenFeature([1], spec.int64, -1),
            }
            paths = {"path": str(work / "records"), "index_path": str(work / "records.idx")}
            encoded, labels = fn.readers.tfrecord(
                **paths, features=features, random_shuffle=True, name="reader"
            ).values()
        else:
            encoded, labels = fn.readers.file(file_root=str(work / folder), shuffle_after_epoch=True, name="reader")
        # The fused decoder decodes the crop alone, and the output stays uint8.
        images = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        images = fn.resize(images, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR, antialias=True)
        pipeline.set_outputs(fn.flip(images, horizontal=fn.random.coin_flip()), labels)
    iterator = DALIGenericIterator(
        pipeline, ["image", "label"], reader_name="reader", auto_reset=True, prepare_first_batch=False
    )
    return _Epochs(lambda: (list(batch[0].values()) for batch in iterator))


def spdl(work):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    paths, crop = sorted(map(str, work.glob("photos/*/*"))), RandomResizedCrop(SIZE)
    sizes = dict(zip(paths, ImageFolder(work / "photos").image_sizes.tolist(), strict=True))

    def load(path):
        view = crop.views(tuple(sizes[path]))[0]
        filters = f"crop={view.width}:{view.height}:{view.left}:{view.top},scale={SIZE}:{SIZE}:flags=bilinear"
        filters += ",hflip" * view.flip + ",format=pix_fmts=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=filters)

    load(paths[0])
    source = (path for _ in itertools.count() for path in random.sample(paths, len(paths)))
    builder = PipelineBuilder().add_source(source).pipe(load, concurrency=WORKERS).aggregate(BATCH)
    pipeline = builder.pipe(lambda frames: [spdl.io.to_torch(spdl.io.convert_frames(frames))]).add_sink(2)
    batches = pipeline.build(num_threads=WORKERS).get_iterator(timeout=60)
    return _Epochs(lambda: itertools.islice(batches, len(paths) // BATCH))


def turboloader(work):
    """Its resize is not antialiased, unless it is asked to be. It is left at that faster default."""
    import turboloader as turbo

    options = {
        "image_size": SIZE,
        "output_format": "pytorch",
        "train_aug": True,
        "transform": turbo.ImageNetNormalize(),
    }
    loader = turbo.DataLoader(str(work / "photos.tar"), BATCH, WORKERS, shuffle=True, **options)
    return _Epochs(lambda: iter(loader))


class _Epochs:
    def __init__(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return self._epoch()


def _small(own_class):
    tensors = TensorDataset(torch.rand(20_000, 32), torch.arange(20_000))
    return list(tensors) if own_class else tensors


def ours_small(_, own_class=False):
    return Loader(_small(own_class), BATCH, True, num_workers=0)


def stock_small(_, own_class=False):
    return _stock(_small(own_class), 0)


class _Store:
    def __len__(self):
        return 64 * BATCH  # A batch for each of a peer's 64 workers.

    def __getitem__(self, index):
        time.sleep(LATENCY)
        return torch.zeros(1024), index


def ours_latency(_):
    return Loader(_Store(), BATCH, True, num_workers=64, worker_type="thread")


def stock_latency(_, workers=WORKERS):
    return _stock(_Store(), workers)


def pss():
    me = psutil.Process()
    return sum(process.memory_full_info().pss for process in (me, *me.children(recursive=True))) / 2**20


def measure(make, work, seconds, **options):
    """Whole epochs, their boundaries included, after one that warms up and in which memory is sampled."""
    loader = make(work, **options)
    began, first, memory = time.perf_counter(), None, 0.0
    for number, _ in enumerate(loader):
        first = first or time.perf_counter() - began
        if number % 8 == 7 and number < 200:
            memory = max(memory, pss())
    # Memory is sampled slowly, and lets a loader run ahead: that lead must not count.
    for _ in loader if seconds > 1 and "folder" not in options else ():
        pass
    began, samples = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        samples += sum(len(batch[0]) for batch in loader)
    return {"rate": samples / elapsed, "first_batch": first, "memory": max(memory, pss())}


def error_against_pillow(work, folder="photos"):
    """The mean absolute error, of 255, against Pillow's full decode and bilinear resize of the same crops."""
    import numpy as np
    from PIL import Image, ImageOps

    from lit_prefetch.images.view import on_grid

    crop = RandomResizedCrop(SIZE)
    tuned = ImageFolder(work / folder, crop)

    class Reference:
        def __len__(self):
            return len(tuned)

        def __getitem__(self, index):
            image = ImageOps.exif_transpose(Image.open(tuned.sample_path(index))).convert("RGB")
            view = on_grid(crop.views(size := image.size[::-1])[0], size, crop.reduction(size), 1)
            box = image.crop((view.left, view.top, view.left + view.width, view.top + view.height))
            box = box.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
            return np.array(ImageOps.mirror(box) if view.flip else box).transpose(2, 0, 1)

    pairs = zip(*(Loader(data, BATCH, seed=0, num_workers=WORKERS) for data in (tuned, Reference())), strict=True)
    return float(np.mean([(a[0].float() - b).abs().mean().item() for a, b in pairs]))
