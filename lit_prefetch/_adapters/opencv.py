"""Where OpenCV's decoders and encoder are, if it has been imported."""

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

# The default of `imread`'s flags.
IMREAD_COLOR = 1


def function(name: str) -> Callable[..., Any] | None:
    """Return ``cv2.<name>``, unless other code has replaced it."""
    found = getattr(sys.modules.get("cv2"), name, None)
    return found if isinstance(found, BuiltinFunctionType) else None


def modules_with(name: str, function: object) -> list[ModuleType]:
    """Return ``cv2``, and each module that has imported this function from it."""
    return _modules_with(name, function, len(sys.modules))


@functools.lru_cache(maxsize=6)
def _modules_with(name: str, function: object, _module_count: int) -> list[ModuleType]:
    modules = [module for module in sys.modules.copy().values() if type(module) is ModuleType]
    return [module for module in modules if vars(module).get(name) is function]
