"""``Prefetcher``: any loader, read ahead and delivered on the device."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import torch

from lit_prefetch._core.cuda import on_device
from lit_prefetch._core.transfer import Transfer, Transform, resolve_device
from lit_prefetch._loading.epochs import source_of
from lit_prefetch._loading.pipeline import Depths, Pipeline
from lit_prefetch._loading.reader import Pass, Reader
from lit_prefetch._loading.source import Binding, Item, PassRequest
from lit_prefetch.images._fusing.packing import expand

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


class Prefetcher:
    """Wraps any loader, and yields its batches already on ``device``.

    It has the loader's length and attributes, and can be iterated again. A ``state_dict`` counts the
    batches that were handed over, not those read ahead.

    Args:
        iterable: A ``DataLoader``, a ``Loader`` or any other iterable of batches.
        device: The default is the current accelerator, or the CPU.
        depth: The most batches held on the host. ``None`` sets no bound, and 0 reads inline.
        device_depth: The most batches held on the device.
        device_transform: A function of the batch, run after the copy and on its stream; or a dict of them by stage,
            of which ``stage`` picks one.
        stage: One of train, val, test and predict.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
        fuse: Whether to wrap Pillow's and torchvision's functions while batches load. No byte changes.
    """

    reads_ahead = True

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
        fuse: bool = True,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"Prefetcher needs an iterable, not {type(iterable).__name__}")
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        self._loader, self._source, self._depths = iterable, source_of(iterable), Depths(depth, device_depth, timeout)
        self.device = resolve_device(device)
        self._fuse = fuse
        self._expands = fuse and self.device.type == "cuda"
        self._reader = Reader(self._source, timeout, self._expands)
        self._transform = transforms_by_stage(device_transform)[stage]
        self._transfer = Transfer(self.device, self._transform, expand if self._expands else None, stage)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._loader, self.device, self._depths, self._transform, self._fuse)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        found = getattr(self._loader, name)
        return {"state_dict": self._source.state_dict, "load_state_dict": self._load_state_dict}.get(name, found)

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Pass:
        self._source.bind(Binding(fuse=self._fuse))
        with on_device(self.device):  # A DataLoader's pin thread takes the device that is current here.
            return self._reader.new_pass(self._serve)

    def close(self) -> None:
        """End every pass and its threads. The loader can be iterated again."""
        self._reader.close()

    def _load_state_dict(self, state: object) -> None:
        self.close()
        self._source.load_state_dict(state)

    def _pipeline(self, items: Iterator[Item], budget: float) -> Pipeline:
        return Pipeline(items, self._source.name, self._depths, self._transfer, budget=budget)

    def _serve(self, current: Pass) -> Any:
        with on_device(self.device):
            return self._take(current)

    def _take(self, current: Pass) -> Any:
        if (pipeline := current.pipeline) is None:
            if self.device.type != "cpu":
                self._source.bind(Binding(device=self.device))
            request = PassRequest(self._source.begin(), expands=self._expands, inline=self._depths.host == 0)
            pipeline = self._reader.start(current, request, self._pipeline)
        return current.take(pipeline).data


def _rebuilt(
    loader: Iterable[Any], device: torch.device, depths: Depths, transform: Transform | None, fuse: bool
) -> Prefetcher:
    return Prefetcher(
        loader,
        device,
        depth=depths.host,
        device_depth=depths.device,
        device_transform=transform,
        timeout=depths.timeout,
        fuse=fuse,
    )
