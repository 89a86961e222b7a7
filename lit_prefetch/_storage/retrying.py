"""Tell a store's transient errors from its permanent ones, and retry the transient ones."""

import asyncio
import errno
import os
import random
import threading
import time
import zipfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from lit_prefetch._adapters.fsspec import Refusal, is_permanent, refusal_in
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.urls import shown

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
# A store that asks for a longer wait stops the run. It would look like a hang.
_LONGEST_RETRY_AFTER = 600.0
_MAX_CAUSES = 8
_PERMANENT_SERVER_ERRORS = (501, 505, 508, 510, 511)
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG)
_MISTAKES = (
    AttributeError,
    FileExistsError,
    ImportError,
    IsADirectoryError,
    LookupError,
    NotImplementedError,
    PermissionError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)
_jitter = random.SystemRandom()  # Not `random` itself, whose draws are the user's.


class StorageError(OSError):
    """The store has failed, which says nothing about the sample. It is never counted as a bad one."""


class AccessDenied(StorageError):
    """S3 also says this of a missing file, to a user who may not list the bucket."""


class FileChanged(StorageError, DataError):
    """A file is no longer the one that the dataset indexed."""


def file_changed(path: str) -> FileChanged:
    return FileChanged(f"{shown(path)} has changed since it was opened; build the dataset again")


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


def _causes(error: BaseException) -> list[BaseException]:
    """fsspec reports some failures as a missing file, with the real one as the cause."""
    found = [error]
    while found[-1].__cause__ is not None and len(found) < _MAX_CAUSES:
        found.append(found[-1].__cause__)
    return found


def refusal_of(error: BaseException) -> Refusal | None:
    """Return the store's answer from the error, or from its nearest cause that has one."""
    return next(filter(None, map(refusal_in, _causes(error))), None)


def _is_missing(refusal: Refusal | None, cause: BaseException) -> bool:
    if refusal is None:
        return isinstance(cause, FileNotFoundError | NotADirectoryError)
    return refusal.status in (404, 410)


def _is_transient(refusal: Refusal | None, cause: BaseException) -> bool:
    if refusal is None:
        is_mistake = isinstance(cause, _MISTAKES) or getattr(cause, "errno", None) in _PERMANENT_ERRNOS
        return not is_mistake and not is_permanent(cause)
    if refusal.says_transient or refusal.status in (408, 425, 429):
        return True
    return refusal.status >= 500 and refusal.status not in _PERMANENT_SERVER_ERRORS


def _asked_wait(refusal: Refusal | None) -> float:
    """Return the seconds of ``Retry-After``, which is a number or a date."""
    if refusal is None or not refusal.retry_after:
        return 0.0
    with suppress(ValueError):
        return float(refusal.retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(refusal.retry_after).timestamp() - time.time()
    return 0.0


def _final_error(url: str, refusal: Refusal | None, cause: BaseException, attempts: int) -> OSError:
    status = None if refusal is None else refusal.status
    name = shown(url)
    if _is_missing(refusal, cause):
        return FileNotFoundError(f"there is no {name}")
    reason = shown(f"{type(cause).__name__}: {cause}").rstrip(": ")
    if status:
        reason = f"HTTP {status}, {reason}"
    if _is_transient(refusal, cause):
        wait = _asked_wait(refusal)
        if wait > _LONGEST_RETRY_AFTER:
            return StorageError(f"the store of {name} asks for a wait of {wait:.0f} s ({reason}); try again then")
        return StorageError(f"{attempts} tries failed on {name} ({reason}); check the store, or raise retries=")
    if status in (401, 403) or (status is None and isinstance(cause, PermissionError)):
        return AccessDenied(f"access is denied to {name} ({reason}); check the URL and storage_options")
    return StorageError(f"cannot read {name} ({reason}); check the URL and storage_options")


async def with_retries(request: Callable[[], Awaitable[T]], url: str, retries: int) -> T:
    """Raise ``FileNotFoundError`` if there is no such file, and ``StorageError`` for any other failure."""
    attempts = 0
    while True:
        try:
            return await request()
        except StorageError:
            raise
        except Exception as error:
            attempts += 1
            refusal = refusal_of(error)
            cause = _causes(error)[-1]
            if isinstance(cause, asyncio.CancelledError):  # By the time limit.
                cause = error
            can_retry = _is_transient(refusal, cause) and not _is_missing(refusal, cause)
            asked = _asked_wait(refusal)
            if not can_retry or attempts > retries or asked > _LONGEST_RETRY_AFTER:
                raise _final_error(url, refusal, cause, attempts) from None
        retried.add()
        pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** (attempts - 1)) * _jitter.uniform(0.5, 1)
        await asyncio.sleep(max(pause, asked))
