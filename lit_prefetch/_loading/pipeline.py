"""One pass in flight: a host stage that loads, and a device stage that copies and transforms."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from lit_prefetch._core.closing import close
from lit_prefetch._core.errors import check_int, check_timeout
from lit_prefetch._core.producer import Producer
from lit_prefetch._core.trace import Trace
from lit_prefetch._core.transfer import Sent, Transfer
from lit_prefetch._loading.source import Item


@dataclass(frozen=True)
class Depths:
    host: int | None = 4
    device: int = 2
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.host is not None:
            check_int("depth", self.host, 0)
        check_int("device_depth", self.device)
        check_timeout("timeout", self.timeout)


def _load(items: Iterator[Item], turns: AbstractContextManager[Any], trace: Trace | None, lane: str) -> Iterator[Item]:
    while True:
        with turns:
            began = time.perf_counter()
            item = next(items, None)
        if item is None:
            return
        if trace is not None:
            trace.add("load", lane, began, time.perf_counter())
        yield item
        del item


def _send(host: Producer[Item], transfer: Transfer, trace: Trace | None, lane: str) -> Iterator[tuple[Item, Sent]]:
    while True:
        try:
            item = host.get()
        except StopIteration:
            return
        began = time.perf_counter()
        sent, item.data = Sent(None) if item.error is not None else transfer.send(item.data, item.seed), None
        if trace is not None:
            trace.add("copy", lane, began, time.perf_counter())
        yield item, sent
        del item, sent  # Else this frame holds one device batch more than the depth allows.


class Pipeline:
    """Until ``start``, batches are loaded by whoever asks for them."""

    def __init__(
        self,
        items: Iterator[Item],
        name: str,
        depths: Depths,
        transfer: Transfer | None,
        *,
        budget: float = math.inf,
        turns: AbstractContextManager[Any] | None = None,
        trace: Trace | None = None,
        lane: str = "",
    ) -> None:
        self._items, self._transfer, self._trace, self._lane = items, transfer, trace, lane
        self._depth = math.inf if depths.host is None else depths.host
        self._device_depth = depths.device if self._depth else 0
        self._inline = False
        device = None if transfer is None else transfer.device
        source = _load(items, turns or nullcontext(), trace, f"{lane} load")
        self.host = Producer(source, name, depth=self._depth, budget=budget, timeout=depths.timeout, device=device)
        self._device: Producer[tuple[Item, Sent]] | None = None
        if transfer is not None and transfer.works_ahead:
            sending = _send(self.host, transfer, trace, f"{lane} copy")
            self._device = Producer(
                sending, f"{name} to {device}", depth=self._device_depth, budget=budget, device=device
            )

    @property
    def queued(self) -> int:
        return len(self.host) + (0 if self._device is None else len(self._device))

    @property
    def fill(self) -> float:
        room = self._depth + (0 if self._device is None else self._device_depth)
        return min(1.0, self.queued / (1 if math.isinf(room) or not room else room))

    def start(self) -> None:
        self.host.start()
        if self._device is not None:
            self._device.start()

    def allow(self, count: float) -> None:
        """Read no more than ``count`` batches past those handed over."""
        if self._device is not None:
            self._device.allow(count)
        self.host.allow(count - (0 if self._device is None else len(self._device)))

    def set_inline(self, inline: bool) -> None:
        if inline != self._inline:
            self._inline = inline
            self.host.set_depth(0 if inline else self._depth)
            if self._device is not None:
                self._device.set_depth(0 if inline else self._device_depth)

    def get(self) -> Item:
        if self._transfer is None:
            return self.host.get()
        if self._device is not None:
            item, sent = self._device.get()
        else:
            item, began = self.host.get(), time.perf_counter()
            sent = Sent(None) if item.error is not None else self._transfer.send(item.data, item.seed)
            if self._trace is not None:
                self._trace.add("copy", f"{self._lane} copy", began, time.perf_counter())
        item.data = self._transfer.receive(sent, item.seed)
        return item

    def stop(self) -> None:
        self.host.stop()
        if self._device is not None:
            self._device.stop()

    def close(self) -> None:
        self.stop()
        self.host.close()
        if self._device is not None:
            self._device.close()
        if self._transfer is not None:
            self._transfer.rest()
        items, self._items = self._items, iter(())
        if self.host.join(0) and not getattr(items, "gi_running", False):
            close(items)
