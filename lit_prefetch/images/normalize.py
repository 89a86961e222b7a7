"""``Normalize``: from uint8 to normalised floats, after the batch has reached the device."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import torch

from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.nesting import leaves, map_leaves
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images.lookup import look_up

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def _lists_of_images(part: object) -> list[torch.Tensor]:
    """The tensors in lists that hold nothing but uint8 images of C x H x W, such as a detection batch's."""

    def is_one(value: object) -> bool:
        tensors = value if isinstance(value, list | tuple) else ()
        return bool(tensors) and all(torch.is_tensor(x) and x.ndim == 3 and x.dtype == torch.uint8 for x in tensors)

    return [image for found in leaves(part, is_one) if is_one(found) for image in found]


def _suits_lookup(images: torch.Tensor) -> bool:
    """Whether this is a batch as our loaders make it: uint8 RGB on the CPU, with the channels last in memory."""
    if type(images) is not torch.Tensor or images.dtype != torch.uint8 or not images.is_cpu:
        return False
    is_rgb_batch = images.ndim == 4 and images.shape[1] == 3 and images.numel() > 0
    return is_rgb_batch and images.permute(0, 2, 3, 1).is_contiguous()


class Normalize:
    """A ``device_transform`` that normalises the images in a batch and leaves all else alone.

    Images are the uint8 tensors of N x C x H x W. If there are none, float tensors of that shape are
    taken to be images in 0 to 1. ``mean`` and ``std`` are on that scale too, and default to ImageNet's.

    Args:
        mean: One value a channel, or a plain number for grey or RGB images.
        std: As ``mean``.
        key: The one field or position of the batch to look in.
        channels_last: Give the channels-last memory format in place of the contiguous one.
    """

    known_code = True
    _any_channels = False
    _range_checked = False

    def __init__(
        self,
        mean: float | Sequence[float] = IMAGENET_MEAN,
        std: float | Sequence[float] = IMAGENET_STD,
        *,
        key: str | int | None = None,
        channels_last: bool = False,
    ) -> None:
        channels = max((len(values) for values in (mean, std) if isinstance(values, Sized)), default=0)
        self.mean, self.std = (
            tuple(map(float, values)) if isinstance(values, Iterable) else (float(values),) * (channels or 3)
            for values in (mean, std)
        )
        self._any_channels = not channels
        if len(self.mean) != len(self.std) or not self.std or min(self.std) <= 0:
            raise ValueError(f"mean and std need one value a channel, and std above 0; got {mean} and {std}")
        self.key = key
        self.channels_last = channels_last

    def __call__(self, batch: Any) -> Any:
        part = batch if self.key is None else batch[self.key]
        alone = {id(part), *map(id, _lists_of_images(part))}
        tensors = [x for x in leaves(part) if isinstance(x, torch.Tensor) and x.ndim >= (3 if id(x) in alone else 4)]
        shaped = [x for x in tensors if x.shape[-3] == len(self.mean)]
        shaped = shaped or [x for x in tensors if x.shape[-3] == 1 and self._any_channels]
        images = [x for x in shaped if x.dtype == torch.uint8]
        floats = [x for x in shaped if x.is_floating_point()]
        if images and floats:
            raise ValueError(
                "Normalize found both uint8 and float tensors that could be the images; say which with key="
            )
        images = images or floats
        if not images:
            raise ValueError(f"Normalize found no tensor of N x {len(self.mean)} x H x W in the batch")
        if floats and not self._range_checked and not floats[0].is_meta:  # Once, as it waits for the device.
            self._range_checked = True
            if bool(((floats[0] < -0.25) | (floats[0] > 1.25)).any()):
                warn("Normalize got floats outside 0 to 1; they may be normalised already")
        chosen = set(map(id, images))
        return map_leaves(lambda value: self._normalize(value) if id(value) in chosen else value, batch)

    def _normalize(self, images: torch.Tensor) -> torch.Tensor:
        if not _suits_lookup(images) or cpu_backend().operations is None:
            return self._computed(images)
        table = self._computed(torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 1, 256))
        return look_up(images.permute(0, 2, 3, 1), table.view(3, 256), not self.channels_last)

    def _computed(self, images: torch.Tensor) -> torch.Tensor:
        white = 255.0 if images.dtype == torch.uint8 else 1.0
        layout = torch.channels_last if self.channels_last and images.ndim == 4 else torch.contiguous_format
        out = images.to(torch.promote_types(images.dtype, torch.float32), memory_format=layout, copy=True)
        # Plain numbers, because a tensor of constants would have to be copied to the device and waited for.
        for channel, mean, std in zip(out.unbind(-3), self.mean, self.std, strict=False):
            channel.sub_(mean * white).mul_(1 / (std * white))
        return out

    def __repr__(self) -> str:
        return f"Normalize(mean={self.mean}, std={self.std})"
