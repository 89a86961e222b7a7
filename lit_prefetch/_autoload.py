"""Lightning's ``callbacks_factory`` entry points. Without ``LIT_PREFETCH`` they import nothing."""

import os
from importlib import import_module


def _callbacks(module: str) -> list[object]:
    if os.environ.get("LIT_PREFETCH", "").strip().lower() in ("", "0", "false", "no", "off"):
        return []
    return [import_module(module).PrefetchCallback()]


def for_lightning() -> list[object]:
    return _callbacks("lit_prefetch")


def for_pytorch_lightning() -> list[object]:
    return _callbacks("lit_prefetch.pytorch_lightning")
