"""Load samples whose images are still files, for a GPU to decode."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lit_prefetch._core import dataset_parts
from lit_prefetch.datasets._base import checked_index
from lit_prefetch.datasets.image_records import ImageRecords, image_reader
from lit_prefetch.images._deferred.packer import Packer


def _is_read_by_us(part: Any) -> bool:
    """Whether this is an image dataset of ours, and no subclass's code gets its samples."""
    if not dataset_parts.reads_as(part, ImageRecords):
        return False
    return type(part).load is ImageRecords.load and "load" not in vars(part)


def can_send_files(dataset: object) -> bool:
    parts = dataset_parts.open_parts(dataset)
    return any(_is_read_by_us(part) and image_reader(part).can_send_files for part in parts)


class SendingFiles:
    """Stands for a dataset while one batch loads. Its samples must go straight to the packer's collation."""

    def __init__(self, dataset: object, packer: Packer) -> None:
        self._dataset = dataset
        self._files = packer.files

    def __getitem__(self, index: Any) -> Any:
        part, index = dataset_parts.locate(self._dataset, index)
        if self._files is None or not _is_read_by_us(part):
            return part[index]
        return image_reader(part).sample(checked_index(index, len(part)), self._files)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """A ``DataLoader`` calls this. The samples still draw their random numbers in order."""
        taken: dict[int, Callable[[], Any]] = {}
        for part, rows in dataset_parts.group_by_part(self._dataset, range(len(indices)), indices):
            if self._files is not None and _is_read_by_us(part):
                with suppress(Exception):  # Loading the sample alone raises it, with the file's name.
                    taken |= image_reader(part).take_files(rows, self._files)
        return [taken[row]() if row in taken else self[index] for row, index in enumerate(indices)]
