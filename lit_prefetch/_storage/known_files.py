"""What one dataset has learned of its remote files."""

import os
import time
from collections.abc import Sequence

from lit_prefetch._storage.remote import Entry
from lit_prefetch._storage.versions import FileVersion
from lit_prefetch._utils import files
from lit_prefetch._utils.keys import digest


class KnownFiles:
    def __init__(self) -> None:
        self.opened_ns = time.time_ns()
        # A file keeps the version that it had when the dataset first looked.
        self.versions: dict[str, FileVersion] = {}
        self._listings: set[int] = set()
        self._folders_with_tags: set[str] = set()
        self._key: tuple[int, int] = (0, 0)

    def add_folder(self, folder: str, entries: Sequence[Entry]) -> None:
        self._listings.add(int(digest(os.fsencode(repr((folder, entries)))), 16))
        if all(entry.is_folder or entry.has_tag for entry in entries):
            self._folders_with_tags.add(folder)

    def is_listed(self, path: str) -> bool:
        """Whether ``listings_key`` changes whenever this file does."""
        return bool(self._folders_with_tags) and files.parent(path) in self._folders_with_tags

    def listings_key(self) -> int:
        """Return a hash of all the folders that were read, in any order."""
        count, key = self._key
        if count != len(self._listings):
            listings = tuple(self._listings)
            key = 0
            for listing in listings:
                key ^= listing
            self._key = (len(listings), key)
        return key
