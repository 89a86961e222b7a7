"""Keep a loader that is read ahead from drawing random numbers at another moment than it would without us.

The step draws from the same global generators, so the order of the draws decides every number. A loader that draws is
therefore read on the training thread. Four things show that it does:

1. Its code holds a generator, or names that of numpy or ``random``.
2. The first batch is read *in turn*: the consumer waits for it, and the generators' states are compared.
3. A thread that is about to draw from torch waits until the consumer asks for its batch.
4. numpy and ``random`` offer no such hook. So reading ahead ends as soon as any code draws from them.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._rng.generators import TORCH, Generators, changed, is_generator
from lit_prefetch._rng.torch_modes import BeforeDraws
from lit_prefetch._utils.code_use import names_global_generators, use_of_loader
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.object_graph import is_proxy

T = TypeVar("T")

DRAWS = "it draws random numbers in the training process"
OTHERS_DRAW = "the run draws from the global generator of numpy or `random`, which its code may use too"
# Lightning takes two batches of an unsized loader before its first step. So the third is the first to follow a step.
_BATCHES_IN_TURN = 3
# A thread that waits for its turn amid a batch could hold a lock that the step needs.
_LONGEST_WAIT = 600.0


def may_draw(code: Iterable[object]) -> bool:
    """Whether the code holds a generator or names a global one, however rarely it draws."""
    use = use_of_loader(code)
    if names_global_generators(use):
        return True
    return any(not is_proxy(value) and is_generator(value) for value in use.objects.values())


class DrawWatch:
    """Watches one pass. ``read`` runs on any one thread, and the rest on the consumer's."""

    def __init__(
        self, lock: AbstractContextManager[Any], device: torch.device | None, *, with_torch: bool, is_first_pass: bool
    ) -> None:
        """``lock`` is held during ``read``. Without ``with_torch``, the loader is one of ours: it has a torch
        generator of its own, and its first batch may be read ahead too.
        """
        # How many batches must be read in turn.
        self.batches_in_turn = 1 if with_torch else 0
        # Why the loader must not be read ahead any more.
        self.finding: str | None = None
        self._lock = lock
        self._is_first_pass = is_first_pass
        self._with_torch = with_torch
        self._all = Generators.of_process(device)
        self._unguarded = Generators.of_numpy_and_random()
        # Their states after the last batch that was read in turn.
        self._states = self._unguarded.capture()
        # The numbers of the batch that is being read, and of the latest one that the consumer has asked for.
        self._reading = -1
        self._asked = -1
        self._is_ahead = False
        self._is_closed = False
        self._changed = threading.Condition()
        self._consumer = threading.get_ident()
        self._pid = os.getpid()

    def ask(self, number: int) -> None:
        """Call before waiting for the batch with this number."""
        with self._changed:
            self._asked = number
            self._consumer = threading.get_ident()
            self._changed.notify_all()

    def read(self, next_item: Callable[[], T]) -> T:
        self._reading += 1
        if self.finding is None and self._reading < self.batches_in_turn:
            return self._read_and_compare(next_item)
        if self._reading <= self._asked:
            return next_item()
        self._is_ahead = True
        try:
            if self._unguarded.capture() != self._states:
                self._wait_for_turn(OTHERS_DRAW, timeout=None)
            with BeforeDraws(self._wait_for_turn) if self._with_torch else nullcontext():
                item = next_item()
        finally:
            self._is_ahead = False
        if self.finding is None and self._unguarded.capture() != self._states:
            self.finding = OTHERS_DRAW
        return item

    @contextmanager
    def closing(self) -> Iterator[None]:
        """End the pass's thread inside. The batch that it finishes is dropped, so that batch's draws are undone."""
        if self._pid != os.getpid():
            yield
            return
        undoes = self._is_ahead and threading.get_ident() == self._consumer
        with self._all.kept() if undoes else nullcontext():
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
            yield

    def _read_and_compare(self, next_item: Callable[[], T]) -> T:
        before = self._all.capture()
        item = next_item()
        after = self._all.capture()
        drawn = changed(before, after)
        if not self._reading:
            # A sampler may shuffle once, for the first batch. The next ones show whether that was all.
            if drawn - {TORCH} or (drawn and self._is_first_pass):
                self.batches_in_turn = _BATCHES_IN_TURN
        elif drawn:
            self.finding = DRAWS
        elif changed(before, self._states):
            self.finding = OTHERS_DRAW
        self._states = {name: after[name] for name in self._unguarded.names}
        return item

    def _wait_for_turn(self, finding: str = DRAWS, timeout: float | None = _LONGEST_WAIT) -> None:
        if self.finding is not None or self._pid != os.getpid():
            return
        self.finding = finding
        # Another loader may need the dataset meanwhile, as for a validation that nobody could foresee.
        self._lock.__exit__(None, None, None)
        try:
            with fork_barrier.waiting(), self._changed:
                is_in_turn = self._changed.wait_for(self._may_go_on, timeout)
        finally:
            self._lock.__enter__()
        if not is_in_turn:
            warn(
                f"A loader that was read ahead began to draw random numbers, and its batch was not asked for within "
                f"{_LONGEST_WAIT:g} s. That batch draws now, and so out of order. With depth=0 nothing is read ahead."
            )

    def _may_go_on(self) -> bool:
        return self._reading <= self._asked or self._is_closed
