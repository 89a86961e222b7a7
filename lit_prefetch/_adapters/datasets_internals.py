"""The private parts of Hugging Face's ``datasets``."""

from collections.abc import Iterable

_LOADED_STATE = "_starting_state_dict"


def forget_loaded_state(values: Iterable[object]) -> None:
    """A stream starts every pass from the state that was loaded into it, and not only the next."""
    for value in values:
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and _LOADED_STATE in attributes:
            attributes[_LOADED_STATE] = None
