"""The source behind a ``Loader``."""

import ast
import copy
import re
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, Protocol

import torch

from lit_prefetch._loader.cursor_source import CursorResume, CursorSource, SourceIdentity
from lit_prefetch._loader.iterable_style import IterableStylePasses
from lit_prefetch._loader.map_style import MapStylePasses
from lit_prefetch._loader.pool_keeper import PoolKeeper
from lit_prefetch._loader.position import EpochProgress, SeedAndRanks
from lit_prefetch._loader.settings import Settings
from lit_prefetch._loader.staleness import ChangeWatch, attributes_key, data_key, inputs_key
from lit_prefetch._loader.workers.pool import WorkerPool
from lit_prefetch._loader.workers.tasks import ReplacedSample
from lit_prefetch._prefetch.copying import pin_batch
from lit_prefetch._prefetch.source import Capabilities, Cursor, Item, PassRequest
from lit_prefetch._utils.batch_reader import ReadCost
from lit_prefetch._utils.dataset_parts import is_stream
from lit_prefetch._utils.errors import DataError, log, warn
from lit_prefetch._utils.iterators import close, started
from lit_prefetch._utils.traits import BUILT_IN, has_trait
from lit_prefetch.datasets._batch_reader import has_built_in_part
from lit_prefetch.datasets._identity import fingerprint
from lit_prefetch.samplers.mixture import Blend, Mixture, Phase, Phases, blend_of
from lit_prefetch.samplers.user_sampler import UserSampler

# A state dict holds the mixture's arguments only as part of its name.
_NAME = re.compile(
    r"\w+\(weights=(?P<weights>\{.*?\}), samplers=(?P<samplers>.*), "
    r"keep_order=(?P<keep_order>True|False), steps_per_epoch=(?P<steps_per_epoch>\d+|None)\)"
)


class MixtureResume(CursorResume):
    def __init__(self, source: CursorSource, mixture: Mixture) -> None:
        super().__init__(source)
        self._mixture = mixture

    def state_dict_at(self, state: object, epoch: int) -> dict[str, Any]:
        stored = super().state_dict_at(state, epoch)
        phases = self._source.progress.phase_log.phases.going_on(
            blend_of(self._mixture), stored["epoch"], stored["step"]
        )
        if phases.ended:
            stored["phases"] = tuple({**phase.blend._asdict(), "end": phase.end} for phase in phases.ended)
        return stored

    def _take_sampler(self, stored: dict[str, Any], now: SourceIdentity) -> bool:
        before = _NAME.fullmatch(stored["sampler"])
        present = _NAME.fullmatch(now.sampler)
        if before is None or present is None:
            self._source.progress.phase_log.phases = Phases()
            return super()._take_sampler(stored, now)
        blend = Blend(*(ast.literal_eval(before[field]) for field in Blend._fields))
        ended = []
        for phase in stored.get("phases", ()):
            ended.append(Phase(Blend(*(phase[field] for field in Blend._fields)), phase["end"]))
        self._source.progress.phase_log.phases = Phases(tuple(ended), blend)
        if before["samplers"] != present["samplers"]:
            return False
        if stored["sampler"] != now.sampler:
            warn(
                f"Since the checkpoint, the mixture has changed from {_describe(blend)} to "
                f"{_describe(blend_of(self._mixture))}. Each source goes on from where it was."
            )
        return True


def _describe(blend: Blend) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in blend._asdict().items())
    return f"({arguments})"


class _Passes(Protocol):
    """What differs between a map-style dataset and an iterable one."""

    def length(self, epoch: int) -> int | None: ...

    def describe_order(self, cursor: Cursor) -> tuple[str, int]:
        """Return the order's name in a checkpoint, and how many ranks divide it."""

    def open(self, pool: WorkerPool, request: PassRequest) -> Iterator[Item]:
        """Plan the epoch and start the workers now, on this thread."""


