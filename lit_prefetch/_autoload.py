"""Lightning's ``callbacks_factory`` entry points. Without ``LIT_PREFETCH`` they import nothing."""

import os
from importlib import import_module

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
_OPTIONS = ("cache", "decode", "resume")
_USAGE = "LIT_PREFETCH takes 1, or options such as cache=auto,decode=gpu,resume"


def _options(text: str) -> dict[str, object]:
    options: dict[str, object] = {}
    for part in text.split(","):
        name, has_value, value = (word.strip() for word in part.partition("="))
        if name in ("", *_ON) and not has_value:
            continue
        if name not in _OPTIONS or (name != "resume" and not value) or (name == "resume" and value not in _ON + _OFF):
            raise ValueError(f"{_USAGE}, not {part.strip()!r}")
        options[name] = value if name != "resume" else value in _ON or not has_value
    return options


def _callbacks(module: str) -> list[object]:
    text = os.environ.get("LIT_PREFETCH", "").strip().lower()
    if text in _OFF:
        return []
    options = _options(text)
    import_module("lit_prefetch._utils.files").chosen_cache_folder()  # It refuses a size that was meant for `cache`.
    try:
        return [import_module(module).PrefetchCallback(**options)]
    except ValueError as error:
        raise ValueError(f"in LIT_PREFETCH, {error}") from None


def for_lightning() -> list[object]:
    return _callbacks("lit_prefetch")


def for_pytorch_lightning() -> list[object]:
    return _callbacks("lit_prefetch.pytorch_lightning")
