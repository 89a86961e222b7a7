"""All the loaders of a run: wrapping them, finding their places in the trainer, and giving them back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._core import dataset_parts
from lit_prefetch._lightning.binding import binding_of
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.feed import Feed
from lit_prefetch._lightning.proxy import Wrapped, behind, proxy_for, unwrap
from lit_prefetch._loading.epochs import source_of
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.datasets.identity import check_classes


def _failing(error: Exception) -> Iterator[Any]:
    """Lightning's teardown would bury an error from ``iter()`` under one of its own."""
    yield from ()
    raise error


class Feeds:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.wrapped: list[Wrapped] = []

    def wrap(self, loader: Iterable[Any]) -> Iterable[Any]:
        self.wrapped.append(Wrapped(loader, source_of(loader), self._iterate))
        self.wrapped[-1].source.bind(binding_of(self._context.trainer, fuse=self._context.options.fuse))
        ours = (part for w in self.wrapped for part in dataset_parts.parts(getattr(w.loader, "dataset", None)))
        check_classes(part for part in ours if isinstance(part, ImageRecords) and len(self.wrapped) > 1)
        return proxy_for(self.wrapped[-1])

    def _held(self) -> dict[Wrapped, LoopSlot]:
        pairs = ((behind(loader), slot) for loader, slot in lightning_internals.slots(self._context.trainer))
        return {wrapped: slot for wrapped, slot in pairs if wrapped is not None and wrapped in self.wrapped}

    def of(self, stage: str) -> list[Wrapped]:
        return [wrapped for wrapped, slot in self._held().items() if slot.stage == stage]

    def running(self, stage: str) -> list[Feed]:
        return [wrapped.feed for wrapped in self.of(stage) if wrapped.feed is not None]

    def _feed(self, wrapped: Wrapped, slot: LoopSlot) -> Feed:
        if wrapped.feed is None:
            stateful = [other for other in self.of(slot.stage) if other.source.stateful]
            number = stateful.index(wrapped) if wrapped in stateful else None
            wrapped.feed = Feed(wrapped.loader, wrapped.source, slot, self._context, number, len(stateful))
        return wrapped.feed

    def _iterate(self, wrapped: Wrapped) -> Iterator[Any]:
        # The slot is not known at wrapping: the Tuner sets up validation loaders while the trainer says "train".
        held = {} if self._context.closed else self._held()
        if wrapped not in held:
            feed = wrapped.feed
            return iter(wrapped.loader) if feed is None else feed.new_pass(feed.slot, self._prepare_validation)
        replaced, self.wrapped = [old for old in self.wrapped if old not in held], list(held)
        for old in replaced:
            self._release(old, keep_workers=any(old.loader is kept.loader for kept in held))
        try:
            feed = self._feed(wrapped, held[wrapped])
        except Exception as error:
            return _failing(error)
        return feed.new_pass(held[wrapped], self._prepare_validation)

    def _prepare_validation(self) -> None:
        for wrapped, slot in self._held().items():
            if slot.stage == "val":
                self._feed(wrapped, slot).prepare_validation()

    @staticmethod
    def _release(wrapped: Wrapped, keep_workers: bool = False) -> None:
        if wrapped.feed is not None:
            wrapped.feed.close()
        if not keep_workers:
            wrapped.source.close()

    def run_user_code_on_threads(self) -> bool:
        return any(
            w.source.runs_user_code_in_process() or (w.feed is not None and w.feed.placement.runs_user_code_on_a_thread)
            for w in self.wrapped
        )

    def close(self) -> None:
        with ExitStack() as releases:  # All of them, even if a signal handler raises during one.
            for wrapped in reversed(self.wrapped):
                releases.callback(self._release, wrapped)
        for _, slot in lightning_internals.slots(self._context.trainer):
            if not slot.number:
                held = list(slot.combined.flattened)
                # A later save_checkpoint must still find the state of the last batch that was trained on.
                kept = [
                    p if slot.stage == "train" and (w := behind(p)) and w.source.stateful else unwrap(p) for p in held
                ]
                lightning_internals.give_back(slot, list(map(unwrap, held)), kept)
