"""A feature that needs private parts of another library goes off, with one message, if that library has changed."""

import logging
import multiprocessing
import operator
from collections.abc import Iterable
from typing import NamedTuple

_log = logging.getLogger("lit_prefetch")
_reported: set[str] = set()


class Feature(NamedTuple):
    name: str
    # The dotted paths of the parts that it needs, with spaces between them.
    paths: str = ""
    # For torch: pairs of a class and the attributes of its instances, which its methods must name.
    fields: tuple[tuple[str, str], ...] = ()


def missing_from(owner: object, paths: Iterable[str]) -> list[str]:
    """Return those of the dotted paths that lead nowhere."""
    missing = []
    for path in paths:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError:
            missing.append(path)
    return missing


def is_on(feature: str, library: str, missing: list[str]) -> bool:
    """``missing`` are the parts that the feature needs, and this version of the library lacks."""
    is_worker = multiprocessing.current_process().daemon
    if missing and feature not in _reported and not is_worker:
        _reported.add(feature)
        _log.warning(
            "lit_prefetch: %s is off, as %s has no %s. A newer lit_prefetch may bring it back.",
            feature,
            library,
            ", ".join(missing),
        )
    return not missing
