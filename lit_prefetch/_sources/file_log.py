"""``FileLog``: notice that the image files behind batches which were loaded early have since been rewritten."""

from lit_prefetch._storage.files import is_url
from lit_prefetch._storage.versions import FileVersion, local_version


class FileLog:
    def __init__(self) -> None:
        self.is_open = True
        # Checking a remote file would take a request, which is what loading it again takes.
        self.has_remote_files = False
        self._versions: dict[str, FileVersion | None] = {}

    def add(self, paths: list[str]) -> None:
        """Call before the files are read."""
        for path in paths:
            if is_url(path):
                self.has_remote_files = True
            elif path not in self._versions:
                self._versions[path] = local_version(path, settled=True)

    def close(self) -> bool:
        """Return whether every file is known to be as it was."""
        self.is_open = False
        versions = self._versions.copy()  # A loading thread may be adding to it.
        return not self.has_remote_files and all(local_version(path) == then for path, then in versions.items())
