"""The source behind ``CombinedSources``."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.cursor_source import CursorSource
from lit_prefetch._loading.epochs import source_of
from lit_prefetch._loading.pipeline import Depths, Pipeline
from lit_prefetch._loading.source import Binding, Cursor, Item, PassRequest
from lit_prefetch.images._fusing.loader_fusing import Fusing


class MergedSource(CursorSource):
    name = "CombinedSources"

    def __init__(
        self, loaders: dict[Any, Iterable[Any]], rename: dict[Any, Mapping[Any, str]], depths: Depths, seed: int | None
    ) -> None:
        super().__init__(Coordinates(seed))
        self.sources, self._rename, self._depths = loaders, rename, depths
        self._parts = {name: source_of(loader) for name, loader in loaders.items()}
        # Only these have a seed and an identity to store.
        self._seeded = [part for part in self._parts.values() if isinstance(part, CursorSource)]
        self._first: dict[Any, Any] | None = None
        # Batches of one-shot sources that were taken to learn the fields, and are still to be served.
        self._held: dict[Any, Item] = {}
        self._running: list[list[Pipeline]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_running": [], "_first": None}

    def reset(self) -> None:
        self._stop()
        self.set_epoch(self.cursor.epoch)
        self._resuming = False

    def close(self) -> None:
        self._stop()
        for part in self._parts.values():
            part.close()

    def _stop(self) -> None:
        for pipelines in list(self._running):
            for pipeline in pipelines:
                pipeline.close()

    def bind(self, binding: Binding) -> None:
        super().bind(binding)
        for name, loader in self.sources.items():
            self._parts[name].bind(self.coordinates.binding._replace(seed=derive(self.coordinates.seed, name)))
            if binding.ranks and binding.ranks[1] > 1 and isinstance(loader, DataLoader):
                sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
                if not isinstance(sampler, DistributedSampler):
                    raise ValueError(
                        f"source {name!r} would give every rank the same samples; make it a lit_prefetch.Loader, "
                        "or give it a DistributedSampler"
                    )

    def changes_by_epoch(self) -> bool:
        return any(part.changes_by_epoch() for part in self._seeded)

    def fusings(self) -> list[Fusing]:
        return [fusing for part in self._parts.values() for fusing in part.fusings()]

    def needs_inline(self) -> bool:
        return any(part.needs_inline() for part in self._parts.values())

    def is_stream(self) -> bool:
        return any(not part.exact or part.is_stream() for part in self._parts.values())

    def steps(self, epoch: int) -> int | None:
        lengths = [part.steps(epoch) for part in self._parts.values()]
        return None if None in lengths else min(length or 0 for length in lengths)

    def identity(self) -> dict[str, Any]:
        inner = [part.identity() for part in self._seeded]
        return {
            "dataset": f"{len(self.sources)} sources {[entry['dataset'] for entry in inner]}",
            "sampler": f"CombinedSources({', '.join(entry['sampler'] for entry in inner)})",
            "global_batch_size": sum(entry["global_batch_size"] for entry in inner),
        }

    def state_at(self, mark: object, epoch: int) -> dict[str, Any]:
        return {**super().state_at(mark, epoch), "source_seeds": [part.coordinates.seed for part in self._seeded]}

    def cursor_from(self, state: Any, mid_epoch: bool = True) -> Cursor:
        for part, seed in zip(self._seeded, state.get("source_seeds", []), strict=False):
            part.coordinates.fix_seed(seed)
        return super().cursor_from(state, mid_epoch)

    def first_batch(self) -> dict[Any, Any]:
        if self._first is None:
            firsts = {}
            for name, part in self._parts.items():
                items = self._part_items(name, PassRequest(self.upcoming()._replace(step=0), 1))
                if (item := next(items, None)) is None:
                    raise ValueError(f"source {name!r} is empty, so its fields are unknown")
                close(items)
                firsts[name] = item.batch()
                if part.one_shot:
                    self._held[name] = item
            self._first = self._merge(firsts)
        return self._first

    def _part_items(self, name: object, request: PassRequest) -> Iterator[Item]:
        cursor, held = (
            request.cursor._replace(position=None, stream=(request.cursor.stream or {}).get(str(name))),
            self._held.pop(name, None),
        )
        seed = None if self._parts[name].exact else derive(self.coordinates.seed_of(cursor), str(name), cursor.epoch)
        rest = cursor if held is None else cursor._replace(step=max(0, cursor.step - 1))
        items = self._parts[name].open(request._replace(cursor=rest, iterator=None, seed=seed))
        return items if held is None or cursor.step else itertools.chain([held], items)

    def _merge(self, batches: dict[Any, Any]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        owners: dict[Any, Any] = {}
        for name, batch in batches.items():
            if isinstance(batch, list | tuple):
                batch = dict(zip(getattr(batch, "_fields", itertools.count()), batch, strict=False))
            fields, rename = (batch if isinstance(batch, Mapping) else {name: batch}, self._rename.get(name, {}))
            if unknown := [old for old in rename if old not in fields]:
                raise ValueError(f"rename has the fields {unknown} for source {name!r}, which has {list(fields)}")
            for old, value in fields.items():
                if (new := rename.get(old, old)) in merged:
                    raise ValueError(f"sources {owners[new]!r} and {name!r} both have a field {new!r}; rename one")
                merged[new], owners[new] = value, name
        return merged

    def open(self, request: PassRequest) -> Iterator[Item]:
        cursor, pipelines = request.cursor, {}
        steps = self.steps(cursor.epoch)
        if steps is not None and len({part.steps(cursor.epoch) for part in self._parts.values()}) > 1:
            warnings.warn(f"the combined sources differ in length, and all end after {steps} batches", stacklevel=2)
        budget = min(math.inf if steps is None else steps - cursor.step, request.limit or math.inf)
        self._running.append(running := list[Pipeline]())
        try:
            for name, source in self._parts.items():
                items = self._part_items(name, request)
                pipelines[name] = Pipeline(items, source.name, self._depths, None, budget=budget)
                running.append(pipelines[name])
            for step in itertools.count(cursor.step + 1) if budget > 0 else ():
                # A first batch may need a collective, and ranks must make those in one order.
                if request.gather is None or step > cursor.step + 1:
                    for name, pipeline in pipelines.items():
                        if not self._parts[name].needs_inline():
                            pipeline.start()
                try:
                    parts = {name: pipeline.get() for name, pipeline in pipelines.items()}
                except StopIteration:
                    return
                if (failed := next((part for part in parts.values() if part.error is not None), None)) is not None:
                    yield failed
                    continue
                first = next(iter(parts.values()))
                data = self._merge({name: part.data for name, part in parts.items()})
                seed = derive(self.coordinates.seed_of(cursor), cursor.epoch, step, self.coordinates.rank)
                streams = {
                    str(n): p.after.stream for n, p in parts.items() if isinstance(p.after, Cursor) and p.after.stream
                }
                after = cursor._replace(step=step, position=None, stream=streams or None)
                yield Item(data, seed, after, first.samples, first.indices, first.padding, parts=parts)
                if step - cursor.step >= budget:
                    return
        finally:
            self._running = [other for other in self._running if other is not running]
            for pipeline in running:
                pipeline.close()

    def deliver(self, item: Item | None) -> None:
        if item is not None:
            for name, part in item.parts.items():
                part.data = None
                self._parts[name].deliver(part)
                item.bad += part.bad
        super().deliver(item)
