"""Tensors that have no memory until something uses their values. It rests on undocumented parts of torch.

Such a tensor's type is ``torch.Tensor`` itself, as much code tests ``type(x)``. It is made as a wrapper subclass, which
sends every operator to Python, and is then given the plain class. The dispatcher finds ``__torch_dispatch__`` on the
instance. That handler gives the tensor its storage, and runs the operator on the tensor itself.

The usual designs fail in silence. Under ``__torch_function__`` or a mode, ``torch.tensor(x)`` and other threads read
unfilled memory. A subclass is skipped by code that looks up ``type(x)``.
"""

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from lit_prefetch._adapters import features
from lit_prefetch._adapters.patching import Patch

_PARTS = (
    "Tensor._make_wrapper_subclass Tensor._make_subclass _C.TensorBase _C._DisableTorchDispatch "
    "_C.DisableTorchFunction _C._disabled_torch_function_impl _C._set_throw_on_mutable_data_ptr"
)
_COMPILER = "torch._dynamo.eval_frame"
_ENTER_COMPILED_CODE = "_maybe_set_eval_frame"
_HANDLER = "__torch_dispatch__"
# The methods that go around the dispatcher. Some need the storage, and others refuse a tensor that has a handler.
_NEED_STORAGE = "data_ptr const_data_ptr untyped_storage apply_ map_ map2_ is_set_to __dlpack__".split()
_NEED_AN_ORDINARY_TENSOR = "numpy tolist __reduce_ex__ __deepcopy__ __repr__".split()
_lock = threading.RLock()
_c: Any = torch._C


def missing_parts() -> list[str]:
    missing = features.missing_from(torch, _PARTS.split())
    if _COMPILER in sys.modules:
        missing += features.missing_from(sys.modules[_COMPILER], [_ENTER_COMPILED_CODE])
    return missing


class Recipe(Protocol):
    """What a lazy tensor holds in place of memory. It never changes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def real(self) -> Tensor:
        """Return a new tensor with that shape and those strides, at the start of its storage."""

    def operate(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """Return an operator's result if that can stay lazy. This recipe is that of one of the arguments."""


class Cell:
    """Stands for one storage, so aliases share it. An operation in place gives it another recipe."""

    __slots__ = ("real", "recipe")

    def __init__(self, recipe: Recipe) -> None:
        self.recipe: Recipe | None = recipe
        self.real: Tensor | None = None


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


class _Handler:
    """One tensor's ``__torch_dispatch__``."""

    __slots__ = ("cell", "has_storage")

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.has_storage = False

    def __call__(self, operator: Any, _: object, arguments: tuple[Any, ...] = (), options: Any = None) -> Any:
        options = options or {}
        recipe = self.cell.recipe
        result = None if recipe is None else recipe.operate(operator, arguments, options)
        if result is not None:
            return result
        for tensor in _tensors_in((arguments, options)):
            give_storage(tensor)
        with _c._DisableTorchDispatch(), _c.DisableTorchFunction():
            return operator(*arguments, **options)


def _handler_of(value: object) -> _Handler | None:
    handler = value.__dict__.get(_HANDLER) if isinstance(value, Tensor) else None
    return handler if type(handler) is _Handler else None


def cell_of(value: object) -> Cell | None:
    """Return the cell of a tensor that has no values yet."""
    handler = _handler_of(value)
    return None if handler is None or handler.cell.recipe is None else handler.cell


def recipe_of(value: object) -> Recipe | None:
    handler = _handler_of(value)
    return None if handler is None else handler.cell.recipe


def is_bare(tensor: Tensor) -> bool:
    """Whether a lazy tensor's recipe says all there is to know about it."""
    return type(tensor) is Tensor and len(tensor.__dict__) == 1 and not tensor.requires_grad


@functools.cache
def _carrier() -> type:
    def never_called(*_: object) -> None:
        raise NotImplementedError

    members = {"__torch_function__": _c._disabled_torch_function_impl, _HANDLER: classmethod(never_called)}
    return type("Carrier", (Tensor,), members)


def _on_cell(cell: Cell, recipe: Recipe, kind: type) -> Tensor:
    make: Any = Tensor._make_wrapper_subclass
    tensor: Tensor = make(_carrier(), recipe.shape, recipe.strides, dtype=recipe.dtype, device="cpu")
    tensor.__class__ = kind
    tensor.__dict__[_HANDLER] = _Handler(cell)
    _c._set_throw_on_mutable_data_ptr(tensor)  # Native code that gets past raises, and reads no null pointer.
    return tensor


def lazy_tensor(recipe: Recipe, kind: type = Tensor) -> Tensor:
    return _on_cell(Cell(recipe), recipe, kind)


