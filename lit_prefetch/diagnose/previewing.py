"""``preview``: one augmented batch as a picture."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from PIL import Image, ImageDraw

from lit_prefetch._prefetch.transfer import transforms_by_stage
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import DataError, check_int
from lit_prefetch._utils.files import PathLike
from lit_prefetch._utils.fonts import font
from lit_prefetch._utils.iterators import close
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.diagnose.annotations import Annotations
from lit_prefetch.diagnose.sources import loaders_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule

_CAPTION = 16
_FONT_SIZE = 11
_GAP = 4
_SMALLEST = 96


def _shown(images: torch.Tensor) -> list[torch.Tensor]:
    images = images.detach().cpu().expand(-1, 3, -1, -1)
    if images.dtype != torch.uint8:
        # Undo any normalisation, near enough, by stretching each channel over the whole batch.
        low = images.float().amin((0, 2, 3), True)
        high = images.float().amax((0, 2, 3), True)
        images = ((images - low) / (high - low).clamp(min=1e-12) * 255).round().byte()
    return list(images)


def _is_images(value: object, dimensions: int) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == dimensions and value.shape[-3] in (1, 3)


def _images(batch: object) -> tuple[object, list[list[torch.Tensor]]]:
    """Return the field that has the images, and each sample's views."""

    def is_list(value: object) -> bool:
        inner = value is not batch and isinstance(value, list | tuple) and value
        return bool(inner) and any(all(_is_images(item, n) for item in cast(list[Any], value)) for n in (3, 4))

    for value in leaves(batch, is_list):
        if _is_images(value, 4):
            return value, [[image] for image in _shown(value)]
        if is_list(value) and value[0].ndim == 4:
            return value, list(map(list, zip(*map(_shown, value), strict=True)))
        if is_list(value):
            return value, [_shown(image[None]) for image in value]
    raise DataError("the batch has no images of N x C x H x W to preview")


def _without(batch: object, field: object) -> object:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if value is not field}
    return [value for value in batch if value is not field] if isinstance(batch, list | tuple) else []


def preview(
    datamodule: "LightningDataModule", path: PathLike = "preview.png", *, split: str = "train", max_images: int = 64
) -> Path:
    """Write a PNG grid of the first batch of ``split``, after any device transform, with its labels and masks or boxes.

    Args:
        datamodule: Any LightningDataModule.
        path: The file to write.
        split: One of train, val, test and predict.
        max_images: The most images to show.
    """
    loader = loaders_of(datamodule, split)[0]
    batch = next(iter(loader), None)
    close(loader)
    if (transform := transforms_by_stage(getattr(datamodule, "device_transform", None))[split]) is not None:
        batch = transform(batch)
    field, samples = _images(batch)
    others = _without(batch, field)
    parts = dataset_parts.parts(getattr(loader, "dataset", None))
    classes: list[str] = next((part.classes for part in parts if hasattr(part, "classes")), [])
    shown = [(number, view) for number, views in enumerate(samples) for view in views]
    shown = shown[: check_int("max_images", max_images)]
    images = [view for _, view in shown]
    zoom = math.ceil(_SMALLEST / max(image.shape[2] for image in images))
    height, width = (zoom * max(image.shape[axis] for image in images) for axis in (1, 2))
    columns = math.ceil(math.sqrt(len(images)))
    pitch = (width + _GAP, height + _CAPTION + _GAP)
    sheet = Image.new("RGB", (columns * pitch[0], math.ceil(len(images) / columns) * pitch[1]), "white")
    for place, (number, image) in enumerate(shown):
        annotations = Annotations(others, number, len(samples), image.shape[1:], classes)
        picture = Image.fromarray(image.permute(1, 2, 0).numpy())
        picture = picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
        annotations.draw(picture, zoom)
        cell = Image.new("RGB", (width, height + _CAPTION), "white")
        cell.paste(picture)
        ImageDraw.Draw(cell).text((1, height + 1), annotations.caption, "black", font(_FONT_SIZE))
        sheet.paste(cell, (place % columns * pitch[0], place // columns * pitch[1]))
    target = Path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(target, "PNG")
    return target
