"""The targets of ``conf/data``. Each takes plain values, and gives other options to the DataModule."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from hydra.utils import instantiate
from torch.utils.data import Subset

from lit_prefetch._core.keys import Indices, shuffled
from lit_prefetch._core.unlabelled import UNLABELLED
from lit_prefetch._lightning.public import PrefetchDataModule
from lit_prefetch._storage import files
from lit_prefetch._storage.store import Store
from lit_prefetch.app.shapes import shapes_folder
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import (
    ImageFolder,
    ImageTable,
    IndexFile,
    ParquetImages,
    TarImages,
    TFRecordImages,
    TokenFiles,
)
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.datasets.image_folder import subfolders
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from lit_prefetch.images.crops import Crop
from lit_prefetch.samplers import Mixture, Shuffle

_SPLITS = ("train", "val", "test", "predict")
_STORE_OPTIONS = ("storage_options", "retries", "read_timeout", "disk_cache")
_LIMITS = ("max_pixels", "max_line", "max_sample", "max_row_group", "max_inflated", "max_shards")


def _is_config(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def _build(value: Any) -> Any:
    """Objects from plain configs. ``_target_: null`` is a place left open for an override."""
    if _is_config(value):
        if value["_target_"] is None and len(value) > 1:
            raise ValueError(f"{sorted(set(value) - {'_target_'})} were given without a _target_")
        return None if value["_target_"] is None else instantiate(value, _convert_="all")
    if isinstance(value, Mapping):
        return {key: _build(item) for key, item in value.items()}
    return [_build(item) for item in value] if isinstance(value, list) else value


def _sampler(config: Any) -> Any:
    """Build a sampler from its config. A user's stays a function, as it may need the dataset or the rank."""
    if not _is_config(config):
        return config
    if config.get("samplers"):
        inner = {name: _sampler(value) for name, value in config["samplers"].items()}
        return instantiate({**config, "samplers": None}, _convert_="all", _partial_=True)(samplers=inner)
    ours = str(config["_target_"]).startswith("lit_prefetch.")
    return instantiate(config, _convert_="all", _partial_=not ours)


def _datamodule(
    splits: Callable[[], tuple[Any, Any]], options: dict[str, Any], cache: int | str | None, normalize: bool = True
) -> Any:
    """The built-in train and val splits, unless the config has a user's own train set.

    ``splits`` gives ``cache`` to the built-in train set. For a user's own, the DataModule takes it.
    """
    sampler = _sampler(options.pop("sampler", None))
    options = _build(options)
    configured = {name: options.pop(name, None) for name in _SPLITS}
    given = {name: split for name, split in configured.items() if split is not None}
    if "train" in given:
        options["cache"] = cache
    else:
        built = dict(zip(_SPLITS, splits(), strict=False))
        if normalize:
            stages = [name for name in _SPLITS if name not in given and (name == "train" or "val" not in given)]
            options.setdefault("device_transform", dict.fromkeys(stages, Normalize()))
        given = built | given
    held_out = given.get("val")
    options |= {"test": held_out, "predict": held_out} | given
    return PrefetchDataModule(sampler=sampler, **options)


def _required(name: str, value: object, example: str) -> Any:
    if value is None:
        raise ValueError(f"data.{name} is not set; add data.{name}={example}")
    return value


def _storage(options: dict[str, Any]) -> dict[str, Any]:
    """Takes out the options that are the dataset's."""
    return {key: options.pop(key) for key in (*_STORE_OPTIONS, *_LIMITS) if key in options}


def _held_out(labels: Indices, fraction: float) -> Any:
    """Return a mask of the validation samples. It is the same in every run, and leaves each class a training image."""
    if not 0 <= fraction < 1:
        raise ValueError(f"data.val_fraction must be from 0 to below 1, not {fraction}")
    order = shuffled(0, len(labels))
    order = order[labels[order] != UNLABELLED]
    held = np.zeros(len(labels), bool)
    order = order[np.argsort(labels[order], kind="stable")]
    for members in np.split(order, np.cumsum(np.bincount(labels[order]))[:-1]):
        if fraction and len(members) > 1:
            held[members[: min(len(members) - 1, max(1, round(len(members) * fraction)))]] = True
    return held


