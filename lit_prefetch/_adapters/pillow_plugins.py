"""The packages that teach Pillow more formats."""

import functools
from contextlib import suppress
from importlib import import_module

from PIL import Image

# The package to install, by the ending of a file's name.
PACKAGES = {".heic": "pillow-heif", ".heif": "pillow-heif", ".hif": "pillow-heif", ".jxl": "pillow-jxl-plugin"}


@functools.cache
def register() -> None:
    """Register the plugins that are installed. A worker that was not forked has none of its parent's."""
    if ".heic" not in Image.registered_extensions():
        with suppress(ImportError):
            import_module("pillow_heif").register_heif_opener()
    with suppress(ImportError):
        import_module("pillow_jxl")


def can_open(ending: str) -> bool:
    register()
    return ending in Image.registered_extensions()
