"""``Pipeline``: one pass. It loads each batch and sends it to the device, on its thread or inline."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lit_prefetch._prefetch.backoff import Backoff
from lit_prefetch._prefetch.copying import CannotCopy, out_of_shared_memory, own_copy
from lit_prefetch._prefetch.draw_watch import DrawWatch
from lit_prefetch._prefetch.producer import Producer
from lit_prefetch._prefetch.source import Capabilities, Item
from lit_prefetch._prefetch.transfer import Transfer
from lit_prefetch._utils.errors import check_int, check_timeout
from lit_prefetch._utils.iterators import close
from lit_prefetch._utils.trace import Trace

# The step's batch, and the one that Lightning may hold in reserve.
_BATCHES_IN_USE = 2


@dataclass(frozen=True)
class Depths:
    """The most batches that each stage holds. ``None`` sets no bound, and a ``host`` of 0 reads inline."""

    host: int | None = 4
    device: int = 2
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.host is not None:
            check_int("depth", self.host, 0)
        check_int("device_depth", self.device)
        check_timeout("timeout", self.timeout)


@dataclass(frozen=True)
class PipelineOptions:
    """What all of a loader's pipelines have in common."""

    name: str
    depths: Depths
    transfer: Transfer | None = None
    # Held while a batch loads.
    lock: AbstractContextManager[Any] = field(default_factory=threading.RLock)
    trace: Trace | None = None
    # The start of the names of the loader's rows in the trace.
    lane: str = ""
    # The run's device, even if we do not move its batches.
    device: torch.device | None = None


class _Loading:
    """The timed work on one batch, for any thread. With ``is_ahead``, the next may be read before this one is used."""

    def __init__(
        self, items: Iterator[Item], options: PipelineOptions, source: Capabilities, draws: DrawWatch | None
    ) -> None:
        self.items = items
        self._options = options
        self._source = source
        self._draws = draws
        # Under CUDA a batch is copied to pinned memory anyway, so that is its only copy on the host.
        self._pins = options.transfer is not None and options.transfer.device.type == "cuda"

    def read(self, is_ahead: bool) -> Item:
        draws = self._draws if is_ahead else None
        with self._options.lock:
            began = time.perf_counter()
            began_cpu = time.thread_time()
            item = next(self.items) if draws is None else draws.read(self.items.__next__)
            item.load_seconds = time.perf_counter() - began
            item.cpu_seconds = time.thread_time() - began_cpu
            if draws is not None and draws.finding is not None:
                item.inline_reason = draws.finding
            elif is_ahead and (self._source.reuses_memory or self._source.has_processes):
                self._copy(item)
        self._trace("load", began)
        return item

    def send(self, item: Item, is_ahead: bool) -> None:
        transfer = self._options.transfer
        if transfer is None or item.error is not None:
            return
        began = time.perf_counter()
        began_cpu = time.thread_time()
        try:
            transfer.send(item, is_ahead)
        except Exception as error:  # Only this batch fails.
            item.data = None
            item.error = error
        item.cpu_seconds += time.thread_time() - began_cpu
        self._trace("copy", began)

    def _copy(self, item: Item) -> None:
        """Give the batch memory that the source does not write to, and that is not shared with a worker."""
        began = time.thread_time()
        copy = own_copy if self._source.reuses_memory else out_of_shared_memory
        try:
            item.data = copy(item.data, self._pins)
        except CannotCopy as error:
            item.inline_reason = f"its batches hold {error}, which cannot be copied"
        if self._pins:
            item.cpu_seconds += time.thread_time() - began
        else:
            item.copy_seconds = time.thread_time() - began

    def _trace(self, event: str, began: float) -> None:
        if self._options.trace is not None:
            self._options.trace.add(event, f"{self._options.lane} {event}", began, time.perf_counter())


