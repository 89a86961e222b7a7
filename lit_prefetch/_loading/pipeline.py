"""The threads of one pass: a host stage that loads, and a device stage that copies and transforms."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_prefetch._core.closing import close
from lit_prefetch._core.errors import check_int, check_timeout
from lit_prefetch._core.producer import Producer
from lit_prefetch._core.trace import Trace
from lit_prefetch._core.transfer import Sent, Transfer
from lit_prefetch._sources.item import Item
from lit_prefetch._sources.turns import Turns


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
    lock: AbstractContextManager[Any] | None = None
    trace: Trace | None = None
    # The start of the names of the loader's rows in the trace.
    lane: str = ""

    def record(self, event: str, began: float) -> None:
        if self.trace is not None:
            self.trace.add(event, f"{self.lane} {event}", began, time.perf_counter())


class _Loading(Iterator[Item]):
    def __init__(self, items: Iterator[Item], options: PipelineOptions) -> None:
        self._items = items
        self._options = options
        self._lock = options.lock or nullcontext()

    def __next__(self) -> Item:
        with self._lock:
            began = time.perf_counter()
            item = next(self._items)
        self._options.record("load", began)
        return item


# A batch whose copy has started. A timeout travels as a value, because raising it would end the device stage.
_InFlight = tuple[Item, Sent] | TimeoutError


class _Sending(Iterator[_InFlight]):
    def __init__(self, items: Iterator[Item], transfer: Transfer, options: PipelineOptions) -> None:
        self._items = items
        self._transfer = transfer
        self._options = options

    def __next__(self) -> _InFlight:
        try:
            item = next(self._items)
        except TimeoutError as error:
            return error
        if item.error is not None:
            return item, Sent(None)
        began = time.perf_counter()
        sent = self._transfer.send(item.data, item.seed)
        item.data = None  # Free the host's copy.
        self._options.record("copy", began)
        return item, sent


def _receive(transfer: Transfer, in_flight: _InFlight) -> Item:
    if isinstance(in_flight, TimeoutError):
        try:
            raise in_flight
        finally:
            del in_flight  # Break the cycle between the traceback and this frame.
    item, sent = in_flight
    item.data = transfer.receive(sent, item.seed)
    return item


class Pipeline(Iterator[Item]):
    """The chain ``items -> load -> host queue -> send -> device queue -> receive``.

    Until ``start``, each batch is loaded by whoever asks for it. The threads read at most ``budget`` batches.
    """

    def __init__(
        self, items: Iterator[Item], options: PipelineOptions, budget: float = math.inf, turns: Turns | None = None
    ) -> None:
        # If there are any, they limit the threads too.
        self.turns = turns
        depths = options.depths
        transfer = options.transfer
        device = None if transfer is None else transfer.device
        self._items = items
        self._transfer = transfer
        self._host_depth = math.inf if depths.host is None else depths.host
        self._device_depth = depths.device if self._host_depth else 0
        self._is_inline = False

        loading = _Loading(items, options)
        self.host = Producer(
            loading, options.name, depth=self._host_depth, budget=budget, timeout=depths.timeout, device=device
        )
        self._device: Producer[_InFlight] | None = None
        self._output: Iterator[Item] = self.host
        if transfer is not None:
            in_flight: Iterator[_InFlight] = _Sending(self.host, transfer, options)
            if transfer.works_ahead:
                name = f"{options.name} to {device}"
                self._device = Producer(in_flight, name, depth=self._device_depth, budget=budget, device=device)
                in_flight = self._device
            self._output = map(partial(_receive, transfer), in_flight)

    def __next__(self) -> Item:
        return next(self._output)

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
        if self._device is not None:
            self._device.allow(count)
        self.host.allow(count - self._queued_on_device)

    def set_inline(self, inline: bool) -> None:
        if inline == self._is_inline:
            return
        self._is_inline = inline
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
        self.host.close()
        if self._device is not None:
            self._device.close()
        if self._transfer is not None:
            self._transfer.end_pass()
        items = self._items
        self._items = iter(())
        # A generator cannot be closed while it runs, as it does under an abandoned thread or a signal handler.
        if self.host.join(0) and not getattr(items, "gi_running", False):
            close(items)
