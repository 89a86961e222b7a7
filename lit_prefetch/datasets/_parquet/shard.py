"""One Parquet file: its footer, and the rows of a row group in small batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lit_prefetch._adapters import libraries
from lit_prefetch._adapters.pyarrow import arrow, is_plain
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.shares import Parts
from lit_prefetch.datasets._shards import too_large

# The column names that each of a dataset's options asks for.
Wanted = Mapping[str, Sequence[str]]

# A column is read in pieces of this size, and not whole. Each remote piece costs a round trip.
_LOCAL_PIECE = 1 << 20
_REMOTE_PIECE = 8 << 20


@contextmanager
def open_parquet(store: Store, path: str, footer: object = None) -> Iterator[Any]:
    """Yield a ``ParquetFile``. With a ``footer`` from an earlier call, that is not read again."""
    piece = _REMOTE_PIECE if is_url(path) else _LOCAL_PIECE
    with store.open(path, 1 << 12) as file:
        try:
            yield arrow("parquet").ParquetFile(file, metadata=footer, buffer_size=piece, pre_buffer=False)
        except (StorageError, DataError):
            raise
        except MemoryError as error:
            raise DataError(
                f"{path} needs more memory than there is ({error}); write it with smaller row groups, or lower the "
                "limit max_row_group to have it refused at once"
            ) from None
        except (arrow().ArrowException, OSError) as error:
            if getattr(error, "errno", None) is not None:  # Of the disk, and not of the file's content.
                raise
            raise DataError(f"{path} is cut short or damaged, or is no Parquet file ({error})") from None


def require_columns(where: str, present: Sequence[str], wanted: Wanted) -> None:
    for option, names in wanted.items():
        missing = [name for name in names if name not in present]
        if missing:
            raise DataError(f"{where} has no column {missing[0]!r}; set {option} to one of {list(present)}")


BATCH_BYTES = 4 << 20
_MAX_ROWS = 1 << 16
# A dictionary may repeat a long value in every row, which the footer's sizes do not show.
_MAX_ROWS_FROM_A_DICTIONARY = 256
# A group that has grown to so many times its stated size is refused as soon as it is on its way past the limit.
_UNUSUAL_GROWTH = 64


class Limits(NamedTuple):
    row_group: int
    sample: int


class ParquetShard:
    """``columns`` are those that are unpacked. ``None`` is all."""

    def __init__(self, store: Store, path: str, wanted: Wanted, columns: list[str] | None, limits: Limits) -> None:
        self._store = store
        self._columns = columns
        self._limits = limits
        self.path = path
        self.version = store.version(path)
        with open_parquet(store, path) as file:
            self._footer = file.metadata
            schema = file.schema_arrow
        require_columns(path, schema.names, wanted)
        self._metadata = schema.metadata
        kinds = [field.type for field in schema if columns is None or field.name in columns]
        self.has_plain_columns = all(map(is_plain, kinds))
        self.records_per_group = [self._footer.row_group(n).num_rows for n in range(self._footer.num_row_groups)]
        self.groups = Parts(self.records_per_group)
        for group in range(self._footer.num_row_groups):
            self._check_limits(group)

    def _check_limits(self, group: int) -> None:
        if self._footer.row_group(group).total_byte_size <= min(self._limits):  # Of all columns, and quick to get.
            return
        where = f"{self.path}, row group {group}"
        size = self.stated_size(group)
        if size > self._limits.row_group:
            raise too_large(where, size, self._limits.row_group, "max_row_group")
        row_size = size // max(1, self.records_per_group[group])
        if row_size > self._limits.sample:
            raise too_large(f"{where}: a row", row_size, self._limits.sample)

    def __len__(self) -> int:
        return self.groups.total

    def where(self, number: int) -> str:
        return f"{self.path}, row {number}"

    def class_names(self, column: str) -> tuple[str, ...]:
        """Return the names that Hugging Face's metadata gives the column's numbers, if any."""
        feature = libraries.parquet_features(self._metadata).get(column)
        return tuple(feature.get("names", ())) if isinstance(feature, dict) else ()

    def read_columns(self, names: Sequence[str]) -> Any:
        with open_parquet(self._store, self.path, self._footer) as file:
            return file.read(names, use_threads=False)

    def _chunks(self, group: int) -> list[Any]:
        about = self._footer.row_group(group)
        chunks = [about.column(number) for number in range(about.num_columns)]
        if self._columns is None:
            return chunks
        prefixes = tuple(f"{name}." for name in self._columns)
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]

    def stated_size(self, group: int) -> int:
        """Return the footer's size of a group's unpacked columns, without compression."""
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(group))

    def batches(self, group: int) -> Iterator[Any]:
        """Yield the rows of a group as record batches. At the end, raise if the file has changed."""
        where = f"{self.path}, row group {group}"
        rows = max(1, self.records_per_group[group])
        stated = self.stated_size(group)
        chunks = self._chunks(group)
        may_repeat = any(chunk.has_dictionary_page and "BYTE_ARRAY" in chunk.physical_type for chunk in chunks)
        most_rows = _MAX_ROWS_FROM_A_DICTIONARY if may_repeat else _MAX_ROWS
        batch_rows = max(1, min(most_rows, BATCH_BYTES * rows // max(1, stated)))
        size = 0
        done = 0
        try:
            with open_parquet(self._store, self.path, self._footer) as file:
                for batch in file.iter_batches(batch_rows, [group], self._columns, use_threads=False):
                    size += batch.get_total_buffer_size()
                    done += len(batch)
                    is_unusual = size > _UNUSUAL_GROWTH * max(stated, 1 << 20)
                    expected = size * rows // done if is_unusual else size
                    if expected > self._limits.row_group:
                        raise too_large(f"{where}, once unpacked,", expected, self._limits.row_group, "max_row_group")
                    yield batch
        except DataError:
            self._store.check_unchanged(self.path, self.version)
            raise
        self._store.check_unchanged(self.path, self.version)
