"""Read and parse the image files of some records together."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_prefetch._rng.sample import end_phase
from lit_prefetch._utils.urls import shown
from lit_prefetch.datasets._reading import read_many
from lit_prefetch.datasets.records import AnySequence, Records
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images.decode import Encoded

# A file's path, or its content.
Source = str | bytes


@dataclass(slots=True)
class ImageFiles:
    records: Records
    # A subclass's own `sample_path`, which then decides which file is read.
    own_path: Callable[[int], str] | None
    max_pixels: int
    # Whether an error must name its file. In a run it need not: the samples are then loaded again, one by one.
    names_files: bool
    # The path of the latest record, for that name.
    _path: str | None = None

    def sources(self, indices: Sequence[int]) -> tuple[list[Source], list[Any]]:
        """Return each record's source, and each one's label."""
        records = [self.records[index] for index in indices] if self.names_files else self.records.many(indices)
        sources = [source for source, _ in records]
        if self.names_files or not {str, bytes}.issuperset(map(type, sources)):
            sources = list(map(self._checked, indices, sources))
        return sources, [label for _, label in records]  # type: ignore[return-value]

    def _checked(self, index: int, source: object) -> Source:
        if isinstance(source, str | os.PathLike):
            self._path = os.fspath(source) if self.own_path is None else self.own_path(index)
            return self._path
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        raise TypeError(f"record {index} must hold an image file's bytes or path, not {type(source).__name__}")

    def read(self, sources: Sequence[Source]) -> list[bytes]:
        spans = [(source, 0, None) for source in sources if isinstance(source, str)]
        from_paths = iter(read_many(self.records.store, spans))
        contents = [next(from_paths) if isinstance(source, str) else source for source in sources]
        end_phase("read")
        return contents

    def parse(self, indices: Sequence[int], contents: Sequence[bytes]) -> list[Encoded]:
        if not contents:
            return []
        names = map(self.name_of, indices) if self.names_files else [""] * len(indices)
        encoded = partial(Encoded, max_pixels=self.max_pixels)
        return list(map(encoded, contents, names, cpu_backend().headers(contents)))

    def name_of(self, index: int) -> str:
        if self._path is not None:
            return shown(self._path)
        if isinstance(self.records, AnySequence):
            return f"record {index}"  # Its `where` would read the record a second time.
        return shown(self.records.where(index)) if self.own_path is None else self.own_path(index)
