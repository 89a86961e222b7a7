"""Say what to write instead of an argument that a public class does not take."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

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
