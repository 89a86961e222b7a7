"""A gzip or zlib shard, inflated once into the cache so that it can be read by offset."""

import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO

from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError

GZIP = b"\x1f\x8b"
_BLOCK = 1 << 20


def _gzip_blocks(source: IO[bytes]) -> Iterator[bytes]:
    with gzip.open(source) as file:
        yield from iter(partial(file.read, _BLOCK), b"")


def _zlib_blocks(source: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        data = inflater.unconsumed_tail or source.read(_BLOCK)
        block = inflater.decompress(data, _BLOCK)
        if not data and not block:
            raise EOFError
        yield block
    if inflater.unused_data.strip(b"\0") or source.read(1).strip(b"\0"):
        raise zlib.error("more data follows the end of the stream")


def _inflate(store: Store, path: str, target: IO[bytes], limit: int) -> None:
    is_gzip = store.read(path, 0, len(GZIP)) == GZIP
    written = 0
    with store.open(path) as source:
        try:
            for block in _gzip_blocks(source) if is_gzip else _zlib_blocks(source):
                written += target.write(block)
                if written > limit:
                    raise DataError(
                        f"{path} inflates to more than {limit:,} bytes, which is the limit; raise max_inflated"
                    )
        except EOFError:
            raise DataError(f"{path} is cut short after inflated offset {written}") from None
        except (zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} is damaged after inflated offset {written} ({error})") from None


def inflated(store: Store, path: str, limit: int) -> str:
    return store.derived(path, "inflated-v1", lambda file: _inflate(store, path, file, limit))
