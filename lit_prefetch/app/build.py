"""Build a run's data and model. A value that the user sets comes first, then the checkpoint's, then the model's."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import instantiate
from lightning.pytorch import LightningDataModule
from omegaconf import DictConfig, OmegaConf

from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import DataError, log
from lit_prefetch.app import checkpoints, shapes
from lit_prefetch.app.job import job_of, submission_of
from lit_prefetch.app.redaction import Redaction
from lit_prefetch.app.settings import Given, SavedSettings, defaults_of, flattened
from lit_prefetch.app.splits import Purpose, fingerprint_if_divided
from lit_prefetch.datasets import IndexFile, TarImages

_CONVNET = "lit_prefetch.app.model.ConvNet"
_TIMM = "lit_prefetch.app.timm_model.TimmClassifier"
# The keys of `data` that a checkpoint carries, with all keys below them.
_CARRIED = ("image_size", "preprocess", "augment", "val_fraction")
_SECRET_KEY = re.compile(r"(token|secret|password|key|credentials?|storage_options)(\.|$)", re.IGNORECASE)


def _class_names(split: object) -> list[str]:
    """Return the names of the classes, or an empty list if the labels are plain numbers."""
    datasets = split.values() if isinstance(split, dict) else [split]
    parts = [part for dataset in datasets for part in dataset_parts.parts(dataset)]
    if stated := next((part.classes for part in parts if hasattr(part, "classes")), None):
        return list(map(str, stated))
    texts = [
        part.targets
        for part in parts
        if isinstance(part, IndexFile)
        or (isinstance(part, TarImages) and isinstance(part._current_records().label(0), str))
    ]
    names = sorted({str(name) for targets in texts if targets is not None for name in np.unique(targets)})
    return [] if all(name.strip().lstrip("-").isdigit() for name in names) else names


def _check_numbering(split: object, classes: list[str]) -> None:
    """A user's own dataset cannot be told the checkpoint's classes."""
    labels = {name: label for label, name in enumerate(classes)}
    for part in dataset_parts.parts(split):
        numbering = getattr(part, "class_to_idx", None)
        if not isinstance(numbering, dict):
            continue
        for name, label in numbering.items():
            if labels.get(str(name), label) != label:
                missing = sorted(labels.keys() - map(str, numbering))
                detail = f", which lacks {missing[:5]}" if missing else ""
                raise DataError(
                    f"the class {name!r} has the label {labels[str(name)]} in the checkpoint, and {label} in your "
                    f"dataset{detail}; give it the classes of the fit"
                )


def _may_be_stored(key: str, value: object, redaction: Redaction) -> bool:
    """Whether an argument is plain data: it names no code, and holds no secret."""
    if key.startswith("_") or (_SECRET_KEY.search(key) and isinstance(value, str | Mapping)):
        return False
    if isinstance(value, Mapping):
        return all(_may_be_stored(str(inner), item, redaction) for inner, item in value.items())
    if isinstance(value, list | tuple):
        return all(_may_be_stored(key, item, redaction) for item in value)
    if isinstance(value, str):
        return redaction.hide(value) == value
    return isinstance(value, int | float | None)


class Builder:
    """A checkpoint's values go straight to the constructors: in a config, Hydra would resolve and instantiate them."""

    def __init__(self, config: DictConfig, given: Given, saved: SavedSettings | None) -> None:
        """``saved`` is ``None`` if the run has no checkpoint."""
        self._config = config
        self._given = given
        self._has_checkpoint = saved is not None
        self._saved = saved or SavedSettings()
        self._model_target = self._choose_model()
        self._is_built_in_model = self._model_target in (_CONVNET, _TIMM)
        self._own_arguments, self._saved_arguments = self._model_arguments()
        self._is_built_in_data = bool(defaults_of("data", config.data.get("_target_")))
        self._has_own_train = given.values.get("data.train._target_") is not None
        self._data_settings = self._choose_data_settings()

    # The model's settings

    def _choose_model(self) -> str:
        configured: str = self._config.model._target_
        saved = self._saved.model
        if saved is None or configured != _CONVNET or {"model", "model._target_"} & self._given.typed:
            return configured
        if saved not in (_CONVNET, _TIMM):
            raise ValueError(
                f"the checkpoint is of the model {saved}, and no code that it names is run unless you name it too; "
                f"add model._target_={saved}"
            )
        return saved

    def _model_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the config's arguments, and the checkpoint's that replace them."""
        target = self._model_target
        own: Any = OmegaConf.to_container(self._config.model, resolve=True)
        if target != own["_target_"] or ("model._target_" in self._given.typed and target != _CONVNET):
            # The config is the demo model's, whose defaults are not this model's.
            demo = defaults_of("model", _CONVNET)
            own = {key: value for key, value in own.items() if key not in demo or f"model.{key}" in self._given.typed}
            own = defaults_of("model", target) | own | {"_target_": target}
        if target != (self._saved.model or _CONVNET):
            return own, {}
        defaults = defaults_of("model", target)
        set_by_user = {key for key in own if f"model.{key}" in self._given.typed or own[key] != defaults.get(key)}
        stored = self._saved.model_settings
        return own, {key: value for key, value in stored.items() if key not in set_by_user}

    @property
    def _arguments(self) -> dict[str, Any]:
        return self._own_arguments | self._saved_arguments

    # The data's settings

    def _choose_data_settings(self) -> dict[str, Any]:
        """Return the values of the carried keys, if the built-in datasets are in use."""
        if not self._is_built_in_data:
            return {}
        values = {key.removeprefix("data."): value for key, value in self._given.values.items()}
        values = {key: value for key, value in values.items() if key.partition(".")[0] in _CARRIED}
        set_by_user = [key for key in values if f"data.{key}" in self._given]
        if self._has_own_train:
            unread = [key for key in set_by_user if key.startswith(("preprocess", "augment"))]
            if unread:
                raise ValueError(f"data.{unread[0]} is for the built-in datasets; give your own dataset a transform")
            return {}
        taken = {}
        if self._model_target == _TIMM:
            from lit_prefetch.app import timm_model  # Here, as timm is an extra.

            taken = timm_model.data_settings(str(self._arguments["name"]))
        taken |= self._saved.data_settings
        return values | {key: value for key, value in taken.items() if key in values and key not in set_by_user}

    @property
    def _mode(self) -> str:
        """The mode whose data is wanted."""
        checked = OmegaConf.select(self._config, "check.mode") if self._config.mode == "check" else None
        return str(checked or self._config.mode)

    def _purpose(self) -> Purpose:
        mode = self._mode
        tells_sets_apart = mode == "test" or (mode == "validate" and "data.val_fraction" not in self._given)
        is_of_other_data = self._has_checkpoint and self._saved.classes != list(shapes.CLASSES)
        return Purpose(
            mode,
            self._saved.classes or None,
            divides_only=self._saved.divided if tells_sets_apart else None,
            refuses_demo=is_of_other_data and "data" not in self._given.typed,
        )

    def _reads_no_labels(self) -> bool:
        return self._mode == "predict" and self._is_built_in_model

    @property
    def name_of_samples(self) -> str:
        return "images" if self._data_settings else "samples"

    # Building

    def datamodule(self) -> LightningDataModule:
        arguments = self._data_arguments() if self._is_built_in_data else {}
        datamodule: LightningDataModule = instantiate(self._config.data, _partial_=True)(**arguments)
        if self._saved.classes and self._mode != "predict":
            for name in ("train", "val", "test"):
                _check_numbering(getattr(datamodule, name, None), self._saved.classes)
        return datamodule

    def _data_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"purpose": self._purpose()}
        for key, value in self._data_settings.items():
            group, _, inner = key.partition(".")
            if inner:
                arguments.setdefault(group, {})[inner] = value
            else:
                arguments[key] = value
        if self._reads_no_labels():  # New images have none.
            arguments |= {key: None for key in ("label", "label_key") if key in self._config.data}
        return arguments

    def classes(self, datamodule: LightningDataModule) -> list[str]:
        if self._saved.classes:
            return self._saved.classes
        return _class_names(getattr(datamodule, "train", None))

    def model(self, classes: list[str]) -> Any:
        arguments = dict(self._saved_arguments)
        if self._is_built_in_model:
            arguments["classes"] = list(map(str, self._arguments.get("classes") or classes))
            arguments["num_classes"] = self._num_classes(arguments["classes"])
        if self._model_target == _TIMM:
            arguments["image_size"] = self._data_settings.get("image_size", self._arguments.get("image_size"))
            if self._has_checkpoint:
                arguments["pretrained"] = False
        return instantiate(self._own_arguments, _convert_="all", _partial_=True)(**arguments)

    def _num_classes(self, classes: list[str]) -> int:
        count: int | None = self._arguments.get("num_classes")
        if count is not None:
            return count
        return max(2, len(classes)) if classes else 1000

    # What goes into checkpoints, and what came from one

    def settings(self, datamodule: LightningDataModule, classes: list[str]) -> SavedSettings:
        arguments = {key: value for key, value in self._arguments.items() if not key.startswith("_")}
        if self._is_built_in_model:
            arguments["num_classes"] = self._num_classes(arguments.get("classes") or classes)
        redaction = Redaction()
        redaction.record(self._config)
        stored = {key: value for key, value in arguments.items() if _may_be_stored(key, value, redaction)}
        left_out = [f"model.{key}" for key in arguments if key not in stored]
        if "device_transform" in self._config.data:
            left_out.append("data.device_transform")
        return SavedSettings(
            model=self._model_target,
            model_settings=stored,
            classes=classes,
            data_settings=self._data_settings,
            divided=fingerprint_if_divided(getattr(datamodule, "train", None)),
            left_out=left_out,
            job=job_of(self._given, self._saved),
            submission=submission_of(self._given),
        )

    def export(self, model: Any, checkpoint: str, folder: Path) -> None:
        """For ``model=timm``: write the checkpoint's weights as a folder that timm loads."""
        if self._model_target != _TIMM:
            return
        from lit_prefetch.app import timm_model  # Here, as timm is an extra.

        with checkpoints.local_copy(checkpoint) as file:
            weights = checkpoints.load(file, checkpoint).get("state_dict")
            if weights is not None:
                timm_model.export(model, weights, self._data_settings, folder / "timm")
                print(f"Weights for timm: {shlex.quote(f'local-dir:{folder}/timm')}")

    def explain(self) -> None:
        """Say which settings are not the config's, and which of the fit's are missing."""
        configured = self._given.values
        used = {"model": self._saved_arguments, "data": self._data_settings}
        taken = {key: value for key, value in flattened(used).items() if value != configured.get(key)}
        if taken:
            source = "checkpoint" if self._has_checkpoint else "model"
            log.info("From the %s: %s", source, " ".join(f"{key}={value}" for key, value in taken.items()))
        if not self._has_checkpoint:
            return
        missing = [key for key in self._saved.left_out if OmegaConf.select(self._config, key) is None]
        knows_size = "image_size" in self._saved.data_settings or "data.image_size" in self._given
        if "image_size" in self._data_settings and not knows_size:
            missing.append("data.image_size")
        if missing:
            log.warning("The checkpoint does not hold %s. Set each as it was in the fit.", ", ".join(missing))
        if self._config.mode == "fit":
            self._explain_resume()

    def _explain_resume(self) -> None:
        now = job_of(self._given)
        carried = ("model.", *(f"data.{key}" for key in _CARRIED))
        dropped = [key for key in self._saved.job if key not in now and key not in self._given.typed]
        dropped = [key for key in dropped if not key.startswith(carried)]
        if dropped:
            log.warning("The run that saved the checkpoint also set %s, and this one does not.", ", ".join(dropped))
        if self._is_built_in_model:
            for key in ("lr", "weight_decay"):
                stored = self._saved.model_settings.get(key)
                if stored is not None and stored != self._arguments.get(key):
                    log.warning("model.%s stays %s, as the optimizer's state is the checkpoint's.", key, stored)
