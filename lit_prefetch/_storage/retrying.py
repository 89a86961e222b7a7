"""Tell a store's passing faults from its lasting ones, and try again after the first kind."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lit_prefetch._storage.secrets import shown

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_MISTAKES = (PermissionError, ValueError, TypeError, ImportError, NotImplementedError, IsADirectoryError)
_jitter = random.SystemRandom()  # Not `random` itself, whose draws are the user's.


class StorageError(OSError):
    """The store has failed, which says nothing about the sample. It is never counted as a bad one."""


class PastTheEnd(Exception):
    """A range starts at or after the end of its file."""


class _Count:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._value, self._lock = 0, threading.Lock()

    def add(self) -> None:
        with self._lock:
            self._value += 1

    def take(self) -> int:
        """How many requests this process has made again since the last call."""
        with self._lock:
            value, self._value = self._value, 0
        return value


retried = _Count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=retried.reset)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status, as aiohttp, botocore and gcsfs each give it."""
    for link in _chain(error):
        response = getattr(link, "response", None)
        of_s3 = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        # Elsewhere `code` is no answer of the store's: aiohttp gives 400 to a body that is cut short.
        of_gcs = getattr(link, "code", None) if type(link).__module__.startswith("gcsfs") else None
        for status in (of_s3, of_gcs, getattr(link, "status", None), getattr(link, "status_code", None)):
            if isinstance(status, int) and status >= 400:
                return status
    return None


def with_retries(request: Callable[[], T], url: str, retries: int) -> T:
    for attempt in range(retries + 1):
        try:
            return request()
        except Exception as error:
            # fsspec reports some failures as a missing file, with the real one as the cause.
            status, (*_, cause) = _status(error), _chain(error)
            if status == 416:
                raise PastTheEnd from None
            if status in (404, 410) or (status is None and isinstance(cause, FileNotFoundError | NotADirectoryError)):
                raise FileNotFoundError(f"there is no {shown(url)}") from None
            is_mistake = isinstance(cause, _MISTAKES) or "Credential" in type(cause).__name__
            passing = not is_mistake if status is None else status in (408, 429) or status >= 500
            if not passing or attempt == retries:
                reason = f"HTTP {status}, " * bool(status) + shown(f"{type(cause).__name__}: {cause}").rstrip(": ")
                denied = status in (401, 403) or isinstance(cause, PermissionError)
                advice = "check the store, or raise retries=" if passing else "check the URL and storage_options"
                what = (
                    "access is denied to" if denied else f"{attempt + 1} tries failed on" if passing else "cannot read"
                )
                raise StorageError(f"{what} {shown(url)} ({reason}); {advice}") from None
        retried.add()
        time.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**attempt) * _jitter.uniform(0.5, 1))
    raise AssertionError("the last attempt raises")
