"""Keep storage options and the secrets of URLs out of all that the command prints, logs and saves."""

import logging
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO
from unittest.mock import patch

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_prefetch._utils.urls import secrets_in, shown
from lit_prefetch.app.overrides import key_of

_HIDDEN = "..."
_OPTIONS = "storage_options"
# An override, up to the quotes and brackets that close a list of them.
_OVERRIDE = re.compile(rf"({_OPTIONS}[\w.-]*=)\S*[^\s'\",\]]")
# These are hidden where their key is shown. Elsewhere their values are ordinary words, as in a path.
_NO_SECRETS = {"endpoint_url", "region_name", "profile", "project", "account_name", "host", "user", "username"}
# A shorter value is hidden only beside its key, as it may well be part of any other text.
_SHORTEST = 5
_DIRNAME_EXCLUDES = "hydra.job.config.override_dirname.exclude_keys"


def _leaves(value: object, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yield each plain value with the keys and positions that lead to it. Interpolations are resolved."""
    if not isinstance(value, Mapping | list | ListConfig):
        yield keys, value
        return
    container: Any = value
    for key in value if isinstance(value, Mapping) else range(len(value)):
        try:
            item = container[key]
        except OmegaConfBaseException:  # The run reports it, if it reads that key.
            continue
        yield from _leaves(item, (*keys, str(key)))


def _may_hold_secret(argument: str) -> bool:
    is_override = "=" in argument and not argument.startswith("-")
    return is_override and (_OPTIONS in argument or shown(argument) != argument)


def with_plain_folder_names(arguments: list[str]) -> list[str]:
    """Add an override that leaves the keys with secrets out of ``hydra.job.override_dirname``, if there are any."""
    with_secrets = list(filter(_may_hold_secret, arguments))
    if not with_secrets or any(_DIRNAME_EXCLUDES in argument for argument in arguments):
        return arguments
    keys = ",".join(repr(key_of(override)) for override in with_secrets)
    place = arguments.index(with_secrets[0])  # All overrides must stand together.
    return [*arguments[:place], f"{_DIRNAME_EXCLUDES}=[{keys}]", *arguments[place:]]


class Redaction:
    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def record(self, config: object, keys: tuple[str, ...] = ()) -> None:
        """Learn the secrets in a config, or in the value of one key."""
        for path, value in _leaves(config, keys):
            found = secrets_in(str(value))
            if _OPTIONS in path and path[-1] not in _NO_SECRETS and not isinstance(value, bool | None):
                found.append(str(value))
            self._secrets |= {secret for secret in found if len(secret) >= _SHORTEST and "${" not in secret}

    def record_overrides(self, overrides: Sequence[str]) -> None:
        for text in filter(_may_hold_secret, overrides):
            key = key_of(text)
            typed = text.partition("=")[2]
            if _OPTIONS in text and re.match(r"\{.*:", typed):  # A dict, whose short values nothing else would hide.
                self._secrets.add(typed)
            try:
                override = OverridesParser.create().parse_override(text)
            except HydraException:  # Its message would quote parts of the value.
                raise ValueError(
                    f"""the value of {self.hide(key)} is not valid in Hydra's grammar; quote it: "KEY='VALUE'\""""
                ) from None
            for value in override.sweep_string_iterator() if override.is_sweep_override() else [override.value()]:
                self.record(value, tuple(key.split(".")))

    def hide(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, _HIDDEN)
        return _OVERRIDE.sub(rf"\1{_HIDDEN}", shown(text))

    def _hide_in(self, value: object, is_option: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: self._hide_in(item, is_option or key == _OPTIONS) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide_in(item, is_option) for item in value]
        # This names a secret, and lets the saved config run again.
        is_reference = isinstance(value, str) and re.fullmatch(r"\$\{[\w.:]+\}", value)
        if is_option and not is_reference and not isinstance(value, bool | None):
            return _HIDDEN
        return self.hide(value) if isinstance(value, str) else value

    def hide_in_log_files(self) -> None:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.FileHandler):
                handler.setFormatter(_Formatter(handler.formatter or logging.Formatter(), self))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hydra makes each file and print-out of a config with ``OmegaConf.to_yaml``."""
        to_yaml = OmegaConf.to_yaml

        def to_hidden_yaml(config: object, *, resolve: bool = False, **options: Any) -> str:
            config = config if OmegaConf.is_config(config) else OmegaConf.structured(config)
            self.record(config)
            plain = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
            hidden = self._hide_in(plain)
            return to_yaml(config, resolve=resolve, **options) if hidden == plain else to_yaml(hidden, **options)

        output: Any = _Stream(sys.stdout, self)
        errors: Any = _Stream(sys.stderr, self)
        try:
            with patch.object(OmegaConf, "to_yaml", to_hidden_yaml), redirect_stdout(output), redirect_stderr(errors):
                yield
        except SystemExit as exit:  # Python prints these two only after the streams are back.
            if isinstance(exit.code, str):
                exit.code = self.hide(exit.code)
            raise
        except Exception:
            traceback.print_exc(file=errors)
            sys.exit(1)


class _Stream:
    def __init__(self, stream: TextIO, redaction: Redaction) -> None:
        self._stream = stream
        self._redaction = redaction

    def write(self, text: str) -> int:
        self._stream.write(self._redaction.hide(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Formatter(logging.Formatter):
    def __init__(self, formatter: logging.Formatter, redaction: Redaction) -> None:
        super().__init__()
        self._formatter = formatter
        self._redaction = redaction

    def format(self, record: logging.LogRecord) -> str:
        return self._redaction.hide(self._formatter.format(record))
