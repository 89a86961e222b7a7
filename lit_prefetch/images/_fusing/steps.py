"""The steps that we know, by exact class and settings. None of their libraries is imported here."""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from lit_prefetch._core.torch_internals import has_hooks
from lit_prefetch.images.view import FILTERS

_V1, _V2, _TIMM = "torchvision.transforms", "torchvision.transforms.v2", "timm.data.transforms"
_RANDOM_SIZE = "random_scale_prob random_scale_range random_scale_area random_aspect_prob random_aspect_range"
# Each class's role, the modules that have it, and every setting that we know of.
_CLASSES = {
    "Compose": ("compose", (_V1, _V2), "transforms"),
    "RandomResizedCrop": ("resized_crop", (_V1, _V2), "size scale ratio interpolation antialias"),
    "RandomResizedCropAndInterpolation": ("resized_crop", (_TIMM,), "size scale ratio interpolation"),
    "Resize": ("resize", (_V1, _V2), "size max_size interpolation antialias"),
    "ResizeKeepRatio": ("resize_keep_ratio", (_TIMM,), f"size longest interpolation {_RANDOM_SIZE}"),
    "CenterCrop": ("center_crop", (_V1, _V2), "size"),
    "CenterCropOrPad": ("center_crop", (_TIMM,), "size fill padding_mode"),
    "RandomCrop": ("random_crop", (_V1, _V2), "size padding pad_if_needed fill padding_mode"),
    "RandomHorizontalFlip": ("mirror", (_V1, _V2), "p"),
    "RandomVerticalFlip": ("upside_down", (_V1, _V2), "p"),
    "ToTensor": ("to_floats", (_V1, _V2), ""),
    "MaybeToTensor": ("to_floats", (_TIMM,), ""),
    "PILToTensor": ("to_bytes", (_V1, _V2), ""),
    "ToImage": ("to_bytes", (_V2,), ""),
    "MaybePILToTensor": ("to_bytes", (_TIMM,), ""),
    "ConvertImageDtype": ("pointwise", (_V1, _V2), "dtype"),
    "ToDtype": ("pointwise", (_V2,), "dtype scale"),
    "Normalize": ("pointwise", (_V1, _V2), "mean std inplace"),
    "ToPureTensor": ("pointwise", (_V2,), ""),
}
_PILLOW_FILTERS = {int(number): name for name, number in FILTERS.items()}


class _Class(NamedTuple):
    role: str
    is_v2: bool
    settings: frozenset[str]


class Step(NamedTuple):
    transform: Any
    # Empty for a step that just runs, and `obstacle` then says why.
    role: str = ""
    is_v2: bool = False
    obstacle: str = ""

    @property
    def name(self) -> str:
        return getattr(self.transform, "__name__", None) or type(self.transform).__name__


@cache
def _known(kind: type) -> _Class | None:
    role, homes, settings = _CLASSES.get(kind.__name__, ("", (), ""))
    home = next((home for home in homes if getattr(sys.modules.get(home), kind.__name__, None) is kind), None)
    return None if home is None else _Class(role, home == _V2, frozenset({*settings.split(), "training"}))


def known_filter(interpolation: object) -> str | None:
    name = (
        _PILLOW_FILTERS.get(interpolation)
        if isinstance(interpolation, int)
        else getattr(interpolation, "value", interpolation)
    )
    return name if isinstance(name, str) and name in FILTERS else None


def _obstacle(transform: Any, known: _Class) -> str:
    settings = vars(transform)
    if unknown := [name for name in settings if name[0] != "_" and name not in known.settings]:
        return f"it has the unknown option {unknown[0]}"
    if has_hooks(transform):
        return "it has a hook"
    if "interpolation" in settings:
        chosen = transform.interpolation
        draws_one = isinstance(chosen, tuple | list) and not isinstance(transform, torch.nn.Module)
        if not all(map(known_filter, chosen if draws_one else [chosen])):
            return f"its interpolation is {getattr(chosen, 'value', chosen)}"
    if settings.get("padding") is not None:
        return "it pads"
    if "size" in settings:
        sides = transform.size if isinstance(transform.size, tuple | list) else [transform.size]
        counts = (
            (1, 2) if known.role == "resize" and settings.get("max_size") is None else (1 + (known.role != "resize"),)
        )
        if len(sides) not in counts or not all(type(side) is int and side > 0 for side in sides):
            return f"its size is {transform.size}"
    return "" if settings.get("dtype", torch.float32) is torch.float32 else f"its dtype is {transform.dtype}"


def read_steps(transform: object) -> list[Step]:
    kind: type = type(transform)
    if (known := _known(kind)) is None:
        return [Step(transform, obstacle="its class is not one that we know")]
    if obstacle := _obstacle(transform, known):
        return [Step(transform, obstacle=obstacle)]
    if known.role == "compose":
        return [step for inner in vars(transform)["transforms"] for step in read_steps(inner)]
    return [Step(transform, known.role, known.is_v2)]


def snapshot(transform: object) -> object:
    """Stays equal for as long as ``read_steps`` would give the same, with the same settings."""
    kind: type = type(transform)
    if (known := _known(kind)) is None:
        return id(transform)
    settings = vars(transform)
    if known.role == "compose":
        return id(transform), len(settings), has_hooks(transform), list(map(snapshot, settings["transforms"]))
    values = [_frozen(settings.get(name)) for name in known.settings]
    return id(transform), len(settings), has_hooks(transform), values


def _frozen(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, value.tolist()
    return list(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _is_albumentations(transform: object) -> bool:
    library = sys.modules.get("albumentations")
    return library is not None and isinstance(transform, library.BaseCompose | library.BasicTransform)


def run_step(transform: Any, value: object) -> Any:
    """albumentations takes an array of H x W x C by keyword, and gives a dict."""
    if not _is_albumentations(transform):
        return transform(value)
    if isinstance(value, torch.Tensor):
        value = value.permute(1, 2, 0).contiguous().numpy()
    return transform(image=np.array(value) if isinstance(value, Image.Image) else value)["image"]
