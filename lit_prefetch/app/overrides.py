"""The command line before Hydra reads it: the help, quoting, and the right key for a wrong one."""

import difflib
import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

MODES = {
    "fit": "train, or resume from ckpt_path=last or a file",
    "validate": "score ckpt_path=best, last or a file, with each class's accuracy and a confusion matrix",
    "test": "the same, on the test data",
    "predict": "write each image's path, class and score to predictions.csv",
    "profile": "measure the loader alone, and name the best workers",
    "check": "load every sample once, and list the bad ones; `check predict` reads what predict would",
    "preview": "save a picture of a batch as the model gets it",
    "index": "write an index beside each shard",
}
_GROUPS = ("data", "sampler", "model", "trainer")
_EXAMPLES = """\
  lit-prefetch
  lit-prefetch data=image_folder data.root=photos model=timm model.name=resnet18.a1_in1k trainer.max_epochs=5
  lit-prefetch data=table data.table=labels.csv data.path=file data.label=breed
  lit-prefetch data=tar 'data.train_files=s3://bucket/train-{000..127}.tar' trainer=ddp
  lit-prefetch predict data=image_folder data.root=new_photos ckpt_path=last"""


@cache
def packaged(name: str) -> dict[str, Any]:
    """Return one of the package's config files, as it is written. Do not change the result."""
    config: Any = OmegaConf.create(files("lit_prefetch.conf").joinpath(f"{name}.yaml").read_text())
    values: Any = OmegaConf.to_container(config)
    return {key: value for key, value in values.items() if key != "defaults"}


def _keys(name: str) -> list[str]:
    return [key for key in packaged(name) if not key.startswith("_")]


def options_of(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in files("lit_prefetch.conf").joinpath(group).iterdir())


def help_text() -> str:
    def row(name: str, words: Sequence[str]) -> str:
        return textwrap.fill(", ".join(words), 100, initial_indent=f"  {name:<15}", subsequent_indent=" " * 17)

    lines = [
        "lit-prefetch trains a model on your images with fast loading, or measures and checks the loading alone.",
        "\nUsage: lit-prefetch [MODE] [data=OPTION] [model=OPTION] [KEY=VALUE ...]\n\nModes:",
        *(row(name, [text]) for name, text in MODES.items()),
        "\nData options, with their keys (data.KEY=VALUE):",
        *(row(name, _keys(f"data/{name}")) for name in options_of("data")),
        *(row(f"{name}.", list(packaged("data/image_folder")[name])) for name in ("preprocess", "augment")),
        row("all", _keys("loader/default")),
        "\nModel options, with their keys (model.KEY=VALUE):",
        *(row(name, _keys(f"model/{name}")) for name in options_of("model")),
        f"\nExamples:\n{_EXAMPLES}\n\nThe rest is Hydra's help, with the config that this command line gives.\n",
    ]
    return "\n".join(lines)


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def swept_keys(overrides: Sequence[str]) -> set[str]:
    """Return the keys that have several values. Hydra tells a sweep's job only its own."""
    keys = set()
    for override in overrides:
        with suppress(HydraException):  # It is a flag, or Hydra is about to report it.
            if OverridesParser.create().parse_override(override).is_sweep_override():
                keys.add(key_of(override))
    return keys


def with_mode_to_check(arguments: list[str]) -> list[str]:
    """In ``check predict``, the second word is the mode whose data is checked."""
    words = [argument for argument in arguments if argument in MODES]
    if len(set(words)) < 2:
        return arguments
    if len(words) > 2 or "check" not in words:
        raise ValueError(f"give one mode, not {' and '.join(words)}")
    return [f"check.mode={word}" if word in MODES and word != "check" else word for word in arguments]


def tidied(override: str) -> str:
    """A bare mode gets its key, and a path that Hydra's grammar would refuse gets quotes."""
    key, _, value = override.partition("=")
    if override in MODES:
        return f"mode={override}"
    if not value or value[0] in "'\"[" or "\\" in value or "${" in value or re.match(r"\{[^.]*[:}]|\w+\(.*\)$", value):
        return override
    if not re.search(r"[={}()\[\]&#~!]|[^\x00-\x7f]", value) or "'" in value:
        return override
    return f"{key}=" + ",".join(f"'{part}'" for part in re.split(r",(?![^{]*\})", value))


def _advice(key: str) -> str:
    homes = {name: "" for name in _keys("config") if name != "hydra"}
    homes |= {f"data.{name}": "" for name in _keys("loader/default")}
    for group in ("preprocess", "augment"):
        homes |= {f"data.{group}.{name}": " data=image_folder" for name in packaged("data/image_folder")[group]}
    for group in _GROUPS:
        for option in options_of(group):
            for name in _keys(f"{group}/{option}"):
                homes[f"{group}.{name}"] = homes.get(f"{group}.{name}", "") + f" {group}={option}"
    if key in homes:
        return f"{key} needs {' or '.join(homes[key].split())}"
    last = {home.rpartition(".")[2]: home for home in reversed(homes)}
    if close := difflib.get_close_matches(key.rpartition(".")[2], last, 1):
        return f"nothing reads {key}; did you mean {last[close[0]]}?"
    return f"nothing reads {key}; see lit-prefetch --help"


def wrong_key(overrides: list[str]) -> str | None:
    """What to say in place of Hydra's advice to add an unknown key with a plus."""
    try:
        with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
            compose("config", overrides)
    except HydraException as error:
        if found := re.match(r"Could not override '([\w.]+)'\.\nTo append", str(error)):
            key = found[1]
            if key.count(".") > 1 or key.startswith(("trainer.", "model.", "sampler.")):
                return f"{_advice(key)} (A new argument takes a plus: +{key}=...)"
            return _advice(key)
    return None


def refuse_unread(config: DictConfig, overrides: Sequence[str]) -> None:
    """Raise for a key that was added at the top level, unless an interpolation reads it."""
    known = (*_keys("config"), *_GROUPS)
    text = OmegaConf.to_yaml(config) + " ".join(overrides)
    for key in map(key_of, overrides):
        top = key.partition(".")[0]
        if top in config and top not in known and not re.search(rf"\$\{{[^}}]*\b{re.escape(top)}\b", text):
            raise ValueError(_advice(key))
