"""The passes over one loader: who opens them, who holds them, and how they keep out of each other's way."""

import logging
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lit_prefetch._prefetch.backoff import Backoff
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.draw_watch import DRAWS, DrawWatch, may_draw
from lit_prefetch._prefetch.pipeline import Pipeline, PipelineOptions
from lit_prefetch._prefetch.producer import Producer
from lit_prefetch._prefetch.source import BatchSource, Item, OwnIterator, PassRequest
from lit_prefetch._utils.errors import log


class Reader:
    """There is one for each loader that a ``Prefetcher`` or a trainer reads."""

    def __init__(self, source: BatchSource, options: PipelineOptions, receiver: Receiver) -> None:
        self.source = source
        self.options = options
        self.receiver = receiver
        # As of the first batch of the latest pass.
        self.capabilities = source.capabilities()
        # A one-shot source has one pipeline for all passes, so that what was read ahead is not lost.
        self.shared_pipeline: Pipeline | None = None
        self._inline_reason = "depth is 0" if options.depths.host == 0 else None
        # A read can be given up only on the thread.
        has_timeout = options.depths.timeout is not None
        self._backoff = None if has_timeout else Backoff(options.device, _BackOffMessage(source.name))
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._latest_producer: weakref.ref[Producer[Item]] | None = None

    @property
    def inline_reason(self) -> str | None:
        """Why the loader must be read on the consumer's thread."""
        return self._inline_reason or self.capabilities.inline_reason

    def stay_inline(self, reason: str) -> None:
        """Read no later pass ahead, and say why."""
        if self.inline_reason is not None:
            return
        self._inline_reason = reason
        if self.capabilities.has_processes:  # They load ahead all the same.
            level, advice = logging.INFO, ""
        else:
            level, advice = logging.WARNING, " Worker processes (num_workers) would load it ahead."
        log.log(level, "lit_prefetch: %s is read on the training thread, as %s.%s", self.source.name, reason, advice)

    def add_pass(self, new: "Pass") -> None:
        """Call before ``iter(loader)``, which may reset the iterator that earlier passes are reading."""
        if self.capabilities.shares_iterator:
            for earlier in list(self._passes):
                earlier.interrupt()
            # Closing gives up on a slow read. That read must end before the iterator is reset under it.
            producer = None if self._latest_producer is None else self._latest_producer()
            if producer is not None and not producer.join(self.options.depths.timeout):
                raise TimeoutError(f"{self.source.name} is still stuck in a read from its last pass")
        self._passes.add(new)

    def open(self, request: PassRequest, budget: float = math.inf) -> Pipeline:
        """Return a pipeline for the pass. Its thread reads at most ``budget`` batches."""
        if self.shared_pipeline is not None:
            self.shared_pipeline.allow(budget)
            return self.shared_pipeline
        self.capabilities = self.source.capabilities()
        draws = self._new_draw_watch()
        pipeline = Pipeline(
            self.source.open(request._replace(receiver=self.receiver)),
            self.options,
            self.capabilities,
            budget,
            inline_reason=self.inline_reason,
            draws=draws,
            backoff=self._backoff if self.inline_reason is None else None,
        )
        self._latest_producer = weakref.ref(pipeline.producer)
        if self.capabilities.one_shot:
            self.shared_pipeline = pipeline
            weakref.finalize(self, pipeline.close).atexit = False
        return pipeline

    def close(self) -> None:
        """End every pass and its thread. The loader can be iterated again."""
        for running in list(self._passes):
            running.close()
        shared = self.shared_pipeline
        self.shared_pipeline = None
        if shared is not None:
            shared.close()
        self.source.release()

    def _new_draw_watch(self) -> DrawWatch | None:
        source = self.capabilities
        if self.inline_reason is not None or not source.shares_generators:
            return None
        if may_draw(source.user_code):
            self.stay_inline(DRAWS)
            return None
        options = self.options
        is_first_pass = self._latest_producer is None
        return DrawWatch(options.lock, options.device, with_torch=not source.has_cursor, is_first_pass=is_first_pass)


class _BackOffMessage:
    """It is given once."""

    def __init__(self, name: str) -> None:
        self._name: str | None = name

    def __call__(self) -> None:
        if self._name is not None:
            log.warning(
                "lit_prefetch: %s is now loaded inline, as a thread only competes with the step for the CPU. "
                "Worker processes (num_workers) would overlap them.",
                self._name,
            )
        self._name = None


