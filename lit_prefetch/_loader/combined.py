"""``CombinedSources``: several loaders that advance together into one dict."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler

from lit_prefetch._loader.cursor_source import CursorResume, CursorSource, SourceIdentity
from lit_prefetch._loader.epochs import EpochLoader, source_of
from lit_prefetch._loader.position import SeedAndRanks
from lit_prefetch._prefetch.pipeline import Depths, Pipeline, PipelineOptions
from lit_prefetch._prefetch.source import Binding, Capabilities, Cursor, Item, PassRequest
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.iterators import close
from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.nesting import count_samples
from lit_prefetch._utils.traits import Forwarded
from lit_prefetch.images._cache.cache import ImageCache


class _CombinedResume(CursorResume):
    """Also stores the seed of each part that has one."""

    def __init__(self, source: CursorSource, parts: list[CursorSource]) -> None:
        super().__init__(source)
        self._parts = parts

    def state_dict_at(self, state: object, epoch: int) -> dict[str, Any]:
        return {
            **super().state_dict_at(state, epoch),
            "source_seeds": [part.seed_and_ranks.seed for part in self._parts],
        }

    def _take_seeds(self, stored: dict[str, Any]) -> None:
        for part, seed in zip(self._parts, stored.get("source_seeds", []), strict=False):
            part.seed_and_ranks.fix_seed(seed)
        super()._take_seeds(stored)


def _fields_of(name: object, batch: object) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, list | tuple):
        return dict(zip(getattr(batch, "_fields", itertools.count()), batch, strict=False))
    return {name: batch}


def _check_is_sharded(name: object, loader: object) -> None:
    if not isinstance(loader, DataLoader):
        return
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if not isinstance(sampler, DistributedSampler):
        raise ValueError(
            f"source {name!r} would give every rank the same samples; make it a lit_prefetch.Loader, "
            "or give it a DistributedSampler"
        )


class CombinedSource(CursorSource):
    name = "CombinedSources"

    def __init__(
        self, loaders: dict[Any, Iterable[Any]], rename: dict[Any, Mapping[Any, str]], depths: Depths, seed: int | None
    ) -> None:
        super().__init__(SeedAndRanks(seed))
        self.sources = loaders
        self._rename = rename
        self._depths = depths
        self._parts = {name: source_of(loader) for name, loader in loaders.items()}
        # Only these have a seed and an identity to store.
        self._own_parts = [part for part in self._parts.values() if isinstance(part, CursorSource)]
        self._first_batch: dict[Any, Any] | None = None
        # Batches of one-shot sources that were taken to learn the fields, and are still to be served.
        self._held: dict[Any, Item] = {}
        # For each pass under way, its pipelines by source.
        self._running: list[dict[Any, Pipeline]] = []
        self._collect_fusings()

    def _collect_fusings(self) -> None:
        self.fusings = tuple(fusing for part in self._parts.values() for fusing in part.fusings)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_running": [], "_first_batch": None, "fusings": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._collect_fusings()

    def capabilities(self) -> Capabilities:
        parts = [part.capabilities() for part in self._parts.values()]
        return Capabilities(
            is_stream=any(part.is_stream or not part.has_cursor for part in parts),
            changes_by_epoch=any(part.changes_by_epoch and part.has_cursor for part in parts),
            inline_reason=next((part.inline_reason for part in parts if part.inline_reason), None),
            can_send_files=any(part.can_send_files for part in parts),
            can_record=any(part.can_record for part in parts),
        )

    def bind(self, binding: Binding) -> None:
        super().bind(binding)
        has_several_ranks = binding.ranks is not None and binding.ranks[1] > 1
        for name, loader in self.sources.items():
            seed = derive(self.seed_and_ranks.seed, name)
            self._parts[name].bind(self.seed_and_ranks.binding._replace(seed=seed))
            if has_several_ranks:
                _check_is_sharded(name, loader)

    def set_image_options(self, fuse: bool, cache: ImageCache | None) -> None:
        for part in self._parts.values():
            part.set_image_options(fuse, cache)

    def length(self, epoch: int) -> int | None:
        lengths = [part.length(epoch) for part in self._parts.values()]
        return None if None in lengths else min(length or 0 for length in lengths)

    def identity(self) -> SourceIdentity:
        parts = [part.identity() for part in self._own_parts]
        return SourceIdentity(
            dataset=f"{len(self.sources)} sources {[part.dataset for part in parts]}",
            sampler=f"CombinedSources({', '.join(part.sampler for part in parts)})",
            global_batch_size=sum(part.global_batch_size for part in parts),
        )

    def resumable(self) -> CursorResume:
        return _CombinedResume(self, self._own_parts)

    def open(self, request: PassRequest) -> Iterator[Item]:
        cursor = request.cursor
        budget = self._budget(request)
        pipelines: dict[Any, Pipeline] = {}
        self._running.append(pipelines)
        try:
            for name, part in self._parts.items():
                options = PipelineOptions(part.name, self._depths)
                capabilities = part.capabilities()
                items = self._open_part(name, request)
                reason = capabilities.inline_reason
                pipelines[name] = Pipeline(items, options, capabilities, budget, inline_reason=reason)
            if budget <= 0:
                return
            # A first batch may need a collective, and ranks must make those in one order. So it is read inline.
            first_threaded_step = cursor.step + (1 if request.gather is None else 2)
            for step in itertools.count(cursor.step + 1):
                if step == first_threaded_step:
                    self._start_threads(pipelines)
                try:
                    parts = {name: next(pipeline) for name, pipeline in pipelines.items()}
                except StopIteration:
                    return
                failed = [part for part in parts.values() if part.error is not None]
                if failed:
                    yield failed[0]
                    continue
                yield self._merged_item(parts, cursor, step)
                if step - cursor.step >= budget:
                    return
        finally:
            self._running = [other for other in self._running if other is not pipelines]
            for pipeline in pipelines.values():
                pipeline.close()

    def deliver(self, item: Item | None) -> None:
        if item is not None:
            for name, part in item.extra.items():
                part.data = None
                self._parts[name].deliver(part)
                item.replaced = [*item.replaced, *part.replaced]
        super().deliver(item)

    def close(self) -> None:
        self._stop_passes()
        for part in self._parts.values():
            part.close()

    def reset(self) -> None:
        self._stop_passes()
        self.progress.restart_epoch()

    def first_batch(self) -> dict[Any, Any]:
        """Return the first batch of the next pass, which that pass still serves."""
        if self._first_batch is None:
            self._first_batch = self._merge({name: self._first_batch_of(name) for name in self._parts})
        return self._first_batch

    def _first_batch_of(self, name: object) -> object:
        start = self.progress.next_start(self.length)._replace(step=0)
        items = self._open_part(name, PassRequest(start, limit=1))
        item = next(items, None)
        if item is None:
            raise ValueError(f"source {name!r} is empty, so its fields are unknown")
        close(items)
        item.raise_error()
        if self._parts[name].capabilities().one_shot:
            self._held[name] = item
        return item.data

    def _budget(self, request: PassRequest) -> float:
        """Return the most batches that the pass will take from each source."""
        epoch = request.cursor.epoch
        steps = self.length(epoch)
        if steps is None:
            return request.limit or math.inf
        if any(part.length(epoch) != steps for part in self._parts.values()):
            warn(f"the combined sources differ in length, and all end after {steps} batches")
        return min(steps - request.cursor.step, request.limit or math.inf)

    def _open_part(self, name: object, request: PassRequest) -> Iterator[Item]:
        part = self._parts[name]
        streams = request.cursor.stream or {}
        cursor = request.cursor._replace(position=None, stream=streams.get(str(name)))
        seed = None
        if not isinstance(part, CursorSource):
            seed = derive(self.seed_and_ranks.seed_of(cursor), str(name), cursor.epoch)
        held = self._held.pop(name, None)
        if held is None:
            return part.open(request._replace(cursor=cursor, iterator=None, seed=seed))
        # The source is already one batch in.
        rest = part.open(
            request._replace(cursor=cursor._replace(step=max(0, cursor.step - 1)), iterator=None, seed=seed)
        )
        return rest if cursor.step else itertools.chain([held], rest)

    def _start_threads(self, pipelines: dict[Any, Pipeline]) -> None:
        for name, pipeline in pipelines.items():
            pipeline.inline_reason = pipeline.inline_reason or self._parts[name].capabilities().inline_reason
            pipeline.start()

    def _stop_passes(self) -> None:
        for pipelines in list(self._running):
            for pipeline in list(pipelines.values()):
                pipeline.close()

    def _merged_item(self, parts: dict[Any, Item], cursor: Cursor, step: int) -> Item:
        first = next(iter(parts.values()))
        streams = {}
        for name, part in parts.items():
            if isinstance(part.state, Cursor) and part.state.stream:
                streams[str(name)] = part.state.stream
        return Item(
            self._merge({name: part.data for name, part in parts.items()}),
            seed=derive(self.seed_and_ranks.seed_of(cursor), cursor.epoch, step, self.seed_and_ranks.rank),
            state=cursor._replace(step=step, position=None, stream=streams or None),
            samples=first.samples,
            indices=first.indices,
            padding=first.padding,
            is_uneven=any(part.is_uneven for part in parts.values()),
            extra=parts,
        )

    def _merge(self, batches: dict[Any, Any]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        owners: dict[Any, Any] = {}
        for name, batch in batches.items():
            fields = _fields_of(name, batch)
            rename = self._rename.get(name, {})
            unknown = [old for old in rename if old not in fields]
            if unknown:
                raise ValueError(f"rename has the fields {unknown} for source {name!r}, which has {list(fields)}")
            for old, value in fields.items():
                new = rename.get(old, old)
                if new in merged:
                    raise ValueError(f"sources {owners[new]!r} and {name!r} both have a field {new!r}; rename one")
                merged[new] = value
                owners[new] = name
        return merged


class FieldType(NamedTuple):
    """The shape and dtype of a field. One that is no array has its length and its type."""

    shape: tuple[int, ...]
    dtype: Any


class CombinedSources(EpochLoader):
    """Takes a batch from each source, each read ahead on its own thread, and merges them into one dict.

    A dict batch keeps its keys, a tuple's fields are its positions, and any other batch is one field with
    the source's name. A pass ends with the shortest source.

    A clash of names is an error. ``fields`` and ``batch_size`` consume no batch, and ``reset()`` starts the epoch
    again. Give the loaders one ``seed`` of their own to keep their samples aligned.

    Args:
        sources: Loaders, in a dict by name or in a list.
        rename: For each source, by name or position, a map from its fields to new names.
        depth: The most batches held of each source.
        seed: The seed from which each source's own is derived, unless it has one.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
    """

    _source: CombinedSource
    sources = Forwarded[dict[Any, Iterable[Any]]]("_source")

    def __init__(
        self,
        sources: Mapping[Any, Any] | list[Any] | tuple[Any, ...],
        *,
        rename: Mapping[Any, Mapping[Any, str]] | list[Mapping[Any, str]] | None = None,
        depth: int = 2,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> None:
        loaders = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
        renames = dict(enumerate(rename) if isinstance(rename, list) else rename or {})
        if not loaders:
            raise ValueError("CombinedSources needs at least one source")
        if unknown := [name for name in renames if name not in loaders]:
            raise ValueError(f"rename has the sources {unknown}, but they are {list(loaders)}")
        super().__init__(CombinedSource(loaders, renames, Depths(depth, 1, timeout), seed))
        self._resets = 0

    @property
    def fields(self) -> dict[Any, FieldType]:
        """Each field's shape and dtype, from a first batch that is still served afterwards."""
        return {
            name: FieldType(tuple(value.shape), value.dtype)
            if hasattr(value, "dtype")
            else FieldType((len(value),) if isinstance(value, list | tuple) else (), type(value))
            for name, value in self._source.first_batch().items()
        }

    @property
    def batch_size(self) -> int:
        return count_samples(self._source.first_batch())

    def reset(self) -> None:
        """Abandon the pass under way. Its iterator, or a new one, starts the same epoch again."""
        self._source.reset()
        self._resets += 1

    def _batches(self) -> Iterator[dict[Any, Any]]:
        while True:
            resets = self._resets
            for batch in super()._batches():
                yield batch
                if resets != self._resets:
                    break
            else:
                return
