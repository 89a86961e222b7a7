"""Find the images of an ``ImageRecords`` in a cache, without reading their files where that is safe.

Pixels are stored by the content of their file. A note leads to that content from the file's place: its path, or its
position in a shard. The note holds the local file's stamp, and counts only while the file has that stamp or is gone.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.file_versions import MISSING, STAMP, wait_until_settled
from lit_prefetch._utils.files import FILE_NAME_CODEC
from lit_prefetch.datasets._images.files import ImageFiles
from lit_prefetch.datasets.records import Place
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._cache.cache import ImageCache, content_key
from lit_prefetch.images._cache.pictures import CachedFile, Found, find, keep
from lit_prefetch.images.decode import Decoded, Encoded, too_many_pixels
from lit_prefetch.images.view import View

# The key of the content, the upright height and width, and the stamp.
_NOTE = struct.Struct("16sqq24s")


class RecordImageFile(CachedFile):
    """One record's image file. ``size`` is (0, 0) until it has been found in the cache or read."""

    key = b""
    size = (0, 0)
    label: Any = None
    # The key and the stamp of a note that is still to be written.
    unnoted: tuple[bytes, bytes] | None = None
    # Its content, if that has been read and not yet parsed.
    data: bytes | None = None

    def __init__(self, owner: "CachedFiles", index: int) -> None:
        self._owner = owner
        self.index = index

    def read(self) -> Encoded | Decoded:
        if self.source is None:
            self._owner.open([self])
        return super().read()

    def record_kept(self) -> None:
        self._owner.write_notes(self)


def _size_key(content: bytes) -> bytes:
    """Return the key of a note that gives a file's size from its content. Parsing a PNG would decode it."""
    return content_key(content + b"size")


def _bytes_key(content: bytes) -> bytes:
    """Return the key of the file itself. For a GPU that is kept in place of its pixels."""
    return content_key(content + b"bytes")


