"""What the wrappers of conversions and normalizations try first. With ``None``, the library's own function runs."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters import libraries
from lit_prefetch._adapters.patching import Patch
from lit_prefetch._adapters.pillow_internals import is_decoded
from lit_prefetch._adapters.torchvision_internals import plain_tensor
from lit_prefetch.images._context import Fetch, Operation, current
from lit_prefetch.images._deferred.floats import is_planar
from lit_prefetch.images._fusing.deferred import pixels_of
from lit_prefetch.images._fusing.opened_files import has_pixels_for_kernel
from lit_prefetch.images._fusing.self_checks import kernel_for
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images._table import Table

# An image of one row, with each byte in each channel.
_EVERY_BYTE = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)


def _is_colour_image(array: object, dtype: type) -> bool:
    return type(array) is np.ndarray and array.dtype == dtype and array.ndim == 3 and array.shape[2] == 3


@functools.cache
def _wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def normalize(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        origins = None if current.fetch is None else current.fetch.origins
        if (
            origins is not None
            and args
            and _is_colour_image(args[0], np.uint8)
            and _is_colour_image(result, np.float32)
        ):
            # The packer checks each image against this table before it relies on it.
            values = original(_EVERY_BYTE, *args[1:], **kwargs)
            origins.record_array(result, np.ascontiguousarray(args[0]), Table(values[0].T))
        return result

    return normalize


def albumentations_patches() -> list[Patch]:
    place = libraries.albumentations_normalize()
    if place is None:
        return []
    module, function = place
    return [Patch(module, libraries.ALBUMENTATIONS_NORMALIZE, _wrapper(function))]


# v1 divides and v2 multiplies, which rounds differently.
_V1_TABLE = Table.of_scaling(factor=1, divisor=255)
_V2_TABLE = Table.of_scaling(factor=1 / 255, divisor=1)
# A smaller standard deviation may be zero as a float32, which is for torchvision to refuse.
_LEAST_DEVIATION = 1e-30


def _new_floats(height: int, width: int, planar: bool) -> torch.Tensor:
    strides = (height * width, width, 1) if planar else (1, 3 * width, 3)
    return torch.empty_strided((3, height, width), strides, dtype=torch.float32, device="cpu")


def _like(result: torch.Tensor, source: object) -> torch.Tensor:
    kind = cast(type[torch.Tensor], type(source))
    return result if kind is torch.Tensor else result.as_subclass(kind)


def _to_floats(fetch: Fetch, pixels: Pixels, table: Table, planar: bool) -> torch.Tensor | None:
    kernel = kernel_for(fetch, Operation.TO_FLOATS)
    if kernel is None:
        return None
    result = _new_floats(pixels.shape[0], pixels.shape[1], planar)
    kernel.look_up(pixels, table, result.data_ptr(), planar)
    fetch.stats.done[Operation.TO_FLOATS] += 1
    if fetch.origins is not None:
        fetch.origins.record_conversion(result, pixels, table)
    return result


def _grey_to_floats(fetch: Fetch, image: Image.Image) -> torch.Tensor | None:
    if not is_decoded(image) or kernel_for(fetch, Operation.TO_FLOATS) is None:
        return None
    width, height = image.size
    result = torch.empty_strided((1, height, width), (1, width, 1), dtype=torch.float32, device="cpu")
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    floats = (ctypes.c_float * len(pixels)).from_address(result.data_ptr())
    np.divide(pixels, np.float32(255), out=np.frombuffer(memoryview(floats), np.float32))
    fetch.stats.done[Operation.TO_FLOATS] += 1
    return result


def to_tensor(fetch: Fetch, pic: Any) -> torch.Tensor | None:
    if torch.get_default_dtype() != torch.float32:
        return None
    if isinstance(pic, Image.Image):
        if not fetch.pillow_is_intact or min(pic.size) < 2:
            return None
        if pic.mode == "L":
            return _grey_to_floats(fetch, pic)
        if not has_pixels_for_kernel(fetch, pic):
            return None
        return _to_floats(fetch, pixels_of(pic), _V1_TABLE, planar=True)
    if type(pic) is not np.ndarray or pic.dtype != np.uint8 or pic.ndim != 3 or pic.shape[2] != 3:
        return None
    # torchvision warns of an array that is read-only.
    if min(pic.shape) < 2 or not pic.flags.c_contiguous or not pic.flags.writeable:
        return None
    return _to_floats(fetch, pic, _V1_TABLE, planar=True)


def _scaled(fetch: Fetch, image: object, dtype: object, table: Table) -> torch.Tensor | None:
    """Convert bytes to floats. They must be channels last, as those of a decoder or a Pillow image are."""
    plain = plain_tensor(image)
    if plain is None or plain.dtype != torch.uint8 or dtype is not torch.float32 or is_planar(plain) is not False:
        return None
    # `numpy()` would forbid resizing the tensor from then on.
    pixels = cast(Pixels, np.from_dlpack(plain.permute(1, 2, 0)))
    result = _to_floats(fetch, pixels, table, planar=False)
    return None if result is None else _like(result, image)


def convert_image_dtype(fetch: Fetch, image: object, dtype: object = torch.float32) -> torch.Tensor | None:
    return _scaled(fetch, image, dtype, _V1_TABLE) if type(image) is torch.Tensor else None


def to_dtype(fetch: Fetch, image: object, dtype: object = torch.float32, scale: bool = False) -> torch.Tensor | None:
    return _scaled(fetch, image, dtype, _V2_TABLE) if scale is True else None


def _for_channels(values: Any, channels: int) -> tuple[float, ...] | None:
    """Return a number for each channel. One number stands for all."""
    if type(values) in (torch.Tensor, np.ndarray) and values.ndim == 1 and not getattr(values, "requires_grad", False):
        values = values.tolist()
    if type(values) not in (list, tuple) or len(values) not in (1, channels):
        return None
    for value in values:
        if not isinstance(value, (int, float)) or not abs(value) < 1 << 24:
            return None
    return tuple(values) * (channels // len(values))


def _constants(mean: object, std: object, channels: int) -> tuple[float, ...] | None:
    """Return the means, and then the standard deviations."""
    means = _for_channels(mean, channels)
    deviations = _for_channels(std, channels)
    if means is None or deviations is None or min(map(abs, deviations)) < _LEAST_DEVIATION:
        return None
    return means + deviations


def normalize_v2(fetch: Fetch, image: object, mean: object, std: object, inplace: bool = False) -> torch.Tensor | None:
    plain = plain_tensor(image)
    planar = None if plain is None or plain.dtype != torch.float32 else is_planar(plain)
    if plain is None or planar is None:
        return None
    constants = _constants(mean, std, channels=3)
    if constants is None:
        return None
    if inplace:  # torchvision does this itself, and keeps the tensor's version. The batch can still be packed.
        if fetch.origins is not None:
            fetch.origins.record_normalization(plain, plain, constants)
        return None
    kernel = kernel_for(fetch, Operation.NORMALIZE)
    if kernel is None:
        return None
    _, height, width = plain.shape
    result = _new_floats(height, width, planar)
    kernel.normalize(plain.data_ptr(), height * width, constants, result.data_ptr(), planar)
    fetch.stats.done[Operation.NORMALIZE] += 1
    if fetch.origins is not None:
        fetch.origins.record_normalization(result, plain, constants)
    return _like(result, image)


def _normalize_grey(fetch: Fetch, image: torch.Tensor, mean: object, std: object) -> torch.Tensor | None:
    """For a small image, torchvision spends most of its time on making tensors of the two numbers."""
    constants = _constants(mean, std, channels=1)
    if constants is None or image.dtype != torch.float32 or not image.is_cpu or image.requires_grad:
        return None
    if kernel_for(fetch, Operation.NORMALIZE) is None:  # This runs the self-check.
        return None
    result = image.clone().sub_(constants[0]).div_(constants[1])
    fetch.stats.done[Operation.NORMALIZE] += 1
    return result


def normalize(fetch: Fetch, tensor: object, mean: object, std: object, inplace: bool = False) -> torch.Tensor | None:
    if type(tensor) is not torch.Tensor:
        return None
    if tensor.shape[:-2] == (1,) and not inplace:
        return _normalize_grey(fetch, tensor, mean, std)
    return normalize_v2(fetch, tensor, mean, std, inplace)


# By torchvision's version of the transforms, and its name for the function.
FUNCTIONS: dict[tuple[str, str], Callable[..., object]] = {
    ("v1", "to_tensor"): to_tensor,
    ("v1", "convert_image_dtype"): convert_image_dtype,
    ("v1", "normalize"): normalize,
    ("v2", "to_dtype"): to_dtype,
    ("v2", "normalize"): normalize_v2,
}
