"""``DaliIterator``: a user's own DALI iterator, with a true length and no padding."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from lit_prefetch._adapters import dali_internals
from lit_prefetch._loader.cursor_source import CursorSource, SourceIdentity
from lit_prefetch._loader.epochs import EpochLoader
from lit_prefetch._loader.position import SeedAndRanks
from lit_prefetch._prefetch.source import Capabilities, Cursor, Item, PassRequest
from lit_prefetch._prefetch.transfer import resolve_device
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.traits import Forwarded
from lit_prefetch.samplers.order import count_batches


def _shard_size(meta: dict[str, Any], shard: int) -> int:
    records = meta["epoch_size"]
    shards = meta["number_of_shards"]
    return int((shard + 1) * records // shards - shard * records // shards)


def _batch(outputs: dict[str, torch.Tensor], count: int) -> list[torch.Tensor]:
    fields = [tensor[:count] for tensor in outputs.values()]
    # DALI gives labels as N x 1, often of int32.
    return [x[:, 0].long() if x.shape[1:] == (1,) and not x.is_floating_point() else x for x in fields]


class _IteratorSource(CursorSource):
    name = "DaliIterator"

    def __init__(self, source: Any, drop_last: bool, seed: int | None) -> None:
        super().__init__(SeedAndRanks(seed))
        self._source = source
        self.drop_last = drop_last
        self._is_factory = not hasattr(source, "__next__")
        self._spare: tuple[Any, Any] | None = None
        self._meta: tuple[Any, dict[str, Any], int] | None = None
        self._used = False
        if not self._is_factory:
            dali_internals.reader_meta(source)

    def __getstate__(self) -> dict[str, Any]:
        if not self._is_factory:
            raise TypeError("a DALI iterator does not pickle; give DaliIterator a function that builds it")
        return {**super().__getstate__(), "_spare": None}

    def capabilities(self) -> Capabilities:
        return Capabilities(inline_reason="DALI reads ahead by itself")

    def close(self) -> None:
        self._spare = None

    def _build(self, cursor: Cursor) -> Any:
        if not self._is_factory:
            return self._source
        device = resolve_device(self.seed_and_ranks.binding.device)
        arguments = {
            "shard_id": self.seed_and_ranks.rank,
            "num_shards": self.seed_and_ranks.world_size,
            "device_id": device.index if device.type == "cuda" else None,
            "seed": derive(self.seed_and_ranks.seed_of(cursor), cursor.epoch) >> 32,
        }
        if self._spare is None or self._spare[0] != arguments:
            self._spare = (arguments, self._source(**arguments))
        return self._spare[1]

    def _layout(self, epoch: int) -> tuple[dict[str, Any], int]:
        if self._meta is None or self._meta[0] != self.seed_and_ranks.ranks:
            iterator = self._build(Cursor(epoch))
            self._meta = (self.seed_and_ranks.ranks, dali_internals.reader_meta(iterator), iterator.batch_size)
        (rank, world_size), meta, batch_size = self._meta
        if world_size > 1 and (meta["shard_id"], meta["number_of_shards"]) != (rank, world_size):
            raise ValueError(
                f"the DALI reader has shard {meta['shard_id']} of {meta['number_of_shards']}, but this is rank "
                f"{rank} of {world_size}; give DaliIterator a function that builds the iterator"
            )
        return meta, batch_size

    def length(self, epoch: int) -> int:
        meta, batch_size = self._layout(epoch)
        return count_batches(int(meta["epoch_size"]), int(meta["number_of_shards"] * batch_size), self.drop_last)

    def identity(self) -> SourceIdentity:
        meta, batch_size = self._layout(self.progress.cursor.epoch)
        return SourceIdentity(
            dataset=f"a DALI reader of {meta['epoch_size']}",
            sampler=f"a DALI reader in {meta['number_of_shards']} shards",
            global_batch_size=batch_size * meta["number_of_shards"],
        )

    def open(self, request: PassRequest) -> Iterator[Item]:
        cursor = request.cursor
        steps = self.length(request.cursor.epoch)
        meta, batch_size = self._layout(cursor.epoch)
        iterator = self._build(cursor)
        self._spare = None
        if not self._is_factory:
            if cursor.epoch and cursor.step and not self._used:
                warn(
                    "A ready DALI iterator restarts its shuffle, so the resumed epoch may repeat or miss records; "
                    "give DaliIterator a function that builds it."
                )
            if self._used:
                dali_internals.rewind(iterator)
            self._used = True
        size = _shard_size(meta, dali_internals.current_shard(iterator))
        stop = steps if request.limit is None else min(steps, cursor.step + request.limit)
        # The reader cannot seek, so a resumed pass reads through the batches before it.
        numbered = zip(range(stop), dali_internals.remaining_outputs(iterator), strict=False)
        for step, outputs in itertools.islice(numbered, cursor.step, None):
            real_samples = min(batch_size, size - step * batch_size)
            # A shard that has run out still serves one sample, as padding.
            samples = max(1, real_samples)
            yield Item(
                _batch(outputs[0], samples),
                seed=derive(self.seed_and_ranks.seed, cursor.epoch, step, self.seed_and_ranks.rank),
                state=cursor._replace(step=step + 1),
                samples=samples,
                padding=0 if real_samples > 0 else 1,
            )


class DaliIterator(EpochLoader):
    """Serves a ``DALIGenericIterator`` as lists in the order of its ``output_map``, with int64 labels.

    The iterator needs ``reader_name``, ``pad_last_batch=True`` and ``LastBatchPolicy.FILL``. The padding is trimmed. A
    resume reads through the skipped batches.

    Args:
        source: The iterator; or better ``source(shard_id=, num_shards=, device_id=, seed=)``, a function that builds
            one. That is called for each pass, so the shard and device come from the trainer, the loader pickles, and
            a resumed run has the same shuffle.
        drop_last: Whether to drop a short last step.
        seed: What the function's seeds are derived from. The default is the trainer's.
    """

    drop_last = Forwarded[bool]("_source")

    def __init__(self, source: object, *, drop_last: bool = False, seed: int | None = None) -> None:
        dali_internals.dali()
        super().__init__(_IteratorSource(source, drop_last, seed))
