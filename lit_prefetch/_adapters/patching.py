"""Replace attributes of other libraries for as long as anyone needs that, and then put them back."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


class Patch:
    """One attribute of a class or a module, or one item of a dict."""

    def __init__(self, owner: object, key: Any, replacement: object) -> None:
        self._owner = owner
        self._key = key
        self._replacement = replacement
        self._original: object = _ABSENT

    def _read(self) -> object:
        members = self._owner if isinstance(self._owner, dict) else vars(self._owner)
        return members.get(self._key, _ABSENT)

    def _write(self, value: object) -> None:
        if isinstance(self._owner, dict):
            self._owner[self._key] = value
        elif value is _ABSENT:
            delattr(self._owner, self._key)
        else:
            setattr(self._owner, self._key, value)

    def apply(self) -> None:
        self._original = self._read()
        self._write(self._replacement)

    def undo(self) -> None:
        """Put the original back, unless someone else has patched over our replacement."""
        if self._read() is self._replacement:
            self._write(self._original)


class SharedPatches:
    """Applied by the first ``acquire`` and undone by the last ``release``, on whichever threads those are."""

    def __init__(self, make: Callable[[], Iterable[Patch]]) -> None:
        self._make = make
        self._applied: list[Patch] = []
        self._users = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        # Reentrant, because a garbage collection during `acquire` may run a finalizer that calls `release`.
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            if self._users == 0:
                self._applied = list(self._make())
                for patch in self._applied:
                    patch.apply()
            self._users += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._users == 0 and self._applied:
                self._applied.pop().undo()
