"""A sample's caption, boxes and masks, as ``preview`` finds and draws them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw

_CAPTION_KEYS = ("label", "labels", "target", "prompt")
_MASK_OPACITY = 128
# Datasets mark the pixels that have no class with this.
_IGNORED = 255


def _colour(number: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsv({number * 137 % 360},90%,100%)")


def _values_of(batch: Any, number: int, count: int, key: object = None) -> Iterator[tuple[object, Any]]:
    """Yield one sample's value in each field, with its key if it has one."""
    if isinstance(batch, Mapping):
        for name, field in batch.items():
            yield from _values_of(field, number, count, name)
        return
    has_rows = isinstance(batch, list | tuple) or (isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim > 0)
    if has_rows and len(batch) == count:
        value = batch[number]
        yield from value.items() if isinstance(value, Mapping) else [(key, value)]


def _corners(boxes: Any) -> list[list[float]]:
    """Boxes are pairs of corners in pixels, unless torchvision's ``format`` says otherwise."""
    form = getattr(getattr(boxes, "format", None), "name", "XYXY")
    first, second = np.split(np.array(boxes.tolist(), float).reshape(-1, 4), 2, axis=1)
    if form == "XYWH":
        second = first + second
    elif form == "CXCYWH":
        first, second = first - second / 2, first + second / 2
    corners: list[list[float]] = np.hstack([np.minimum(first, second), np.maximum(first, second)]).tolist()
    return corners


class Annotations:
    def __init__(self, batch: Any, number: int, count: int, size: Sequence[int], classes: Sequence[str]) -> None:
        self._boxes: list[list[float]] = []
        # Each is H x W, with a number for each class or object, and 0 for none.
        self._masks: list[torch.Tensor] = []
        fields = batch if isinstance(batch, list | tuple) else [batch]
        labels = []
        for key, value in (entry for field in fields for entry in _values_of(field, number, count)):
            if isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 1:
                self._add_array(value, tuple(size))
            elif isinstance(value, str | int | float) or (hasattr(value, "ndim") and not value.ndim):
                labels.append((key, [value.item() if hasattr(value, "item") else value]))
            elif key == "labels" and hasattr(value, "tolist"):
                labels.append((key, value.tolist()))
        _, values = min(labels, key=lambda entry: entry[0] not in _CAPTION_KEYS, default=(None, []))
        names = [classes[value] if type(value) is int and 0 <= value < len(classes) else value for value in values]
        self.caption = ", ".join(dict.fromkeys(" ".join(str(name).split()) for name in names))

    def _add_array(self, array: Any, size: tuple[int, ...]) -> None:
        tensor = torch.as_tensor(array).detach().cpu().as_subclass(torch.Tensor)
        if tensor.shape[-2:] != size:
            if tensor.ndim == 2 and tensor.shape[1] == 4:
                self._boxes += _corners(array)
            return
        layers = tensor.reshape(-1, *size)
        is_binary = bool(((layers == 0) | (layers == 1)).all())
        if len(layers) > 1 and is_binary:  # One for each object.
            self._masks.append((layers.long() * torch.arange(1, len(layers) + 1)[:, None, None]).amax(0))
        elif len(layers) == 1 and (is_binary or not tensor.is_floating_point()):
            self._masks.append(layers[0].long())

    def draw(self, image: Image.Image, zoom: int) -> None:
        for mask in self._masks:
            for value in mask.unique().tolist():
                if value > 0 and (value != _IGNORED or len(mask.unique()) <= 2):
                    opacity = Image.fromarray(((mask == value) * _MASK_OPACITY).byte().numpy())
                    image.paste(_colour(value), mask=opacity.resize(image.size, Image.Resampling.NEAREST))
        for number, box in enumerate(self._boxes):
            ImageDraw.Draw(image).rectangle([zoom * edge for edge in box], outline=_colour(number + 1), width=2)
