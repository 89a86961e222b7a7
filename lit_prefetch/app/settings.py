"""What the command adds to a checkpoint, so that a later run needs only the file and the data.

It is plain data. A name in it is compared with the config's, and is never imported.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning.pytorch import Callback, Trainer

KEY = "lit_prefetch_settings"
VERSION = 1


@dataclass(frozen=True)
class Settings:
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


def read(checkpoint: Mapping[str, Any], path: str) -> Settings:
    if KEY not in checkpoint:
        return _of_earlier_release(checkpoint.get("hyper_parameters"))
    values = dict(checkpoint[KEY])
    if values.pop("version", None) != VERSION:
        raise ValueError(f"{path} was written by a later release of lit_prefetch; upgrade it")
    return Settings(**values)


def _of_earlier_release(arguments: object) -> Settings:
    """Those hold only the hyperparameters that the module has saved, and do not say which module it was."""
    if not isinstance(arguments, dict) or not {"num_classes", "width", "lr"} <= arguments.keys():
        return Settings()
    own = {key: arguments[key] for key in ("num_classes", "width", "lr")}
    return Settings(model_settings=own, classes=list(map(str, arguments.get("classes") or ())))


class SettingsSaver(Callback):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:
        """Lightning skips a callback's ``on_save_checkpoint`` where it saves only weights."""
        save = trainer.strategy.save_checkpoint

        def save_with_settings(checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
            checkpoint[KEY] = {"version": VERSION, **asdict(self._settings)}
            save(checkpoint, *arguments, **options)

        trainer.strategy.save_checkpoint = save_with_settings  # type: ignore[method-assign]
