"""The errors we raise, the logger we write to, and checks of plain arguments."""

import logging
import operator
import re
from typing import SupportsIndex, cast

log = logging.getLogger("lit_prefetch")


class DataError(ValueError):
    """A file, a record or a sample cannot be used. The message says where it is and what to do."""


def check_int(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise an error that names the argument."""
    try:
        number = operator.index(cast(SupportsIndex, value))
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return number


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return value


def check_timeout(name: str, value: float | None) -> float | None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"{name} must be a positive number of seconds or None, not {value!r}")
    return value


def explain(error: Exception, note: str) -> Exception:
    """``error`` with ``note`` in its message, keeping its type wherever that can be done."""
    original = error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    elif len(original) <= 1 and not isinstance(error, StopIteration):
        error.args = (f"{original[0]} ({note})" if original else note,)
    if note in str(error) or repr(note)[1:-1] in str(error):
        return error
    error.args = original
    wrapper = DataError(f"{type(error).__name__}: {error} ({note})")
    wrapper.__cause__ = error
    return wrapper


def describe(loader: object) -> str:
    """A short name for a loader in messages, such as ``DataLoader(MNIST)``."""
    name = getattr(loader, "__qualname__", None) or type(loader).__name__
    dataset = getattr(loader, "dataset", None)
    return name if dataset is None else f"{name}({type(dataset).__name__})"


def explain_thread_error(error: Exception, remedy: str) -> Exception:
    """If ``error`` mentions a thread, add that the thread was ours and how to avoid it.

    ``signal``, ``sqlite3`` and ``asyncio`` all raise such errors.
    """
    if not re.search(r"\bthread\b", str(error)):
        return error
    return explain(error, f"this ran on a loading thread of lit_prefetch; set {remedy} to avoid that")


def parse_bytes(name: str, size: int | str) -> int:
    """A number of bytes from an int, or a text such as ``"8GB"`` or ``"512 MiB"``."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise ValueError(f"{name} must be a number of bytes or a size such as '8GB', not {size!r}")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**power)
