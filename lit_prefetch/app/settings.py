"""What the command adds to a checkpoint, so that a later run needs only the file and the data.

It is plain data. A name in it is compared with the config's, and is never imported.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning.pytorch.plugins import CheckpointIO
from omegaconf import DictConfig, OmegaConf

from lit_prefetch.app.overrides import key_of, options_of, packaged

_OPTIONAL = ("data.preprocess.", "data.augment.", "data.image_size", "data.val_fraction")


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested dicts by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def defaults_of(group: str, target: object) -> dict[str, Any]:
    """Return the packaged option of a group that has this ``_target_``, or an empty dict if there is none."""
    options = (packaged(f"{group}/{name}") for name in options_of(group))
    return next((option for option in options if option["_target_"] == target), {})


class Given:
    def __init__(self, config: DictConfig, overrides: Sequence[str], swept: Collection[str] = ()) -> None:
        self.texts = {key_of(override): override.partition("=")[2] for override in overrides}
        self.typed = set(self.texts)
        # The keys that this run's sweep varies.
        self.swept = self.typed.intersection(swept) - {"ckpt_path", "mode"}
        defaults = {"seed": packaged("config")["seed"], "data": packaged("loader/default")}
        values: dict[str, Any] = {"seed": config.seed}
        for group in ("data", "model", "sampler"):
            if OmegaConf.is_dict(config.get(group)):
                values[group] = OmegaConf.to_container(config[group], resolve=True)
                target = values[group].get("_target_")
                defaults[group] = defaults.get(group, {}) | defaults_of(group, target)
        usual = flattened(defaults)
        # By their dotted keys. A user's file may lack a key that a later release has added.
        self.values = {key: value for key, value in usual.items() if key.startswith(_OPTIONAL)} | flattened(values)
        # Those that are not the packaged defaults.
        self.changed = {key: value for key, value in self.values.items() if value != usual.get(key)}

    def __contains__(self, key: str) -> bool:
        return key in self.typed or key in self.changed


KEY = "lit_prefetch_settings"
VERSION = 2


@dataclass(frozen=True)
class SavedSettings:
    # The `_target_` of the model, and its arguments.
    model: str | None = None
    model_settings: dict[str, Any] = field(default_factory=dict)
    # The names of the data's classes, in the order of their labels.
    classes: list[str] = field(default_factory=list)
    # The size, preprocessing and augmentation, by their dotted keys under `data`.
    data_settings: dict[str, Any] = field(default_factory=dict)
    # The fingerprint of the data that `val_fraction` divided. It is empty if it divided none.
    divided: str | None = None
    # The keys whose values are not here, as they name code or may be secret.
    left_out: list[str] = field(default_factory=list)
    # A hash of each value that tells this job from others, by its key.
    job: dict[str, str] = field(default_factory=dict)
    # A hash of the SLURM job and its command, or an empty text. Version 1 has none.
    submission: str = ""


def read(checkpoint: Mapping[str, Any], path: str) -> SavedSettings:
    if KEY not in checkpoint:
        return _of_earlier_release(checkpoint.get("hyper_parameters"))
    values = dict(checkpoint[KEY])
    if values.pop("version", None) not in (1, VERSION):
        raise ValueError(f"{path} was written by a later release of lit_prefetch; upgrade it")
    return SavedSettings(**values)


def _of_earlier_release(arguments: object) -> SavedSettings:
    """Those hold only the hyperparameters that the module has saved, and do not say which module it was."""
    if not isinstance(arguments, dict) or not {"num_classes", "width", "lr"} <= arguments.keys():
        return SavedSettings()
    own = {key: arguments[key] for key in ("num_classes", "width", "lr")}
    return SavedSettings(model_settings=own, classes=list(map(str, arguments.get("classes") or ())))


class SettingsIO(CheckpointIO):
    """Adds the settings to each checkpoint. A callback would miss those that hold only weights."""

    def __init__(self, inner: CheckpointIO, settings: SavedSettings) -> None:
        self._inner = inner
        self._settings = settings

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if "pytorch-lightning_version" in checkpoint:  # `ddp_spawn` also hands bare weights back this way.
            checkpoint[KEY] = {"version": VERSION, **asdict(self._settings)}
        self._inner.save_checkpoint(checkpoint, *arguments, **options)

    def load_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self._inner.load_checkpoint(*arguments, **options)

    def remove_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._inner.remove_checkpoint(*arguments, **options)

    def teardown(self) -> None:
        self._inner.teardown()
