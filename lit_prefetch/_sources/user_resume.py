"""Save and restore the state of a user's loader, through its own ``state_dict``."""

import copy
from typing import Any

from lit_prefetch._sources.base import is_stateful
from lit_prefetch._sources.item import Cursor
from lit_prefetch._sources.own_iterator import OwnIterator
from lit_prefetch._sources.resume import ResumePoint
from lit_prefetch._sources.user_fusing import UserLoaderFusing


class UserLoaderResume:
    """The ``Resumable`` of a user's loader. Its states are the loader's own state dicts."""

    def __init__(self, loader: Any, fusing: UserLoaderFusing) -> None:
        self._loader = loader
        self._fusing = fusing
        # The state after the last batch that was delivered. It is `None` while nothing is read ahead.
        self.delivered: object = None
        # Whether the next pass goes on from a checkpoint's state.
        self.is_resuming = False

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
        self._loader.load_state_dict(state_dict)

    def restore(self, state_dict: object, point: ResumePoint) -> object:
        if state_dict is None or not point.after_a_pass:
            return state_dict
        self._loader.load_state_dict(state_dict)
        # This iterator takes the finished pass with it, so that the next is a full one.
        self._fusing.start(stays_packed=False)
        return None

    def seek(self, state: object, cursor: Cursor, iterator: OwnIterator | None) -> tuple[Cursor, object]:
        assert iterator is not None
        if state is not None:
            self._loader.load_state_dict(copy.deepcopy(state))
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
