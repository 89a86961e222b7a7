"""What is run, and what is compared with what. `python -m benchmarks.cases NAME WORK SECONDS` runs one."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

LOADERS = {
    "ours": ("ours", {}),
    "dali": ("dali", {}),
    "torchvision_io": ("torchvision_io", {}),
    "pillow": ("pillow", {}),
    "spdl": ("spdl", {}),
    "release": ("ours", {}),
    "turboloader": ("turboloader", {}),
    "ours_normalized": ("ours_normalized", {}),
    "ours_cache": ("ours", {"cache": "8GB"}),
    "ours_half_cache": ("ours", {"cache": "350MB"}),
    "ours_tfrecord": ("ours_tfrecord", {}),
    "dali_tfrecord": ("dali", {"tfrecord": True}),
    "ours_tenfold": ("ours", {"folder": "tenfold"}),
    "ours_large": ("ours", {"folder": "large"}),
    "dali_large": ("dali", {"folder": "large"}),
    "torchvision_io_large": ("torchvision_io", {"folder": "large"}),
    "ours_tensors": ("ours_small", {}),
    "stock_tensors": ("stock_small", {}),
    "ours_list": ("ours_small", {"own_class": True}),
    "stock_list": ("stock_small", {"own_class": True}),
    "ours_latency": ("ours_latency", {}),
    "stock_latency": ("stock_latency", {"workers": 16}),
    "stock_latency_64": ("stock_latency", {"workers": 64}),
}
STORED = {
    **{name: (name, {}) for name in ("ours_tar", "ours_parquet", "webdataset", "datasets", "litdata")},
    "ours_many_tars": ("ours_tar", {"shards": 80}),
}
TOKENS = {
    **{name: (name, {}) for name in ("ours_tokens", "memmap_tokens", "litdata_tokens")},
    "memmap_tokens_workers": ("memmap_tokens", {"workers": 2}),
    "litdata_tokens_workers": ("litdata_tokens", {"workers": 2}),
}
# These suites also give figures that are ratios already.
FIGURES = ("gil", "gpu_host", "recorded", "storage", "cheap", "step", "advice")


class Comparison(NamedTuple):
    title: str
    ours: str
    peer: str
    target: float | None = None
    # Which of the two runs' rates are compared.
    rate: str = "rate"


class Script(NamedTuple):
    title: str
    # Its key in `fused.SCRIPTS`.
    name: str
    target: float | None = None
    cached_target: float | None = None

    def callback_over_stock(self):
        return Comparison(f"fit: {self.title}", f"ours:{self.name}", f"stock:{self.name}", self.target)

    def later_epochs_over_stock(self):
        title = f"cache=, later epochs: {self.title}"
        return Comparison(title, f"cached:{self.name}", f"stock:{self.name}", self.cached_target, "later_epochs")

    def first_epoch_over_callback(self):
        title = f"first epoch, against no cache: {self.title}"
        return Comparison(title, f"cached:{self.name}", f"ours:{self.name}", 0.9, "first_epoch")


SCRIPTS = (
    Script("Own Pillow dataset; crop and flip", "own_dataset", 1.6, 3),
    Script("The same; Resize and CenterCrop", "own_validation", 1.8, 4),
    Script("torchvision's ImageFolder; crop and flip", "classic", 1.8),
    Script("torchvision's reference recipe", "reference_recipe", 1.45, 2.3),
    Script("timm's loader with RandAugment", "timm", 1.8, 2.5),
    Script("lightly's SimCLR", "simclr", 1.6, 2),
    Script("Hugging Face datasets; crop and flip", "hugging_face_images"),
    Script("12-megapixel phone photos with exif_transpose", "phone_photos"),
    Script("PNG photos; crop and flip", "png"),
    Script("Segmentation: a photo and its mask", "segmentation"),
    Script("Detection: lists of whole photos", "detection"),
    Script("v2 transforms after ToImage", "tensor_steps"),
    Script("OpenCV with albumentations", "albumentations", 0.97, 2),
    Script("32 x 32 arrays", "small_arrays", 0.97),
)

SUITES = {
    "photos": [
        Comparison("Our first release", "ours", "release", 1.35),
        Comparison("DALI on the CPU", "ours", "dali", 1.6),
        Comparison("DataLoader, torchvision.io, uint8", "ours", "torchvision_io", 1.7),
        Comparison("DataLoader, Pillow, float", "ours", "pillow", 2.7),
        Comparison("TurboLoader, both giving normalised floats", "ours_normalized", "turboloader", 1.2),
        Comparison("SPDL", "ours", "spdl"),
        Comparison("DALI, our later epochs with cache=", "ours_cache", "dali", 6),
        Comparison("DALI, both from TFRecord", "ours_tfrecord", "dali_tfrecord", 1.3),
    ],
    "other": [
        Comparison("Pillow, with our Normalize on the CPU too", "ours_normalized", "pillow"),
        Comparison("No cache, against one for half the set", "ours_half_cache", "ours"),
        Comparison("The photos once, against ten times the data", "ours_tenfold", "ours"),
        Comparison("DALI, 12 megapixels", "ours_large", "dali_large"),
        Comparison("torchvision.io, 12 megapixels", "ours_large", "torchvision_io_large"),
        Comparison("DataLoader with 16 workers, 20 ms latency", "ours_latency", "stock_latency"),
        Comparison("DataLoader with 64 workers, 20 ms latency", "ours_latency", "stock_latency_64"),
    ],
    "fuse": [
        *(script.callback_over_stock() for script in SCRIPTS),
        Comparison("fit: our ImageFolder in place of torchvision's", "ours:our_dataset", "stock:classic", 1.8),
    ],
    "cache": [
        *(script.later_epochs_over_stock() for script in SCRIPTS),
        *(script.first_epoch_over_callback() for script in SCRIPTS),
    ],
    "storage": [
        Comparison("Our ImageFolder, from tar shards", "ours_tar", "ours", 0.9),
        Comparison("Our ImageFolder, from Parquet", "ours_parquet", "ours", 0.9),
        Comparison("webdataset, both from tar shards", "ours_tar", "webdataset", 2),
        Comparison("datasets, both from Parquet", "ours_parquet", "datasets", 2),
        Comparison("litdata on its own format, ours from tar shards", "ours_tar", "litdata", 1.5),
        Comparison("8 shards, from 80", "ours_many_tars", "ours_tar"),
    ],
    "cheap": [
        *(
            Comparison(f"fit: {title}", f"ours:{name}", f"stock:{name}", target)
            for title, name, target in (
                ("own dataset of rows in tensors", "tensor_rows", 0.95),
                ("own dataset of rows in arrays", "array_rows", 0.95),
                ("own dataset that scales each row", "scaled_rows", 0.95),
                ("own dataset that adds noise to each row", "noisy_rows", None),
                ("own dataset of rows in tensors, at batch size 64", "small_batches", None),
                ("TensorDataset after random_split", "split", 5),
                ("StackDataset", "stacked", 5),
                ("Hugging Face dataset in torch format", "hugging_face", 3),
                ("ParquetRecords", "parquet_rows", None),
            )
        ),
        Comparison("DataLoader, small samples in a TensorDataset", "ours_tensors", "stock_tensors"),
        Comparison("DataLoader, small samples in a list", "ours_list", "stock_list", 0.9),
        Comparison("Tokens: a dataset on np.memmap", "ours_tokens", "memmap_tokens", 1),
        Comparison("Tokens: the same with two workers", "ours_tokens", "memmap_tokens_workers", 1),
        Comparison("Tokens: litdata's TokensLoader", "ours_tokens", "litdata_tokens", 1),
        Comparison("Tokens: litdata with two workers", "ours_tokens", "litdata_tokens_workers", 1),
    ],
    "media": [
        *(
            Comparison(f"cached, later epochs: {title}", f"cached:{name}", f"stock:{name}", 3, "later_epochs")
            for title, name in (("audio", "audio"), ("video", "videos"), ("volumes", "scans"))
        ),
        Comparison("cached, later epochs: volumes, against MONAI", "cached:scans", "monai:scans", 1, "later_epochs"),
        Comparison("The same, with copy_cache=False", "cached:scans", "monai_without_copies:scans", 1, "later_epochs"),
        *(
            Comparison(f"cached, first epoch: {title}", f"cached:{name}", f"stock:{name}", None, "first_epoch")
            for title, name in (("audio", "audio"), ("video", "videos"), ("volumes", "scans"))
        ),
    ],
    "advice": [],
    "step": [],
    "gil": [],
    "gpu_host": [],
    "recorded": [],
    "fit": [
        Comparison(title, f"ours:{name}", f"stock:{name}", target)
        for title, name, target in (
            ("fit: load and step take 20 ms each", "balanced", 1.89),
            ("fit: free data, 5 ms step", "free_data", 0.97),
            ("fit: resume=True against the callback alone; free data, 5 ms step", "resumable", None),
            ("fit: pure-Python loader, 3,000 small operations", "python_bound", 0.95),
            ("fit: short epochs, against persistent workers", "short_epochs", 1.15),
            ("fit: a convnet on the CPU, against Pillow", "convnet", None),
        )
    ],
}


def run(name, work, seconds):
    os.environ["LIT_PREFETCH_CACHE"] = str(work / "cache")
    if ":" in name:
        side, case = name.split(":")
        if case in (cheap := import_module("benchmarks.cheap")).DATASETS:
            return cheap.fit(case, work, side == "ours")
        if case in (scripts := import_module("benchmarks.fused")).SCRIPTS:
            return scripts.measure(case, work, side)
        if case in (media := import_module("benchmarks.media")).RECIPES:
            return media.measure(case, work, side)
        return getattr(import_module("benchmarks.fit"), case)(work, side == "ours")
    if name in FIGURES:
        return import_module(f"benchmarks.{name}").measure(work)
    if name == "release":
        sys.path.insert(0, str(work / "release"))
    loaders = import_module("benchmarks.loaders")
    if name == "error":
        return {folder: loaders.error_against_pillow(work, folder) for folder in ("photos", "large")}
    home = loaders
    if name in STORED:
        home = import_module("benchmarks.storage")
    elif name in TOKENS:
        home = import_module("benchmarks.cheap")
    function, options = (LOADERS | STORED | TOKENS)[name]
    return loaders.measure(getattr(home, function), work, seconds, **options)


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))), flush=True)
    os._exit(0)  # Some peers do not stop their threads.
