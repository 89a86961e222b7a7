"""Open a Parquet file through a store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lit_prefetch._adapters.pyarrow import arrow
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.files import is_url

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
