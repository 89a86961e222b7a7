"""Tell a store's transient errors from its permanent ones, and retry the transient ones."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lit_prefetch._adapters.fsspec import http_status, is_about_credentials
from lit_prefetch._storage.secrets import shown

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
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
        self._value = 0
        self._lock = threading.Lock()

    def add(self) -> None:
        with self._lock:
            self._value += 1

    def take(self) -> int:
        """How many requests this process has made again since the last call."""
        with self._lock:
            value = self._value
            self._value = 0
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
    """Return the HTTP status of the error, or of its nearest cause that has one."""
    return next(filter(None, map(http_status, _chain(error))), None)


def _is_transient(status: int | None, cause: BaseException) -> bool:
    if status is not None:
        return status in (408, 429) or status >= 500
    return not isinstance(cause, _MISTAKES) and not is_about_credentials(cause)


def _final_error(url: str, status: int | None, cause: BaseException, attempts: int) -> StorageError:
    reason = shown(f"{type(cause).__name__}: {cause}").rstrip(": ")
    if status:
        reason = f"HTTP {status}, {reason}"
    if _is_transient(status, cause):
        what = f"{attempts} tries failed on"
        advice = "check the store, or raise retries="
    else:
        what = "cannot read"
        advice = "check the URL and storage_options"
    if status in (401, 403) or isinstance(cause, PermissionError):
        what = "access is denied to"
    return StorageError(f"{what} {shown(url)} ({reason}); {advice}")


def with_retries(request: Callable[[], T], url: str, retries: int) -> T:
    for attempt in range(retries + 1):
        try:
            return request()
        except Exception as error:
            # fsspec reports some failures as a missing file, with the real one as the cause.
            *_, cause = _chain(error)
            status = _status(error)
            if status == 416:
                raise PastTheEnd from None
            if status in (404, 410) or (status is None and isinstance(cause, FileNotFoundError | NotADirectoryError)):
                raise FileNotFoundError(f"there is no {shown(url)}") from None
            if not _is_transient(status, cause) or attempt == retries:
                raise _final_error(url, status, cause, attempt + 1) from None
        retried.add()
        time.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**attempt) * _jitter.uniform(0.5, 1))
    raise AssertionError("the last attempt raises")