class ReadAhead(Iterator[Item]):
    """Opens its pipeline at the first ``next``, unless it is given one, and tells the source what was handed over.

    The first batch is read on the consumer's thread, and the thread starts after it. So that batch uses torch's
    generator, and any collective, exactly when stock code would. The thread ends when this object is dropped.
    """

    def __init__(
        self,
        reader: Reader,
        request: PassRequest,
        budget: float = math.inf,
        pipeline: Pipeline | None = None,
        batches_until_break: Callable[[], float] | None = None,
    ) -> None:
        """``batches_until_break`` is called after each batch. The thread reads no more batches than it says."""
        self.pipeline: Pipeline | None = None
        # How many items were taken, failed ones included.
        self.taken = 0
        self._reader = reader
        self._request = request
        self._budget = budget
        self._batches_until_break = batches_until_break
        self._has_started = False
        self._finalizer: weakref.finalize[Any, Any] | None = None
        if pipeline is not None:
            self._use(pipeline)

    def __next__(self) -> Item:
        reader = self._reader
        pipeline = self.pipeline or self._use(reader.open(self._request, self._budget - self.taken))
        try:
            item = next(pipeline)
        except StopIteration:
            reader.source.deliver(None)
            reader.source.release()
            raise
        self.taken += 1
        if item.inline_reason is not None:
            reader.stay_inline(item.inline_reason)
        if self._batches_until_break is not None:
            pipeline.allow(min(self._batches_until_break(), self._budget - self.taken))
        if not self._has_started:
            self._has_started = True
            reader.capabilities = reader.source.capabilities()
            pipeline.inline_reason = reader.inline_reason
            pipeline.start()
        if item.error is None:
            try:
                reader.source.deliver(item)
            except Exception as error:  # Such as one bad sample too many. Only this batch fails.
                return Item(None, error=error)
        return item

    def drop_pipeline(self) -> None:
        """End the thread, and drop what it read ahead. A later ``next`` opens the request again."""
        self.pipeline = None
        if self._finalizer is not None:
            self._finalizer()

    def _use(self, pipeline: Pipeline) -> Pipeline:
        self.pipeline = pipeline
        self._has_started = False
        if pipeline is not self._reader.shared_pipeline:
            self._finalizer = weakref.finalize(self, pipeline.close)
            self._finalizer.atexit = False
        return pipeline


class Chain(NamedTuple):
    """The stages of a pass. Each takes its items from the one before."""

    last_stage: Iterator[Item]
    # The stage that has the thread, if there is one.
    read_ahead: ReadAhead | None = None


class Pass(Iterator[Any]):
    """The iterator that a user or Lightning holds. It builds its chain at the first ``next``, and gives the batches.

    With ``defer_iter``, even ``iter(loader)`` waits for the first batch.
    """

    def __init__(self, reader: Reader, *, defer_iter: bool = False) -> None:
        self._items: Iterator[Item] | None = None
        self._read_ahead: ReadAhead | None = None
        self._own_iterator = reader.source.new_iterator()
        reader.add_pass(self)
        if self._own_iterator is not None and not defer_iter:
            self._own_iterator.get()

    @abstractmethod
    def _build_chain(self, own_iterator: OwnIterator | None) -> Chain: ...

    def begin(self) -> Iterator[Item]:
        """Build the chain now, and not at the first ``next``."""
        if self._items is None:
            self._items, self._read_ahead = self._build_chain(self._own_iterator)
        return self._items

    def __next__(self) -> Any:
        try:
            item = next(self.begin() if self._items is None else self._items)
        except TimeoutError:
            raise  # The batch is still on its way, so the caller may ask again.
        except BaseException as error:
            pipeline = None if self._read_ahead is None else self._read_ahead.pipeline
            if isinstance(error, KeyboardInterrupt) and pipeline is not None:
                pipeline.producer.stop()
            self.close()
            raise
        if item.error is not None:  # The caller may still want the next batch.
            item.raise_error()
        return item.data

    def interrupt(self) -> None:
        """Drop what was read ahead. A later ``next`` goes on with the loader's same iterator."""
        if self._read_ahead is not None:
            self._read_ahead.drop_pipeline()

    def close(self) -> None:
        self.interrupt()
        self._items = iter(())
        self._read_ahead = None
        self._own_iterator = None


class Peek(Iterator[Item]):
    """A pass that the user starts during a run, as in ``next(iter(trainer.train_dataloader))``.

    It gives what the loader would give without us, reads nothing ahead, and leaves the loop's own pass alone.
    """

    def __init__(self, reader: Reader, request: PassRequest) -> None:
        self._reader = reader
        self._request = request
        self._items: Iterator[Item] | None = None

    def __next__(self) -> Item:
        reader = self._reader
        if reader.shared_pipeline is not None:  # It holds the next batches of a one-shot source.
            return next(reader.shared_pipeline)
        with reader.options.lock:
            if self._request.iterator is not None:
                return _next_item(self._request.iterator.get())
            if self._items is None:
                self._items = reader.source.open(self._request)
            return next(self._items)


def _next_item(batches: Iterator[Any]) -> Item:
    try:
        return Item(next(batches))
    except StopIteration:
        raise
    except Exception as error:
        return Item(None, error=error)