class Pipeline(Iterator[Item]):
    """Until ``start``, and whenever the thread may not go on, each batch is loaded by whoever asks for it.

    The thread reads at most ``budget`` batches. It reads none once there is an ``inline_reason``, or while ``backoff``
    says so.
    """

    def __init__(
        self,
        items: Iterator[Item],
        options: PipelineOptions,
        source: Capabilities,
        budget: float = math.inf,
        *,
        inline_reason: str | None = None,
        draws: DrawWatch | None = None,
        backoff: Backoff | None = None,
    ) -> None:
        self.inline_reason = inline_reason
        self._options = options
        # A read can be given up only on the thread, and some sources must not be read there.
        self._timeout = None if source.inline_reason else options.depths.timeout
        self._draws = draws
        self._backoff = backoff
        self._loading = _Loading(items, options, source, draws)
        self._taken = 0
        # These three count from the start of the pass.
        self._budget = budget
        self._allowed: float = 0
        self._first_to_read_ahead: float = 0
        # How many of the batches that were taken `draws` has seen.
        self._watched = 0
        self._has_started = False
        # Whether the thread holds no batch and reads none, so that a step need not ask it.
        self._is_idle = False

        depths = options.depths
        transfer = options.transfer
        is_ahead = inline_reason is None
        self._thread_sends = is_ahead and transfer is not None and transfer.works_ahead
        self.producer = Producer(
            partial(self._loading.read, is_ahead),
            options.name,
            depth=math.inf if depths.host is None else depths.host,
            stops_at=lambda item: item.inline_reason is not None or item.is_last_ahead,
            send=partial(self._loading.send, is_ahead=True) if self._thread_sends else None,
            send_depth=depths.device if self._thread_sends else 0,
            device=None if transfer is None else transfer.device,
        )
        if transfer is not None:
            transfer.begin_pass()
        if backoff is not None:
            backoff.begin_pass(source.has_workers)

    def __next__(self) -> Item:
        backoff = self._backoff
        is_inline = self.inline_reason is not None or (backoff is not None and backoff.step())
        item = self._read_inline() if is_inline and self._is_idle else self._take(is_inline)
        transfer = self._options.transfer
        if transfer is not None and item.error is None:
            transfer.receive(item)
        return item

    def start(self) -> None:
        self._has_started = True
        self._update_thread()

    def allow(self, count: float) -> None:
        """Read no more than ``count`` batches past those handed over."""
        self._budget = self._taken + count
        if not self._is_idle:
            self._update_thread()

    def close(self) -> None:
        self._is_idle = False
        self.producer.stop()
        with nullcontext() if self._draws is None else self._draws.closing():
            self.producer.close(self._options.depths.timeout)
        if self._options.transfer is not None:
            self._options.transfer.end_pass()
        items = self._loading.items
        self._loading.items = iter(())  # Let go of the source, and so of its workers.
        # A generator cannot be closed while it runs, as it does under an abandoned thread or a signal handler.
        if self.producer.join(0) and not getattr(items, "gi_running", False):
            close(items)

    def _read_inline(self) -> Item:
        options = self._options
        backoff = self._backoff
        is_timed = options.trace is not None or (backoff is not None and backoff.is_measuring)
        if is_timed:
            item = self._loading.read(is_ahead=False)
        else:
            with options.lock:
                item = next(self._loading.items)
        if options.transfer is not None:
            self._loading.send(item, is_ahead=False)
        if is_timed and backoff is not None:
            backoff.record(item)
        self._taken += 1
        return item

    def _take(self, is_inline: bool) -> Item:
        if self._is_idle:
            # The batches in use were not copied. Wait until they are done with.
            self._first_to_read_ahead = self._taken + _BATCHES_IN_USE
            self._is_idle = False
        if is_inline:
            self._allow_thread(0)
        if self._draws is not None:
            self._draws.ask(self._watched)
        queue_fill = self.producer.fill
        item = self.producer.take(self._timeout)
        if item is None and is_inline:
            self._is_idle = True
            return self._read_inline()
        was_read_ahead = item is not None
        is_sent = was_read_ahead and self._thread_sends
        if item is None:
            item = self._loading.read(is_ahead=True)
        if not is_sent:
            self._loading.send(item, is_ahead=False)
        item.queue_fill = queue_fill
        self._taken += 1
        self._watched += 1
        self.inline_reason = self.inline_reason or item.inline_reason
        if item.is_last_ahead:
            self._first_to_read_ahead = math.inf
        if self._backoff is not None:
            self._backoff.record(item, was_read_ahead)
        self._update_thread()
        return item

    def _update_thread(self) -> None:
        is_inline = self.inline_reason is not None or (self._backoff is not None and self._backoff.is_inline)
        is_in_turn = self._draws is not None and self._watched < self._draws.batches_in_turn
        may_read = self._has_started and not is_inline and not is_in_turn and self._taken >= self._first_to_read_ahead
        self._allow_thread(self._budget if may_read else 0)

    def _allow_thread(self, allowed: float) -> None:
        if allowed != self._allowed:
            self._allowed = allowed
            self.producer.allow(allowed - self._taken)
