"""The built-in image transforms: a crop chosen before decoding, and normalising on the device."""

from lit_prefetch._rng.sample import target_size
from lit_prefetch.images.crops import CenterCrop, RandomResizedCrop, Resize
from lit_prefetch.images.fused import fuse
from lit_prefetch.images.multi_view import Views
from lit_prefetch.images.normalize import Normalize
from lit_prefetch.images.transform import ImageTransform
from lit_prefetch.images.view import View

__all__ = [
    "CenterCrop",
    "ImageTransform",
    "Normalize",
    "RandomResizedCrop",
    "Resize",
    "View",
    "Views",
    "fuse",
    "target_size",
]
