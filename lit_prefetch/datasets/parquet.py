"""``ParquetRecords`` and ``ParquetImages``: Parquet files, read by row number."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store
from lit_prefetch._utils.errors import parse_bytes
from lit_prefetch._utils.traits import TraitOf
from lit_prefetch.datasets._base import BuiltIn, Transform
from lit_prefetch.datasets._labels import column_names
from lit_prefetch.datasets._parquet.groups import MAX_ROW_GROUP, ParquetShards
from lit_prefetch.datasets._parquet.images import ParquetImageRecords, labels_of
from lit_prefetch.datasets._parquet.rows import ROWS, ParquetRows
from lit_prefetch.datasets._parquet.shard import Limits
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.datasets._shards import MAX_SAMPLE, MAX_SHARDS
from lit_prefetch.datasets.image_records import ImageRecords, RecordsSetting
from lit_prefetch.images.view import MAX_PIXELS


def _limits(max_row_group: int | str, max_sample: int | str) -> Limits:
    return Limits(parse_bytes("max_row_group", max_row_group), parse_bytes("max_sample", max_sample))


class ParquetRecords(BuiltIn):
    """A dict of plain values for each row of Parquet files.

    In a batch each column of numbers keeps its type, and a column of lists of numbers is one tensor.

    Ragged lists need ``pad_collate``. A null among floats is a NaN, and any other null is ``None``.
    ``records_per_group`` has the size of each row group.

    Args:
        files: A path, a folder, a glob, a brace pattern, a list of these, or a ``.txt`` file that names them.
        transform: A function of the dict.
        columns: The columns to read. The default is all.
        max_row_group: The largest row group that is unpacked, without compression.
        max_sample: The most bytes that a row group may have for each of its rows.
        max_shards: The most files that a brace pattern may name.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    thread_safe = TraitOf("transform")
    known_code = TraitOf("transform")

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        columns: Sequence[str] | None = None,
        max_row_group: int | str = MAX_ROW_GROUP,
        max_sample: int | str = MAX_SAMPLE,
        max_shards: int = MAX_SHARDS,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        names = None if columns is None else column_names(columns)
        limits = _limits(max_row_group, max_sample)
        shards = ParquetShards(store, files, {"columns": names or []}, names, limits, max_shards)
        self.__shards = shards
        self.__rows = ParquetRows(shards)
        self.files = shards.files
        self.records_per_file = shards.records_per_file
        self.records_per_group = shards.records_per_group
        self.transform = transform

    def __len__(self) -> int:
        return len(self.__shards)

    def __getitem__(self, index: int) -> Any:
        record = self.__rows.row(index)
        return record if self.transform is None else self.transform(record)

    def _start_remote_reads(self, indices: Sequence[int]) -> None:
        self.__shards.warn_of_scattered_rows(indices, ROWS)

    def sample_path(self, index: int) -> str:
        return self.__shards.where(index)

    def _hash_of_samples(self) -> str:
        return self.__shards.fingerprint()

    def _parquet_rows(self) -> ParquetRows:
        return self.__rows


class ParquetImages(ImageRecords):
    """``(image, label)`` for each row of Parquet files, such as Hugging Face's. It has ``classes`` and ``targets``.

    Args:
        files: As in ``ParquetRecords``.
        transform: As in ``ImageFolder``.
        image: The column of images: Hugging Face's, plain binary, or paths from the file's folder.
        label: As in ``ImageTable``. Class names come from the file's metadata, if they are there.
        classes: As in ``ImageTable``.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_row_group: The largest row group that is unpacked, without compression.
        max_sample: The most bytes that a row group may have for each of its rows.
        max_shards: The most files that a brace pattern may name.
        max_pixels: A larger image is refused before it is decoded.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    targets = RecordsSetting[NDArray[Any]]()

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        image: str = "image",
        label: str | Sequence[str] | None = "label",
        classes: Sequence[Any] | None = None,
        cache: int | str | None = None,
        max_row_group: int | str = MAX_ROW_GROUP,
        max_sample: int | str = MAX_SAMPLE,
        max_shards: int = MAX_SHARDS,
        max_pixels: int = MAX_PIXELS,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        wanted = {"image": [image], "label": column_names(label)}
        shards = ParquetShards(store, files, wanted, [image], _limits(max_row_group, max_sample), max_shards)
        labels = labels_of(shards, label, classes)
        self.classes = labels.classes
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        records = ParquetImageRecords(shards, image, labels.targets)
        super().__init__(records, transform, cache=cache, max_pixels=max_pixels)
        self.files = shards.files
        self.records_per_file = shards.records_per_file
        self.records_per_group = shards.records_per_group
