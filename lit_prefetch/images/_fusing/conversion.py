"""The closing conversion and normalisation as a table of 256 values a channel, which is exact on any device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate, get_worker_info

from lit_prefetch._core.nesting import map_leaves
from lit_prefetch._core.torch_internals import collate_with, stack_for_collate
from lit_prefetch.images._fusing.steps import Step
from lit_prefetch.images._kernel.native import Pixels
from lit_prefetch.images.lookup import look_up


def closing_conversion(steps: Sequence[Step]) -> range:
    """The first step that makes a tensor, and those after it that treat each value alone."""
    start = next((n for n, step in enumerate(steps) if step.role in ("to_floats", "to_bytes")), len(steps))
    stop = next((n for n in range(start + 1, len(steps)) if steps[n].role != "pointwise"), len(steps))
    return range(start, stop)


class Conversion:
    """Found by running the steps themselves on every value. Raises ``ValueError`` unless they give float32."""

    def __init__(self, steps: Sequence[Step]) -> None:
        value: Any = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2))
        for step in steps:
            value = step.transform(value)
        sizes = {torch.as_tensor(vars(step.transform).get(name, 0)).ndim for step in steps for name in ("mean", "std")}
        if value.dtype != torch.float32 or value.shape != (3, 16, 16) or not value.is_cpu or max(sizes) > 1:
            raise ValueError("it does not give one float32 for each value of a channel")
        self.example, self.table = value, value.as_subclass(torch.Tensor).reshape(3, 256).contiguous()

    def __call__(self, pixels: Pixels) -> torch.Tensor:
        values = look_up(torch.from_numpy(pixels)[None], self.table, self.example.is_contiguous())[0]
        return values if type(self.example) is torch.Tensor else values.as_subclass(type(self.example))


@dataclass(frozen=True)
class PendingImage:
    """A sample's image that is still bytes. It never reaches a user's code."""

    pixels: Pixels
    conversion: Conversion


@dataclass(frozen=True)
class PendingBatch:
    """A batch's images, N x H x W x 3, on their way to the device as bytes."""

    pixels: torch.Tensor
    table: torch.Tensor
    planar: bool

    def pin_memory(self) -> "PendingBatch":
        return replace(self, pixels=self.pixels.pin_memory(), table=self.table.pin_memory())


def stack_pending(values: list[Any]) -> Any:
    """What default collation would give, or a ``PendingBatch`` that becomes just that."""
    first = values[0]
    if all(
        type(v) is PendingImage and v.conversion is first.conversion and v.pixels.shape == first.pixels.shape
        for v in values
    ):
        example = default_collate([first.conversion.example] * 2) if get_worker_info() is None else None
        if len(values) > 1 or example is None:
            pixels = stack_for_collate([torch.from_numpy(value.pixels) for value in values])
            return PendingBatch(pixels, first.conversion.table, example is None or example.is_contiguous())
    return stack_for_collate([v.conversion(v.pixels) if type(v) is PendingImage else v for v in values])


def collate_pending(samples: list[Any]) -> Any:
    return collate_with(samples, lambda values, **_: stack_pending(values), PendingImage)


def _is_pending(value: object) -> bool:
    return type(value) is PendingBatch


def finish_pending(batch: object) -> Any:
    """``batch`` with floats in place of each ``PendingBatch``, made wherever its bytes are."""
    return map_leaves(lambda v: look_up(v.pixels, v.table, v.planar) if _is_pending(v) else v, batch, _is_pending)
