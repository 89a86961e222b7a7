"""The photos in tar shards, Parquet and behind a slow server; and the start on large indexes."""

import gc
import io
import itertools
import multiprocessing
import os
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import numpy
import psutil
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.loaders import BATCH, LATENCY, SIZE, WORKERS
from lit_prefetch import Loader
from lit_prefetch.datasets import ImageTable, IndexFile, ParquetImages, TarImages
from lit_prefetch.images import RandomResizedCrop
from tests.helpers import encode
from tests.storage.servers import FileServer

SHARDS = 8
EPOCHS = 3


def _once(target, write):
    if not target.exists():
        (partial := target.with_suffix(".partial")).mkdir(exist_ok=True)
        write(partial, sorted(target.parent.glob("photos/*/*")))
        partial.rename(target)
    return target


def _tars(work, shards=SHARDS):
    def write(folder, photos):
        import webdataset

        with webdataset.ShardWriter(f"{folder}/%03d.tar", maxcount=-(-len(photos) // shards), verbose=0) as writer:
            for number, path in enumerate(photos):
                writer.write({"__key__": str(number), "jpg": path.read_bytes(), "cls": 0})

    return _once(work / f"tars-{shards}", write)


def _parquet(work):
    def write(folder, photos):
        import datasets

        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["all"]))
        for part in range(SHARDS):
            rows = [{"image": {"bytes": path.read_bytes(), "path": None}, "label": 0} for path in photos[part::SHARDS]]
            datasets.Dataset.from_list(rows, features).to_parquet(f"{folder}/{part}.parquet", batch_size=100)

    return _once(work / "parquet", write)


def _ours(kind, files):
    return Loader(kind(files, RandomResizedCrop(SIZE)), BATCH, True, num_workers=WORKERS)


def ours_tar(work, shards=SHARDS):
    return _ours(TarImages, _tars(work, shards))


def ours_parquet(work):
    return _ours(ParquetImages, _parquet(work))


def _transform():
    """From a file's bytes or a Pillow image to uint8, as ours gives."""
    from torchvision import transforms as t

    steps = t.Compose([t.RandomResizedCrop(SIZE), t.RandomHorizontalFlip(), t.PILToTensor()])
    return lambda image: steps((Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).convert("RGB"))


def _stock(dataset, **options):
    return DataLoader(dataset, BATCH, num_workers=WORKERS, persistent_workers=True, **options)


def webdataset(work):
    from webdataset import WebDataset

    shards = WebDataset(sorted(map(str, _tars(work).glob("*.tar"))), shardshuffle=SHARDS)
    return _stock(shards.shuffle(256).to_tuple("jpg", "cls").map_tuple(_transform(), int))


def datasets(work):
    from datasets import Dataset

    table = Dataset.from_parquet(sorted(map(str, _parquet(work).iterdir())), cache_dir=str(work / "datasets"))
    transform = _transform()
    table.set_transform(lambda rows: {0: list(map(transform, rows["image"])), 1: rows["label"]})
    return _stock(table, shuffle=True)


def litdata(work):
    from litdata import StreamingDataset
    from litdata.streaming import Cache

    def write(folder, photos):
        cache = Cache(str(folder), chunk_bytes="64MB")
        for number, path in enumerate(photos):
            cache[number] = {"image": path.read_bytes(), "label": 0}
        cache.done()
        cache.merge()

    class Photos(StreamingDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return transform(sample["image"]), sample["label"]

    transform = _transform()
    return _stock(Photos(str(_once(work / "litdata", write)), shuffle=True))


def _timed(function):
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def _serve(root, pipe):
    with FileServer(root, LATENCY) as server:
        pipe.send(server.url)
        while (asked := pipe.recv()) is not None:
            (server.latency, period), count = asked, itertools.count(1)
            server.fault = lambda *_, period=period, count=count: 503 if period and next(count) % period == 0 else None
            pipe.send(server.sent)


class _Epochs(NamedTuple):
    seconds: float
    sums: list
    bytes_sent: int
    # CPU seconds of this process, of its full garbage collections, and of the server.
    cpu: float
    collecting: float
    server_cpu: float


def _remote(work):
    """The server is another process, on the same cores."""
    folder, (ours, theirs) = _tars(work), multiprocessing.Pipe()
    TarImages(folder).write_indexes()
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(folder, theirs), daemon=True)
    server.start()
    url = f"{ours.recv()}/{{000..{SHARDS - 1:03}}}.tar"
    collections = []
    gc.callbacks.append(lambda _, about: about["generation"] == 2 and collections.append(time.thread_time()))

    def cpu_times():
        collecting = sum(collections[1::2]) - sum(collections[::2])
        return numpy.array([time.process_time(), collecting, sum(psutil.Process(server.pid).cpu_times()[:2])])

    def epochs(files, fail_every=0, latency=LATENCY):
        loader = Loader(TarImages(files, RandomResizedCrop(SIZE)), BATCH, True, num_workers=WORKERS, seed=0)
        batches = itertools.chain.from_iterable([loader] * EPOCHS)
        ours.send((latency, fail_every))
        sent, times = ours.recv(), cpu_times()
        seconds, sums = _timed(lambda: [images[:, :, ::16, ::16].sum().item() for images, _ in batches])
        ours.send((0, 0))
        return _Epochs(seconds, sums, ours.recv() - sent, *(cpu_times() - times))

    epochs(folder)
    local, remote, failing, near = epochs(folder), epochs(url), epochs(url, 20), epochs(url, latency=0)
    ours.send(None)
    assert local.sums == remote.sums == failing.sums, "the batches differ"
    sizes = [path.stat().st_size for path in work.glob("photos/*/*")] * EPOCHS
    milliseconds = 1000 / len(sizes)
    return {
        "Local shards, from a store with 20 ms of latency": local.seconds / remote.seconds,
        "The same with no latency": local.seconds / near.seconds,
        "The same when one request in 20 fails": local.seconds / failing.seconds,
        "Bytes fetched over bytes used": remote.bytes_sent / sum(sizes),
        "CPU ms for a local sample": local.cpu * milliseconds,
        "CPU ms more for its request": (remote.cpu - remote.collecting - local.cpu) * milliseconds,
        "CPU ms more for full garbage collections": remote.collecting * milliseconds,
        "CPU ms of the server": remote.server_cpu * milliseconds,
    }


