"""The options that the callback and the DataModule share."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from lit_prefetch._core.stats import StageStats
from lit_prefetch._core.transfer import Transform
from lit_prefetch._loading.device_transforms import transforms_by_stage
from lit_prefetch._loading.pipeline import Depths
from lit_prefetch.images.cache import ImageCache

# These options are no attributes of an owner. The last two are set by `for_datamodule`.
_DERIVED = ("cache", "has_datamodule", "overlaps_epochs")


class Owner(Protocol):
    """A callback or a DataModule. It also has each option as an attribute."""

    stats: dict[str, StageStats]


@dataclass(frozen=True)
class Options:
    depth: int | None = 4
    device_depth: int = 2
    transfer: bool = True
    device_transform: Any = None
    timeout: float | None = None
    report: bool = True
    fuse: bool = True
    cache: ImageCache | None = None
    logs_waits: bool = True
    trace: str | os.PathLike[str] | None = None
    # Whether a PrefetchDataModule serves the data.
    has_datamodule: bool = False
    # Whether validation and the next epoch are prefetched.
    overlaps_epochs: bool = False

    def __post_init__(self) -> None:
        """Check the values: both calls raise on a wrong one."""
        self.depths()
        self.transform_for("train")

    @classmethod
    def of(cls, owner: object) -> "Options":
        names = [field.name for field in fields(cls) if field.name not in _DERIVED]
        values = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
        # A subclass may well have a `cache` of its own.
        return cls(cache=getattr(owner, "_prefetch_cache", None), **values)

    def merged(self, other: "Options") -> "Options":
        """Return these options, with those that ``other`` changed from their defaults."""
        both_transform = self.device_transform is not None and other.device_transform is not None
        if both_transform and self.device_transform != other.device_transform:
            raise ValueError("two different device_transform were given; pass one, to the DataModule or the callback")
        changed = {}
        for field in fields(self):
            value = getattr(other, field.name)
            if value != field.default:
                changed[field.name] = value
        return replace(self, **changed)

    def for_datamodule(self, overlaps_epochs: bool) -> "Options":
        return replace(self, has_datamodule=True, overlaps_epochs=overlaps_epochs)

    def depths(self) -> Depths:
        return Depths(self.depth, self.device_depth, self.timeout)

    def transform_for(self, stage: str) -> Transform | None:
        return transforms_by_stage(self.device_transform)[stage]
