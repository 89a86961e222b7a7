"""Give a batch memory of its own, so that it can wait in a queue while its source makes the next."""

import dataclasses
from collections import UserDict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lit_prefetch._adapters import libraries, torch_internals
from lit_prefetch._prefetch.deferred import is_deferred
from lit_prefetch._utils.nesting import has_method, map_leaves
from lit_prefetch._utils.object_graph import CONSTANTS, is_dense, own_attributes, tensors_inside


class CannotCopy(Exception):
    """Its message names the part of the batch that we have no safe way to copy."""


def makes_new_batches(loader: Any) -> bool:
    """Whether a batch is sure to share no memory that the loader writes to again."""
    if type(loader) in (list, tuple, range):
        return True
    if not torch_internals.iterates_as_data_loader(loader):
        return False
    if loader.num_workers or (loader.collate_fn is data.default_collate and loader.batch_sampler is not None):
        return True
    return loader.collate_fn is data.default_convert and type(loader.dataset) in (list, tuple)


def _span(tensor: torch.Tensor) -> int:
    """Return how many elements lie in memory from the tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _fills_its_span(tensor: torch.Tensor) -> bool:
    return _span(tensor) == tensor.numel() and 0 not in tensor.stride()


def _clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """``clone`` would close the gaps of a slice, and write out an expanded tensor."""
    if type(tensor) is not torch.Tensor or not tensor.numel() or _fills_its_span(tensor):
        return tensor.clone()
    if _span(tensor) > tensor.numel() and 0 not in tensor.stride():
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    return tensor.as_strided([_span(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def pin(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    # pin_memory() keeps strides: it would pin all that a slice spans, and cannot write an expanded tensor.
    pinned = (tensor if _fills_its_span(tensor) else tensor.clone()).pin_memory()
    if type(pinned) is torch.Tensor and type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # Older TVTensors.
        pinned = pinned.as_subclass(type(tensor))
        vars(pinned).update(vars(tensor))
    return pinned


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Under CUDA the copy is queued on the current stream, and the host does not wait for it."""
    return pin(tensor).to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _copy_tensor(tensor: torch.Tensor, pinned: bool) -> torch.Tensor:
    if not is_dense(tensor):
        copy = tensor.clone()
    elif tensor.is_pinned():
        copy = pin(tensor.clone())
    else:
        copy = pin(tensor) if pinned else _clone_with_strides(tensor)
    for name, value in vars(tensor).items():
        vars(copy).setdefault(name, value)
    return copy


def _hides_state(value: Any) -> bool:
    """Whether this is a container of which a walk over the items would miss a part."""
    if type(value) in (dict, list, tuple) or libraries.is_batch_encoding(value):
        return False
    attributes = own_attributes(value)
    if isinstance(value, UserDict):
        del attributes["data"]
    elif isinstance(value, Mapping) and not isinstance(value, dict):
        return True
    elif dataclasses.is_dataclass(value) and not isinstance(value, dict):
        for field in dataclasses.fields(value):
            attributes.pop(field.name, None)
    elif not isinstance(value, dict | list | tuple | deque):
        return False
    return not all(isinstance(attribute, CONSTANTS) for attribute in attributes.values())


def _copy_leaf(value: object, pinned: bool) -> object:
    if isinstance(value, CONSTANTS) or is_deferred(value):  # Our collation makes the latter anew for each batch.
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.requires_grad:
            raise CannotCopy("tensors that need gradients" if value.is_cpu else f"tensors on {value.device}")
        return _copy_tensor(value, pinned)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy("K")
    if isinstance(value, bytearray):
        return value.copy()
    raise CannotCopy(f"objects of the class {type(value).__name__}")


def own_copy(batch: object, pinned: bool = False) -> Any:
    """Return a copy that shares nothing which the source could write to. With ``pinned``, its tensors are pinned."""
    return map_leaves(partial(_copy_leaf, pinned=pinned), batch, _hides_state, renew=True)


def _is_shared(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.is_cpu and tensor.is_shared()


def _unshare_leaf(value: object, pinned: bool) -> object:
    if isinstance(value, torch.Tensor):
        return _copy_tensor(value, pinned) if _is_shared(value) and not value.requires_grad else value
    if is_deferred(value):
        value.replace_memory(lambda tensor: _copy_tensor(tensor, pinned) if _is_shared(tensor) else tensor)
    elif not isinstance(value, CONSTANTS) and any(map(_is_shared, tensors_inside(value))):
        raise CannotCopy(f"objects of the class {type(value).__name__} in shared memory")
    return value


def out_of_shared_memory(batch: object, pinned: bool = False) -> Any:
    """For a batch from a worker process. A container may have as little as 64 MB of such memory."""
    return map_leaves(partial(_unshare_leaf, pinned=pinned), batch, _hides_state)


def pin_batch(batch: object) -> Any:
    def pins_itself(value: object) -> bool:
        return has_method(value, "pin_memory")

    def pin_leaf(value: Any) -> Any:
        if is_dense(value):
            return pin(value)
        return value.pin_memory() if pins_itself(value) else value

    return map_leaves(pin_leaf, batch, pins_itself)
