"""A gzip or zlib shard, inflated once into the cache so that it can be read by offset."""

import os
import zlib
from typing import IO

from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError

GZIP = b"\x1f\x8b"
_BLOCK = 1 << 20


def _inflate(store: Store, path: str, target: IO[bytes], limit: int) -> None:
    inflater = None
    written = 0
    with store.open(path) as source:
        while data := source.read(_BLOCK):
            while data or inflater is not None:
                if inflater is None:
                    data = data.lstrip(b"\0")  # Some tools pad a file with zeros.
                    if not data:
                        break
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
                try:
                    block = inflater.decompress(data, _BLOCK)
                except zlib.error as error:
                    raise DataError(f"{path} is damaged near inflated offset {written} ({error})") from None
                written += len(block)
                if written > limit:
                    raise DataError(
                        f"{path} inflates to more than {limit:,} bytes, which is the limit; raise max_inflated"
                    )
                target.write(block)
                if inflater.eof:  # gzip files that were joined have several members.
                    data = inflater.unused_data
                    inflater = None
                    continue
                data = inflater.unconsumed_tail
                if not data and len(block) < _BLOCK:
                    break
    if inflater is not None:
        raise DataError(f"{path} is cut short at inflated offset {written}")


def _has_stated_size(store: Store, path: str, copy: str) -> bool:
    """A gzip file ends with the size of its last member. A zlib file does not say."""
    size = os.path.getsize(copy)
    if store.read(path, 0, 2) != GZIP:
        return size > 0
    end = store.version(path).size
    stated = int.from_bytes(store.read(path, end - 4, end), "little")
    return stated > 0 and stated == size % (1 << 32)


def inflated(store: Store, path: str, limit: int) -> str:
    return store.derived(
        path,
        "inflated-v1",
        lambda file: _inflate(store, path, file, limit),
        lambda copy: _has_stated_size(store, path, copy),
    )
