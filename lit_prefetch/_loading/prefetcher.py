"""``Prefetcher``: any loader, read ahead and delivered on the device."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lit_prefetch._core.transfer import Transfer, Transform, resolve_device
from lit_prefetch._loading import foreign
from lit_prefetch._loading.epochs import Binding, Request
from lit_prefetch._loading.pipeline import Depths
from lit_prefetch._loading.reader import Pass, Reader

STAGES = ("train", "val", "test", "predict")
DeviceTransform = Transform | Mapping[str, Transform | None] | None


def transforms_by_stage(transform: DeviceTransform) -> dict[str, Transform | None]:
    chosen = dict(transform) if isinstance(transform, Mapping) else dict.fromkeys(STAGES, transform)
    if unknown := set(chosen) - set(STAGES):
        raise ValueError(f"device_transform has the stages {sorted(unknown)}; they are {', '.join(STAGES)}")
    for value in chosen.values():
        if value is not None and not callable(value):
            raise TypeError(f"device_transform must be callable, not {value!r}")
    return {stage: chosen.get(stage) for stage in STAGES}


class Prefetcher(Reader):
    """Wraps any loader, and yields its batches already on ``device``.

    It has the loader's length and attributes, and can be iterated again. A ``state_dict`` counts the
    batches that were handed over, not those read ahead.

    Args:
        device: The default is the current accelerator, or the CPU.
        depth: The most batches held on the host. ``None`` sets no bound.
        device_depth: The most batches held on the device.
        device_transform: A function of the batch, run after the copy and on its stream; or a dict of
            them by stage, of which ``stage`` picks one.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        device: torch.device | str | int | None = None,
        *,
        depth: int | None = 4,
        device_depth: int = 2,
        device_transform: DeviceTransform = None,
        stage: str = "train",
        timeout: float | None = None,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"Prefetcher needs an iterable, not {type(iterable).__name__}")
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        super().__init__(iterable, Depths(depth, device_depth, timeout))
        self.device = resolve_device(device)
        self._transform = transforms_by_stage(device_transform)[stage]
        self._transfer = Transfer(self.device, self._transform)
        self._consumed: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._loader, self.device, self._depths, self._transform)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return {"state_dict": self._state_dict, "load_state_dict": self._load_state_dict}.get(name, found)

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _state_dict(self) -> Any:
        return self._loader.state_dict() if self._consumed is None else self._consumed

    def _load_state_dict(self, state: Any) -> None:
        self.close()
        self._consumed = None
        self._loader.load_state_dict(state)

    def _early_iterator(self) -> Iterator[Any] | None:
        self._consumed = None if not foreign.is_one_shot(self._loader) else self._consumed
        return super()._early_iterator()

    def _next(self, current: Pass) -> Any:
        if current.pipeline is None:
            if self._native is None:
                current.pipeline = self._open_foreign(current, math.inf, foreign.is_stateful(self._loader))
            else:
                if self._native._binding is None and self.device.type != "cpu":
                    self._native._bind(Binding(*self._native._ranks(), device=self.device))
                current.pipeline = current.own(self._pipeline(self._native._open(Request(self._native._begin()))))
        try:
            item = self._take(current, current.pipeline)
        except StopIteration:
            self._consumed = None  # Nothing is read ahead any more, so the loader's own state is right.
            raise
        if self._native is None:
            self._consumed = item.after
        return item.data


def _rebuilt(loader: Any, device: torch.device, depths: Depths, transform: Transform | None) -> Prefetcher:
    return Prefetcher(
        loader,
        device,
        depth=depths.host,
        device_depth=depths.device,
        device_transform=transform,
        timeout=depths.timeout,
    )
