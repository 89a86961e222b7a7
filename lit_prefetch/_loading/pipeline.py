"""The threads of one pass: a host stage that loads, and a device stage that copies and transforms."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lit_prefetch._core.closing import close
from lit_prefetch._core.copying import CannotCopy, out_of_shared_memory, own_copy
from lit_prefetch._core.draw_watch import DrawWatch
from lit_prefetch._core.errors import check_int, check_timeout
from lit_prefetch._core.producer import Producer
from lit_prefetch._core.trace import Trace
from lit_prefetch._core.transfer import Sent, Transfer
from lit_prefetch._sources.base import Capabilities
from lit_prefetch._sources.item import Item

# A pass is not read ahead if copying a batch takes this share of the time to load it, as that could make it slower.
_LARGEST_COPY_SHARE = 0.1
_FREE_COPY_SECONDS = 0.002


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
    lock: AbstractContextManager[Any] = field(default_factory=nullcontext)
    trace: Trace | None = None
    # The start of the names of the loader's rows in the trace.
    lane: str = ""
    # The run's device, even if we do not move its batches.
    device: torch.device | None = None

    def record(self, event: str, began: float) -> None:
        if self.trace is not None:
            self.trace.add(event, f"{self.lane} {event}", began, time.perf_counter())


class _Loading(Iterator[Item]):
    def __init__(
        self, items: Iterator[Item], options: PipelineOptions, source: Capabilities, draws: DrawWatch | None
    ) -> None:
        self._next_item = items.__next__ if draws is None else partial(draws.read, items.__next__)
        self._options = options
        self._source = source
        self._draws = draws
        # Under CUDA a batch is copied to pinned memory anyway, so that is its only copy on the host.
        self._pins = options.transfer is not None and options.transfer.device.type == "cuda"
        self.may_read_ahead = options.depths.host != 0 and not source.reads_ahead
        self.is_inline = False

    def __next__(self) -> Item:
        with self._options.lock:
            began = time.perf_counter()
            item = self._next_item()
            if self.may_read_ahead:
                self.may_read_ahead = self._prepare_to_wait(item, load_seconds=time.perf_counter() - began)
                item.ends_read_ahead = not self.may_read_ahead
        self._options.record("load", began)
        return item

    def close(self) -> None:
        """Let go of the source, and so of its workers."""
        self._next_item = iter(()).__next__

    def _prepare_to_wait(self, item: Item, load_seconds: float) -> bool:
        """Make it safe to read the next batch before this one is used. Return whether to do so."""
        if self._draws is not None and self._draws.finding is not None:
            item.inline_reason = self._draws.finding
            return False
        began = time.thread_time()
        try:
            if self._source.reuses_memory:
                item.data = own_copy(item.data, self._pins)
            elif self._source.has_processes and not self.is_inline:
                item.data = out_of_shared_memory(item.data, self._pins)
        except CannotCopy as error:
            if not self._source.has_processes:
                item.inline_reason = f"its batches hold {error}, which cannot be copied"
            return False
        copy_seconds = time.thread_time() - began
        return self._pins or copy_seconds < max(_FREE_COPY_SECONDS, _LARGEST_COPY_SHARE * load_seconds)


# A batch whose copy has started. A timeout travels as a value, because raising it would end the device stage.
_InFlight = tuple[Item, Sent] | TimeoutError


class _Sending(Iterator[_InFlight]):
    def __init__(self, items: Iterator[Item], transfer: Transfer, options: PipelineOptions) -> None:
        self._items = items
        self._transfer = transfer
        self._options = options
        self._has_begun = False

    def __next__(self) -> _InFlight:
        try:
            item = next(self._items)
        except TimeoutError as error:
            return error
        if item.error is not None:
            return item, Sent(None)
        began = time.perf_counter()
        if not self._has_begun:
            self._has_begun = True
            self._transfer.begin_pass()
        sent = self._transfer.send(item.data, item.seed)
        item.data = None  # Free the host's copy.
        self._options.record("copy", began)
        return item, sent


def _sent_ends_read_ahead(in_flight: _InFlight) -> bool:
    return not isinstance(in_flight, TimeoutError) and in_flight[0].ends_read_ahead


def _receive(transfer: Transfer, in_flight: _InFlight) -> Item:
    if isinstance(in_flight, TimeoutError):
        try:
            raise in_flight
        finally:
            del in_flight  # Break the cycle between the traceback and this frame.
    item, sent = in_flight
    item.data = transfer.receive(sent, item.seed)
    item.is_transformed = sent.complete or not transfer.caller_finishes
    return item


class Pipeline(Iterator[Item]):
    """The chain ``items -> load -> host queue -> send -> device queue -> receive``.

    Until ``start``, each batch is loaded by whoever asks for it. The threads read at most ``budget`` batches.
    """

    def __init__(
        self,
        items: Iterator[Item],
        options: PipelineOptions,
        source: Capabilities,
        budget: float = math.inf,
        draws: DrawWatch | None = None,
    ) -> None:
        self._draws = draws
        self._taken = 0
        # The most batches that the consumer will take in all, and the most that the threads may read by now.
        self._wanted = budget
        self._budget = 0 if draws is not None and draws.batches_in_turn else budget
        depths = options.depths
        transfer = options.transfer
        device = None if transfer is None else transfer.device
        self._items = items
        self._transfer = transfer
        self._host_depth = math.inf if depths.host is None else depths.host
        self._device_depth = depths.device if self._host_depth else 0

        self._loading = _Loading(items, options, source, draws)
        self.host = Producer(
            self._loading,
            options.name,
            depth=self._host_depth,
            budget=self._budget,
            timeout=depths.timeout,
            device=device,
            stops_at=lambda item: item.ends_read_ahead,
        )
        self._device: Producer[_InFlight] | None = None
        self._output: Iterator[Item] = self.host
        if transfer is not None:
            in_flight: Iterator[_InFlight] = _Sending(self.host, transfer, options)
            if transfer.works_ahead:
                name = f"{options.name} to {device}"
                self._device = Producer(
                    in_flight,
                    name,
                    depth=self._device_depth,
                    budget=self._budget,
                    device=device,
                    stops_at=_sent_ends_read_ahead,
                )
                in_flight = self._device
            self._output = map(partial(_receive, transfer), in_flight)

    def __next__(self) -> Item:
        draws = self._draws
        if draws is not None:
            draws.ask(self._taken)
        item = next(self._output)
        self._taken += 1
        if draws is not None and self._taken == draws.batches_in_turn:
            self._update_budget()
        return item

    @property
    def is_held(self) -> bool:
        """Whether the threads may not read the next batch."""
        return self._taken >= self._budget or not self._loading.may_read_ahead

    @property
    def queued(self) -> int:
        return len(self.host) + self._queued_on_device

    @property
    def _queued_on_device(self) -> int:
        return 0 if self._device is None else len(self._device)

    @property
    def fill(self) -> float:
        """How full the queues are, from 0 to 1. Without a bound, one batch counts as full."""
        room = self._host_depth if self._device is None else self._host_depth + self._device_depth
        if math.isinf(room) or not room:
            room = 1
        return min(1.0, self.queued / room)

    def start(self) -> None:
        self.host.start()
        if self._device is not None:
            self._device.start()

    def allow(self, count: float) -> None:
        """Read no more than ``count`` batches past those handed over."""
        self._wanted = self._taken + count
        self._update_budget()

    def _update_budget(self) -> None:
        is_in_turn = self._draws is not None and self._taken < self._draws.batches_in_turn
        budget = 0 if is_in_turn else self._wanted
        if budget != self._budget:
            self._budget = budget
            self.host.set_budget(budget)
            if self._device is not None:
                self._device.set_budget(budget)

    def set_inline(self, inline: bool) -> None:
        if inline == self._loading.is_inline:
            return
        self._loading.is_inline = inline
        self.host.set_depth(0 if inline else self._host_depth)
        if self._device is not None:
            self._device.set_depth(0 if inline else self._device_depth)

    def stop(self) -> None:
        """Ask the threads to end, without waiting for them."""
        self.host.stop()
        if self._device is not None:
            self._device.stop()

    def close(self) -> None:
        self.stop()
        with nullcontext() if self._draws is None else self._draws.closing():
            self.host.close()
        if self._device is not None:
            self._device.close()
        self._loading.close()
        if self._transfer is not None:
            self._transfer.end_pass()
        items = self._items
        self._items = iter(())
        # A generator cannot be closed while it runs, as it does under an abandoned thread or a signal handler.
        if self.host.join(0) and not getattr(items, "gi_running", False):
            close(items)
