"""A user's dataset as it is with its transform fused. The dataset itself is never changed."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from lit_prefetch._storage import files
from lit_prefetch._workers import inspection
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.images._fusing.plan import Plan
from lit_prefetch.images._fusing.sources import Undecodable
from lit_prefetch.images.fused import Fused, Fuser, unfused


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, TypeError):
        raise Undecodable from None


def _to_get_bytes(dataset: Any) -> dict[str, object] | None:
    """For a dataset whose code we know: the attributes that make it hand its transform the file's bytes."""
    method = type(dataset).__getitem__ if hasattr(type(dataset), "__getitem__") else None
    if (folder := sys.modules.get("torchvision.datasets.folder")) and method is folder.DatasetFolder.__getitem__:
        by_pillow = [
            folder.pil_loader,
            *[folder.default_loader] * (sys.modules["torchvision"].get_image_backend() == "PIL"),
        ]
        return {"loader": _read} if vars(dataset).get("loader") in by_pillow else None
    if (timm := sys.modules.get("timm.data.dataset")) and type(dataset) is timm.ImageDataset:
        as_rgb = not dataset.load_bytes and getattr(dataset, "input_img_mode", None) == "RGB"
        return {"load_bytes": True} if as_rgb else None
    return None


def _own_transform(dataset: object) -> Callable[..., Any] | None:
    """The attribute ``transform``, if it is a plain one of a class that can be subclassed without harm."""
    kind: type = type(dataset)
    transform = getattr(dataset, "__dict__", {}).get("transform")
    return transform if callable(transform) and _is_plain(kind) else None


@cache
def _is_plain(kind: type) -> bool:
    special = ("__init_subclass__", "__new__", "__getattribute__")
    bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "typing", "abc")]
    built_in = any(base.__module__ == "builtins" for base in kind.__mro__[:-1])
    tricks = any(vars(base).get("__slots__") or vars(base).keys() & special for base in bases)
    described = hasattr(getattr(kind, "transform", None), "__set__")
    return type(kind).__name__ in ("type", "ABCMeta") and not (built_in or tricks or described)


class Summary(NamedTuple):
    plan: Plan
    # Whether the decode is fused too, and not only what follows it.
    from_files: bool
    dataset: object

    def seconds_saved(self) -> float | None:
        """The CPU time saved on a sample, measured on a few of the dataset's files."""
        data: Any = self.dataset
        with suppress(Exception):  # An estimate is not worth an error.
            name = getattr(data, "filename", None) or (lambda n, absolute: inspection.sample_path(data, n))
            paths = [str(name(n * len(data) // 8, absolute=True)) for n in range(8)]
            return self.plan.seconds_saved([files.read(path) for path in paths]) if self.from_files else None
        return None


class Fusion:
    """With ``defer``, images whose pipeline ends in the conversion are left as bytes, for ``collate_pending``."""

    def __init__(self, defer: bool) -> None:
        self.defer = defer
        self._twins: dict[int, tuple[object, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.defer,)

    def twin(self, dataset: Any) -> Any:
        """An object that shares the dataset's ``__dict__``, and so all its state, but loads through the kernel."""
        if id(dataset) not in self._twins:
            twin = dataset
            kind: type = type(dataset)
            if kind in (Subset, ConcatDataset) or _own_transform(dataset) is not None:
                twin = object.__new__(_twin_class(kind))
                object.__setattr__(twin, "__dict__", vars(dataset))
                object.__setattr__(twin, "lit_prefetch_twin", _TwinState(dataset, Fusion(self.defer), Fuser(), {}))
            self._twins = {**(self._twins if len(self._twins) < 4096 else {}), id(dataset): (dataset, twin)}
            return twin
        return self._twins[id(dataset)][1]


class _TwinState(NamedTuple):
    dataset: Any
    fusion: Fusion
    fuser: Fuser
    wrappers: dict[int, Fused]


def _twin_of(dataset: object, defer: bool) -> Any:
    return Fusion(defer).twin(dataset)


def _fused_transform(twin: Any) -> Any:
    state: _TwinState = twin.lit_prefetch_twin
    transform = state.dataset.transform
    if isinstance(state.dataset, ImageRecords) or type(transform) is Fused or not callable(transform):
        return transform
    if not state.fuser.plan(transform).fused:
        return transform
    if (wrapper := state.wrappers.get(id(transform))) is None:
        state.wrappers.clear()
        wrapper = state.wrappers[id(transform)] = Fused(transform, opens_files=False)
    return wrapper


def _get_item(twin: Any, index: Any) -> Any:
    dataset, fusion, fuser, _ = twin.lit_prefetch_twin
    method, transform = type(dataset).__getitem__, dataset.transform
    if method is ImageRecords.__getitem__:
        return dataset.load(index, fusion.defer)
    if (changes := _to_get_bytes(dataset)) is None or transform is None or not fuser.plan(transform).shortens_decoding:
        return method(twin, index)
    on_file = partial(fuser.on_file, transform, defer=fusion.defer)
    with suppress(Undecodable):
        # A known __getitem__ only reads attributes.
        return method(SimpleNamespace(**{**vars(dataset), **changes, "transform": on_file}), index)
    return dataset[index]


@cache
def _twin_class(kind: type) -> type:
    def shared(name: str, read: Callable[[Any], Any]) -> property:
        return property(read, lambda twin, value: vars(twin).__setitem__(name, unfused(value)))

    def inner(twin: Any, dataset: object) -> Any:
        return twin.lit_prefetch_twin.fusion.twin(dataset)

    members: dict[str, object] = {
        "__slots__": ("lit_prefetch_twin",),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__del__": lambda twin: None,
        "__reduce_ex__": lambda twin, _: (
            _twin_of,
            (twin.lit_prefetch_twin.dataset, twin.lit_prefetch_twin.fusion.defer),
        ),
    }
    if kind is Subset:
        members["dataset"] = shared("dataset", lambda twin: inner(twin, vars(twin)["dataset"]))
    elif kind is ConcatDataset:
        members["datasets"] = shared("datasets", lambda twin: [inner(twin, part) for part in vars(twin)["datasets"]])
    else:
        members["transform"] = shared("transform", _fused_transform)
        if hasattr(kind, "__getitem__") and not hasattr(kind, "__getitems__"):
            members["__getitem__"] = _get_item
    return type(kind)(kind.__name__, (kind,), members)


def summaries(dataset: Any) -> list[Summary]:
    """What would be fused in each innermost dataset. Asking also makes the proofs, for workers to inherit."""
    if type(dataset) in (Subset, ConcatDataset):
        inside = dataset.datasets if type(dataset) is ConcatDataset else [dataset.dataset]
        return [summary for part in inside for summary in summaries(part)]
    if (transform := _own_transform(dataset)) is None:
        return []
    plan, known = Plan.of(unfused(transform)), isinstance(dataset, ImageRecords) or _to_get_bytes(dataset) is not None
    from_files = known and plan.shortens_decoding
    worthwhile = plan.fused or (from_files and not isinstance(dataset, ImageRecords))
    return [Summary(plan, from_files, dataset)] if worthwhile else []
