"""Which keys of a config the user has set, on the command line or in a file of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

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
    def __init__(self, config: DictConfig, overrides: Sequence[str]) -> None:
        self.typed = set(map(key_of, overrides))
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
