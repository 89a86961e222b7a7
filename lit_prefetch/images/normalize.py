"""``Normalize``: from uint8 to normalised floats, after the batch has reached the device."""

from collections.abc import Sequence
from typing import Any

import torch

from lit_prefetch._core.nesting import leaves, map_leaves
from lit_prefetch.images._kernel.choice import library
from lit_prefetch.images.lookup import look_up

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def _lists_of_images(part: object) -> list[torch.Tensor]:
    """The tensors in lists that hold nothing but uint8 images of C x H x W, such as a detection batch's."""

    def is_one(value: object) -> bool:
        tensors = value if isinstance(value, list | tuple) else ()
        return bool(tensors) and all(torch.is_tensor(x) and x.ndim == 3 and x.dtype == torch.uint8 for x in tensors)

    return [image for found in leaves(part, is_one) if is_one(found) for image in found]


class Normalize:
    """A ``device_transform`` that normalises the images in a batch and leaves all else alone.

    Images are the uint8 tensors of N x C x H x W. If there are none, float tensors of that shape are
    taken to be images in 0 to 1. ``mean`` and ``std`` are on that scale too, and default to ImageNet's.

    Args:
        key: The one field or position of the batch to look in.
        channels_last: Give the channels-last memory format in place of the contiguous one.
    """

    known_code = True

    def __init__(
        self,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        *,
        key: str | int | None = None,
        channels_last: bool = False,
    ) -> None:
        self.mean, self.std = tuple(map(float, mean)), tuple(map(float, std))
        if len(self.mean) != len(self.std) or not self.std or min(self.std) <= 0:
            raise ValueError(f"mean and std need one value a channel, and std above 0; got {mean} and {std}")
        self.key, self.channels_last = key, channels_last

    def __call__(self, batch: Any) -> Any:
        part = batch if self.key is None else batch[self.key]
        alone = {id(part), *map(id, _lists_of_images(part))}
        shaped = [
            value
            for value in leaves(part)
            if isinstance(value, torch.Tensor)
            and value.ndim >= (3 if id(value) in alone else 4)
            and value.shape[-3] == len(self.mean)
        ]
        images = [x for x in shaped if x.dtype == torch.uint8] or [x for x in shaped if x.is_floating_point()]
        if not images:
            raise ValueError(f"Normalize found no tensor of N x {len(self.mean)} x H x W in the batch")
        chosen = set(map(id, images))
        return map_leaves(lambda value: self._normalize(value) if id(value) in chosen else value, batch)

    def _normalize(self, images: torch.Tensor) -> torch.Tensor:
        from_a_loader = (
            type(images) is torch.Tensor and images.dtype == torch.uint8 and images.ndim == 4 and images.numel()
        )
        if (
            from_a_loader
            and images.is_cpu
            and len(self.mean) == 3
            and library() is not None
            and (pixels := images.permute(0, 2, 3, 1)).is_contiguous()
        ):
            table = self._computed(torch.arange(256, dtype=torch.uint8, device="cpu").expand(3, 1, 256))
            return look_up(pixels, table.view(3, 256), not self.channels_last)
        return self._computed(images)

    def _computed(self, images: torch.Tensor) -> torch.Tensor:
        white = 255.0 if images.dtype == torch.uint8 else 1.0
        layout = torch.channels_last if self.channels_last and images.ndim == 4 else torch.contiguous_format
        out = images.to(torch.promote_types(images.dtype, torch.float32), memory_format=layout, copy=True)
        # Plain numbers, because a tensor of constants would have to be copied to the device and waited for.
        for channel, mean, std in zip(out.unbind(-3), self.mean, self.std, strict=True):
            channel.sub_(mean * white).mul_(1 / (std * white))
        return out

    def __repr__(self) -> str:
        return f"Normalize(mean={self.mean}, std={self.std})"
