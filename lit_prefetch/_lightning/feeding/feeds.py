"""All the loaders of a run: wrapping them, finding their places in the trainer, and giving them back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._lightning.checkpoints.trained_state import StateSlot
from lit_prefetch._lightning.feeding.feed import Feed
from lit_prefetch._lightning.feeding.proxy import Wrapped, behind, proxy_for, unwrap
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.run import Run, binding_of
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._loader.epochs import source_of
from lit_prefetch._report.cache_use import CacheUse
from lit_prefetch._user_loader.replay.own_state import AnyReplay
from lit_prefetch._user_loader.source import UserSource
from lit_prefetch._utils import dataset_parts
from lit_prefetch.images._cache import cache
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._datasets import ImageDataset, caches_of, share_caches
from lit_prefetch.samplers.mixture import PhaseLog

# For each trainer, by the number of the train loader. A later `fit` goes on from the epoch of the one before.
_phase_logs: WeakKeyDictionary[object, dict[int, PhaseLog]] = WeakKeyDictionary()


def _failing(error: Exception) -> Iterator[Any]:
    """Raise at the first ``next``. Lightning's teardown would bury an error from ``iter()`` under one of its own."""
    yield from ()
    raise error


def _release(wrapped: Wrapped, keep_workers: bool = False) -> None:
    if wrapped.feed is not None:
        wrapped.feed.close()
    if not keep_workers:
        wrapped.source.close()


