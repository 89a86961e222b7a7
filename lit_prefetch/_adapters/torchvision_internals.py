"""torchvision's transforms, and where it keeps the functions that we wrap."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

ENCODERS = ("encode_jpeg",)
DECODERS = ("decode_image", "decode_jpeg", "decode_png", "decode_gif", "decode_webp")


def transform_name(step: object) -> str:
    """Return the name of the step's class if that is torchvision's own, and else an empty string."""
    return type(step).__name__ if type(step).__module__.startswith("torchvision.transforms") else ""


class FunctionSlot(NamedTuple):
    """An attribute of a module, or an item of a dict."""

    owner: object
    key: object
    function: Callable[..., Any]


def functional(version: str) -> Any:
    """The module of v1's or v2's functions, or ``None`` if it has not been imported."""
    return sys.modules.get(
        "torchvision.transforms.v2.functional" if version == "v2" else "torchvision.transforms.functional"
    )


def image_class() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def plain_tensor(value: object) -> torch.Tensor | None:
    """A plain tensor, or one on the memory of a ``tv_tensors.Image`` whose operations give plain tensors."""
    if type(value) is torch.Tensor:
        return value
    settings = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    keeps_subclass = getattr(settings, "_must_return_subclass", lambda: True)
    if type(value) is not image_class() or keeps_subclass():
        return None
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else None


def _is_torchvisions_own(function: object) -> bool:
    package: ModuleType = sys.modules["torchvision"]
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(os.path.dirname(str(package.__file__)))


def _v2_kernels(function: object) -> dict[type, Any]:
    registry = getattr(getattr(functional("v2"), "_utils", None), "_KERNEL_REGISTRY", {})
    kernels: dict[type, Any] = registry.get(function, {})
    return kernels


def pillow_places(name: str) -> list[FunctionSlot]:
    """Return where v1 and v2 keep their function of this name for Pillow images."""
    module = sys.modules.get("torchvision.transforms._functional_pil")
    function: Any = getattr(module, name, None)
    if not _is_torchvisions_own(function):
        return []
    kernels = _v2_kernels(getattr(functional("v2"), name, None))
    in_v2 = [FunctionSlot(kernels, kind, function) for kind, kernel in kernels.items() if kernel is function]
    return [FunctionSlot(module, name, function), *in_v2]


def crop_draw_places() -> list[FunctionSlot]:
    """Return the static method in which v1's ``RandomResizedCrop`` draws its box."""
    kind = getattr(sys.modules.get("torchvision.transforms"), "RandomResizedCrop", None)
    function: Any = getattr(kind, "get_params", None)
    return [FunctionSlot(kind, "get_params", function)] if _is_torchvisions_own(function) else []


def places(version: str, name: str) -> list[FunctionSlot]:
    """Transforms look a function up in its module. Most of v2's functions then look a kernel up by the input's type."""
    module = functional(version)
    function = getattr(module, name, None)
    if function is None:
        return []
    kernels = _v2_kernels(function) if version == "v2" else {}
    if kernels:
        kinds = (torch.Tensor, image_class())
        found = [FunctionSlot(kernels, kind, kernels[kind]) for kind in kinds if kind in kernels]
    else:
        found = [FunctionSlot(module, name, function)]
    return [place for place in found if _is_torchvisions_own(place.function)]


def operator_places(names: tuple[str, ...]) -> list[FunctionSlot]:
    """Return the operators in which ``torchvision.io``'s CPU functions end, however those were imported."""
    if "torchvision.io" not in sys.modules:
        return []
    operators = {name: getattr(torch.ops.image, name, None) for name in names}
    return [
        FunctionSlot(torch.ops.image, name, operator)
        for name, operator in operators.items()
        if operator is not None and hasattr(operator, "overloads")
    ]
