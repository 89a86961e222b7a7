"""Ranks agree on one point at which to act on a signal. Until a signal comes, no rank waits for another."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from lit_prefetch._adapters.torch_internals import new_store_connection

_POLL_SECONDS = 0.02
# A larger job polls less often, so that the store gets no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 16
_PATIENCE = 30.0


class Decision(NamedTuple):
    point: int
    signals: set[int]


class StopAgreement:
    """All ranks pass the same points, but not at the same time.

    When any rank has a signal, each proposes the first point that it is sure not to have passed. The latest one wins.
    A thread makes the proposal, as the training thread may be in a collective with a rank that waits for the decision.
    """

    def __init__(self, prefix: str, signals: set[int]) -> None:
        """``prefix`` is the same on all ranks. ``signals`` are this rank's, and its signal handler adds to them."""
        self._prefix = prefix
        self._signals = signals
        # A connection serves one request at a time, and the training thread may be waiting in one.
        self._store = new_store_connection()
        self._world_size = dist.get_world_size()
        self._poll_seconds = _POLL_SECONDS * max(1, self._world_size / _RANKS_AT_FULL_RATE)
        self._point = 0
        # How many decisions have been acted on.
        self._round = 0
        self._has_proposed = False
        self._decision: Decision | None = None
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lit_prefetch-signals", daemon=True)
        self._thread.start()

    @property
    def _key(self) -> str:
        return f"{self._prefix}/signals/{self._round}"

    def pass_point(self) -> Collection[int]:
        """Take out the signals that all ranks act on here. It raises ``RuntimeError`` if a rank is gone."""
        self._point += 1
        if not self._signals and not self._has_proposed:
            return ()
        with self._lock:
            self._propose(ahead=0)
            if self._decision is None:
                self._decision = self._wait_for_decision()
            decision = self._decision
            if self._point < decision.point:
                return ()
            self._round += 1
            self._has_proposed = False
            self._decision = None
            self._signals -= decision.signals
            return decision.signals

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(_PATIENCE)

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The rank that held the store has ended.
            while not self._is_closed.wait(self._poll_seconds):
                with self._lock:
                    if self._signals or self._store.check([self._key]):
                        self._propose(ahead=1)

    def _propose(self, ahead: int) -> None:
        if self._has_proposed:
            return
        # Set the flag before reading the point. The training thread then sees the flag at any later point.
        self._has_proposed = True
        numbers = (self._point + ahead, *self._signals)
        self._store.append(self._key, " ".join(f"{number:d}" for number in numbers) + "\n")

    def _wait_for_decision(self) -> Decision:
        deadline = time.monotonic() + _PATIENCE
        while len(lines := self._store.get(self._key).splitlines()) < self._world_size:
            if time.monotonic() > deadline:
                raise RuntimeError(f"only {len(lines)} of {self._world_size} ranks answered within {_PATIENCE:g} s")
            time.sleep(self._poll_seconds)
        proposals = [list(map(int, line.split())) for line in lines]
        signals = {number for _, *numbers in proposals for number in numbers}
        return Decision(max(point for point, *_ in proposals), signals)
