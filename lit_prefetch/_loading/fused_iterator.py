"""Start a user's ``DataLoader`` on the fused twin of its dataset. Workers, sampler and seeds stay its own."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lit_prefetch._workers import fusion
from lit_prefetch.images._fusing.conversion import collate_pending, finish_pending


@cache
def _finishing(kind: Any) -> type:
    """Persistent workers serve whoever iterates the loader, and all but our own reader must get floats."""
    members = {"__next__": lambda self: finish_pending(kind.__next__(self)), "next_pending": kind.__next__}
    return type(kind.__name__, (kind,), members)


def fused_iter(loader: Iterable[Any], may_defer: bool) -> Iterator[Any]:
    if not isinstance(loader, DataLoader) or not (found := fusion.summaries(vars(loader).get("dataset"))):
        return iter(loader)
    plain = type(loader) is DataLoader and loader.collate_fn is default_collate and loader.batch_sampler is not None
    defer = may_defer and plain and any(summary.from_files and summary.plan.converted for summary in found)
    # An iterator takes these from its loader when it is made, so they are back before any other code runs.
    own = {name: vars(loader)[name] for name in ("dataset", "collate_fn")}
    vars(loader).update(
        dataset=fusion.Fusion(defer).twin(own["dataset"]), collate_fn=collate_pending if defer else own["collate_fn"]
    )
    try:
        iterator = iter(loader)
    finally:
        vars(loader).update(own)
    if defer and not hasattr(iterator, "next_pending"):
        kind: type = type(iterator)
        iterator.__class__ = _finishing(kind)
    return iterator


def advance(iterator: Iterator[Any], pending: bool) -> Callable[[], Any]:
    """The function that gives the next batch. With ``pending`` its images may still be bytes."""
    return partial(getattr(type(iterator), "next_pending", next) if pending else next, iterator)
