"""The steps of a transform pipeline, and how to call them."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters import libraries, torchvision_internals
from lit_prefetch._adapters.torch_internals import has_hooks


def steps_of(transform: Any) -> list[Any]:
    if torchvision_internals.transform_name(transform) != "Compose" or has_hooks(transform):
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
