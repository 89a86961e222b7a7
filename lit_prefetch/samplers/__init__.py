"""Orders of an epoch. Each is built from plain values and is a pure function of seed and epoch."""

from lit_prefetch.samplers.aspect_buckets import AspectBuckets
from lit_prefetch.samplers.basic import MultiFold, Replicated, Sequential, Shuffle
from lit_prefetch.samplers.identity import Identity
from lit_prefetch.samplers.length_buckets import LengthBuckets
from lit_prefetch.samplers.mixture import Mixture
from lit_prefetch.samplers.multi_level import MultiLevel, RowGroups
from lit_prefetch.samplers.order import Sampler
from lit_prefetch.samplers.weighted import Weighted

__all__ = [
    "AspectBuckets",
    "Identity",
    "LengthBuckets",
    "Mixture",
    "MultiFold",
    "MultiLevel",
    "Replicated",
    "RowGroups",
    "Sampler",
    "Sequential",
    "Shuffle",
    "Weighted",
]
