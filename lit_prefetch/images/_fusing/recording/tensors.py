"""The recipes of lazy tensors: an image with its table and its erased rectangles, and a stack of those."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters import lazy_tensors, torchvision_internals
from lit_prefetch._adapters.lazy_tensors import Cell, cell_of, lazy_tensor, recipe_of
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import Fetch, stock_libraries
from lit_prefetch.images._fusing.deferred import LazyPixels, pixels_of
from lit_prefetch.images._fusing.opened_files import is_worth_it, lazy_of_rgb
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images._table import Table

_Function = Callable[..., Any]
_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)
# A call with a random number gives a new table each time.
_MAX_KEPT_TABLES = 64
# The kernels count a batch's values in an int32.
_MAX_VALUES = 1 << 30
_NUMBERS = frozenset([int, float])
_aten: Any = torch.ops.aten
# With numbers for their other arguments, these give each value a result that depends on that value alone.
_POINTWISE = frozenset(
    [getattr(_aten, name + suffix).Tensor for name in ("add", "sub", "mul", "div") for suffix in ("", "_")]
    + [_aten.rsub.Scalar, _aten._to_copy.default]
)


class Ramp:
    """What a chain of pointwise calls does to each byte: their own result on an image that has every byte."""

    def __init__(self, result: torch.Tensor, argument: torch.Tensor | None = None) -> None:
        """``result`` is that of the last call, and ``argument`` is what that was given."""
        self.kind = type(result)
        self.returns_its_argument = result is argument
        self.is_in_place = argument is not None and result.data_ptr() == argument.data_ptr()
        # 3 x 16 x 16, in the layout that any other image would have.
        self._image = image = result.as_subclass(torch.Tensor)
        self.is_planar = image.stride() == (256, 16, 1)
        if image.shape != (3, 16, 16) or not (self.is_planar or image.stride() == (1, 48, 3)):
            raise ValueError("not an image")
        if image.dtype not in _DTYPES or image.requires_grad or not image.is_cpu or not may_stay_lazy(self.kind):
            raise ValueError("not for the kernels")
        self.dtype = image.dtype
        self.values = image.reshape(3, 256).contiguous()
        self._longer: dict[Hashable, Ramp] = {}

    def known(self, key: Hashable) -> "Ramp | None":
        return self._longer.get(key)

    def then(self, key: Hashable, kind: type, call: Callable[[torch.Tensor], torch.Tensor]) -> "Ramp":
        if len(self._longer) >= _MAX_KEPT_TABLES:
            self._longer.clear()
        argument: torch.Tensor = self._image.clone().as_subclass(kind)
        with stock_libraries():
            longer = self._longer[key] = Ramp(call(argument), argument)
        return longer

    @functools.cached_property
    def _table(self) -> Table:
        return Table(self.values.numpy())

    @functools.cached_property
    def _keeps_bytes(self) -> bool:
        return self.dtype is torch.uint8 and self.values.tolist() == [list(range(256))] * 3

    def fill(self, out: torch.Tensor, pixels: Pixels) -> None:
        kernel = cpu_backend().operations
        if self.dtype is torch.float32 and kernel is not None:
            kernel.look_up(pixels, self._table, out.data_ptr(), self.is_planar)
            return
        if self._keeps_bytes and not self.is_planar:
            ctypes.memmove(out.data_ptr(), pixels.ctypes.data, pixels.nbytes)
            return
        numbers = self.values.view(torch.uint8).numpy().view(f"u{self.dtype.itemsize}")
        planes = np.stack([numbers[channel].take(pixels[..., channel]) for channel in range(3)])
        out.copy_(torch.from_numpy(planes.view(np.uint8)).view(self.dtype))


class Erased(NamedTuple):
    rows: range
    columns: range
    # They broadcast to 3 x rows x columns.
    values: torch.Tensor


def _strides(size: Sequence[int], is_planar: bool) -> tuple[int, int, int]:
    height, width = size
    return (height * width, width, 1) if is_planar else (1, 3 * width, 3)


class ImageRecipe(NamedTuple):
    pixels: LazyPixels
    ramp: Ramp
    erased: tuple[Erased, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, *self.pixels.size)

    @property
    def strides(self) -> tuple[int, ...]:
        return _strides(self.pixels.size, self.ramp.is_planar)

    @property
    def dtype(self) -> torch.dtype:
        return self.ramp.dtype

    def real(self) -> torch.Tensor:
        image = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        self.ramp.fill(image, self.pixels.pixels())
        for rows, columns, values in self.erased:
            image[:, rows.start : rows.stop, columns.start : columns.stop] = values
        return image

    def operate(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> torch.Tensor | None:
        if operator is _aten.stack.default:
            return stack(arguments[0], is_collation=False) if arguments[1:] in ((), (0,)) else None
        if operator is _aten.clone.default and not options:
            return lazy_tensor(self)
        has_numbers = all(type(value) in (int, float) for value in arguments[1:])
        if operator in _POINTWISE and has_numbers and recipe_of(arguments[0]) is self:
            with suppress(Exception):  # The real tensor gives the error.
                return _pointwise(operator, arguments[0], arguments[1:], options, torch.Tensor)
        return None


class StackRecipe(NamedTuple):
    # A row that had its values already is a copy of them.
    rows: list[ImageRecipe | torch.Tensor]
    size: tuple[int, int]
    is_planar: bool
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), 3, *self.size)

    @property
    def strides(self) -> tuple[int, ...]:
        return (3 * self.size[0] * self.size[1], *_strides(self.size, self.is_planar))

    def real(self) -> torch.Tensor:
        batch = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        for number, row in enumerate(self.rows):
            batch[number].copy_(row if isinstance(row, torch.Tensor) else row.real())
        return batch

    def operate(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        return None


@functools.cache
def _stacks_planar(layouts: frozenset[bool], length: int) -> bool | None:
    """Return whether ``torch.stack`` of images in these layouts is contiguous or channels last, if it is either."""
    images = [torch.empty_strided((3, 2, 2), _strides((2, 2), is_planar), device="cpu") for is_planar in layouts]
    strides = torch.stack(images * length).stride()
    return strides == (12, 4, 2, 1) if strides in ((12, 4, 2, 1), (12, 1, 6, 3)) else None


def stack(tensors: Sequence[Any], is_collation: bool) -> torch.Tensor | None:
    """Return a lazy stack, if any of the tensors is lazy. In a worker, default collation makes a contiguous one."""
    recipes = list(map(recipe_of, tensors))
    first = next((recipe for recipe in recipes if recipe is not None), None)
    if type(first) is not ImageRecipe:
        return None
    size = first.pixels.size
    dtype = first.dtype
    if 3 * size[0] * size[1] * len(tensors) > _MAX_VALUES:
        return None
    layouts = set()
    for tensor, recipe in zip(tensors, recipes, strict=True):
        if type(recipe) is ImageRecipe and recipe.pixels.size == size and recipe.ramp.dtype is dtype:
            layouts.add(recipe.ramp.is_planar)
        elif recipe is None and _is_image(tensor, size, dtype):
            layouts.add(tensor.is_contiguous())
        else:
            return None
    is_planar = True if is_collation else _stacks_planar(frozenset(layouts), min(2, len(tensors)))
    if is_planar is None:
        return None
    rows: list[Any] = [
        lazy_tensors.ordinary(tensor).as_subclass(torch.Tensor).clone() if recipe is None else recipe
        for tensor, recipe in zip(tensors, recipes, strict=True)
    ]
    return lazy_tensor(StackRecipe(rows, size, is_planar, dtype))


def _is_image(value: Any, size: tuple[int, int], dtype: torch.dtype) -> bool:
    if not may_stay_lazy(type(value)) or value.dtype is not dtype or not value.is_cpu or value.requires_grad:
        return False
    if value.layout != torch.strided or value.is_nested or value.shape != (3, *size):
        return False
    return value.stride() in (_strides(size, True), _strides(size, False))


def may_stay_lazy(kind: type) -> bool:
    return kind is torch.Tensor or kind is torchvision_internals.image_class()


def erase(cell: Cell, index: Any, value: Any) -> bool:
    """Record ``image[:, top:bottom, left:right] = value``, which is how torchvision and timm erase."""
    recipe = cell.recipe
    if type(recipe) is not ImageRecipe or type(index) is not tuple or len(index) != 3:
        return False
    channels, down, across = index
    is_whole = channels is Ellipsis or (type(channels) is slice and _is_plain(channels) and channels == slice(None))
    if not (is_whole and _is_plain(down) and _is_plain(across)):
        return False
    height, width = recipe.pixels.size
    rows = range(*down.indices(height))
    columns = range(*across.indices(width))
    if type(value) in (int, float):
        values = torch.empty((1, 1, 1), dtype=recipe.dtype, device="cpu")
        values[:, :, :] = value
    elif type(value) is torch.Tensor and value.is_cpu and value.ndim == 3 and value.dtype in _DTYPES:
        box = (3, len(rows), len(columns))
        if value.requires_grad or any(have not in (1, want) for have, want in zip(value.shape, box, strict=True)):
            return False
        values = torch.empty(value.shape, dtype=recipe.dtype, device="cpu").copy_(value)
    else:
        return False
    kept_values = sum(one.values.numel() for one in recipe.erased)
    # Reading `value` may have given this tensor its storage. And a row's rectangles may not outgrow the row.
    if cell.recipe is not recipe or kept_values + values.numel() > 3 * height * width:
        return False
    if rows and columns:
        cell.recipe = recipe._replace(erased=(*recipe.erased, Erased(rows, columns, values)))
    return True


def _is_plain(index: Any) -> bool:
    if type(index) is not slice or index.step is not None:
        return False
    return all(edge is None or type(edge) is int or isinstance(edge, np.integer) for edge in (index.start, index.stop))


def _key_of(value: Any) -> Hashable:
    """Raise ``TypeError`` for an argument that is not plain numbers."""
    kind = type(value)
    if kind is list or kind is tuple:
        if _NUMBERS.issuperset(map(type, value)):
            return tuple(value)
    elif kind is torch.Tensor:
        if value.ndim == 1 and value.is_cpu and not value.requires_grad:
            return (value.dtype, *value.tolist())
    elif kind in (bool, int, float, torch.dtype):
        return repr(value)
    raise TypeError(kind)


def _pointwise(
    function: _Function, image: torch.Tensor, arguments: tuple[Any, ...], options: dict[str, Any], kind: type
) -> torch.Tensor | None:
    cell = cell_of(image)
    recipe = None if cell is None else cell.recipe
    if cell is None or type(recipe) is not ImageRecipe or recipe.erased:
        return None
    key = (
        function,
        kind,
        torch.get_default_dtype(),
        *map(_key_of, arguments),
        *options,
        *map(_key_of, options.values()),
    )
    ramp = recipe.ramp.known(key)
    if ramp is None:
        ramp = recipe.ramp.then(key, kind, lambda values: function(values, *arguments, **options))
    longer = ImageRecipe(recipe.pixels, ramp)
    if ramp.is_in_place:
        cell.recipe = longer
        return image if ramp.returns_its_argument else image.as_subclass(ramp.kind)
    return lazy_tensor(longer, ramp.kind)


def pointwise(fetch: Fetch, original: _Function, image: Any, *arguments: Any, **options: Any) -> torch.Tensor | None:
    """What the wrapper of a conversion or a normalization tries first."""
    if cell_of(image) is None or image.requires_grad:
        return None
    return _pointwise(original, image, arguments, options, type(image))


@functools.cache
def _first_ramp(conversion: _Function, _default_dtype: torch.dtype) -> Ramp:
    with stock_libraries():
        return Ramp(conversion(Image.frombytes("L", (16, 16), bytes(range(256))).convert("RGB")))


def from_pillow(fetch: Fetch, original: _Function, image: Any) -> torch.Tensor | None:
    """What the wrapper of a function that makes a tensor of a Pillow image tries first."""
    if not isinstance(image, Image.Image) or not fetch.pillow_is_intact or min(image.size) < 2:
        return None
    if not lazy_tensors.may_be_made():
        return None
    pixels = lazy_of_rgb(fetch, image)
    if pixels is None:
        if not is_worth_it(fetch, image):
            return None
        pixels = LazyPixels.of_pixels(pixels_of(image))
    ramp = _first_ramp(original, torch.get_default_dtype())
    fetch.stats.recorded_calls += 1
    return lazy_tensor(ImageRecipe(pixels, ramp), ramp.kind)


# By torchvision's version of the transforms, and its name for the function.
FUNCTIONS: dict[tuple[str, str], _Function] = {
    ("v1", "to_tensor"): from_pillow,
    ("v1", "pil_to_tensor"): from_pillow,
    ("v2", "pil_to_tensor"): from_pillow,
    ("v2", "to_image"): from_pillow,
    ("v1", "convert_image_dtype"): pointwise,
    ("v1", "normalize"): pointwise,
    ("v2", "to_dtype"): pointwise,
    ("v2", "normalize"): pointwise,
}
