"""The options that the callback and the DataModule share."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from lit_prefetch._core.stats import StageStats
from lit_prefetch._loading.pipeline import Depths
from lit_prefetch._loading.prefetcher import transforms_by_stage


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
    logs_waits: bool = True
    trace: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        Depths(self.depth, self.device_depth, self.timeout)
        transforms_by_stage(self.device_transform)

    @classmethod
    def of(cls, owner: object) -> "Options":
        return cls(**{field.name: getattr(owner, field.name) for field in fields(cls) if hasattr(owner, field.name)})

    def merged(self, other: "Options") -> "Options":
        """These options, with those that ``other`` moved from their defaults."""
        both = self.device_transform is not None and other.device_transform is not None
        if both and self.device_transform != other.device_transform:
            raise ValueError("two different device_transform were given; pass one, to the DataModule or the callback")
        values = ((field.name, getattr(other, field.name), field.default) for field in fields(self))
        return replace(self, **{name: value for name, value, default in values if value != default})
