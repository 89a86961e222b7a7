"""The entry point: Hydra's command line, with short messages for mistakes."""

import argparse
import logging
import os
import signal
import sys
import traceback
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import hydra
from hydra.errors import HydraException, InstantiationException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lit_prefetch import __version__
from lit_prefetch._adapters import lightning_internals
from lit_prefetch._utils.errors import DataError
from lit_prefetch.app.overrides import help_text, swept_keys, tidied, with_mode_to_check, wrong_key
from lit_prefetch.app.redaction import Redaction, with_plain_folder_names

_FLAGS_WITH_A_VALUE = (
    "--cfg -c --package -p --config-path -cp --config-name -cn --config-dir -cd --experimental-rerun".split()
)
# Where a plain ValueError or the like is a check of what the user gave, and not a bug in the user's code.
_CHECKERS = ("lit_prefetch", "lightning", "fsspec", "hydra", "omegaconf")
# About Lightning's own code, or about a choice that the config has made.
_IDLE_WARNINGS = (
    "LeafSpec",
    "`tensorboardX` has been removed",
    "is smaller than the logging interval",
    "The dirpath has changed",
)
_CTRL_C = 128 + signal.SIGINT


def _flags_first(arguments: list[str]) -> list[str]:
    """Move the flags before the overrides.

    DDP appends overrides to each subprocess's command line, and argparse takes only one run of them.
    """
    flags: list[str] = []
    overrides: list[str] = []
    for number, argument in enumerate(arguments):
        is_value = number > 0 and arguments[number - 1] in _FLAGS_WITH_A_VALUE
        if argument.startswith("-") or is_value:
            flags.append(argument)
        else:
            overrides.append(tidied(argument))
    return arguments if {"--info", "-i"} & set(flags) else flags + overrides


def _short_message(error: BaseException) -> str | None:
    """What to say about a mistake in the config or the data. Any other error keeps its traceback."""
    if isinstance(error, InstantiationException) and error.__cause__ is not None:
        while isinstance(error, InstantiationException) and error.__cause__ is not None:
            error = error.__cause__
        return str(error) or repr(error)
    if isinstance(error, HydraException | OmegaConfBaseException | FileNotFoundError):
        return str(error)
    if isinstance(error, DataError) or lightning_internals.is_misconfiguration(error):
        return str(error)
    if isinstance(error, RuntimeError) and str(error).startswith("Error(s) in loading state_dict"):
        first = str(error).splitlines()[1].strip()
        return f"the checkpoint's weights are not those of the model that the config names: {first:.300}"
    from lit_prefetch._adapters import torch_internals  # Here, so that --help does not wait for torch.

    from_ddp_spawn = torch_internals.error_of_spawned_process(error)
    if from_ddp_spawn is not None:
        kind, text = from_ddp_spawn
        return text if kind.endswith((".DataError", "FileNotFoundError")) else None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    checked = frames[-1].f_globals.get("__name__", "").startswith(_CHECKERS)
    return str(error) if checked and isinstance(error, ValueError | TypeError | ImportError | OSError) else None


def _run_job(config: DictConfig, redaction: Redaction, swept: set[str]) -> None:
    redaction.record(config)
    redaction.hide_in_log_files()
    from lit_prefetch.app.run import run  # Here, so that --help does not wait for torch.

    for text in _IDLE_WARNINGS:
        warnings.filterwarnings("ignore", f".*{text}")
    for name in ("lightning", "lightning.fabric", "lightning.pytorch"):
        # Each has a handler of its own if Lightning was imported before Hydra gave the root logger one.
        if logging.getLogger().handlers:
            logging.getLogger(name).handlers.clear()
            logging.getLogger(name).propagate = True
    try:
        status = run(config, swept)
    except Exception as error:
        message = _short_message(error)
        if message is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"lit-prefetch: {message}")
    if status:
        sys.exit(status)


def _run_command(redaction: Redaction) -> None:
    try:
        redaction.record_overrides(sys.argv[1:])
    except ValueError as error:
        sys.exit(f"lit-prefetch: {error}")
    sys.argv[1:] = with_plain_folder_names(sys.argv[1:])
    if {"--help", "-h"} & set(sys.argv):
        print(help_text())
    elif not any(argument.startswith("-") for argument in sys.argv[1:]):
        advice = wrong_key(sys.argv[1:])
        if advice:
            sys.exit(f"lit-prefetch: {advice}")
    if os.getcwd() not in sys.path:  # So that a _target_ can name a module in the working directory.
        sys.path.append(os.getcwd())

    swept = swept_keys(sys.argv[1:])

    @hydra.main("pkg://lit_prefetch.conf", "config", version_base="1.3")
    def app(config: DictConfig) -> None:
        _run_job(config, redaction, swept)

    # Hydra gives argparse a lazy object as a help text, which Python 3.14 checks at once.
    checks_help = hasattr(argparse.ArgumentParser, "_check_help")
    with patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None) if checks_help else nullcontext():
        app()


def main() -> None:
    try:
        sys.argv[1:] = _flags_first(with_mode_to_check(sys.argv[1:]))
    except ValueError as error:
        sys.exit(f"lit-prefetch: {error}")
    if "--version" in sys.argv:
        return print(f"lit-prefetch {__version__}")
    redaction = Redaction()
    with redaction.applied():
        try:
            _run_command(redaction)
        except BrokenPipeError:  # As in `lit-prefetch --help | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(_CTRL_C)
