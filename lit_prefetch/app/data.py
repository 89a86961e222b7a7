"""The targets of ``conf/data``. Each takes plain values, and gives other options to the DataModule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hydra.utils import instantiate

from lit_prefetch._lightning.public_datamodule import PrefetchDataModule
from lit_prefetch.app.preprocessing import ImageSize, Preprocessing
from lit_prefetch.app.shapes import shapes_folder
from lit_prefetch.app.splits import STORE_OPTIONS, Purpose, Splits, divided, of_folder
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import ImageTable, IndexFile, ParquetImages, TarImages, TFRecordImages, TokenFiles
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.images import Normalize
from lit_prefetch.images.crops import Crop
from lit_prefetch.samplers import Mixture, Shuffle

_SPLITS = ("train", "val", "test", "predict")
_LIMITS = ("max_pixels", "max_line", "max_sample", "max_row_group", "max_inflated", "max_shards")
_FOR_FIT = Purpose()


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
    splits: Callable[[], Splits],
    purpose: Purpose,
    options: dict[str, Any],
    cache: int | str | None,
    normalize: Normalize | None = None,
) -> Any:
    """The built-in train and val splits, unless the config has a user's own train set, or what is to be evaluated.

    ``splits`` gives ``cache`` to the built-in train set. For a user's own, the DataModule takes it.
    """
    sampler = _sampler(options.pop("sampler", None))
    options = _build(options)
    configured = {name: options.pop(name, None) for name in _SPLITS}
    given = {name: split for name, split in configured.items() if split is not None}
    has_data_to_evaluate = purpose.evaluates and ("val" in given or purpose.mode in given)
    if "train" in given:
        options["cache"] = cache
    elif not has_data_to_evaluate:
        built = dict(zip(_SPLITS, splits(), strict=False))
        if normalize is not None:
            stages = [name for name in _SPLITS if name not in given and (name == "train" or "val" not in given)]
            options.setdefault("device_transform", dict.fromkeys(stages, normalize))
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
    return {key: options.pop(key) for key in (*STORE_OPTIONS, *_LIMITS) if key in options}


def _preprocessing(image_size: ImageSize, options: dict[str, Any]) -> Preprocessing:
    """Takes out the options that choose it."""
    return Preprocessing(image_size, options.pop("preprocess", None), options.pop("augment", None))


def _files_to_evaluate(train_files: Files | None, val_files: Files | None, purpose: Purpose) -> Files | None:
    """Prediction takes the one set of files that is given."""
    return train_files if val_files is None and purpose.mode == "predict" else val_files


def _needs_train(train_files: Files | None, purpose: Purpose, has_val: bool) -> bool:
    """Evaluation reads a training set only for its classes."""
    if purpose.evaluates and has_val:
        return purpose.classes is None and train_files is not None
    return True


def demo(
    image_size: ImageSize = 32, cache: int | str | None = None, *, purpose: Purpose = _FOR_FIT, **options: Any
) -> Any:
    options.setdefault("augment", {"min_scale": 0.6})
    preprocessing = _preprocessing(image_size, options)

    def splits() -> Splits:
        root = shapes_folder() / "val" if purpose.mode == "predict" else shapes_folder()
        return of_folder(str(root), 0, preprocessing, purpose, cache)

    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


def image_folder(
    root: str | None = None,
    val_fraction: float = 0.1,
    image_size: ImageSize = 224,
    cache: int | str | None = None,
    *,
    purpose: Purpose = _FOR_FIT,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    storage = _storage(options)

    def splits() -> Splits:
        return of_folder(str(_required("root", root, "FOLDER")), val_fraction, preprocessing, purpose, cache, **storage)

    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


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
    image_size: ImageSize = 224,
    cache: int | str | None = None,
    *,
    purpose: Purpose = _FOR_FIT,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    if preprocessing.preprocess.crop_pct is None:  # As `IndexFile(image_size=...)` crops.
        preprocessing.preprocess = replace(preprocessing.preprocess, crop_pct=1.0)
    storage = _storage(options)

    def index(file: Any, crop: Crop, cache: int | str | None = None) -> IndexFile:
        return IndexFile(
            file,
            fields,
            delimiter,
            path_prefix,
            transform=crop,
            cache=cache,
            prompt_prefix=prompt_prefix,
            encoding=encoding,
            header=header,
            **storage,
        )

    def splits() -> Splits:
        evaluated = _files_to_evaluate(path, val_path, purpose)
        val = None if evaluated is None else index(evaluated, preprocessing.eval_crop())
        if sources:
            if path is not None:
                raise ValueError("set data.path or data.sources, not both")
            return {name: index(file, preprocessing.train_crop(), cache) for name, file in sources.items()}, val
        if not _needs_train(path, purpose, val is not None):
            return None, val
        return index(_required("path", path, "FILE"), preprocessing.train_crop(), cache), val

    datamodule = _datamodule(splits, purpose, options, cache, preprocessing.normalize())
    if sources and not isinstance(datamodule.sampler, Mixture):
        raise ValueError("data.sources needs sampler=mixture, with a weight for each source")
    return datamodule


def tfrecord(
    train_files: Files | None = None,
    val_files: Files | None = None,
    image_size: ImageSize = 224,
    image_key: str = "image/encoded",
    label_key: str | None = "image/class/label",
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
    image_size: ImageSize = 224,
    cache: int | str | None = None,
    *,
    purpose: Purpose = _FOR_FIT,
    takes_classes: bool = False,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    storage = _storage(options)

    def images(shards: Files, crop: Crop, classes: Sequence[Any] | None, **more: Any) -> Any:
        if takes_classes and classes:
            more["classes"] = classes
        return kind(shards, crop, **storage, **more)

    def splits() -> Splits:
        evaluated = _files_to_evaluate(train_files, val_files, purpose)
        classes = purpose.classes
        train = None
        if _needs_train(train_files, purpose, evaluated is not None):
            shards = _required("train_files", train_files, "GLOB")
            train = images(shards, preprocessing.train_crop(), classes, cache=cache)
            classes = getattr(train, "classes", None)
        return train, None if evaluated is None else images(evaluated, preprocessing.eval_crop(), classes)

    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


def tar(*, image: str | None = None, label: str | None = "cls", **options: Any) -> Any:
    return _shards(partial(TarImages, image=image, label=label), **options)


def parquet(*, image: str = "image", label: str | None = "label", **options: Any) -> Any:
    return _shards(partial(ParquetImages, image=image, label=label), takes_classes=True, **options)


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
    image_size: ImageSize = 224,
    cache: int | str | None = None,
    purpose: Purpose = _FOR_FIT,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    images: Any = partial(
        ImageTable, path=path, label=label, root=root, suffix=suffix, encoding=encoding, **_storage(options)
    )

    def splits() -> Splits:
        evaluated = _files_to_evaluate(table, val_table, purpose)
        if not _needs_train(table, purpose, evaluated is not None):
            return None, images(evaluated, preprocessing.eval_crop(), classes=purpose.classes)
        file = _required("table", table, "FILE")
        train = images(file, preprocessing.train_crop(), cache=cache, classes=purpose.classes)
        val = partial(images, evaluated or table, preprocessing.eval_crop(), classes=train.classes)
        return (train, val()) if evaluated else divided(train, val, val_fraction, purpose)

    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


def token_files(
    *,
    train_files: Files | None = None,
    val_files: Files | None = None,
    length: int = 1024,
    dtype: str | None = None,
    cache: int | str | None = None,
    purpose: Purpose = _FOR_FIT,
    **options: Any,
) -> Any:
    def splits() -> Splits:
        evaluated = _files_to_evaluate(train_files, val_files, purpose)
        val = None if evaluated is None else TokenFiles(evaluated, length, dtype=dtype)
        if not _needs_train(train_files, purpose, val is not None):
            return None, val
        return TokenFiles(_required("train_files", train_files, "GLOB"), length, dtype=dtype), val

    return _datamodule(splits, purpose, options, cache)


def dali_tfrecord(
    train_files: Files | None = None,
    val_files: Files | None = None,
    image_size: ImageSize = 224,
    image_key: str = "image/encoded",
    label_key: str | None = "image/class/label",
    label_offset: int = 0,
    num_threads: int | None = None,
    shuffle: bool = True,
    shuffle_buffer: int | None = None,
    last_batch: str = "partial",
    graph: Any = None,
    *,
    purpose: Purpose = _FOR_FIT,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    if preprocessing.augment.needs_torchvision:
        raise ValueError("DALI runs no data.augment.policy, color_jitter or erasing; use data=tfrecord or data.graph")
    sampler = _sampler(options.pop("sampler", None))
    graph = _build(graph)
    batch_size = options.get("batch_size", 32)

    def loader(paths: Files, crop: Crop, **more: Any) -> DaliTFRecords:
        standard = {"transform": crop, "normalize": preprocessing.normalize()}
        work: dict[str, Any] = {"graph": graph} if graph else standard
        keys: dict[str, Any] = {"image_key": image_key, "label_key": label_key, "label_offset": label_offset}
        return DaliTFRecords(paths, num_threads=num_threads, **work, **keys, **more)

    def splits() -> Splits:
        evaluated = _files_to_evaluate(train_files, val_files, purpose)
        val = None
        if evaluated is not None:
            val = loader(evaluated, preprocessing.eval_crop(), batch_size=options.get("eval_batch_size") or batch_size)
        if not _needs_train(train_files, purpose, val is not None):
            return None, val
        usual = sampler is None or isinstance(sampler, Shuffle)
        train = loader(
            _required("train_files", train_files, "GLOB"),
            preprocessing.train_crop(),
            batch_size=batch_size,
            last_batch="drop" if options.get("drop_last") else last_batch,
            max_bad_samples=options.get("max_bad_samples", 0),
            **({"shuffle": shuffle, "shuffle_buffer": shuffle_buffer} if usual else {"sampler": sampler}),
        )
        return train, val

    return _datamodule(splits, purpose, options, options.get("cache"))
