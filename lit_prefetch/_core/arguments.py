"""Say what to write instead of an argument that a public class does not take."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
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


def with_hints(public_name: str, hints: Mapping[str, str]) -> Callable[[Init], Init]:
    def decorate(init: Init) -> Init:
        signature = inspect.signature(init)

        @functools.wraps(init)
        def checked(*arguments: Any, **options: Any) -> None:
            try:
                signature.bind(*arguments, **options)
            except TypeError as error:
                message = f"{public_name}: {error}"
                for name in [name for name in options if name not in signature.parameters][:1]:
                    close = difflib.get_close_matches(name, signature.parameters, 1)
                    hint = hints.get(name) or (close and f"did you mean {close[0]}?")
                    message = f"{public_name} has no argument {name!r}" + (f"; {hint}" if hint else "")
                raise TypeError(message) from None
            init(*arguments, **options)

        return cast(Init, checked)

    return decorate