def give_storage(tensor: Tensor) -> None:
    """Any tensor but a lazy one is left as it is."""
    handler = _handler_of(tensor)
    if handler is None or handler.has_storage:
        return
    with _lock:
        cell = handler.cell
        if cell.recipe is not None:
            with torch.no_grad():
                cell.real = cell.recipe.real()
            cell.recipe = None
        if not handler.has_storage and cell.real is not None:
            # Not a swap of the two tensors' insides, which another thread could see half done.
            with torch.no_grad(), _c._DisableTorchDispatch(), _c.DisableTorchFunction():
                tensor.set_(cell.real.untyped_storage(), 0, cell.real.shape, cell.real.stride())
            handler.has_storage = True


def ordinary(tensor: Tensor) -> Tensor:
    """Return a tensor without a handler, on the same memory."""
    if _handler_of(tensor) is None:
        return tensor
    give_storage(tensor)
    with _c._DisableTorchDispatch(), _c.DisableTorchFunction():
        place = (_c.TensorBase.untyped_storage(tensor), tensor.storage_offset(), tensor.size(), tensor.stride())
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(*place).requires_grad_(tensor.requires_grad)
    alias.__class__ = type(tensor)
    alias.__dict__.update(tensor.__dict__)
    del alias.__dict__[_HANDLER]
    return alias


class _Compiler:
    has_run = False


def may_be_made() -> bool:
    return not _Compiler.has_run


def _compiler_patches() -> list[Patch]:
    """Compiled code reads a tensor's memory directly. So before it first runs, all lazy tensors get theirs."""
    module = sys.modules.get(_COMPILER)
    if module is None:
        return []
    original = getattr(module, _ENTER_COMPILED_CODE)

    def enter(callback: object) -> object:
        if callback is not None:
            patch.undo()  # The compiler must not trace this function.
            _Compiler.has_run = True
            for value in gc.get_objects():
                if issubclass(type(value), Tensor):
                    give_storage(value)
        return original(callback)

    patch = Patch(module, _ENTER_COMPILED_CODE, enter)
    return [patch]


def _with_storage(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        for value in arguments:
            give_storage(value)
        return original(*arguments, **options)

    return method


def _on_an_alias(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(tensor: Tensor, /, *arguments: Any, **options: Any) -> Any:
        alias = ordinary(tensor)
        if alias is not tensor and original.__name__ == "__deepcopy__":
            memo = arguments[0]
            memo.setdefault(id(memo), []).append(alias)  # It goes by id, so the alias must live as long as it does.
        return original(alias, *arguments, **options)

    return method


def patches(assign: Callable[[Cell, object, object], bool], may_stay_lazy: Callable[[type], bool]) -> list[Patch]:
    """Return the patches of ``torch.Tensor`` that lazy tensors need. Only a worker process may apply them.

    Args:
        assign: Takes a cell, an index and a value. It returns whether it has recorded ``tensor[index] = value``.
        may_stay_lazy: Whether a tensor of this class may be lazy.
    """
    real: Any = Tensor
    set_item, as_subclass, make_subclass, data = real.__setitem__, real.as_subclass, real._make_subclass, real.data

    @functools.wraps(set_item)
    def new_set_item(tensor: Tensor, index: object, value: object) -> None:
        cell = cell_of(tensor)
        if cell is None or tensor.requires_grad or not assign(cell, index, value):
            set_item(tensor, index, value)

    @functools.wraps(as_subclass)
    def new_as_subclass(tensor: Tensor, cls: type) -> Any:
        cell = cell_of(tensor)
        recipe = None if cell is None else cell.recipe
        if cell is None or recipe is None or tensor.requires_grad or not may_stay_lazy(cls):
            return as_subclass(ordinary(tensor), cls)
        return _on_cell(cell, recipe, cls)

    def new_make_subclass(cls: type, data: Tensor, *arguments: Any, **options: Any) -> Any:
        return make_subclass(cls, ordinary(data), *arguments, **options)

    new = real.__new__

    def new_instance(cls: type, /, *arguments: Any, **options: Any) -> Any:
        return new(cls, *map(ordinary, arguments), **options)

    members: dict[str, object] = {
        **{name: _with_storage(getattr(real, name)) for name in _NEED_STORAGE if hasattr(real, name)},
        **{name: _on_an_alias(getattr(real, name)) for name in _NEED_AN_ORDINARY_TENSOR},
        "data": property(data.__get__, _with_storage(data.__set__)),
        "__setitem__": new_set_item,
        "as_subclass": new_as_subclass,
        "__new__": staticmethod(new_instance),
        "_make_subclass": staticmethod(new_make_subclass),
    }
    return [Patch(Tensor, name, member) for name, member in members.items()] + _compiler_patches()
