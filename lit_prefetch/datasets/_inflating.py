"""A gzip or zlib shard, inflated once into the cache so that it can be read by offset."""

import zlib
from typing import IO

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import disk_cache
from lit_prefetch._storage.store import Store

_BLOCK = 1 << 20


def _inflate(store: Store, path: str, target: IO[bytes], limit: int) -> None:
    inflater = None
    written = 0
    with store.open(path) as source:
        while data := source.read(_BLOCK):
            while data or inflater is not None:
                inflater = inflater or zlib.decompressobj(zlib.MAX_WBITS | 32)
                try:
                    block = inflater.decompress(data, _BLOCK)
                except zlib.error as error:
                    raise DataError(f"{path} is damaged near inflated offset {written} ({error})") from None
                written += len(block)
                if written > limit:
                    raise DataError(f"{path} inflates to more than {limit:,} bytes; raise max_inflated")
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


def inflated(store: Store, path: str, limit: int) -> str:
    return disk_cache.derived(path, store.stamp(path), "inflated-v1", lambda file: _inflate(store, path, file, limit))
