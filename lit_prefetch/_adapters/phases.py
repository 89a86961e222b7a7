"""Which functions, of other libraries and of ours, read, decode or collate. The profiler names its phases by them."""

import io
from collections.abc import Container
from types import FrameType
from typing import Any

import torch

from lit_prefetch._adapters.libraries import has_base_named

READ = "read"
DECODE = "decode"
RESIZE = "resize"
# Our kernel does both in one call.
DECODE_AND_RESIZE = "decode and resize"
COLLATE = "collate"
FROM_CACHE = "copy from the cache"
# Imports and self-checks, which a process pays for once.
START_UP = "start-up"
# Code under `torch.compile`, where a profiler's own functions would be compiled too.
COMPILED = "compiled"
# For a library that decodes something other than images.
DECODE_WITH = "decode with "

_KERNEL = "kernel"
_OURS = "lit_prefetch."
_READERS = "fsspec s3fs botocore requests urllib3 http socket ssl tarfile zipfile h5py zarr lmdb pyarrow"
_DECODERS = "soundfile torchaudio torchcodec librosa.core.audio av decord nibabel pydicom SimpleITK tifffile"
# By a package, a module or one of its functions. The longest name wins.
_PHASES = {
    **dict.fromkeys(_READERS.split(), READ),
    **{name: DECODE_WITH + name.partition(".")[0] for name in _DECODERS.split()},
    "numpy.lib.npyio": READ,
    "numpy.lib._npyio_impl": READ,
    "torch.serialization": READ,
    "PIL.Image.open": DECODE,
    "PIL.Image.resize": RESIZE,
    "PIL.ImageFile.load": DECODE,
    "PIL.WebPImagePlugin": DECODE,
    "PIL.TiffImagePlugin._load_libtiff": DECODE,
    "torchvision.io.image": DECODE,
    "torchvision.io.image.read_file": READ,
    "torch.utils.data._utils.collate": COLLATE,
    "timm.data.loader.fast_collate": COLLATE,
    "transformers.data.data_collator": COLLATE,
    "importlib._bootstrap": START_UP,
    "torch._dynamo.eval_frame.compile_wrapper": COMPILED,
    "torch._dynamo.eval_frame._fn": COMPILED,
    f"{_OURS}_storage": READ,
    f"{_OURS}_cached._load": FROM_CACHE,
    f"{_OURS}_loader.workers.collate": COLLATE,
    f"{_OURS}_loader.workers.padding": COLLATE,
    f"{_OURS}images._deferred.packer.collate": COLLATE,
    f"{_OURS}images.decode.decode": DECODE,
    f"{_OURS}images._backends.c.backend.read": READ,
    f"{_OURS}images._backends.c.backend.run": _KERNEL,
    f"{_OURS}images._backends.c.backend.run_arrays": _KERNEL,
    f"{_OURS}images._backends.pillow.run": RESIZE,
    f"{_OURS}images._backends.self_check": START_UP,
    f"{_OURS}images._fusing.self_checks": START_UP,
    f"{_OURS}images._fusing.recording.self_check": START_UP,
}
_READING_CALLS = frozenset({"open", "read", "readinto", "readline", "pread", "stat", "fromfile"})
_TRANSFORM_LIBRARIES = ("torchvision", "timm", "albumentations", "monai", "kornia", "lightly", "transformers")


def phase_of_function(frame: FrameType) -> str | None:
    """It is the same for every call of that function. Pass the result to ``phase_of_call``."""
    name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
    while name and name not in _PHASES:
        name = name.rpartition(".")[0]
    return _PHASES.get(name)


def phase_of_call(phase: str, frame: FrameType) -> str | None:
    if phase == COMPILED and has_base_named(frame.f_locals.get("self"), "DisableContext"):
        return None
    if phase != _KERNEL:
        return phase
    arguments = frame.f_locals
    sources = arguments["sources"].data if "sources" in arguments else [plan.source for plan in arguments["plans"]]
    return DECODE_AND_RESIZE if any(type(source) is bytes for source in sources) else RESIZE


def phase_of_built_in(function: Any) -> str | None:
    name = function.__name__
    if name in _READING_CALLS:
        return None if isinstance(function.__self__, io.BytesIO | io.StringIO) else READ
    return DECODE if name in ("imread", "imdecode") else None


def holds_steps(kind: type, attributes: Container[str]) -> bool:
    """Whether an object of this class, with these attributes, is a ``Compose`` or its like."""
    return issubclass(kind, torch.nn.Sequential) or "transforms" in attributes


def is_step(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module) or kind.__module__.partition(".")[0] in _TRANSFORM_LIBRARIES
