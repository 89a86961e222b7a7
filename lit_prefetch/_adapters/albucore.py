"""Where albumentations turns bytes into floats, if it has been imported."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# It takes an image, a mean and a factor. `albumentations.Normalize` calls it for bytes.
NORMALIZE = "normalize_lut"


def normalize_place() -> tuple[ModuleType, Callable[..., Any]] | None:
    module = sys.modules.get("albucore.functions")
    function = getattr(module, NORMALIZE, None)
    return None if module is None or function is None else (module, function)
