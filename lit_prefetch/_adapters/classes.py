"""Recognise a class by its name or its package, without importing it. Only adapters use this."""

import sys


def has_base_named(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def has_base_from(value: object, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(value).__mro__)


def is_instance(value: object, module: str, *names: str) -> bool:
    """``isinstance`` for classes of a module that may not have been imported."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, name, ())) for name in names)
