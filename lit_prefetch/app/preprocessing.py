"""The transforms that ``data.image_size``, ``data.preprocess`` and ``data.augment`` choose."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch

from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from lit_prefetch.images.normalize import IMAGENET_MEAN, IMAGENET_STD

_POLICIES = {"rand": "RandAugment", "trivial": "TrivialAugmentWide", "auto": "AutoAugment"}
_CROP_MODES = ("center", "squash", "border")
# Past 1, the image is padded. Some of timm's models ask for that.
_MAX_CROP_PCT = 1.5
_Keys = TypeVar("_Keys", "Preprocess", "Augment")
ImageSize = int | Sequence[int]


def check_between(key: str, value: object, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        span = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise ValueError(f"{key} must be a number {span}, not {value!r}")


@dataclass(frozen=True)
class Preprocess:
    mean: float | Sequence[float] = IMAGENET_MEAN
    std: float | Sequence[float] = IMAGENET_STD
    # The share of the resized image's shorter side that evaluation keeps. `None` is `CenterCrop`'s own.
    crop_pct: float | None = None
    interpolation: str = "bilinear"
    # As in timm. `None` is `CenterCrop`, which differs from timm's `center` for an oblong size.
    crop_mode: str | None = None

    def __post_init__(self) -> None:
        if self.crop_pct is not None:
            check_between("data.preprocess.crop_pct", self.crop_pct, 0.01, _MAX_CROP_PCT)
        if self.crop_mode not in (None, *_CROP_MODES):
            modes = ", ".join(_CROP_MODES)
            raise ValueError(f"data.preprocess.crop_mode must be {modes} or null, not {self.crop_mode!r}")


@dataclass(frozen=True)
class Augment:
    flip: float = 0.5
    min_scale: float = 0.08
    policy: str | None = None
    color_jitter: float = 0.0
    erasing: float = 0.0

    def __post_init__(self) -> None:
        check_between("data.augment.flip", self.flip, 0, 1)
        check_between("data.augment.min_scale", self.min_scale, 0.001, 1)
        check_between("data.augment.color_jitter", self.color_jitter, 0)
        check_between("data.augment.erasing", self.erasing, 0, 1)
        if self.policy not in (None, *_POLICIES):
            raise ValueError(f"data.augment.policy must be {', '.join(_POLICIES)} or null, not {self.policy!r}")

    @property
    def needs_torchvision(self) -> bool:
        return bool(self.policy or self.color_jitter or self.erasing)


def _from_config(kind: type[_Keys], group: str, values: Mapping[str, Any] | None) -> _Keys:
    """A null leaves the default."""
    names = [field.name for field in fields(kind)]
    if not isinstance(values, Mapping | None) or not set(values or ()) <= set(names):
        raise ValueError(f"{group} has the keys {', '.join(names)}; it cannot be {values!r}")
    return kind(**{name: value for name, value in (values or {}).items() if value is not None})


class AugmentedCrop(RandomResizedCrop):
    """The built-in crop, and then ``steps`` on its result."""

    thread_safe = True

    def __init__(self, size: ImageSize, steps: Callable[[torch.Tensor], torch.Tensor], **options: Any) -> None:
        super().__init__(size, **options)
        self.steps = steps

    def finish(self, images: list[torch.Tensor]) -> torch.Tensor:
        return self.steps(images[0])


class TimmCrop:
    """timm's own transform for evaluation, up to the bytes. It serves the cases that ``CenterCrop`` lacks."""

    thread_safe = True

    def __init__(self, size: tuple[int, int], preprocess: Preprocess, mean: Sequence[float]) -> None:
        try:
            from timm.data import create_transform
        except ImportError:
            raise ImportError("data.preprocess.crop_mode, and a crop_pct past 1, need the extra `timm`") from None
        self.steps = create_transform(
            (3, *size),
            interpolation=preprocess.interpolation,
            mean=tuple(mean),
            crop_pct=preprocess.crop_pct,
            crop_mode=preprocess.crop_mode,
            normalize=False,
        )

    def __call__(self, image: object) -> Any:
        return self.steps(image)


class Preprocessing:
    def __init__(
        self, image_size: ImageSize, preprocess: Mapping[str, Any] | None, augment: Mapping[str, Any] | None
    ) -> None:
        self.image_size = image_size
        self.preprocess = _from_config(Preprocess, "data.preprocess", preprocess)
        self.augment = _from_config(Augment, "data.augment", augment)

    @classmethod
    def of_settings(cls, settings: Mapping[str, Any]) -> "Preprocessing":
        """``settings`` has dotted keys, as in a checkpoint."""
        prefix = "preprocess."
        preprocess = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
        return cls(settings["image_size"], preprocess, None)

    def train_crop(self) -> RandomResizedCrop:
        options: dict[str, Any] = {
            "flip": self.augment.flip,
            "scale": (self.augment.min_scale, 1.0),
            "interpolation": self.preprocess.interpolation,
        }
        if self.augment.needs_torchvision:
            return AugmentedCrop(self.image_size, self._steps_after_crop(), **options)
        return RandomResizedCrop(self.image_size, **options)

    def eval_crop(self) -> Any:
        crop = CenterCrop(self.image_size, interpolation=self.preprocess.interpolation)
        height, width = crop.size
        mode = self.preprocess.crop_mode
        is_centre_crop = mode is None or (mode == "center" and height == width)
        if not is_centre_crop or (self.preprocess.crop_pct or 0) > 1:
            return TimmCrop(crop.size, self.preprocess, self.normalize().mean)
        if self.preprocess.crop_pct is not None:
            crop.resize = math.floor(min(crop.size) / self.preprocess.crop_pct)
        return crop

    def normalize(self) -> Normalize:
        return Normalize(self.preprocess.mean, self.preprocess.std)

    def _steps_after_crop(self) -> Any:
        try:
            from torchvision.transforms import InterpolationMode, v2
        except ImportError:
            raise ImportError(
                "data.augment.policy, color_jitter and erasing need torchvision; install it, or the extra `timm`"
            ) from None
        augment = self.augment
        mean_colour = tuple(round(255 * mean) for mean in self.normalize().mean)
        steps = []
        if augment.policy is not None:
            policy = getattr(v2, _POLICIES[augment.policy])
            steps.append(policy(interpolation=InterpolationMode.BILINEAR, fill=mean_colour))
        if augment.color_jitter:
            steps.append(v2.ColorJitter(augment.color_jitter, augment.color_jitter, augment.color_jitter))
        if steps:  # On a Pillow image these run in the kernel.
            steps = [v2.ToPILImage(), *steps, v2.PILToTensor()]
        if augment.erasing:
            steps.append(v2.RandomErasing(augment.erasing, value=mean_colour))
        return v2.Compose(steps)
