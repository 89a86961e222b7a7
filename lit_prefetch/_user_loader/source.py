"""Read a user's loader, so that it gives what it would have given on the training thread."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.utils import data

from lit_prefetch._adapters import libraries, torch_internals
from lit_prefetch._adapters.torch_internals import WorkerIterator
from lit_prefetch._prefetch.copying import makes_new_batches
from lit_prefetch._prefetch.producer import explain_if_read_ahead
from lit_prefetch._prefetch.source import (
    Binding,
    Capabilities,
    Item,
    PassRequest,
    is_stateful,
)
from lit_prefetch._rng.torch_modes import PrivateRandom
from lit_prefetch._user_loader import inspection
from lit_prefetch._user_loader.fusing import UserLoaderFusing
from lit_prefetch._user_loader.replay.own_state import AnyReplay, OwnStateReplay
from lit_prefetch._user_loader.replay.recording import Recording
from lit_prefetch._user_loader.replay.replay import RecordedLoader, Replay
from lit_prefetch._user_loader.replay.run_state import warn_of_losses
from lit_prefetch._user_loader.resume import UserLoaderResume
from lit_prefetch._utils import liveness
from lit_prefetch._utils.errors import describe
from lit_prefetch._utils.iterators import length_of
from lit_prefetch._utils.keys import derive, digest, key_at
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._fusing.loader_fusing import FusingSource


class LazyIterator:
    """``iter(loader)``, called once, when it is first needed."""

    def __init__(self, start: Callable[[], tuple[Iterator[Any], Recording | None]]) -> None:
        self._start = start
        self._iterator: Iterator[Any] | None = None
        # Set with the iterator, if the pass can be resumed by replaying it.
        self.recording: Recording | None = None

    def get(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator, self.recording = self._start()
        return self._iterator


class UserSource(FusingSource):
    """Any iterable that is not one of our loaders. It is read through its own iterator."""

    def __init__(self, loader: Any) -> None:
        self.name = describe(loader)
        self.is_torchdatas = libraries.is_torchdatas_loader(loader)
        self._loader = loader
        self._reads_ahead = inspection.reads_ahead(loader)
        self._one_shot = inspection.iter_only_returns_self(loader)
        self._shares_iterator = inspection.has_one_iterator(loader) and not self._one_shot
        self._fusing = UserLoaderFusing(loader, self._reads_ahead)
        self.fusings = () if self._reads_ahead else (self._fusing.fusing,)
        self._resume = UserLoaderResume(loader, self._fusing)
        self._passes = 0
        self._replay: Replay | None = None

    def capabilities(self) -> Capabilities:
        loader = self._loader
        inner = [] if self._reads_ahead else self._fusing.inner_loaders
        inner_code = [code for one in inner for code in inspection.loading_code(one)]
        user_code = (*inspection.outer_code(loader), *inner_code)
        samplers = tuple(sampler for one in inner for sampler in inspection.own_samplers(one))
        return Capabilities(
            has_cursor=False,
            stateful=is_stateful(loader),
            is_stream=isinstance(getattr(loader, "dataset", None), data.IterableDataset),
            changes_by_epoch=True,
            inline_reason=inspection.inline_reason(loader),
            one_shot=self._one_shot,
            shares_iterator=self._shares_iterator,
            runs_user_code=not getattr(loader, "num_workers", 0),
            user_code=user_code,
            samplers=samplers,
            shares_generators=bool(user_code or samplers),
            reuses_memory=not makes_new_batches(loader),
            has_workers=any(one.num_workers for one in inner),
            has_processes=any(one.num_workers for one in inner),
            can_send_files=self._fusing.can_send_files(),
            can_record=self._fusing.can_record(),
        )

    def record(self, device: torch.device, earlier: AnyReplay | None = None) -> AnyReplay:
        """Record each pass from now on, so that it can be resumed. ``earlier`` is from before a reload."""
        if is_stateful(self._loader):
            self._resume.replay = OwnStateReplay(self._loader, device)
            return self._resume.replay
        self._replay = earlier if isinstance(earlier, Replay) else Replay(device, warn_of_losses)
        self._replay.attach(RecordedLoader(self._loader, self._fusing, self.name, self._one_shot, self._reads_ahead))
        return self._replay

    def start_persistent_workers(self) -> None:
        loader = self._loader
        if torch_internals.uses_persistent_workers(loader) and not torch_internals.has_running_workers(loader):
            self._fusing.start_idle_workers()

    def set_image_options(self, fuse: bool, cache: ImageCache | None) -> None:
        self._fusing.fusing.enabled = fuse
        self._fusing.fusing.cache = cache

    def bind(self, binding: Binding) -> None:
        if binding.receiver is not None:
            self._fusing.receiver = binding.receiver

    def length(self, epoch: int) -> int | None:
        return length_of(self._loader)

    def new_iterator(self) -> LazyIterator:
        return LazyIterator(self._start_iterator)

    def open(self, request: PassRequest) -> Iterator[Item]:
        own_iterator = request.iterator or self.new_iterator()
        assert isinstance(own_iterator, LazyIterator)
        if request.seed is not None:
            self._resume.set_epoch(request.cursor.epoch)
            with PrivateRandom(derive(request.seed, "iter")):
                return self._seeded_items(own_iterator.get(), request, request.seed)
        self._passes += 1
        iterator = own_iterator.get()
        if self._replay is not None and own_iterator.recording is not None:
            self._replay.follow(own_iterator.recording)
        return self._items(iterator, request, own_iterator.recording)

    def deliver(self, item: Item | None) -> None:
        if self._replay is None:
            self._resume.delivered = None if item is None else item.state
        elif item is None:
            self._replay.has_ended = True
        else:
            self._replay.deliver(item.state)

    def resumable(self) -> UserLoaderResume:
        return self._resume

    def close(self) -> None:
        self.release()

    def _start_iterator(self) -> tuple[Iterator[Any], Recording | None]:
        if self._replay is not None:
            return self._replay.start()
        if not self._one_shot:
            self._resume.delivered = None
        return self._resume.start_iterator(), None

    def _seeded_items(self, iterator: Iterator[Any], request: PassRequest, seed: int) -> Iterator[Item]:
        """Such a pass is a function of the seed. It reaches its cursor by reading the batches before it again."""
        private = PrivateRandom(seed)
        read = partial(self._read, self._fusing.reader(iterator, request.receiver), saves_state=False)

        def read_privately() -> Item | None:
            with private:
                return read()

        items = self._numbered(iterator, read_privately, seed, request.limit)
        with closing(items):
            yield from itertools.islice(items, request.cursor.step, None)

    def _items(self, iterator: Iterator[Any], request: PassRequest, recording: Recording | None) -> Iterator[Item]:
        loader = self._loader
        key = derive(digest(torch.get_rng_state().numpy()), self._passes, request.rank)
        next_batch = self._fusing.reader(iterator, request.receiver)
        if recording is None:
            read = partial(self._read, next_batch, saves_state=is_stateful(loader) and request.training)
        else:
            key = derive(recording.point.start.key, request.rank)
            last_batch = None if request.limit is None else recording.begun + request.limit
            read = partial(self._read_recorded, next_batch, recording, iterator, last_batch)
        return self._numbered(iterator, read, key, request.limit, 0 if recording is None else recording.begun)

    def _numbered(
        self, iterator: Iterator[Any], read: Callable[[], Item | None], key: int, limit: int | None, first: int = 0
    ) -> Generator[Item, None, None]:
        """Give each item its seed, and clean up after the pass."""
        is_resumed = self._resume.is_resuming
        self._resume.is_resuming = False
        liveness.watch(iterator)
        has_failed = False
        batches_read = 0
        draws_after = map(inspection.batches_before_next_draw, self._fusing.inner_loaders)
        most_ahead = min(draws_after, default=math.inf) - first
        try:
            while (item := read()) is not None:
                if item.error is not None:
                    has_failed = True
                    if WorkerIterator.is_one(iterator) and liveness.death(iterator):
                        item.raise_error()  # The pass cannot go on without that worker.
                item.seed = key_at(key, first + batches_read)
                batches_read += 1
                item.is_last_ahead = batches_read >= most_ahead
                yield item
                del item
        finally:
            # Torch's error holds its iterator in a cycle, and so the workers, until a slow collection.
            keeps_workers = getattr(self._loader, "persistent_workers", True)
            if has_failed and WorkerIterator.is_one(iterator) and not keeps_workers:
                WorkerIterator(iterator).shut_down()
            # Lightning stops at the length, where such a loader has not yet noted that its resumed pass is over.
            if is_resumed and batches_read == limit and inspect.isgenerator(iterator):
                next(iterator, None)

    def _read_recorded(
        self, next_batch: Callable[[], Any], recording: Recording, iterator: Iterator[Any], last_batch: int | None
    ) -> Item | None:
        item = self._read(partial(recording.read, next_batch), saves_state=False)
        if item is not None:
            item.state = recording.point
            if recording.begun == last_batch and torch_internals.uses_persistent_workers(self._loader):
                recording.finish_tasks(iterator)
        return item

    def _read(self, next_batch: Callable[[], Any], saves_state: bool) -> Item | None:
        """Return the next batch or its error, or ``None`` at the end."""
        try:
            item = Item(next_batch())
            if saves_state:
                item.state = copy.deepcopy(self._loader.state_dict())
        except StopIteration:
            return None
        except Exception as error:
            return Item(None, error=explain_if_read_ahead(error))
        return item