class Feeds:
    def __init__(self, run: Run, before_pass: Callable[[], object]) -> None:
        # The session replaces these as callbacks and DataModules join. A feed keeps those that it was made with.
        self.options = Options()
        self.wrapped: list[Wrapped] = []
        self.cache_use = CacheUse()
        self._caches: WeakSet[ImageCache] = WeakSet()
        self._run = run
        self._trainer = run.trainer
        # By the number of the train loader.
        self._replays: dict[int, AnyReplay] = {}
        self._before_pass = before_pass
        self._has_prefetched_validation = False

    def wrap(self, loader: Iterable[Any]) -> Iterable[Any]:
        source = source_of(loader)
        caches = caches_of(loader, self.options.cache)
        cache.begin_using(caches)
        self._caches.update(caches)
        share_caches(loader, self.options.cache)
        self.cache_use.record_start(caches)
        source.bind(binding_of(self._trainer))
        source.set_image_options(self.options.fuse, self.options.cache)
        wrapped = Wrapped(loader, source, source.capabilities(), self._iterate)
        self.wrapped.append(wrapped)
        if len(self.wrapped) > 1:
            datasets = [getattr(other.loader, "dataset", None) for other in self.wrapped]
            parts = [part for dataset in datasets for part in dataset_parts.parts(dataset)]
            dataset_parts.check_classes(part for part in parts if isinstance(part, ImageDataset))
        return proxy_for(wrapped)

    def of(self, stage: str) -> list[Wrapped]:
        return [wrapped for wrapped, slot in self._slots().items() if slot.stage == stage]

    def running(self, stage: str) -> list[Feed]:
        return [wrapped.feed for wrapped in self.of(stage) if wrapped.feed is not None]

    def run_user_code_on_threads(self) -> bool:
        return any(wrapped.feed is not None and wrapped.feed.runs_user_code_on_threads for wrapped in self.wrapped)

    def may_be_uneven(self) -> bool:
        """Whether our loaders may have given the ranks different numbers of samples. All ranks get one answer."""
        feeds = [wrapped.feed for wrapped in self.wrapped if wrapped.feed is not None]
        if lightning_internals.is_in_train_step(self._trainer):
            return any(feed.is_uneven for feed in feeds if feed.slot.stage == "train")
        return any(feed.reader.capabilities.has_cursor for feed in feeds)

    def update_lengths(self, stage: str, of_users_loaders: bool = True) -> None:
        """A collective."""
        for wrapped, slot in self._slots().items():
            if slot.stage == stage and (of_users_loaders or wrapped.capabilities.has_cursor):
                feed = self._feed(wrapped, slot)
                feed.slot = slot
                feed.update_length()

    def start_validation_workers(self, were_running: list[bool]) -> None:
        """Start the persistent workers that an interrupted run had, so that no later pass draws a seed for them."""
        for wrapped, slot in self._slots().items():
            was_running = slot.stage == "val" and slot.number < len(were_running) and were_running[slot.number]
            if was_running and isinstance(wrapped.source, UserSource):
                self._feed(wrapped, slot)  # It tells the source what receives its batches.
                wrapped.source.start_persistent_workers()

    def close(self) -> None:
        cache.finish_using(list(self._caches))
        with ExitStack() as releases:  # Release all of them, even if a signal handler raises during one.
            for wrapped in reversed(self.wrapped):
                releases.callback(_release, wrapped)
        for _, slot in lightning_internals.slots(self._trainer):
            if slot.number == 0:
                _give_back(slot)

    def _slots(self) -> dict[Wrapped, LoopSlot]:
        """Return the place of each of our loaders that the trainer still holds."""
        slots = {}
        for loader, slot in lightning_internals.slots(self._trainer):
            wrapped = behind(loader)
            if wrapped is not None and wrapped in self.wrapped:
                slots[wrapped] = slot
        return slots

    def _feed(self, wrapped: Wrapped, slot: LoopSlot) -> Feed:
        if wrapped.feed is None:
            stateful = [other for other in self.of(slot.stage) if other.capabilities.stateful]
            state_slot = StateSlot(stateful.index(wrapped) if wrapped in stateful else None, len(stateful))
            wrapped.feed = Feed(wrapped.loader, wrapped.source, slot, state_slot, self.options, self._run)
            if slot.stage == "train" and isinstance(wrapped.source, CursorSource):
                logs = _phase_logs.setdefault(self._trainer, {})
                wrapped.source.progress.phase_log = logs.setdefault(slot.number, PhaseLog())
            if self.options.resume and slot.stage == "train":
                self._record(wrapped, slot.number)
        return wrapped.feed

    def _record(self, wrapped: Wrapped, number: int) -> None:
        if isinstance(wrapped.source, UserSource):
            wrapped.replay = wrapped.source.record(self._trainer.strategy.root_device, self._replays.get(number))
            self._replays[number] = wrapped.replay

    def _iterate(self, wrapped: Wrapped) -> Iterator[Any]:
        """Answer ``iter(proxy)``."""
        self._before_pass()
        self._has_prefetched_validation = False
        # The slot is not known at wrapping: the Tuner sets up validation loaders while the trainer says "train".
        slots = {} if self._run.is_closed else self._slots()
        if wrapped not in slots:
            return iter(wrapped.loader) if wrapped.feed is None else wrapped.feed.new_pass(self._prefetch_validation)
        self._release_replaced(list(slots))
        try:
            feed = self._feed(wrapped, slots[wrapped])
        except Exception as error:
            return _failing(error)
        feed.slot = slots[wrapped]
        return feed.new_pass(self._prefetch_validation)

    def _release_replaced(self, held: list[Wrapped]) -> None:
        """Let go of the loaders that the trainer has reloaded."""
        replaced = [old for old in self.wrapped if old not in held]
        self.wrapped = held
        for old in replaced:
            _release(old, keep_workers=any(old.loader is kept.loader for kept in held))

    def _prefetch_validation(self) -> None:
        if self._has_prefetched_validation:
            return
        self._has_prefetched_validation = True
        for wrapped, slot in self._slots().items():
            if slot.stage == "val":
                self._feed(wrapped, slot).prefetch_validation()


def _give_back(slot: LoopSlot) -> None:
    """Put the user's own loaders back in a loop's ``CombinedLoader``."""
    proxies = list(slot.combined.flattened)
    kept = []
    for proxy in proxies:
        wrapped = behind(proxy)
        # A later `save_checkpoint` must still find the state of the last batch that was trained on.
        has_state = slot.stage == "train" and wrapped is not None and wrapped.capabilities.stateful
        kept.append(proxy if has_state else unwrap(proxy))
    lightning_internals.give_back(slot, [unwrap(proxy) for proxy in proxies], kept)
