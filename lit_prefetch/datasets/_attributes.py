"""Public attributes of the built-in datasets, which subclasses and copies may set as they like.

A dataset keeps its own parts under names that start with ``_builtin_``, so no attribute of a subclass replaces one.
"""

import copy
import uuid
from typing import Any, Generic, TypeVar

T = TypeVar("T")

RECORDS = "_builtin_records"
# A random text that changes whenever the dataset is given other records.
RECORDS_TOKEN = "_builtin_records_token"
# On the class: the names of its `RecordsSetting` attributes.
_SETTINGS = "_builtin_settings"


class PublicName(Generic[T]):
    """Shows the part ``_builtin_<name>`` as ``<name>``.

    Assigning one of ``kinds`` replaces the part. Any other value is a subclass's own attribute: it can be read back,
    and the dataset goes on using its part.
    """

    def __init__(self, *kinds: type) -> None:
        self._kinds = kinds

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: object, owner: type | None = None) -> T:
        value: Any
        if dataset is None:
            value = self
        elif self._name in vars(dataset):
            value = vars(dataset)[self._name]
        else:
            value = self._part_of(dataset)
        return value  # type: ignore[no-any-return]

    def __set__(self, dataset: object, value: object) -> None:
        if isinstance(value, self._kinds) and f"_builtin_{self._name}" in vars(dataset):
            vars(dataset).pop(self._name, None)
            self._replace_part(dataset, value)
        else:
            vars(dataset)[self._name] = value

    def __delete__(self, dataset: object) -> None:
        vars(dataset).pop(self._name, None)

    def _part_of(self, dataset: object) -> object:
        return getattr(dataset, f"_builtin_{self._name}")

    def _replace_part(self, dataset: object, value: object) -> None:
        setattr(dataset, f"_builtin_{self._name}", value)


class PublicRecords(PublicName[T]):
    """``dataset.records``, which follows the dataset's settings."""

    def _part_of(self, dataset: object) -> object:
        return current_records(dataset)

    def _replace_part(self, dataset: object, value: object) -> None:
        set_records(dataset, value)


class RecordsSetting(Generic[T]):
    """A plain instance attribute, such as ``targets``, that the dataset's records also have.

    The value lives in the instance's ``__dict__``, so a copy has its own. ``current_records`` passes it on.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        setattr(owner, _SETTINGS, (*getattr(owner, _SETTINGS, ()), name))

    def __get__(self, dataset: object, owner: type | None = None) -> T:
        # Python calls this only through the class or through `super()`, or before the records are set.
        return self if dataset is None else getattr(current_records(dataset), self._name)  # type: ignore[return-value]


def set_records(dataset: object, records: object) -> None:
    """Give the dataset these records, and take its settings from them."""
    attributes = vars(dataset)
    attributes[RECORDS] = records
    attributes[RECORDS_TOKEN] = uuid.uuid4().hex
    for name in getattr(dataset, _SETTINGS, ()):
        attributes.pop(name, None)
        if hasattr(records, name):
            attributes[name] = getattr(records, name)


def current_records(dataset: object) -> Any:
    """Return the dataset's records, with any setting that was assigned since the last call."""
    attributes = vars(dataset)
    records = getattr(dataset, RECORDS)
    for name in getattr(dataset, _SETTINGS, ()):
        if name in attributes and attributes[name] is not getattr(records, name, None):
            # Copies of the dataset share the records, so change a copy of them.
            records = copy.copy(records)
            setattr(records, name, attributes[name])
            attributes[RECORDS] = records
    return records
