"""The targets of ``conf/data``. Each takes plain values, and gives other options to the DataModule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hydra.utils import instantiate

from lit_prefetch._lightning.public_datamodule import PrefetchDataModule
from lit_prefetch._prefetch.transfer import STAGES
from lit_prefetch.app.preprocessing import ImageSize, Preprocessing
from lit_prefetch.app.shapes import shapes_folder
from lit_prefetch.app.splits import NO_TEST_DATA, STORE_OPTIONS, Purpose, Splits, divided, of_folder
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import ImageTable, IndexFile, ParquetImages, TarImages, TFRecordImages, TokenFiles
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.images import Normalize
from lit_prefetch.images.crops import Crop
from lit_prefetch.samplers import Mixture, Shuffle

_LIMITS = ("max_pixels", "max_line", "max_sample", "max_row_group", "max_inflated", "max_shards")
_FOR_ANY_MODE = Purpose()
_SHARD_KEYS = ("train_files", "test_files", "GLOB")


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
    configured = {name: options.pop(name, None) for name in STAGES}
    given = {name: split for name, split in configured.items() if split is not None}
    for name, split in given.items():
        if isinstance(split, str):
            raise ValueError(
                f"data.{name} is for your own dataset, as in data.{name}._target_=my.Dataset; "
                "for folders use data=image_folder data.root=FOLDER"
            )
    if "val" in given:
        given.setdefault("predict", given["val"])
    evaluated = purpose.mode if purpose.mode in ("test", "predict") else "val"
    if "train" in given:
        options["cache"] = cache
    elif not (purpose.evaluates and evaluated in given):
        found = splits()
        built = {"train": found.train, "test": found.test, "predict": found.evaluated, evaluated: found.evaluated}
        if normalize is not None:
            options.setdefault("device_transform", dict.fromkeys(built.keys() - given.keys(), normalize))
        given = built | given
    if purpose.mode == "test" and given.get("test") is None:
        raise ValueError(NO_TEST_DATA.format("set data.test._target_"))
    return PrefetchDataModule(sampler=sampler, **options, **given)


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


class _Sources(NamedTuple):
    """The files of each split. Any may be ``None``."""

    train: Any
    val: Any
    test: Any


def _of_files(
    sources: _Sources,
    keys: tuple[str, str, str],
    purpose: Purpose,
    train_set: Callable[[Any, Sequence[Any] | None], Any],
    eval_set: Callable[[Any, Sequence[Any] | None], Any],
) -> Splits:
    """``keys`` are those of the train and the test files, and an example of a value. The functions take classes too."""
    train_key, test_key, example = keys
    evaluated = sources.val
    if purpose.mode == "test":
        if sources.test is None:
            raise ValueError(NO_TEST_DATA.format(f"add data.{test_key}={example}"))
        evaluated = sources.test
    elif purpose.mode == "predict":
        evaluated = next((files for files in reversed(sources) if files is not None), None)
    classes = purpose.classes
    train = None
    # Evaluation reads a training set only for its classes.
    if not purpose.evaluates or evaluated is None or (classes is None and sources.train is not None):
        train = train_set(_required(train_key, sources.train, example), classes)
        classes = getattr(train, "classes", None)
    test = eval_set(sources.test, classes) if sources.test is not None and purpose.takes_all else None
    return Splits(train, None if evaluated is None else eval_set(evaluated, classes), test)


def demo(
    image_size: ImageSize = 32, cache: int | str | None = None, *, purpose: Purpose = _FOR_ANY_MODE, **options: Any
) -> Any:
    options.setdefault("augment", {"min_scale": 0.6})
    preprocessing = _preprocessing(image_size, options)

    def splits() -> Splits:
        if purpose.refuses_demo:
            raise ValueError(
                "the checkpoint was not trained on the demo's shapes, which are the default data; "
                "name your data, as in data=image_folder data.root=FOLDER, or add data=demo"
            )
        root = shapes_folder() / "val" if purpose.mode == "predict" else shapes_folder()
        return of_folder(str(root), 0, preprocessing, purpose, cache)

    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


def image_folder(
    root: str | None = None,
    val_fraction: float = 0.1,
    image_size: ImageSize = 224,
    cache: int | str | None = None,
    *,
    purpose: Purpose = _FOR_ANY_MODE,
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
    test_path: str | None = None,
    purpose: Purpose = _FOR_ANY_MODE,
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

    def train_set(files: Any, _: object) -> Any:
        if sources:
            return {name: index(file, preprocessing.train_crop(), cache) for name, file in sources.items()}
        return index(files, preprocessing.train_crop(), cache)

    def splits() -> Splits:
        if sources and path is not None:
            raise ValueError("set data.path or data.sources, not both")
        if sources and purpose.mode == "predict" and val_path is None and test_path is None:
            raise ValueError("predict takes one index; set data.path in place of data.sources")
        given = _Sources(sources or path, val_path, test_path)
        keys = ("path", "test_path", "FILE")
        return _of_files(given, keys, purpose, train_set, lambda file, _: index(file, preprocessing.eval_crop()))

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
    purpose: Purpose = _FOR_ANY_MODE,
    test_files: Files | None = None,
    takes_classes: bool = False,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    storage = _storage(options)

    def images(crop: Callable[[], Crop], shards: Files, classes: Sequence[Any] | None, **more: Any) -> Any:
        if takes_classes and classes:
            more["classes"] = classes
        return kind(shards, crop(), **storage, **more)

    train_set = partial(images, preprocessing.train_crop, cache=cache)
    eval_set = partial(images, preprocessing.eval_crop)
    splits = partial(_of_files, _Sources(train_files, val_files, test_files), _SHARD_KEYS, purpose, train_set, eval_set)
    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


def tar(*, image: str | None = None, label: str | None = "cls", **options: Any) -> Any:
    return _shards(partial(TarImages, image=image, label=label), **options)


def parquet(*, image: str = "image", label: str | None = "label", **options: Any) -> Any:
    return _shards(partial(ParquetImages, image=image, label=label), takes_classes=True, **options)


def table(
    *,
    table: str | None = None,
    val_table: str | None = None,
    test_table: str | None = None,
    val_fraction: float = 0.1,
    path: str = "path",
    label: str | None = "label",
    root: str = "",
    suffix: str = "",
    encoding: str | None = None,
    image_size: ImageSize = 224,
    cache: int | str | None = None,
    purpose: Purpose = _FOR_ANY_MODE,
    **options: Any,
) -> Any:
    preprocessing = _preprocessing(image_size, options)
    images: Any = partial(
        ImageTable, path=path, label=label, root=root, suffix=suffix, encoding=encoding, **_storage(options)
    )

    def train_set(file: str, classes: Sequence[Any] | None) -> Any:
        return images(file, preprocessing.train_crop(), cache=cache, classes=classes)

    def eval_set(file: str, classes: Sequence[Any] | None) -> Any:
        return images(file, preprocessing.eval_crop(), classes=classes)

    def splits() -> Splits:
        is_lone_table = val_table is None and test_table is None
        # A lone table is the test data, unless the fit divided it. `divided` sees to that.
        of_files = replace(purpose, mode="validate") if is_lone_table and purpose.mode == "test" else purpose
        keys = ("table", "test_table", "FILE")
        found = _of_files(_Sources(table, val_table, test_table), keys, of_files, train_set, eval_set)
        if found.evaluated is not None or table is None:
            return found
        for_val = partial(eval_set, table, found.train.classes)
        return divided(found.train, for_val, val_fraction, purpose)._replace(test=found.test)

    return _datamodule(splits, purpose, options, cache, preprocessing.normalize())


def token_files(
    *,
    train_files: Files | None = None,
    val_files: Files | None = None,
    test_files: Files | None = None,
    length: int = 1024,
    dtype: str | None = None,
    cache: int | str | None = None,
    purpose: Purpose = _FOR_ANY_MODE,
    **options: Any,
) -> Any:
    def tokens(files: Files, _: object) -> TokenFiles:
        return TokenFiles(files, length, dtype=dtype)

    splits = partial(_of_files, _Sources(train_files, val_files, test_files), _SHARD_KEYS, purpose, tokens, tokens)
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
    test_files: Files | None = None,
    purpose: Purpose = _FOR_ANY_MODE,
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

    def train_set(paths: Files, _: object) -> DaliTFRecords:
        usual = sampler is None or isinstance(sampler, Shuffle)
        return loader(
            paths,
            preprocessing.train_crop(),
            batch_size=batch_size,
            last_batch="drop" if options.get("drop_last") else last_batch,
            max_bad_samples=options.get("max_bad_samples", 0),
            **({"shuffle": shuffle, "shuffle_buffer": shuffle_buffer} if usual else {"sampler": sampler}),
        )

    def eval_set(paths: Files, _: object) -> DaliTFRecords:
        crop = preprocessing.eval_crop()
        if not isinstance(crop, Crop):
            raise ValueError(
                "DALI cannot crop as timm does here; use data=tfrecord, "
                "or set data.preprocess.crop_mode=null and a crop_pct up to 1"
            )
        return loader(paths, crop, batch_size=options.get("eval_batch_size") or batch_size)

    splits = partial(_of_files, _Sources(train_files, val_files, test_files), _SHARD_KEYS, purpose, train_set, eval_set)
    return _datamodule(splits, purpose, options, options.get("cache"))
