"""One Parquet file: its footer, and the rows of a row group in small batches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lit_prefetch._adapters import hugging_face
from lit_prefetch._core.errors import DataError
from lit_prefetch._storage.store import Store
from lit_prefetch.datasets._base import Parts
from lit_prefetch.datasets._parquet.reading import Wanted, open_parquet, require_columns
from lit_prefetch.datasets._shards import too_large

BATCH_BYTES = 4 << 20
_MOST_ROWS = 1 << 16
# A dictionary may repeat a long value in every row, which the footer's sizes do not show.
_MOST_ROWS_FROM_A_DICTIONARY = 256
# A group that has grown to so many times its stated size is refused as soon as it is on its way past the limit.
_UNUSUAL_GROWTH = 64


class Limits(NamedTuple):
    row_group: int
    sample: int


class ParquetShard:
    def __init__(self, store: Store, path: str, wanted: Wanted) -> None:
        self._store = store
        self.path = path
        self.version = store.version(path)
        with open_parquet(store, path) as file:
            self._footer = file.metadata
            schema = file.schema_arrow
        require_columns(path, schema.names, wanted)
        self.schema = schema
        self.records_per_group = [self._footer.row_group(n).num_rows for n in range(self._footer.num_row_groups)]
        self.groups = Parts(self.records_per_group)

    def __len__(self) -> int:
        return self.groups.total

    def where(self, number: int) -> str:
        return f"{self.path}, row {number}"

    def class_names(self, column: str) -> tuple[str, ...]:
        """Return the names that Hugging Face's metadata gives the column's numbers, if any."""
        feature = hugging_face.parquet_features(self.schema.metadata).get(column)
        return tuple(feature.get("names", ())) if isinstance(feature, dict) else ()

    def columns(self, names: Sequence[str]) -> Any:
        with open_parquet(self._store, self.path, self._footer) as file:
            return file.read(names, use_threads=False)

    def _chunks(self, group: int, columns: Sequence[str] | None) -> list[Any]:
        about = self._footer.row_group(group)
        chunks = [about.column(number) for number in range(about.num_columns)]
        if columns is None:
            return chunks
        prefixes = tuple(f"{name}." for name in columns)
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]

    def stated_size(self, group: int, columns: Sequence[str] | None) -> int:
        """Return the footer's size of these columns of a group, without compression."""
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(group, columns))

    def batches(self, group: int, columns: Sequence[str] | None, limits: Limits) -> Iterator[Any]:
        """Yield the rows of a group as record batches. At the end, raise if the file has changed."""
        where = f"{self.path}, row group {group}"
        rows = max(1, self.records_per_group[group])
        stated = self.stated_size(group, columns)
        if stated > limits.row_group:
            raise too_large(where, stated, limits.row_group, "max_row_group")
        if stated // rows > limits.sample:
            raise too_large(f"{where}: a row", stated // rows, limits.sample)
        chunks = self._chunks(group, columns)
        may_repeat = any(chunk.has_dictionary_page and "BYTE_ARRAY" in chunk.physical_type for chunk in chunks)
        most_rows = _MOST_ROWS_FROM_A_DICTIONARY if may_repeat else _MOST_ROWS
        batch_rows = max(1, min(most_rows, BATCH_BYTES * rows // max(1, stated)))
        size = 0
        done = 0
        try:
            with open_parquet(self._store, self.path, self._footer) as file:
                for batch in file.iter_batches(batch_rows, [group], columns, use_threads=False):
                    size += batch.get_total_buffer_size()
                    done += len(batch)
                    is_unusual = size > _UNUSUAL_GROWTH * max(stated, 1 << 20)
                    expected = size * rows // done if is_unusual else size
                    if expected > limits.row_group:
                        raise too_large(f"{where}, once unpacked,", expected, limits.row_group, "max_row_group")
                    yield batch
        except DataError:
            self._store.check_unchanged(self.path, self.version)
            raise
        self._store.check_unchanged(self.path, self.version)
