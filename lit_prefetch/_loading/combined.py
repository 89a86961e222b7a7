"""``CombinedSources``: several loaders that advance together into one dict."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler

from lit_prefetch._core.closing import close
from lit_prefetch._core.errors import describe
from lit_prefetch._core.keys import derive
from lit_prefetch._core.nesting import count_samples
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._loading import foreign
from lit_prefetch._loading.epochs import Binding, Cursor, EpochLoader, Item, Request
from lit_prefetch._loading.pipeline import Depths, Pipeline


class Field(NamedTuple):
    """The shape and dtype of a field. One that is no array has its length and its type."""

    shape: tuple[int, ...]
    dtype: Any


def _plain_items(iterator: Iterator[Any], key: int, skip: int) -> Iterator[Item]:
    private = PrivateRandom(key)
    for number in itertools.count():
        try:
            with private:
                batch = next(iterator)
        except StopIteration:
            return
        if number >= skip:
            yield Item(batch)


class CombinedSources(EpochLoader):
    """Takes a batch from each source, each read ahead on its own thread, and merges them into one dict.

    A dict batch keeps its keys, a tuple's fields are its positions, and any other batch is one field with
    the source's name. A pass ends with the shortest source.

    Args:
        sources: Loaders, in a dict by name or in a list.
        rename: For each source, by name or position, a map from its fields to new names.
        depth: The most batches held of each source.
    """

    def __init__(
        self,
        sources: Mapping[Any, Any] | list[Any] | tuple[Any, ...],
        *,
        rename: Mapping[Any, Mapping[Any, str]] | list[Mapping[Any, str]] | None = None,
        depth: int = 2,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(seed, None, None)
        self.sources = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
        self._rename = dict(enumerate(rename) if isinstance(rename, list) else rename or {})
        if not self.sources:
            raise ValueError("CombinedSources needs at least one source")
        if unknown := [name for name in self._rename if name not in self.sources]:
            raise ValueError(f"rename has the sources {unknown}, but they are {list(self.sources)}")
        self._depths = Depths(depth, 1, timeout)
        self._first: dict[Any, Any] | None = None
        # Batches of one-shot sources that were taken to learn the fields, and are still to be served.
        self._held: dict[Any, list[Any]] = {}
        self._running: list[list[Pipeline]] = []
        self._resets = 0

    @property
    def fields(self) -> dict[Any, Field]:
        """Each field's shape and dtype, from a first batch that is still served afterwards."""
        return {
            name: Field(tuple(value.shape), value.dtype)
            if hasattr(value, "dtype")
            else Field((len(value),) if isinstance(value, list | tuple) else (), type(value))
            for name, value in self._peek().items()
        }

    @property
    def batch_size(self) -> int:
        return count_samples(self._peek())

    def reset(self) -> None:
        """Abandon the pass under way. Its iterator, or a new one, starts the same epoch again."""
        self._stop()
        self._resets += 1
        self.set_epoch(self._cursor.epoch)
        self._resuming = False

    def close(self) -> None:
        self._stop()
        for source in self._natives():
            source.close()

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        while True:
            resets = self._resets
            for batch in super().__iter__():
                yield batch
                if resets != self._resets:
                    break
            else:
                return

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": [], "_first": None}

    def _stop(self) -> None:
        for pipelines in list(self._running):
            for pipeline in pipelines:
                pipeline.close()

    def _natives(self) -> list[EpochLoader]:
        return [source for source in self.sources.values() if isinstance(source, EpochLoader)]

    def _bind(self, binding: Binding) -> None:
        super()._bind(binding)
        for name, source in self.sources.items():
            if isinstance(source, EpochLoader):
                source._bind(replace(binding, seed=derive(self.seed, name)))
            elif binding.world_size > 1 and isinstance(source, DataLoader):
                sampler = getattr(source.batch_sampler, "sampler", source.sampler)
                if not isinstance(sampler, DistributedSampler):
                    raise ValueError(
                        f"source {name!r} would give every rank the same samples; make it a lit_prefetch.Loader, "
                        "or give it a DistributedSampler"
                    )

    def _changes_by_epoch(self) -> bool:
        return any(source._changes_by_epoch() for source in self._natives())

    def _is_stream(self) -> bool:
        return any(not isinstance(s, EpochLoader) or s._is_stream() for s in self.sources.values())

    def _steps(self, epoch: int) -> int | None:
        def steps(source: Any) -> int | None:
            try:
                return source._steps(epoch) if isinstance(source, EpochLoader) else len(source)
            except TypeError:
                return None

        lengths = [steps(source) for source in self.sources.values()]
        return None if None in lengths else min(length or 0 for length in lengths)

    def _identity(self) -> dict[str, Any]:
        inner = [source._identity() for source in self._natives()]
        return {
            "dataset": f"{len(self.sources)} sources {[entry['dataset'] for entry in inner]}",
            "sampler": f"CombinedSources({', '.join(entry['sampler'] for entry in inner)})",
            "global_batch_size": sum(entry["global_batch_size"] for entry in inner),
        }

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        return {**super()._state_at(cursor), "source_seeds": [source.seed for source in self._natives()]}

    def _restore(self, state: dict[str, Any], mid_epoch: bool = True) -> Cursor:
        for source, seed in zip(self._natives(), state.get("source_seeds", []), strict=False):
            source._seed = seed
        return super()._restore(state, mid_epoch)

    def _peek(self) -> dict[Any, Any]:
        if self._first is None:
            firsts = {}
            for name, source in self.sources.items():
                items = self._source_items(name, Request(self._upcoming()._replace(step=0), 1))
                if (item := next(items, None)) is None:
                    raise ValueError(f"source {name!r} is empty, so its fields are unknown")
                close(items)
                firsts[name] = item.data
                if foreign.is_one_shot(source):
                    self._held[name] = [item.data]
            self._first = self._merge(firsts)
        return self._first

    def _source_items(self, name: Any, request: Request) -> Iterator[Item]:
        source, cursor = self.sources[name], request.cursor
        if isinstance(source, EpochLoader):
            return source._open(request._replace(cursor=cursor._replace(position=None)))
        key = derive(self._seed_of(cursor), name, cursor.epoch)
        foreign.set_epoch(source, cursor.epoch)
        with PrivateRandom(derive(key, "iter")):
            iterator = itertools.chain(self._held.pop(name, []), foreign.open_iterator(source))
        return _plain_items(iterator, key, cursor.step)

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

    def _open(self, request: Request) -> Iterator[Item]:
        cursor, pipelines = request.cursor, {}
        steps = self._steps(cursor.epoch)
        if steps is not None and len({len(s) for s in self.sources.values() if isinstance(s, Sized)}) > 1:
            warnings.warn(f"the combined sources differ in length, and all end after {steps} batches", stacklevel=2)
        budget = min(math.inf if steps is None else steps - cursor.step, request.limit or math.inf)
        self._running.append(running := list[Pipeline]())
        try:
            for name, source in self.sources.items():
                items = self._source_items(name, request)
                pipelines[name] = Pipeline(items, describe(source), self._depths, None, budget=budget)
                running.append(pipelines[name])
            for step in itertools.count(cursor.step + 1) if budget > 0 else ():
                # A first batch may need a collective, and ranks must make those in one order.
                if request.gather is None or step > cursor.step + 1:
                    for pipeline in running:
                        pipeline.start()
                try:
                    parts = {name: pipeline.get() for name, pipeline in pipelines.items()}
                except StopIteration:
                    return
                first = next(iter(parts.values()))
                data = self._merge({name: part.data for name, part in parts.items()})
                seed = derive(self._seed_of(cursor), cursor.epoch, step, self.rank)
                after = cursor._replace(step=step, position=None)
                yield Item(data, seed, after, first.samples, first.indices, first.padding, parts=parts)
                if step - cursor.step >= budget:
                    return
        finally:
            self._running = [other for other in self._running if other is not running]
            for pipeline in running:
                pipeline.close()

    def _deliver(self, item: Item) -> None:
        for name, part in item.parts.items():
            part.data = None
            if isinstance(source := self.sources[name], EpochLoader):
                source._deliver(part)
                item.bad += part.bad
        super()._deliver(item)
