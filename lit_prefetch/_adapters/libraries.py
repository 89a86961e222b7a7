"""Recognise and call the objects of optional libraries."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from PIL import Image

_NOTHING = object()


def has_base_named(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def has_base_from(value: object, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(value).__mro__)


def is_instance(value: object, module: str, *names: str) -> bool:
    """``isinstance`` for classes of a module that may not have been imported."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, name, ())) for name in names)


def object_named(module: str, qualified_name: str) -> object:
    """Return what another process would find under this name, or ``None``."""
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


# It takes an image, a mean and a factor. `albumentations.Normalize` calls it for bytes.
ALBUMENTATIONS_NORMALIZE = "normalize_lut"


def albumentations_normalize() -> tuple[ModuleType, Callable[..., Any]] | None:
    module = sys.modules.get("albucore.functions")
    function = getattr(module, ALBUMENTATIONS_NORMALIZE, None)
    return None if module is None or function is None else (module, function)


def is_albumentations(step: object) -> bool:
    return is_instance(step, "albumentations", "BaseCompose", "BasicTransform")


def apply_albumentations(step: Any, image: object) -> Any:
    """A transform takes an array of H x W x C by keyword, and returns a dict."""
    return step(image=image)["image"]


def albumentations_seeder(transform: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform's own generator, if it has one."""
    method = getattr(type(transform), "set_random_seed", None)
    return partial(method, transform) if callable(method) else None


def monai_seeder(transform: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform's own generator, if it has one."""
    method = getattr(type(transform), "set_random_state", None)
    return partial(method, transform) if callable(method) else None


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


def is_config_list(value: object) -> bool:
    return is_instance(value, "omegaconf", "ListConfig")


def is_hydra_multirun() -> bool:
    if "hydra" not in sys.modules:
        return False
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode

    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def refuse_unapplied_override(name: str, value: object) -> None:
    """If an override fits none of an argument's classes, the parser passes the override itself as the value.

    That is a tuple of two strings, which would pass for a dataset.
    """
    if has_base_named(value, "NestedArg"):
        assert isinstance(value, tuple)
        key, text = value
        raise ValueError(
            f"the override {key}={text} cannot be applied to {name}. Check its spelling and its type. The class must "
            "derive from torch's Dataset or Sampler, or from one of ours; for any other, edit the config file."
        )
    if type(value) is dict:
        for key, part in value.items():
            refuse_unapplied_override(f"{name}[{key!r}]", part)
    elif type(value) is list and value:
        refuse_unapplied_override(f"the end of {name}", value[-1])  # The parser overrides only a list's last item.


# The default of `imread`'s flags.
IMREAD_COLOR = 1


def opencv_function(name: str) -> Callable[..., Any] | None:
    """Return ``cv2.<name>``, unless other code has replaced it."""
    found = getattr(sys.modules.get("cv2"), name, None)
    return found if isinstance(found, BuiltinFunctionType) else None


def modules_with(name: str, function: object) -> list[ModuleType]:
    """Return ``cv2``, and each module that has imported this function from it."""
    return _modules_with(name, function, len(sys.modules))


@functools.lru_cache(maxsize=6)
def _modules_with(name: str, function: object, _module_count: int) -> list[ModuleType]:
    modules = [module for module in sys.modules.copy().values() if type(module) is ModuleType]
    return [module for module in modules if vars(module).get(name) is function]


# The package to install, by the ending of a file's name.
PILLOW_PLUGINS = {".heic": "pillow-heif", ".heif": "pillow-heif", ".hif": "pillow-heif", ".jxl": "pillow-jxl-plugin"}


@functools.cache
def register_pillow_plugins() -> None:
    """Register the plugins that are installed. A worker that was not forked has none of its parent's."""
    if ".heic" not in Image.registered_extensions():
        with suppress(ImportError):
            import_module("pillow_heif").register_heif_opener()
    with suppress(ImportError):
        import_module("pillow_jxl")


def pillow_can_open(ending: str) -> bool:
    register_pillow_plugins()
    return ending in Image.registered_extensions()


def is_scipy_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def graph_count(batch: Any) -> int | None:
    """Return the number of samples in a batch of graphs, whose tensors have a row for each node or edge."""
    if type(batch) in (list, tuple, dict, torch.Tensor) or inspect.getattr_static(batch, "num_graphs", None) is None:
        return None
    count = getattr(batch, "num_graphs", None)
    return count if isinstance(count, int) else None


# It has its own copy of torch's worker loop, under the same function name.
TORCHDATA_WORKER_MODULE = "torchdata.stateful_dataloader.worker"


def metric_defaults(metric: Any) -> dict[str, Any]:
    """Return the first value of each of the metric's states, by name."""
    return dict(metric._defaults)


def is_web_loader(value: object) -> bool:
    """Whether this is a ``WebLoader``. It gives whole batches, though its base class is ``IterableDataset``."""
    return is_instance(value, "webdataset", "WebLoader")


def is_torchdatas_loader(loader: object) -> bool:
    return type(loader) is getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)


def is_torchdatas_batch_sampler(sampler: object) -> bool:
    """Its iterator has a state, which holds the state of the sampler inside or else a count."""
    return type(sampler) is getattr(sys.modules.get("torchdata.stateful_dataloader.sampler"), "BatchSampler", None)


def is_timms_fast_collate(function: object) -> bool:
    return function is getattr(sys.modules.get("timm.data.loader"), "fast_collate", _NOTHING)


def device_of_timms_loader(loader: Any) -> torch.device | None:
    """For timm's ``PrefetchLoader``. The first thing that it does with a batch of its ``loader`` is to call ``to``."""
    is_timms = type(loader) is getattr(sys.modules.get("timm.data.loader"), "PrefetchLoader", None)
    return torch.device(loader.device) if is_timms and hasattr(loader, "device") else None


def loader_passed_on(loader: Any) -> object:
    """Return the loader whose batches this ``WebLoader`` passes on unseen, if it is one that has no other stage."""
    is_exact = type(loader) is getattr(sys.modules.get("webdataset"), "WebLoader", None)
    return loader.pipeline[0] if is_exact and len(loader.pipeline) == 1 else None


def is_xla_loader(loader: object) -> bool:
    """Whether this is one of XLA's loaders, which read ahead by themselves.

    Their ``next`` ends the device's step, which only the loop's thread may do.
    """
    return has_base_from(loader, "torch_xla")
