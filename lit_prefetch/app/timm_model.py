"""``model=timm``: a classifier from timm, with the preprocessing that its weights were trained with."""

import difflib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lit_prefetch.app.classifier import Classifier
from lit_prefetch.app.preprocessing import ImageSize, Preprocessing, check_between

try:
    import timm
    import timm.data
    import timm.optim
    from safetensors.torch import save_file
    from torchvision.transforms import v2
except ImportError as error:
    raise ImportError(f"model=timm needs the extra `timm` ({error}); run: pip install timm") from None

_USUAL_CROP_PCT = 0.875
# The other keys of a model's config describe the weights that the fit began with.
_KEPT_IN_EXPORT = "first_conv classifier fixed_input_size input_size mean std interpolation crop_pct crop_mode".split()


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
        "preprocess.crop_pct": wanted["crop_pct"],
        "preprocess.crop_mode": wanted["crop_mode"],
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
        # What it takes to build the network again, besides its name and its number of classes.
        self.net_arguments = {key: options[key] for key in ("in_chans", "img_size") if key in options}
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


def export(model: TimmClassifier, weights: Mapping[str, torch.Tensor], data: Mapping[str, Any], folder: Path) -> None:
    """Write what ``timm.create_model("local-dir:FOLDER", pretrained=True)`` loads. ``data`` is as in a checkpoint."""
    net: Any = model.net
    config: dict[str, Any] = {"num_classes": model.num_classes}
    if data:
        preprocessing = Preprocessing.of_settings(data)
        crop = preprocessing.train_crop()
        normalize = preprocessing.normalize()
        config |= {
            "input_size": [3, *crop.size],
            "mean": list(normalize.mean),
            "std": list(normalize.std),
            "interpolation": preprocessing.preprocess.interpolation,
            "crop_pct": preprocessing.preprocess.crop_pct or _USUAL_CROP_PCT,
            "crop_mode": preprocessing.preprocess.crop_mode or "center",
        }
    usual = {key: value for key, value in net.pretrained_cfg.items() if key in _KEPT_IN_EXPORT}
    description = {
        "architecture": net.pretrained_cfg["architecture"],
        "num_classes": model.num_classes,
        "label_names": [model.class_name(label) for label in range(model.num_classes)],
        "model_args": model.net_arguments,
        "pretrained_cfg": usual | config,
    }
    folder.mkdir(parents=True, exist_ok=True)
    of_net = {name.removeprefix("net."): value for name, value in weights.items() if name.startswith("net.")}
    save_file({name: value.contiguous().clone() for name, value in of_net.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(description, indent=2))
