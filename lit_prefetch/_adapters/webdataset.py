"""WebDataset's loader."""

from lit_prefetch._adapters.classes import is_instance


def is_loader(value: object) -> bool:
    """Whether this is a ``WebLoader``. It gives whole batches, though its base class is ``IterableDataset``."""
    return is_instance(value, "webdataset", "WebLoader")
