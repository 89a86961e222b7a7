"""What runs around the loading of a batch. The workers know only these protocols, and not what they are used for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from lit_prefetch._prefetch.deferred import Receiver


class Packer(Protocol):
    """Makes one batch smaller for its way to another process or to the device."""

    # Whether `pack` has replaced any stack.
    has_packed: bool

    def may_pack(self, samples: object) -> bool:
        """Whether ``pack`` is worth calling for the fields of these samples."""

    def pack(self, values: Sequence[object]) -> object | None:
        """Return what stands for the stack of ``values``, or ``None`` to have them stacked as usual."""


class FetchHooks(Protocol):
    def new_packer(self, receiver: Receiver, pin: bool) -> Packer:
        """Return the packer for one batch."""

    def caching(self) -> AbstractContextManager[None]:
        """Return the context in which built-in code loads. ``fetch`` includes it."""

    def fetch(self, packer: Any) -> AbstractContextManager[None]:
        """Return the context in which a user's code loads and collates. ``packer`` is its own, or ``None``."""

    def for_worker(self) -> "FetchHooks":
        """Return the hooks to use in a new worker process."""

    def with_stats(self, value: object) -> object:
        """In a worker process: return what to send in place of ``value``. It unpickles as ``value``."""
