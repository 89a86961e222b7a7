"""The photos in tar shards, Parquet and behind a slow server; and the start on large indexes."""

import io
import itertools
import multiprocessing
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.loaders import BATCH, LATENCY, SIZE, WORKERS
from lit_prefetch import Loader
from lit_prefetch.datasets import ImageTable, IndexFile, ParquetImages, TarImages
from lit_prefetch.images import RandomResizedCrop
from tests.storage.servers import FileServer

SHARDS = 8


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


def _remote(work):
    """The server is another process, on the same cores."""
    folder, (ours, theirs) = _tars(work), multiprocessing.Pipe()
    TarImages(folder).write_indexes()
    multiprocessing.get_context("spawn").Process(target=_serve, args=(folder, theirs), daemon=True).start()
    url = f"{ours.recv()}/{{000..{SHARDS - 1:03}}}.tar"

    def epoch(files, fail_every=0, latency=LATENCY):
        loader = Loader(TarImages(files, RandomResizedCrop(SIZE)), BATCH, True, num_workers=WORKERS, seed=0)
        ours.send((latency, fail_every))
        before = ours.recv()
        seconds, sums = _timed(lambda: [images[:, :, ::16, ::16].sum().item() for images, _ in loader])
        ours.send((0, 0))
        return seconds, sums, ours.recv() - before

    epoch(folder)
    local, remote, failing = epoch(folder), epoch(url), epoch(url, 20)
    near = epoch(url, latency=0)
    ours.send(None)
    assert local[1] == remote[1] == failing[1], "the batches differ"
    return {
        "Local shards, from a store with 20 ms of latency": local[0] / remote[0],
        "The same with no latency": local[0] / near[0],
        "The same when one request in 20 fails": local[0] / failing[0],
        "Bytes fetched over bytes used": remote[2] / sum(path.stat().st_size for path in work.glob("photos/*/*")),
    }


def _starts(scratch):
    import pandas

    lines, table = scratch / "lines.csv", scratch / "table.csv"
    with open(lines, "w") as file:
        file.writelines(f"images/{n:08}.jpg,a photo of {n}\n" for n in range(10_000_000))
    table.write_text("img_path,label\n" + "".join(f'"images/{n:08}.jpg","kind, {n % 99}"\n' for n in range(1_000_000)))
    first, second = (_timed(lambda: IndexFile(lines))[0] for _ in range(2))
    pandas.read_csv(table, nrows=9)
    base = _timed(lambda: pandas.read_csv(table))[0]
    start, index = _timed(lambda: IndexFile(table, ("img_path", "label")))
    return {
        "Time of a second start on ten million lines, over the first": second / first,
        "Seconds for the first start on ten million lines": first,
        "Seconds for pandas.read_csv on a million quoted rows": base,
        "Time over pandas.read_csv: IndexFile on a million quoted rows": start / base,
        "Time over pandas.read_csv: their targets": _timed(lambda: index.targets)[0] / base,
        "Time over pandas.read_csv: ImageTable": _timed(lambda: ImageTable(table, path="img_path", label="label"))[0]
        / base,
    }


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
            **_starts(Path(scratch)),
        }
