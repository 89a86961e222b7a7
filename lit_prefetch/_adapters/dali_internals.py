"""NVIDIA DALI: its late import, and every use of a private part of its iterators."""

from collections import deque
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from lit_prefetch._adapters.libraries import has_base_from


def dali() -> Any:
    try:
        return import_module("nvidia.dali")
    except ImportError as error:
        raise ImportError(
            "DALI is not installed. Install lit-prefetch's extra `dali-cuda12` or `dali-cuda13`, to match your "
            "CUDA: they bring nvidia-dali-cuda120 or nvidia-dali-cuda130. Either also runs without a GPU."
        ) from error


def is_iterator(loader: object) -> bool:
    return has_base_from(loader, "nvidia.dali")


def reader_meta(iterator: Any) -> dict[str, Any]:
    """Return what DALI says of the iterator's reader. Raise if its settings would lose or repeat records."""
    if len(getattr(iterator, "_pipes", ())) != 1 or not iterator._reader_name:
        raise ValueError("DaliIterator needs a DALIGenericIterator over one pipeline, with reader_name set")
    meta: dict[str, Any] = iterator._pipes[0].reader_meta(iterator._reader_name)
    if not meta["pad_last_batch"] or iterator._last_batch_policy.name != "FILL":
        raise ValueError(
            "give the DALI reader pad_last_batch=True and its iterator LastBatchPolicy.FILL, as the other "
            "settings lose or repeat records. DaliIterator trims the padding, and has drop_last."
        )
    return meta


def current_shard(iterator: Any) -> int:
    return int(iterator._shards_id[0])


def remaining_outputs(iterator: Any) -> Iterator[Any]:
    """Iterate without calling DALI's ``__iter__``, which may reset the iterator."""
    return iter(iterator.__next__, None)


def rewind(iterator: Any) -> None:
    """DALI ignores a reset in mid-epoch, so read what is left of the epoch first."""
    deque(remaining_outputs(iterator), maxlen=0)
    if iterator._auto_reset == "no":
        iterator.reset()
