"""Import DALI late, and say what to install if it is missing."""

from importlib import import_module
from typing import Any


def dali() -> Any:
    try:
        return import_module("nvidia.dali")
    except ImportError as error:
        raise ImportError(
            "DALI is not installed. Install lit-prefetch's extra `dali-cuda12` or `dali-cuda13`, to match your "
            "CUDA: they bring nvidia-dali-cuda120 or nvidia-dali-cuda130. Either also runs without a GPU."
        ) from error
