"""Hugging Face's ``datasets`` and ``transformers``."""

import json
from collections.abc import Mapping
from typing import Any

from lit_prefetch._adapters.classes import has_base_named


def is_shuffle_buffer(value: object) -> bool:
    """The ``state_dict`` of an iterable dataset leaves out the samples that wait in such a buffer."""
    return has_base_named(value, "BufferShuffledExamplesIterable")


def is_batch_encoding(value: object) -> bool:
    """Whether this is what a tokenizer returns. Its attributes are made anew by each call."""
    return has_base_named(value, "BatchEncoding")


def parquet_features(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """Return the description of each column that ``datasets`` stores in a Parquet schema's metadata."""
    stored = json.loads((metadata or {}).get(b"huggingface", b"{}"))
    features: dict[str, Any] = stored.get("info", {}).get("features", {})
    return features
