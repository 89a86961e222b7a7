"""Save and restore the state of a user's loader, through its own ``state_dict``."""

import copy
import functools
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch.utils.data import IterableDataset

from lit_prefetch._adapters import datasets_internals, libraries, lightning_internals, torch_internals
from lit_prefetch._prefetch.source import Cursor, OwnIterator, ResumePoint, is_stateful
from lit_prefetch._rng.generators import Generators
from lit_prefetch._user_loader.fusing import UserLoaderFusing
from lit_prefetch._user_loader.replay.own_state import OwnStateReplay
from lit_prefetch._user_loader.workers import WorkerLoop, wrapping_workers
from lit_prefetch._utils.object_graph import reachable


def _forget_loaded_state(owner: object) -> None:
    """For a Hugging Face stream."""
    datasets_internals.forget_loaded_state(reachable([owner], lightning_internals.is_trainer))


def _run_forgetting(loop: WorkerLoop, passes_with_state: int, *args: object, **kwargs: object) -> None:
    """Run a worker, which may be persistent. It makes a new fetcher for each pass."""
    kind = torch_internals.stream_fetcher()
    stock_init = kind.__init__
    passes = itertools.count()

    def init(fetcher: object, dataset: object, *others: object) -> None:
        if next(passes) >= passes_with_state:
            _forget_loaded_state(dataset)
        stock_init(fetcher, dataset, *others)

    kind.__init__ = init
    loop(*args, **kwargs)


class UserLoaderResume:
    """The ``Resumable`` of a user's loader. Its states are the loader's own state dicts."""

    def __init__(self, loader: Any, fusing: UserLoaderFusing) -> None:
        self._loader = loader
        self._fusing = fusing
        # The state after the last batch that was delivered. It is `None` while nothing is read ahead.
        self.delivered: object = None
        # Whether the next pass goes on from a checkpoint's state.
        self.is_resuming = False
        # How many passes have begun since a state was loaded, if one was.
        self._passes_since_load: int | None = None
        # Whether a trainer's checkpoint is from before an epoch's first step.
        self._is_at_epoch_start = False
        self.replay: OwnStateReplay | None = None

    def start_iterator(self) -> Iterator[Any]:
        """Return ``iter(loader)``. A state that was loaded holds for one pass."""
        with nullcontext() if self.replay is None else self.replay.starting_pass():
            return self._start_iterator()

    def _start_iterator(self) -> Iterator[Any]:
        passes = self._passes_since_load
        self._passes_since_load = None if passes is None else passes + 1
        if passes == 1:
            _forget_loaded_state(self._loader)
        if passes != 0:
            return self._fusing.start()
        # Until its first sample, a Hugging Face stream reports the end of the pass before as its state.
        passes_with_state = 0 if self._is_at_epoch_start else 1
        with wrapping_workers(lambda loop: functools.partial(_run_forgetting, loop, passes_with_state)):
            iterator = self._fusing.start()
        if not passes_with_state:
            _forget_loaded_state(self._loader)
        return iterator

    def _load(self, state_dict: object) -> None:
        self._loader.load_state_dict(state_dict)
        self._passes_since_load = 0

    def set_epoch(self, epoch: int) -> None:
        """Reach the samplers that Lightning would, once each."""
        samplers = {}
        for owner in (self._loader, getattr(self._loader, "batch_sampler", None)):
            sampler = getattr(owner, "sampler", None)
            samplers[id(sampler)] = sampler
        for sampler in samplers.values():
            set_epoch = getattr(sampler, "set_epoch", None)
            if callable(set_epoch):
                set_epoch(epoch)

    def begin_pass(self) -> Cursor:
        return Cursor()

    def state_dict(self) -> Any:
        return self.state_dict_at(self.delivered, 0)

    def load_state_dict(self, state_dict: object) -> None:
        self.delivered = None
        self._load(state_dict)

    def restore(self, state_dict: object, point: ResumePoint) -> object:
        self._is_at_epoch_start = point.after_a_pass or not point.cursor.step
        if state_dict is None or not point.after_a_pass:
            return state_dict
        self._load(state_dict)
        # This iterator takes the finished pass with it, so that the next is a full one.
        iterator = self.start_iterator()
        # torchdata's samplers use up their state only at their first index.
        has_sampler = libraries.is_torchdatas_loader(self._loader) and not isinstance(
            self._loader.dataset, IterableDataset
        )
        if point.ran_out or has_sampler:
            with Generators.of_process().kept():
                next(iterator, None)
        return None

    def seek(self, state: object, cursor: Cursor, iterator: OwnIterator | None) -> tuple[Cursor, object]:
        assert iterator is not None
        if state is not None:
            self._load(copy.deepcopy(state))
            self.is_resuming = True
            iterator.get()
            # Do not ask for the state before the first batch: that disturbs a loader which restores lazily.
            return cursor, state
        if not is_stateful(self._loader):
            return cursor, None
        iterator.get()
        return cursor, copy.deepcopy(self._loader.state_dict())

    def state_dict_at(self, state: object, epoch: int) -> Any:
        if state is not None:
            return state
        with self._fusing.starting_workers():  # torchdata starts them to learn their states.
            return self._loader.state_dict()
