"""What a release must keep, as plain values. `python -m tests.release.observe FILE` writes them.

Each JSON file here was written with the package of the commit that names it, and is never written again.
"""

import codecs
import gzip
import hashlib
import importlib
import inspect
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from omegaconf import OmegaConf
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, TensorDataset

import lit_prefetch
from lit_prefetch import CombinedSources, Loader, Prefetcher, datasets, images, sample_rng
from lit_prefetch import samplers as s
from tests.helpers import Numbers, Stream, example, framed, plain, write_folder
from tests.samplers.cases import CASES, InFiles

LARGE = 70_001
MODULES = ["", *".dali .datasets .diagnose .images .pytorch_lightning .samplers .tensors .threads".split()]
# The methods and attributes that a release's docs show. Any other may change.
DOCUMENTED_MEMBERS = """
batch_indices batch_padding batch_sampler batch_size close collate_fn dataset drop_last eval_batch_sampler fields
flip height image_sizes indices load_state_dict multiprocessing_context num_workers persistent_workers pin_memory
predict_dataloader prefetch_factor read reset sampler set_epoch setup size state_dict targets test_dataloader
thread_safe timeout train_dataloader val_dataloader views width worker_init_fn worker_type write write_indexes
""".split()
ORDERS = {
    **CASES,
    "weighted_once": lambda: (Numbers(40), s.Weighted(range(40), replacement=False)),
    "multi_level_endless": lambda: (InFiles(27), s.MultiLevel(files_at_once=2, endless=True)),
    "large_shuffle": lambda: (Numbers(LARGE), s.Shuffle()),
    "large_replicated": lambda: (Numbers(LARGE), s.Replicated()),
    "large_multi_fold": lambda: (Numbers(LARGE), s.MultiFold(2)),
    "large_multi_level": lambda: (InFiles(LARGE), s.MultiLevel(files_at_once=2)),
    "large_weighted": lambda: (Numbers(LARGE), s.Weighted()),
    "large_identity": lambda: (Numbers(LARGE), s.Identity(2, labels=np.arange(LARGE) // 3)),
    "large_buckets": lambda: (Numbers(LARGE), s.AspectBuckets([(8, 16), (16, 8)])),
    "large_mixture": lambda: ({"a": Numbers(LARGE), "b": Numbers(9, first=-9)}, s.Mixture({"a": 3, "b": 1})),
}


def short(value):
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:16]


class Calls:
    def __init__(self, function, size=48):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def orders():
    found = {}
    for (name, case), world in itertools.product(ORDERS.items(), (1, 3)):
        batches = []
        for rank, epoch in itertools.product(range(world), (0, 3)):
            data, sampler = case()
            size = 2 if world > 1 else 4
            loader = Loader(data, size, sampler=sampler, seed=11, rank=rank, world_size=world)
            loader.set_epoch(epoch)
            batches.append(plain(list(itertools.islice(loader, 30))))
        found[f"{name} on {world}"] = short(batches)
    return found


def view_of(crop, size):
    view = crop.views(size)[0] if hasattr(crop, "views") else crop._choose(size, 1)  # The release had no `views`.
    return [*view[:4], *view.scaled, *view.window, *view.size, int(view.flip)]


def crops():
    sizes = [(375, 500), (500, 333), (17, 900), (1, 1), (2400, 3000), (1, 60_000)]
    chosen = {
        "random": images.RandomResizedCrop(224),
        "narrow": images.RandomResizedCrop((32, 48), 0.2, scale=(0.5, 0.9), ratio=(0.2, 0.4)),
        "center": images.CenterCrop(224),
        "oblong": images.CenterCrop((32, 80), 40),
    }
    buckets = s.AspectBuckets([(8, 16), (16, 8)], sizes=sizes * 8)
    found = {}
    for (name, crop), sampler in itertools.product(chosen.items(), (s.Shuffle(), buckets)):
        data = Calls(lambda n, crop=crop: [view_of(crop, sizes[n % 6]) for _ in range(2)])
        views = list(Loader(data, 8, sampler=sampler, seed=5, collate_fn=list))
        found[f"{name}, {type(sampler).__name__}"] = [views[0][0][0], short(views)]
    return found


class Drawing(Stream):
    def __iter__(self):
        return (int(sample_rng().bit_generator.random_raw()) >> 1 for _ in range(self.size))


def draws():
    def raw(_):
        return int(sample_rng().bit_generator.random_raw()) >> 1

    def noise(batch):
        # Versions of torch differ on whether `randint(1 << 30)` takes 32 or 64 bits from the generator.
        return torch.randint(1 << 62, (1,)).item() % (1 << 30)

    return {
        "sample_rng": plain(list(Loader(Calls(raw, 4), 2, seed=5))),
        "torch": plain(list(Loader(Calls(noise, 4), 2, seed=5))),
        "collate": list(Loader(range(4), 2, seed=5, collate_fn=raw)),
        "stream": plain(list(Loader(Drawing(4), 2, seed=5))),
        "device": list(Prefetcher(Loader(range(4), 2, seed=5), "cpu", device_transform=noise)),
        "replacement": plain(next(iter(Loader(Numbers(40, bad=[1]), 4, seed=5, max_bad_samples=1)))),
    }


def write_sources():
    """Their bytes depend on no library's version."""
    Path("index.txt").write_text("cat/0.jpg,a cat\ndog/1.jpg,a dog, asleep\n")
    Path("wide.txt").write_bytes(codecs.BOM_UTF16_LE + "cat/0.jpg,café\r\n".encode("utf-16-le"))
    Path("index.json").write_text(json.dumps({"index_level": 1, "list": [["cat/0.jpg", "café"]]}))
    records = framed([example({"image/encoded": [b"x" * n], "image/class/label": [n]}) for n in range(1, 6)])
    Path("records").write_bytes(records)
    Path("records.gz").write_bytes(gzip.compress(records))


def states():
    write_sources()
    folder = datasets.ImageFolder(write_folder(Path("data").absolute()), images.CenterCrop(8))
    data = {
        "folder": folder,
        "subset": Subset(folder, [3, 1]),
        "concat": ConcatDataset([folder, Numbers(3)]),
        "index": datasets.IndexFile("index.txt"),
        "json": datasets.IndexFile("index.json"),
        "records": datasets.TFRecords("records"),
        "record images": datasets.TFRecordImages("records"),
        "tensors": TensorDataset(torch.ones(3)),
        "stream": Stream(3),
    }
    loaders = {name: Loader(dataset, 2, seed=1) for name, dataset in data.items()}
    loaders["combined"] = CombinedSources({"a": loaders["folder"], "b": loaders["index"]}, seed=1)
    own_shard = DistributedSampler(range(9), 2, 1)
    loaders["sharded"] = Loader(Numbers(9), 2, sampler=own_shard, seed=1, rank=1, world_size=2)
    for name, case in ORDERS.items():
        dataset, sampler = case()
        loaders[name] = Loader(dataset, 4, sampler=sampler, seed=1)
        next(iter(loaders[name]))
    return {name: loader.state_dict() for name, loader in loaders.items()}


def dali_state():
    from lit_prefetch.dali import DaliTFRecords

    write_sources()
    return DaliTFRecords("records", images.CenterCrop(8), shuffle=True, shuffle_buffer=4, seed=1).state_dict()


def caches():
    from lit_prefetch.app.shapes import shapes_folder

    def key(*parts):
        text = "\0".join(map(str, parts)).encode()
        return f"{int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), 'little') >> 1:016x}"

    write_sources()
    datasets.IndexFile("wide.txt"), datasets.IndexFile("index.json"), datasets.TFRecords(["records", "records.gz"])
    root, found = Path(os.environ["LIT_PREFETCH_CACHE"]), {}
    for name in ("wide.txt", "index.json", "records", "records.gz"):
        status = os.stat(name)
        place = f"{key(os.path.abspath(name))}/{key(status.st_size, f'{status.st_mtime_ns}-{status.st_ctime_ns}')}"
        for file in root.rglob(place):
            found[f"{file.parent.parent.relative_to(root)} of {name}"] = short(file.read_bytes())
    shapes = shapes_folder()
    found[shapes.name] = short(sorted(str(file.relative_to(shapes)) for file in shapes.rglob("*.jpg")))
    return found


def parameters(function):
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """The public functions and classes, and those of their members that the docs show."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"lit_prefetch{suffix}")
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            found[label] = [] if name in ("DataError", "PrefetchWarning") else parameters(value)
            for kind in value.__mro__[::-1] if inspect.isclass(value) else ():
                for member, item in vars(kind).items() if kind.__module__.startswith("lit_prefetch") else ():
                    if member in DOCUMENTED_MEMBERS:
                        found[f"{label}.{member}"] = parameters(item)[1:] if inspect.isfunction(item) else []
    return found


def config():
    root = Path(lit_prefetch.__file__).parent.parent / "conf"
    return {
        file.relative_to(root).as_posix(): OmegaConf.to_container(OmegaConf.load(file))
        for file in sorted(root.rglob("*.yaml"))
    }


if __name__ == "__main__":
    target, found = Path(sys.argv[1]).absolute(), {}
    for subject in (orders, crops, draws, states, dali_state, caches, signatures, config):
        os.chdir(tempfile.mkdtemp())
        os.environ["LIT_PREFETCH_CACHE"] = os.path.abspath("cache")
        found[subject.__name__] = subject()
    target.write_text(json.dumps(found, indent=1) + "\n")