class CachedFiles:
    """Make a new one for each use.

    Args:
        places_of: Gives where the images of these records lie, if they are not files of their own and that is known.
    """

    def __init__(
        self, cache: ImageCache, files: ImageFiles, places_of: Callable[[Sequence[int]], list[Place]] | None
    ) -> None:
        self._cache = cache
        self._files = files
        self._places_of = places_of

    def find(self, indices: Sequence[int]) -> list[RecordImageFile]:
        """Return each record's file with its key, size and label. Only those without a valid note are read."""
        files = [RecordImageFile(self, index) for index in indices]
        unknown = files
        if self._places_of is not None:
            unknown = self._follow_notes(files, self._places_of(indices))
            known = [file for file in files if file.key]
            for file, label in zip(known, self._files.records.labels([file.index for file in known]), strict=True):
                file.label = label
        if unknown:
            self._read_records(unknown)
        for file in files:  # A dataset with a higher limit may have cached it.
            height, width = file.size
            if height * width > self._files.max_pixels:
                raise too_many_pixels(self._files.name_of(file.index), width, height, self._files.max_pixels)
        return files

    def _read_records(self, files: list[RecordImageFile]) -> None:
        sources, labels = self._files.sources([file.index for file in files])
        for file, label in zip(files, labels, strict=True):
            file.label = label
        with_paths = [file for file, source in zip(files, sources, strict=True) if isinstance(source, str)]
        self._follow_notes(with_paths, [(source, "") for source in sources if isinstance(source, str)])
        unread = [(file, source) for file, source in zip(files, sources, strict=True) if not file.key]
        if not unread:
            return
        unparsed = []
        for (file, _), data in zip(unread, self._files.read([source for _, source in unread]), strict=True):
            file.data = data
            file.key = content_key(data)
            note = self._cache.table.get(_size_key(file.key))
            if note is None:
                unparsed.append(file)
            else:
                _, height, width, _ = _NOTE.unpack(note)
                file.size = (height, width)
        self._parse(unparsed)

    def images(
        self, files: Sequence[RecordImageFile], shrinks: Sequence[int], views: Sequence[Sequence[View]]
    ) -> list[Found]:
        """Return what to cut each file's views from. The files that the cache lacks are read together, and stored."""
        cache = self._cache
        found = [
            find(cache, file.key, file.size, shrink, its_views)
            for file, shrink, its_views in zip(files, shrinks, views, strict=True)
        ]
        missing = [file for file, image in zip(files, found, strict=True) if image is None]
        cache.table.count(hits=len(files) - len(missing), misses=len(missing))
        self.open(missing)
        images = []
        for file, image, shrink, its_views in zip(files, found, shrinks, views, strict=True):
            is_kept = True
            if image is None:
                image, is_kept = keep(cache, file.key, file.read(), shrink, its_views)
                # With the cache's copy, a run of large photos is not held in memory a second time.
                image = find(cache, file.key, file.size, shrink, its_views) or image
            if is_kept and file.data is not None:
                self.write_notes(file)
            images.append(image)
        return images

    def contents(self, files: Sequence[RecordImageFile]) -> list[bytes | None]:
        """Return each file's bytes if they have been read or are cached. Of the others, the cache has the pixels."""
        kept = [None if file.data else self._cache.table.get(_bytes_key(file.key)) for file in files]
        return [file.data if data is None else bytes(data) for file, data in zip(files, kept, strict=True)]

    def keep_contents(self, files: Sequence[RecordImageFile]) -> None:
        """Call for those of ``contents`` that the GPU will decode."""
        cache = self._cache
        misses = 0
        for file in files:
            if file.data is not None:
                is_kept = cache.table.get(_bytes_key(file.key)) is not None
                misses += not is_kept
                if is_kept or cache.put(_bytes_key(file.key), file.data):
                    self.write_notes(file)
        cache.table.count(hits=len(files) - misses, misses=misses)

    def open(self, files: Sequence[RecordImageFile]) -> None:
        """Give each file its ``source``, as the cache lacks the pixels that are wanted of it."""
        unread = [file for file in files if file.data is None and file.source is None]
        if unread:
            sources, _ = self._files.sources([file.index for file in unread])
            for file, data in zip(unread, self._files.read(sources), strict=True):
                file.data = data
                file.key = content_key(data)
        self._parse([file for file in files if file.source is None])

    def _parse(self, files: Sequence[RecordImageFile]) -> None:
        contents = [file.data or b"" for file in files]
        for file, encoded in zip(files, self._files.parse([file.index for file in files], contents), strict=True):
            if file.size not in ((0, 0), encoded.size):
                raise DataError(f"{self._files.name_of(file.index)} has changed its size since it was cached")
            file.size = encoded.size
            file.source = encoded

    def _record_keys(self, places: Sequence[Place]) -> list[bytes]:
        name_of = self._files.records.store.full_name
        return [content_key(f"{name_of(path)}\0{position}".encode(*FILE_NAME_CODEC)) for path, position in places]

    def _follow_notes(self, files: Sequence[RecordImageFile], places: Sequence[Place]) -> list[RecordImageFile]:
        """Give each file that has a valid note its key and size, and return the others."""
        keys = self._record_keys(places)
        memory, starts = self._cache.table.locate(keys)
        stamps = cpu_backend().files.stamps([path for path, _ in places])
        unknown = []
        for file, key, start, stamp in zip(files, keys, starts, stamps, strict=True):
            if start:
                content, height, width, noted_stamp = _NOTE.unpack_from(memory, start)
                if stamp in (noted_stamp, MISSING):
                    file.key = content
                    file.size = (height, width)
                    file.unnoted = None
                    continue
            file.unnoted = (key, stamp)
            unknown.append(file)
        if unknown:
            wait_until_settled(max(changed for _, _, changed in map(STAMP.unpack, stamps)))
        return unknown

    def write_notes(self, file: RecordImageFile) -> None:
        """Call once the cache has the file or its pixels. A note for any other would make its read a late one."""
        if file.unnoted is not None:
            key, stamp = file.unnoted
            self._cache.put(key, _NOTE.pack(file.key, *file.size, stamp))
            file.unnoted = None
        if file.source is not None and self._cache.table.get(_size_key(file.key)) is None:
            self._cache.put(_size_key(file.key), _NOTE.pack(file.key, *file.size, MISSING))

    def missing_spans(self, indices: Sequence[int], spans: list[Span]) -> list[Span]:
        """Return those of the records' remote reads that no note spares."""
        get = self._cache.table.get
        if self._places_of is not None:
            keys = self._record_keys(self._places_of(indices))
            missing = [index for index, key in zip(indices, keys, strict=True) if get(key) is None]
            spans = spans if len(missing) == len(indices) else self._files.records.spans(missing)
        keys = self._record_keys([(path, "") for path, _, _ in spans])
        return [span for span, key in zip(spans, keys, strict=True) if get(key) is None]
