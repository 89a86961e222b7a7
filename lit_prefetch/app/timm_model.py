"""``model=timm``: a classifier from timm, with the preprocessing that its weights were trained with."""

import difflib
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lit_prefetch.app.classifier import Classifier
from lit_prefetch.app.preprocessing import ImageSize, check_between

try:
    import timm
    import timm.data
    import timm.optim
    from torchvision.transforms import v2
except ImportError as error:
    raise ImportError(f"model=timm needs the extra `timm` ({error}); run: pip install timm") from None


def _timm_name(name: str) -> str:
    """timm knows its own repositories of the Hub by their plain names, and then needs no network to build one."""
    if ":" in name or "/" not in name:
        return name
    owner, _, repository = name.partition("/")
    return repository if owner == "timm" and timm.is_model(repository) else f"hf-hub:{name}"


def _create(name: str, **options: Any) -> nn.Module:
    known = _timm_name(name)
    if ":" not in known and not timm.is_model(known):
        close = difflib.get_close_matches(known, timm.list_models(), 3)
        advice = f"did you mean {' or '.join(close)}?" if close else "see timm.list_models()"
        raise ValueError(f"timm has no model {name!r}; {advice}")
    try:
        net: nn.Module = timm.create_model(known, **options)
    except Exception as error:  # A failed download comes as many kinds of error.
        advice = "; model.pretrained=false starts from random weights" if options.get("pretrained") else ""
        raise OSError(f"cannot load model.name={name}: {error}{advice}") from error
    return net


@cache
def _pretrained_config(name: str) -> dict[str, Any]:
    with torch.random.fork_rng(devices=[]):  # A cached answer must leave the generator in the same state.
        return dict(getattr(_create(name), "pretrained_cfg"))  # noqa: B009


def data_settings(name: str) -> dict[str, Any]:
    """Return the values that the model asks for, by their keys under ``data``."""
    wanted = timm.data.resolve_data_config(pretrained_cfg=_pretrained_config(name))
    _, height, width = wanted["input_size"]
    return {
        "image_size": height if height == width else [height, width],
        "preprocess.mean": list(wanted["mean"]),
        "preprocess.std": list(wanted["std"]),
        "preprocess.crop_pct": min(1.0, wanted["crop_pct"]),
        "preprocess.interpolation": wanted["interpolation"],
    }


class TimmClassifier(Classifier):
    """``image_size`` is for a model that is built for one size, as a vision transformer is."""

    def __init__(
        self,
        name: str,
        *,
        pretrained: bool = True,
        num_classes: int = 1000,
        lr: float = 0.0005,
        weight_decay: float = 0.05,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        image_size: ImageSize | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        check_between("model.label_smoothing", label_smoothing, 0, 1)
        check_between("model.mixup", mixup, 0)
        check_between("model.cutmix", cutmix, 0)
        options: dict[str, Any] = {"pretrained": pretrained, "num_classes": num_classes, "in_chans": 3}
        has_other_size = image_size not in (None, data_settings(name)["image_size"])
        if has_other_size and _pretrained_config(name).get("fixed_input_size"):
            options["img_size"] = image_size
        super().__init__(_create(name, **options), num_classes, lr, classes)
        self.save_hyperparameters()
        self.weight_decay = weight_decay
        self.label_smoothing = label_smoothing
        alphas = {v2.MixUp: mixup, v2.CutMix: cutmix}
        mixers = [kind(alpha=float(alpha), num_classes=num_classes) for kind, alpha in alphas.items() if alpha]
        self.mix = v2.RandomChoice(mixers) if mixers else None

    def training_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.mix is not None:
            images, labels = self.mix(self.as_floats(images), labels)
        return functional.cross_entropy(self(images), labels, label_smoothing=self.label_smoothing)

    def make_optimizer(self) -> torch.optim.Optimizer:
        # timm leaves biases and normalisation layers without weight decay.
        optimizer: torch.optim.Optimizer = timm.optim.create_optimizer_v2(self.net, "adamw", self.lr, self.weight_decay)
        return optimizer
