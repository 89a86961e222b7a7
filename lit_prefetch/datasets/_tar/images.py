"""The samples of tar shards as ``Records``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._tar.samples import TarShards
from lit_prefetch.datasets.image_folder import EXTENSIONS
from lit_prefetch.datasets.records import Place, Record, ShardRecords


class TarImageRecords(ShardRecords):
    thread_safe = True
    known_code = True

    def __init__(self, shards: TarShards, image: str | None, label: str | None) -> None:
        self._shards = shards
        self.store = shards.store
        self._image = image
        self._label = label
        # The numbers read so far, so that a cached image costs no read.
        self._numbers = np.full(len(self), -1, np.int64)

    def __len__(self) -> int:
        return len(self._shards)

    def _label_member(self, index: int, endings: Sequence[str]) -> list[str]:
        if self._label is None:
            return []
        if (ending := self._label.lower() if self._label.lower() in endings else "json") not in endings:
            raise DataError(f"{self.where(index)} has no {self._label!r}; set label to one of {list(endings)}, or None")
        return [ending]

    def _members(self, index: int, endings: Sequence[str]) -> list[str]:
        images = [
            e for e in endings if (f".{e}".endswith(EXTENSIONS) if self._image is None else e == self._image.lower())
        ]
        if len(images) > 1 and all("." in ending for ending in images):
            raise DataError(
                f"{self.where(index)} has {len(images)} images, as a sample's name ends at the first dot; if they are "
                f"samples of their own, pack them with no other dot in their names, or set image to one of {images}"
            )
        if len(images) != 1:
            raise DataError(f"{self.where(index)} has {len(images)} images; set image to one of {list(endings)}")
        return images + self._label_member(index, endings)

    def _label_in(self, index: int, sample: dict[str, Any]) -> Any:
        if self._label is None:
            return UNLABELLED
        if (value := sample.get(self._label.lower(), sample)) is sample:
            about = sample["json"]
            key = self._label.removeprefix("json.")
            if not isinstance(about, dict) or key not in about:
                raise DataError(
                    f"{self.where(index)} has no {key!r}, as a member or in its JSON {about!r:.200}; set label"
                )
            value = about[key]
        if type(value) is int and 0 <= value < 1 << 63:
            self._numbers[index] = value
        return UNLABELLED if value is None else value

    def __getitem__(self, index: int) -> Record:
        return self.many([index])[0]

    def many(self, indices: Sequence[int]) -> list[Record]:
        samples = zip(indices, self._shards.read(indices, self._members), strict=True)
        return [(next(iter(sample.values())), self._label_in(index, sample)) for index, sample in samples]

    def label(self, index: int) -> Any:
        return self.labels([index])[0]

    def labels(self, indices: Sequence[int]) -> list[Any]:
        unknown = [index for index in indices if self._numbers[index] < 0] if self._label else []
        read = dict(zip(unknown, self._shards.read(unknown, self._label_member), strict=True))
        return [self._label_in(n, read[n]) if n in read else int(self._numbers[n]) for n in indices]

    def spans(self, indices: Sequence[int]) -> list[Span]:
        return self._shards.spans(indices, self._members)

    def places(self, indices: Sequence[int]) -> list[Place]:
        return self._shards.places(indices, self._image)

    def where(self, index: int) -> str:
        return self._shards.where(index)

    def fingerprint(self) -> str:
        return self._shards.fingerprint()
