"""What a loader's own ``state_dict`` leaves out. It is a stored format: see ``docs/formats.md``.

Such a loader often goes on by drawing its order again and skipping. That needs the generators that the order came from.
"""

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any, cast

import torch
from torch.utils.data import IterableDataset

from lit_prefetch._adapters import libraries, torch_internals
from lit_prefetch._adapters.patching import Patch
from lit_prefetch._prefetch.source import is_stateful
from lit_prefetch._rng.generators import Generators, States
from lit_prefetch._user_loader.replay.replay import Replay, StateDict
from lit_prefetch._user_loader.replay.sampler_memory import SamplerMemory

# The moments of a pass at which its order may be drawn: its `iter`, and its sampler's `iter` and first `next`.
_LOADER = "loader"
_SAMPLER = "sampler"
_FIRST_INDEX = "first index"

AtMoment = Callable[[str], AbstractContextManager[None]]


class _WatchedSampler:
    """It serves all passes, as the iterator of persistent workers keeps it."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._at_moment: AtMoment = lambda _: nullcontext()
        self._is_repeating = False
        self._indices: Iterator[object] | None = None

    def begin_pass(self, at_moment: AtMoment, is_repeating: bool) -> None:
        self._at_moment = at_moment
        self._is_repeating = is_repeating
        self._indices = None

    def __len__(self) -> int:
        return len(cast(Sized, self._sampler))

    def __iter__(self) -> Iterator[object]:
        # Loading a state asks for several iterators, and reads only the last. A sampler may count each.
        if self._indices is None or not self._is_repeating:
            with self._at_moment(_SAMPLER):
                indices = iter(self._sampler)
            self._indices = indices if is_stateful(indices) else _watching_first(indices, self._at_moment)
        return self._indices


def _watching_first(indices: Iterator[object], at_moment: AtMoment) -> Iterator[object]:
    with at_moment(_FIRST_INDEX):
        first = list(islice(indices, 1))
    yield from first
    yield from indices


class OwnStateReplay:
    """Takes the place of a ``Replay`` for a loader that has a state.

    Only torchdata's is known to apply its state after this has run. Of any other, nothing that it holds is touched.
    """

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader = loader
        self._device = device
        is_known = libraries.is_torchdatas_loader(loader) and not isinstance(loader.dataset, IterableDataset)
        self._own = Generators.held_by(loader) if is_known else Generators({})
        outer: Any = torch_internals.index_sampler(loader) if is_known else None
        # torchdata's batch sampler, and the sampler if its order is not part of the loader's state.
        self._batcher = outer if libraries.is_torchdatas_batch_sampler(outer) else None
        sampler = outer if self._batcher is None else outer.sampler
        self._sampler = None if is_stateful(sampler) else sampler
        self._watched = _WatchedSampler(self._sampler)
        self._memory = SamplerMemory()
        # By moment of the latest pass: the generators, and the sampler's attributes.
        self._moments: StateDict = {}
        self._pending: StateDict | None = None
        self._is_starting = False

    # Passes

    @contextmanager
    def starting_pass(self) -> Iterator[None]:
        """Call ``iter(loader)`` inside."""
        stored = self._pending
        self._pending = None
        if stored is None:
            self._moments = {}
            with self._watching_sampler(self._recording, False), self._recording(_LOADER):
                yield
            return
        self._moments = dict(stored["moments"])
        with Generators.of_process(self._device).kept(), self._watching_sampler(self._repeating, True):
            self._is_starting = True
            try:
                with self._repeating(_LOADER):
                    yield
            finally:
                self._is_starting = False
        # With workers, the sampler was ahead of the batches, and has now got as far again by itself.
        if not getattr(self._loader, "num_workers", 0):
            self._own.restore(stored["own_generators"])

    def _watching_sampler(self, at_moment: AtMoment, is_repeating: bool) -> AbstractContextManager[None]:
        if self._sampler is None:
            return nullcontext()
        self._watched.begin_pass(at_moment, is_repeating)
        if self._batcher is not None:
            return Patch(self._batcher, "sampler", self._watched).applied()
        return torch_internals.index_sampler_replaced(self._loader, self._watched)

    def _generators(self) -> Generators:
        return Generators.of_process(self._device) | self._own

    @contextmanager
    def _recording(self, moment: str) -> Iterator[None]:
        self._moments[moment] = (self._generators().capture(), self._memory.capture(self._sampler))
        yield

    @contextmanager
    def _repeating(self, moment: str) -> Iterator[None]:
        if moment not in self._moments:  # The interrupted run had not come this far.
            with self._recording(moment):
                yield
            return
        states, memory = self._moments[moment]
        generators = self._generators()
        with nullcontext() if self._is_starting else generators.kept():
            generators.restore(states)
            self._memory.restore(self._sampler, memory)
            yield

    # Saving

    def place(self, untrained: int = 0) -> tuple[StateDict, States]:
        if self._pending is not None:
            return self._pending["moments"], self._pending["own_generators"]
        return self._moments, self._own.capture()

    def state_dict(self, place: tuple[StateDict, States], is_over: bool) -> StateDict:
        moments, own = place
        stored: StateDict = {"has_own_state": True, "is_over": is_over, "batches": 0, "own_generators": own}
        return stored | ({"memory": self._memory.capture(self._sampler)} if is_over else {"moments": dict(moments)})

    # Resuming

    def can_resume_from(self, stored: StateDict) -> bool:
        return "has_own_state" in stored

    def resume_from(self, stored: StateDict) -> None:
        """Call once a finished pass's state has been loaded, or before an interrupted one's is."""
        self._pending = None if stored["is_over"] else stored
        if stored["is_over"]:
            self._memory.restore(self._sampler, stored["memory"])
            self._own.restore(stored["own_generators"])

    def start_persistent_workers(self) -> None:
        """The loader's own state starts them."""

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """A pass that begins inside is a new one, and the next after it still resumes."""
        pending = self._pending
        self._pending = None
        try:
            yield
        finally:
            self._pending = pending


AnyReplay = Replay | OwnStateReplay