class DatasetSource(CursorSource):
    def __init__(self, settings: Settings, seed_and_ranks: SeedAndRanks) -> None:
        sampler = settings.sampler
        super().__init__(
            seed_and_ranks, EpochProgress(sampler.watch_epochs() if isinstance(sampler, UserSampler) else ())
        )
        self.name = f"Loader({type(settings.dataset).__name__})"
        self.settings = settings
        self.replaced_samples = 0
        # By source and index.
        self.bad_samples: dict[tuple[str | None, str], ReplacedSample] = {}
        self._make_parts()

    def _make_parts(self) -> None:
        """Make what belongs to one process, and is not copied or pickled."""
        self._map_style = MapStylePasses(self.settings, self.seed_and_ranks, self.progress)
        self._iterable_style = IterableStylePasses(self.settings, self.seed_and_ranks)
        self._pools = PoolKeeper(self.settings)
        self.fusings = (self._pools.fusing,)
        # The datasets' fingerprint, and the ids and lengths that it was made for.
        self._fingerprint = ""
        self._fingerprint_key: object = None

    def __getstate__(self) -> dict[str, Any]:
        left_out = dict.fromkeys(("_map_style", "_iterable_style", "_pools", "fusings"))
        return {**super().__getstate__(), **left_out, "settings": copy.copy(self.settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_parts()

    @property
    def _is_stream(self) -> bool:
        return is_stream(self.settings.dataset)

    @property
    def _passes(self) -> _Passes:
        return self._iterable_style if self._is_stream else self._map_style

    def pool(self) -> WorkerPool:
        return self._pools.current(self.seed_and_ranks.binding, self.fuse, self.cache)

    def capabilities(self) -> Capabilities:
        settings = self.settings
        worker_type, fetcher = self._pools.workers()
        has_user_code = bool(fetcher.user_code)
        runs_user_code = has_user_code and worker_type != "process"
        # Built-in code, and our own collation, make every batch in new memory.
        has_own_collation = settings.collate_fn or settings.has_hook("collate_fn") or settings.batch_size is None
        return Capabilities(
            is_stream=self._is_stream,
            changes_by_epoch=settings.has_hook("set_epoch"),
            # A lazy sampler is drawn with numpy and `random` seeded for the whole process. No thread may do that.
            inline_reason="its sampler draws as it goes" if settings.sampler._draws_lazily() else None,
            runs_user_code=runs_user_code,
            user_code=(settings.dataset, settings.collate_fn) if runs_user_code else (),
            shares_generators=has_user_code and worker_type is None,
            reuses_memory=runs_user_code and bool(has_own_collation),
            has_workers=worker_type is not None,
            has_processes=worker_type == "process",
            can_send_files=any(entry.sending_files is not None for entry in fetcher.entries.values()),
            can_record=has_user_code and worker_type == "process",
        )

    def length(self, epoch: int) -> int | None:
        return self._passes.length(epoch)

    def open(self, request: PassRequest) -> Iterator[Item]:
        self._pools.fusing.begin()
        pool = self._pools.for_pass(self.seed_and_ranks.binding, self.fuse, self.cache, request.cursor.epoch)
        return started(self._items(pool, request))

    def _items(self, pool: WorkerPool, request: PassRequest) -> Iterator[Item | None]:
        """This generator refers to the source, so a running pass keeps the workers alive."""
        items = self._passes.open(pool, request)
        try:
            yield None
            for item in items:
                if self.settings.pin_memory and torch.cuda.is_available():
                    item.data = pin_batch(item.data)
                yield item
                del item
        finally:
            close(items)

    def deliver(self, item: Item | None) -> None:
        if item is not None:
            if item.replaced and self.settings.replaces_any_sample:
                self.bad_samples |= {(sample.source, str(sample.sample_index)): sample for sample in item.replaced}
                item.replaced = ()
            for sample in item.replaced:
                self._count_bad_sample(sample)
            if item.extra is not None:
                self.progress.phase_log.phases = item.extra
        super().deliver(item)

    def resumable(self) -> CursorResume:
        sampler = self.settings.sampler
        return MixtureResume(self, sampler) if isinstance(sampler, Mixture) else CursorResume(self)

    def close(self) -> None:
        self._pools.close()
        self.release()

    def watch_data(self, transform: object) -> ChangeWatch | None:
        key = self._data_key(transform)
        return None if key is None else ChangeWatch(key, partial(self._data_key, transform))

    def _data_key(self, transform: object) -> object:
        """Return what changes whenever the batches would, or ``None`` if there is no such thing."""
        settings = self.settings
        sampler = settings.sampler
        if self._is_stream or settings.has_hook("set_epoch") or not sampler._is_pure_function():
            return None
        if not settings.changes_are_visible() or not has_trait(transform, BUILT_IN):
            return None
        return (
            data_key(settings),
            attributes_key(transform),
            inputs_key(sampler, settings.dataset),
            attributes_key(settings.sampler),
            settings.batch_size,
            settings.drop_last,
            self.seed_and_ranks.seed,
        )

    def fingerprint(self) -> str | None:
        if not any(map(has_built_in_part, self.settings.datasets().values())):
            return None
        _, sharing_ranks = self._passes.describe_order(self.progress.cursor)
        return self._datasets_fingerprint() if sharing_ranks > 1 else None

    def identity(self) -> SourceIdentity:
        dataset = self._datasets_fingerprint()
        sampler, sharing_ranks = self._passes.describe_order(self.progress.cursor)
        return SourceIdentity(dataset, sampler, (self.settings.batch_size or 1) * sharing_ranks)

    def step_at(self, cursor: Cursor) -> int | None:
        return None if self._is_stream else self._map_style.step_at(cursor)

    def order_hash(self, cursor: Cursor) -> int | None:
        return None if self._is_stream else self._map_style.order_hash(cursor)

    def only_gathers(self) -> bool:
        return all(entry.cost() is ReadCost.GATHER for entry in self.pool().fetcher.entries.values())

    def batches_of_indices(self) -> Iterator[list[Any]]:
        if self._is_stream:
            return super().batches_of_indices()
        return self._map_style.batches_of_indices(self.progress.next_start(self.length))

    def _datasets_fingerprint(self) -> str:
        datasets = self.settings.datasets()
        key = [(id(dataset), len(dataset) if isinstance(dataset, Sized) else None) for dataset in datasets.values()]
        if key != self._fingerprint_key:
            texts = []
            for name in sorted(datasets, key=str):
                text = fingerprint(datasets[name])
                texts.append(f"{name}: {text}" if name else text)
            self._fingerprint = ", ".join(texts)
            self._fingerprint_key = key
        return self._fingerprint

    def _count_bad_sample(self, sample: ReplacedSample) -> None:
        key = (sample.source, str(sample.sample_index))
        if key not in self.bad_samples:
            limit = self.settings.max_bad_samples
            if len(self.bad_samples) >= limit:
                raise DataError(f"{sample.reason}: that is more than max_bad_samples={limit} bad samples")
            self.bad_samples[key] = sample
            log.warning("replaced a bad sample: %s", sample.reason)
        self.replaced_samples += 1