def _open_table(path):
    return ImageTable(path, path="img_path", label="label")


def _first_parquet_batch(path):
    return next(iter(Loader(ParquetImages(path, RandomResizedCrop(8), label=None), BATCH, True, num_workers=0)))


def _peak_rise(function, path):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    before = peak()
    function(path)
    return (peak() - before) / path.stat().st_size


def _peak_over_size(function, path):
    """In a new process, so that it includes importing pyarrow."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak_rise, (function, path))


def _write_table(path, rows, classes, line):
    with open(path, "w") as file:
        file.write("img_path,label\n")
        file.writelines(line.format(n, n % classes) for n in range(rows))
    return path


def _over_pandas(title, path):
    """Each time is the median of three, taken in turn."""
    import pandas

    rounds = []
    for _ in range(3):
        path.touch()  # So that each start is a first one.
        time.sleep(0.02)
        start, index = _timed(lambda: IndexFile(path, ("img_path", "label")))
        others = (lambda: _open_table(path), lambda index=index: index.targets, lambda: pandas.read_csv(path))
        rounds.append([start, *(_timed(function)[0] for function in others)])
    start, table, targets, base = numpy.median(rounds, 0)
    return {
        f"{title}: seconds for pandas.read_csv": base,
        f"{title}: ImageTable over pandas": table / base,
        f"{title}: IndexFile over pandas": start / base,
        f"{title}: its targets over pandas": targets / base,
        f"{title}: its second start over pandas": _timed(lambda: IndexFile(path, ("img_path", "label")))[0] / base,
    }


def _tables(scratch):
    imagenet = "train/n{1:08}/n{1:08}_{0}.JPEG,n{1:08}\n"
    quoted = _write_table(scratch / "quoted.csv", 1_000_000, 99, '"images/{0:08}.jpg","kind, {1}"\n')
    plain = _write_table(scratch / "plain.csv", 1_000_000, 1000, imagenet)
    large = _write_table(scratch / "large.csv", 10_000_000, 1000, imagenet)
    return {
        **_over_pandas("A million quoted rows", quoted),
        **_over_pandas("A million plain rows", plain),
        **_over_pandas("Ten million plain rows", large),
        "A million quoted rows: ImageTable's peak memory over the file": _peak_over_size(_open_table, quoted),
        "A million plain rows: ImageTable's peak memory over the file": _peak_over_size(_open_table, plain),
        "Ten million plain rows: ImageTable's peak memory over the file": _peak_over_size(_open_table, large),
    }


def _large_row_groups(scratch):
    import pyarrow.parquet

    noise, path = numpy.random.default_rng(0), scratch / "large.parquet"
    images = [encode(Image.fromarray(noise.integers(0, 256, (104, 104, 3), numpy.uint8)), "BMP") for _ in range(8000)]
    pyarrow.parquet.write_table(pyarrow.table({"image": images}), path, row_group_size=1000)
    return {"8 row groups: a first batch's peak memory over the file": _peak_over_size(_first_parquet_batch, path)}


def _bytes_for_a_shard(work):
    folders, held = [_tars(work, shards) for shards in (SHARDS, 10 * SHARDS)], []
    tracemalloc.start()
    for folder in folders:
        before, dataset = tracemalloc.get_traced_memory()[0], TarImages(folder)
        held.append((tracemalloc.get_traced_memory()[0] - before, dataset))
    tracemalloc.stop()
    return (held[1][0] - held[0][0]) / (len(held[1][1].files) - len(held[0][1].files))


def measure(work):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LIT_PREFETCH_CACHE"] = scratch
        return {
            **_remote(work),
            "Bytes of memory for each added shard": _bytes_for_a_shard(work),
            **_tables(Path(scratch)),
            **_large_row_groups(Path(scratch)),
        }
