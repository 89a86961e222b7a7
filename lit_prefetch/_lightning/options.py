"""The options that the callback and the DataModule share."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from lit_prefetch._prefetch.pipeline import Depths
from lit_prefetch._prefetch.transfer import Transform, transforms_by_stage
from lit_prefetch._report.stats import StageStats
from lit_prefetch.images._cache.cache import ImageCache

# These options are no attributes of an owner.
_DERIVED = ("has_datamodule", "overlaps_epochs")
# A subclass of the DataModule may well have attributes with these names.
_PREFIXED = ("cache", "resume", "decode")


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
    decode: str = "cpu"
    logs_waits: bool = True
    trace: str | os.PathLike[str] | None = None
    resume: bool = False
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
        values = {}
        for field in fields(cls):
            attribute = f"_prefetch_{field.name}" if field.name in _PREFIXED else field.name
            if field.name not in _DERIVED and hasattr(owner, attribute):
                values[field.name] = getattr(owner, attribute)
        return cls(**values)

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

    def depths(self) -> Depths:
        return Depths(self.depth, self.device_depth, self.timeout)

    def transform_for(self, stage: str) -> Transform | None:
        return transforms_by_stage(self.device_transform)[stage]


class Owners:
    """Those that have joined a run. A callback's options win over the DataModule's, whichever came first."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._of_datamodule = Options()
        self._of_callbacks = Options()

    def add(self, owner: Owner, is_datamodule: bool) -> bool:
        """Return whether the owner is new."""
        if id(owner) in self._ids:
            return False
        self._ids.add(id(owner))
        if is_datamodule:
            self._of_datamodule = self._of_datamodule.merged(Options.of(owner))
        else:
            self._of_callbacks = self._of_callbacks.merged(Options.of(owner))
        return True

    def use_datamodule(self, overlaps_epochs: bool) -> None:
        self._of_datamodule = replace(self._of_datamodule, has_datamodule=True, overlaps_epochs=overlaps_epochs)

    def options(self) -> Options:
        return self._of_datamodule.merged(self._of_callbacks)
