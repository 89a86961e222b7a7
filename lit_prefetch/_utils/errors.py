"""Our errors, warnings and log, and the checks of arguments."""

import difflib
import functools
import inspect
import logging
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex, TypeVar, cast

log = logging.getLogger("lit_prefetch")


class DataError(ValueError):
    """A file, a record or a sample cannot be used. The message says where it is and what to do."""


class PrefetchWarning(UserWarning):
    """The class of all our warnings."""


def warn(message: str) -> None:
    """Give a ``PrefetchWarning`` from the nearest line outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("lit_prefetch."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, PrefetchWarning, stacklevel=level)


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


Init = TypeVar("Init", bound=Callable[..., None])

FROM_DATALOADER = {
    "shuffle": "training is shuffled and evaluation is not; for a fixed order pass sampler=samplers.Sequential()",
    "pin_memory": "leave it out, as batches for a GPU are always pinned",
    "prefetch_factor": "depth= sets how many batches are loaded ahead",
    "generator": "pass seed= instead",
    "worker_init_fn": "every sample is seeded already; for other set-up, pass a DataLoader as train=",
    "dataset": "pass it as train=, val=, test= or predict=",
    "in_order": "batches always come in order",
}


def _message(name: str, unknown: str, known: Iterable[str], hints: Mapping[str, str]) -> str:
    message = f"{name} has no argument {unknown!r}"
    if unknown in hints:
        return f"{message}; {hints[unknown]}"
    similar = difflib.get_close_matches(unknown, known, 1)
    return f"{message}; did you mean {similar[0]}?" if similar else message


def with_hints(public_name: str, hints: Mapping[str, str]) -> Callable[[Init], Init]:
    """Decorate an ``__init__``. ``hints`` has the advice for each argument that users may expect it to take."""

    def decorate(init: Init) -> Init:
        signature = inspect.signature(init)

        @functools.wraps(init)
        def checked(*arguments: Any, **options: Any) -> None:
            for name in options:
                if name not in signature.parameters:
                    raise TypeError(_message(public_name, name, signature.parameters, hints))
            try:
                signature.bind(*arguments, **options)
            except TypeError as error:
                raise TypeError(f"{public_name}: {error}") from None
            init(*arguments, **options)

        return cast(Init, checked)

    return decorate
