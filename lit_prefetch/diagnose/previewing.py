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
from lit_prefetch._utils.iterators import close
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.diagnose.sources import loaders_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule

_CAPTION = 16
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


def _images(batch: object) -> list[list[torch.Tensor]]:
    """Each sample's views."""

    def is_list(value: object) -> bool:
        inner = value is not batch and isinstance(value, list | tuple) and value
        return bool(inner) and any(all(_is_images(item, n) for item in cast(list[Any], value)) for n in (3, 4))

    for value in leaves(batch, is_list):
        if _is_images(value, 4):
            return [[image] for image in _shown(value)]
        if is_list(value):
            views = value[0].ndim == 4
            return list(map(list, zip(*map(_shown, value), strict=True))) if views else [_shown(x[None]) for x in value]
    raise DataError("the batch has no images of N x C x H x W to preview")


def _captions(batch: object, count: int, dataset: object) -> list[str]:
    if isinstance(batch, Mapping):
        named = [batch[key] for key in ("label", "labels", "target", "prompt") if key in batch]
        fields = [*named, *batch.values()]
    else:
        fields = list(batch) if isinstance(batch, list | tuple) else []
    classes: list[str] = next((part.classes for part in dataset_parts.parts(dataset) if hasattr(part, "classes")), [])
    for field in fields:
        values = field.tolist() if isinstance(field, torch.Tensor) and field.ndim == 1 else field
        if isinstance(values, list | tuple) and len(values) == count:
            return [str(classes[v] if isinstance(v, int) and 0 <= v < len(classes) else v) for v in values]
    return [""] * count


def preview(
    datamodule: "LightningDataModule", path: PathLike = "preview.png", *, split: str = "train", max_images: int = 64
) -> Path:
    """Write a PNG grid of the first batch of ``split``, after any device transform, with its labels.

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
    samples = _images(batch)
    labels = _captions(batch, len(samples), getattr(loader, "dataset", None))
    images = [view for views in samples for view in views][: check_int("max_images", max_images)]
    captions = [label for label, views in zip(labels, samples, strict=True) for _ in views]
    zoom = math.ceil(_SMALLEST / max(image.shape[2] for image in images))
    height, width = (zoom * max(image.shape[axis] for image in images) for axis in (1, 2))
    columns = math.ceil(math.sqrt(len(images)))
    pitch = (width + _GAP, height + _CAPTION + _GAP)
    sheet = Image.new("RGB", (columns * pitch[0], math.ceil(len(images) / columns) * pitch[1]), "white")
    for number, (image, caption) in enumerate(zip(images, captions, strict=False)):
        cell = Image.new("RGB", (width, height + _CAPTION), "white")
        cell.paste(
            Image.fromarray(image.permute(1, 2, 0).numpy()).resize(
                (zoom * image.shape[2], zoom * image.shape[1]), Image.Resampling.NEAREST
            )
        )
        ImageDraw.Draw(cell).text((1, height + 1), " ".join(caption.split()), "black")
        sheet.paste(cell, (number % columns * pitch[0], number // columns * pitch[1]))
    target = Path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(target, "PNG")
    return target