def _divided(train: Any, for_val: Callable[[], Any], fraction: float) -> tuple[Any, Any]:
    if train.targets.ndim > 1:
        raise ValueError("data.val_fraction needs one column of labels; set data.val_table")
    if not train.classes:  # Unlabelled, so all of it is there to be predicted.
        return train, for_val()
    held = _held_out(train.targets, fraction)
    trained = ~held & (train.targets != UNLABELLED)
    if trained.all():
        return train, None
    rows: Any = np.arange(len(train))
    return Subset(train, rows[trained]), Subset(for_val(), rows[held]) if held.any() else None


def _folders(
    root: str, fraction: float, train_crop: Crop, val_crop: Crop, cache: int | str | None, **storage: Any
) -> tuple[Any, Any]:
    store = Store(**{key: storage[key] for key in _STORE_OPTIONS if key in storage})
    root = files.absolute(root)
    inside = subfolders(store, root)
    val_root = next((files.join(root, name) for name in ("val", "valid", "validation") if name in inside), None)
    train_root = files.join(root, "train") if "train" in inside else root
    if "train" in inside and not subfolders(store, train_root):  # The class of that name, as in CIFAR-100.
        train_root = root
        val_root = None
    train = ImageFolder(train_root, train_crop, cache, **storage)
    if val_root is not None and train_root != root:
        return train, ImageFolder(val_root, val_crop, classes=train.classes, **storage)
    return _divided(train, lambda: ImageFolder(train_root, val_crop, **storage), fraction)


def demo(image_size: int = 32, cache: int | str | None = None, **options: Any) -> Any:
    crops = RandomResizedCrop(image_size, scale=(0.6, 1.0)), CenterCrop(image_size)
    return _datamodule(lambda: _folders(str(shapes_folder()), 0, *crops, cache), options, cache)


def image_folder(
    root: str | None = None,
    val_fraction: float = 0.1,
    image_size: int = 224,
    cache: int | str | None = None,
    **options: Any,
) -> Any:
    crops = (RandomResizedCrop(image_size), CenterCrop(image_size))
    storage = _storage(options)
    return _datamodule(
        lambda: _folders(str(_required("root", root, "FOLDER")), val_fraction, *crops, cache, **storage), options, cache
    )


def index_file(
    path: str | None = None,
    val_path: str | None = None,
    sources: Mapping[str, str] | None = None,
    fields: Sequence[str] = ("img_path", "prompt"),
    delimiter: str | None = None,
    path_prefix: str = "",
    prompt_prefix: str = "",
    encoding: str | None = None,
    header: bool | None = None,
    image_size: int = 224,
    cache: int | str | None = None,
    **options: Any,
) -> Any:
    storage = _storage(options)

    def index(file: str, **crop: Any) -> IndexFile:
        return IndexFile(
            file,
            fields,
            delimiter,
            path_prefix,
            prompt_prefix=prompt_prefix,
            encoding=encoding,
            header=header,
            **crop,
            **storage,
        )

    def splits() -> tuple[Any, Any]:
        training = {"transform": RandomResizedCrop(image_size), "cache": cache}
        val = None if val_path is None else index(val_path, image_size=image_size)
        if sources:
            if path is not None:
                raise ValueError("set data.path or data.sources, not both")
            return {name: index(file, **training) for name, file in sources.items()}, val
        return index(_required("path", path, "FILE"), **training), val

    datamodule = _datamodule(splits, options, cache)
    if sources and not isinstance(datamodule.sampler, Mixture):
        raise ValueError("data.sources needs sampler=mixture, with a weight for each source")
    return datamodule


def tfrecord(
    train_files: Files | None = None,
    val_files: Files | None = None,
    image_size: int = 224,
    image_key: str = "image/encoded",
    label_key: str = "image/class/label",
    label_offset: int = 0,
    cache: int | str | None = None,
    **options: Any,
) -> Any:
    kind = partial(TFRecordImages, label_offset=label_offset, image_key=image_key, label_key=label_key)
    return _shards(kind, train_files, val_files, image_size, cache, **options)


