"""The steps of a transform pipeline: how to call them, and which are expected to be fused."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters import libraries, torchvision_internals
from lit_prefetch._adapters.torch_internals import has_hooks
from lit_prefetch.images.picture import takes_pictures
from lit_prefetch.images.view import FILTERS

_RESIZES = torchvision_internals.RESIZES + libraries.RESIZES
_CROPS_AND_FLIPS = torchvision_internals.CROPS_AND_FLIPS + libraries.CROPS_AND_FLIPS
_TO_FLOAT_TENSORS = torchvision_internals.TO_FLOAT_TENSORS + libraries.TO_FLOAT_TENSORS
_TO_TENSORS = _TO_FLOAT_TENSORS + torchvision_internals.TO_BYTE_TENSORS + libraries.TO_BYTE_TENSORS
_MAKE_FLOATS = {*_TO_FLOAT_TENSORS, *torchvision_internals.DTYPE_CONVERSIONS}


def _library_name(step: object) -> str:
    return torchvision_internals.transform_name(step) or libraries.timm_transform_name(step)


def steps_of(transform: Any) -> list[Any]:
    if _library_name(transform) != "Compose" or has_hooks(transform):
        return [transform]
    return [step for inner in transform.transforms for step in steps_of(inner)]


def apply(transform: Any, image: Image.Image) -> Any:
    """``transform(image)``, with each step of albumentations called in its own way."""
    steps = steps_of(transform)
    if not any(map(libraries.is_albumentations, steps)):
        return transform(image)
    value: Any = image
    for step in steps:
        value = (
            libraries.apply_albumentations(step, _as_array(value)) if libraries.is_albumentations(step) else step(value)
        )
    return value


def _as_array(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.permute(1, 2, 0).contiguous().numpy()
    return np.array(value) if isinstance(value, Image.Image) else value


def _obstacle(step: object, resized: bool) -> str:
    """Why the step is not expected to join the decode, or nothing if it is."""
    name = _library_name(step)
    if name not in _RESIZES + _CROPS_AND_FLIPS:
        return "it is no crop, resize or flip" if name else "its class is not one that we know"
    if getattr(step, "padding", None) is not None:
        return "it pads"
    if name not in _RESIZES:
        return ""
    chosen = getattr(step, "interpolation", None)
    for interpolation in chosen if isinstance(chosen, tuple | list) else [chosen]:
        value = getattr(interpolation, "value", interpolation)
        if value not in FILTERS and value not in FILTERS.values():
            return f"its interpolation is {value}"
    return "it resizes a second time" if resized else ""


def _names(steps: list[Any]) -> str:
    return ", ".join(getattr(step, "__name__", None) or type(step).__name__ for step in steps)


def explain(transform: object) -> str:
    """Read from the steps' classes, without running any. It describes what happens, and decides nothing."""
    steps = steps_of(transform)
    names = [_library_name(step) for step in steps]
    first_tensor = next((number for number, name in enumerate(names) if name in _TO_TENSORS), len(steps))
    after_pointwise = min(len(steps), first_tensor + 1)
    while after_pointwise < len(steps) and names[after_pointwise] in torchvision_internals.POINTWISE:
        after_pointwise += 1

    leading = 0
    obstacle = ""
    if steps and takes_pictures(steps[0]):
        leading = 1
    else:
        while leading < first_tensor and not obstacle:
            obstacle = _obstacle(steps[leading], resized=any(name in _RESIZES for name in names[:leading]))
            if not obstacle:
                leading += 1

    lines = [f"Fused with the decode: {_names(steps[:leading]) or 'nothing'}."]
    rest = steps[leading:]
    if _MAKE_FLOATS & set(names[first_tensor:after_pointwise]):
        lines.append(f"Fused into one pass: {_names(steps[first_tensor:after_pointwise])}.")
        rest = [*steps[leading:first_tensor], *steps[after_pointwise:]]
    if rest:
        lines.append(f"Run as they are: {_names(rest)}.")
    if obstacle:
        lines.append(f"{_names([steps[leading]])} stopped the fused decode: {obstacle}.")
    return "\n".join(lines)
