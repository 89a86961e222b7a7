"""``DaliIterator``: a user's own DALI iterator, with a true length and no padding."""

import itertools
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from lit_prefetch._core.keys import derive
from lit_prefetch._core.traits import KeptOn
from lit_prefetch._core.transfer import resolve_device
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.cursor_source import CursorSource
from lit_prefetch._loading.epochs import EpochLoader
from lit_prefetch._loading.source import Cursor, Item, PassRequest
from lit_prefetch.dali.library import dali


def _reader(iterator: Any) -> dict[str, Any]:
    if len(getattr(iterator, "_pipes", ())) != 1 or not iterator._reader_name:
        raise ValueError("DaliIterator needs a DALIGenericIterator over one pipeline, with reader_name set")
    meta: dict[str, Any] = iterator._pipes[0].reader_meta(iterator._reader_name)
    if not meta["pad_last_batch"] or iterator._last_batch_policy.name != "FILL":
        raise ValueError(
            "give the DALI reader pad_last_batch=True and its iterator LastBatchPolicy.FILL, as the other "
            "settings lose or repeat records. DaliIterator trims the padding, and has drop_last."
        )
    return meta


def _shard_size(meta: dict[str, Any], shard: int) -> int:
    records, shards = meta["epoch_size"], meta["number_of_shards"]
    return int((shard + 1) * records // shards - shard * records // shards)


def _batch(outputs: dict[str, torch.Tensor], count: int) -> list[torch.Tensor]:
    fields = [tensor[:count] for tensor in outputs.values()]
    # DALI gives labels as N x 1, often of int32.
    return [x[:, 0].long() if x.shape[1:] == (1,) and not x.is_floating_point() else x for x in fields]


class _IteratorSource(CursorSource):
    name, prefetches = "DaliIterator", True

    def __init__(self, source: Any, drop_last: bool, seed: int | None) -> None:
        super().__init__(Coordinates(seed))
        self._source, self.drop_last = source, drop_last
        self._is_factory = not hasattr(source, "__next__")
        self._spare: tuple[Any, Any] | None = None
        self._meta: tuple[Any, dict[str, Any], int] | None = None
        self._used = False
        if not self._is_factory:
            _reader(source)

    def __getstate__(self) -> dict[str, Any]:
        if not self._is_factory:
            raise TypeError("a DALI iterator does not pickle; give DaliIterator a function that builds it")
        return {**super().__getstate__(), "_spare": None}

    def is_stream(self) -> bool:
        return False

    def close(self) -> None:
        self._spare = None

    def _build(self, cursor: Cursor) -> Any:
        if not self._is_factory:
            return self._source
        device = resolve_device(self.coordinates.binding.device)
        arguments = {
            "shard_id": self.coordinates.rank,
            "num_shards": self.coordinates.world_size,
            "device_id": device.index if device.type == "cuda" else None,
            "seed": derive(self.coordinates.seed_of(cursor), cursor.epoch) >> 32,
        }
        if self._spare is None or self._spare[0] != arguments:
            self._spare = (arguments, self._source(**arguments))
        return self._spare[1]

    def _layout(self, epoch: int) -> tuple[dict[str, Any], int]:
        if self._meta is None or self._meta[0] != self.coordinates.ranks:
            iterator = self._build(Cursor(epoch))
            self._meta = (self.coordinates.ranks, _reader(iterator), iterator.batch_size)
        (rank, world_size), meta, batch_size = self._meta
        if world_size > 1 and (meta["shard_id"], meta["number_of_shards"]) != (rank, world_size):
            raise ValueError(
                f"the DALI reader has shard {meta['shard_id']} of {meta['number_of_shards']}, but this is rank "
                f"{rank} of {world_size}; give DaliIterator a function that builds the iterator"
            )
        return meta, batch_size

    def steps(self, epoch: int) -> int:
        meta, batch_size = self._layout(epoch)
        records, step = meta["epoch_size"], meta["number_of_shards"] * batch_size
        return int(records // step if self.drop_last else -(-records // step))

    def identity(self) -> dict[str, Any]:
        meta, batch_size = self._layout(self.cursor.epoch)
        return {
            "dataset": f"a DALI reader of {meta['epoch_size']}",
            "sampler": f"a DALI reader in {meta['number_of_shards']} shards",
            "global_batch_size": batch_size * meta["number_of_shards"],
        }

    def open(self, request: PassRequest) -> Iterator[Item]:
        cursor, steps = request.cursor, self.steps(request.cursor.epoch)
        meta, batch_size = self._layout(cursor.epoch)
        iterator, self._spare = self._build(cursor), None
        if not self._is_factory:
            if cursor.epoch and cursor.step and not self._used:
                warnings.warn(
                    "A ready DALI iterator restarts its shuffle, so the resumed epoch may repeat or miss records; "
                    "give DaliIterator a function that builds it.",
                    stacklevel=2,
                )
            self._rewind(iterator)
        size = _shard_size(meta, int(iterator._shards_id[0]))
        stop = steps if request.limit is None else min(steps, cursor.step + request.limit)
        # The reader cannot seek, so a resumed pass reads through the batches before it.
        for step, outputs in itertools.islice(
            zip(range(stop), iter(iterator.__next__, None), strict=False), cursor.step, None
        ):
            real = min(batch_size, size - step * batch_size)
            count, seed = max(1, real), derive(self.coordinates.seed, cursor.epoch, step, self.coordinates.rank)
            yield Item(_batch(outputs[0], count), seed, cursor._replace(step=step + 1), count, padding=int(real <= 0))

    def _rewind(self, iterator: Any) -> None:
        """DALI ignores a reset in mid-epoch, so what is left of the last pass is read first."""
        if self._used:
            deque(iter(iterator.__next__, None), maxlen=0)
            if iterator._auto_reset == "no":
                iterator.reset()
        self._used = True


class DaliIterator(EpochLoader):
    """Serves a ``DALIGenericIterator`` as lists in the order of its ``output_map``, with int64 labels.

    Args:
        source: The iterator; or better ``source(shard_id=, num_shards=, device_id=, seed=)``, a function that builds
            one. That is called for each pass, so the shard and device come from the trainer, the loader pickles, and
            a resumed run has the same shuffle.
        drop_last: Whether to drop a short last step.
        seed: What the function's seeds are derived from. The default is the trainer's.
    """

    drop_last = KeptOn[bool]("_source")

    def __init__(self, source: object, *, drop_last: bool = False, seed: int | None = None) -> None:
        dali()
        super().__init__(_IteratorSource(source, drop_last, seed))