def _shards(
    kind: Callable[..., Any],
    /,
    train_files: Files | None = None,
    val_files: Files | None = None,
    image_size: int = 224,
    cache: int | str | None = None,
    **options: Any,
) -> Any:
    images = partial(kind, **_storage(options))

    def splits() -> tuple[Any, Any]:
        train = images(_required("train_files", train_files, "GLOB"), RandomResizedCrop(image_size), cache=cache)
        same = {"classes": train.classes} if getattr(train, "classes", None) else {}
        return train, None if val_files is None else images(val_files, CenterCrop(image_size), **same)

    return _datamodule(splits, options, cache)


def tar(*, image: str | None = None, label: str | None = "cls", **options: Any) -> Any:
    return _shards(partial(TarImages, image=image, label=label), **options)


def parquet(*, image: str = "image", label: str | None = "label", **options: Any) -> Any:
    return _shards(partial(ParquetImages, image=image, label=label), **options)


def table(
    *,
    table: str | None = None,
    val_table: str | None = None,
    val_fraction: float = 0.1,
    path: str = "path",
    label: str | None = "label",
    root: str = "",
    suffix: str = "",
    encoding: str | None = None,
    image_size: int = 224,
    cache: int | str | None = None,
    **options: Any,
) -> Any:
    images: Any = partial(
        ImageTable, path=path, label=label, root=root, suffix=suffix, encoding=encoding, **_storage(options)
    )

    def splits() -> tuple[Any, Any]:
        train = images(_required("table", table, "FILE"), RandomResizedCrop(image_size), cache=cache)
        val = partial(images, val_table or table, CenterCrop(image_size), classes=train.classes)
        return (train, val()) if val_table else _divided(train, val, val_fraction)

    return _datamodule(splits, options, cache)


def token_files(
    *,
    train_files: Files | None = None,
    val_files: Files | None = None,
    length: int = 1024,
    dtype: str = "uint16",
    cache: int | str | None = None,
    **options: Any,
) -> Any:
    def splits() -> tuple[Any, Any]:
        train = TokenFiles(_required("train_files", train_files, "GLOB"), length, dtype=dtype)
        return train, None if val_files is None else TokenFiles(val_files, length, dtype=dtype)

    return _datamodule(splits, options, cache, normalize=False)


def dali_tfrecord(
    train_files: Files | None = None,
    val_files: Files | None = None,
    image_size: int = 224,
    image_key: str = "image/encoded",
    label_key: str = "image/class/label",
    label_offset: int = 0,
    num_threads: int | None = None,
    shuffle: bool = True,
    shuffle_buffer: int | None = None,
    last_batch: str = "partial",
    graph: Any = None,
    **options: Any,
) -> Any:
    sampler = _sampler(options.pop("sampler", None))
    graph = _build(graph)
    batch_size = options.get("batch_size", 32)

    def loader(paths: Files, crop: Crop, **more: Any) -> DaliTFRecords:
        work: dict[str, Any] = {"graph": graph} if graph else {"transform": crop, "normalize": Normalize()}
        keys: dict[str, Any] = {"image_key": image_key, "label_key": label_key, "label_offset": label_offset}
        return DaliTFRecords(paths, num_threads=num_threads, **work, **keys, **more)

    def splits() -> tuple[Any, Any]:
        usual = sampler is None or isinstance(sampler, Shuffle)
        train = loader(
            _required("train_files", train_files, "GLOB"),
            RandomResizedCrop(image_size),
            batch_size=batch_size,
            last_batch="drop" if options.get("drop_last") else last_batch,
            max_bad_samples=options.get("max_bad_samples", 0),
            **({"shuffle": shuffle, "shuffle_buffer": shuffle_buffer} if usual else {"sampler": sampler}),
        )
        if val_files is None:
            return train, None
        return train, loader(val_files, CenterCrop(image_size), batch_size=options.get("eval_batch_size") or batch_size)

    return _datamodule(splits, options, options.get("cache"), normalize=False)
