"""The source behind ``CombinedSources``."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._loading.epochs import source_of
from lit_prefetch._loading.pipeline import Depths, Pipeline, PipelineOptions
from lit_prefetch._sources.base import Binding, Capabilities, PassRequest
from lit_prefetch._sources.coordinates import Coordinates
from lit_prefetch._sources.cursor_resume import CursorResume, Identity
from lit_prefetch._sources.cursor_source import CursorSource
from lit_prefetch._sources.item import Cursor, Item


class _CombinedResume(CursorResume):
    """Also stores the seed of each part that has one."""

    def __init__(self, source: CursorSource, parts: list[CursorSource]) -> None:
        super().__init__(source)
        self._parts = parts

    def state_dict_at(self, state: object, epoch: int) -> dict[str, Any]:
        return {**super().state_dict_at(state, epoch), "source_seeds": [part.coordinates.seed for part in self._parts]}

    def _take_seeds(self, stored: dict[str, Any]) -> None:
        for part, seed in zip(self._parts, stored.get("source_seeds", []), strict=False):
            part.coordinates.fix_seed(seed)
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
        super().__init__(Coordinates(seed))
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
            needs_inline=any(part.needs_inline for part in parts),
            can_send_files=any(part.can_send_files for part in parts),
        )

    def bind(self, binding: Binding) -> None:
        super().bind(binding)
        has_several_ranks = binding.ranks is not None and binding.ranks[1] > 1
        for name, loader in self.sources.items():
            seed = derive(self.coordinates.seed, name)
            self._parts[name].bind(self.coordinates.binding._replace(seed=seed, phase_log=None))
            if has_several_ranks:
                _check_is_sharded(name, loader)

    def length(self, epoch: int) -> int | None:
        lengths = [part.length(epoch) for part in self._parts.values()]
        return None if None in lengths else min(length or 0 for length in lengths)

    def identity(self) -> Identity:
        parts = [part.identity() for part in self._own_parts]
        return Identity(
            dataset=f"{len(self.sources)} sources {[part.dataset for part in parts]}",
            sampler=f"CombinedSources({', '.join(part.sampler for part in parts)})",
            global_batch_size=sum(part.global_batch_size for part in parts),
        )

    def label_corrections(self) -> list[str]:
        return [text for part in self._own_parts for text in part.label_corrections()]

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
                pipelines[name] = Pipeline(self._open_part(name, request), options, part.capabilities(), budget)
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
            for name, part in item.parts.items():
                part.data = None
                self._parts[name].deliver(part)
                item.replaced += part.replaced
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
            warnings.warn(f"the combined sources differ in length, and all end after {steps} batches", stacklevel=2)
        return min(steps - request.cursor.step, request.limit or math.inf)

    def _open_part(self, name: object, request: PassRequest) -> Iterator[Item]:
        part = self._parts[name]
        streams = request.cursor.stream or {}
        cursor = request.cursor._replace(position=None, stream=streams.get(str(name)))
        seed = None
        if not isinstance(part, CursorSource):
            seed = derive(self.coordinates.seed_of(cursor), str(name), cursor.epoch)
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
            if not self._parts[name].capabilities().needs_inline:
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
            seed=derive(self.coordinates.seed_of(cursor), cursor.epoch, step, self.coordinates.rank),
            state=cursor._replace(step=step, position=None, stream=streams or None),
            samples=first.samples,
            indices=first.indices,
            padding=first.padding,
            is_uneven=any(part.is_uneven for part in parts.values()),
            parts=parts,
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
