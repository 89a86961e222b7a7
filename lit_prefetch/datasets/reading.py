"""Read a run of files, or of parts of files, in one go."""

from collections.abc import Sequence

from lit_prefetch._storage import files
from lit_prefetch.images._kernel.choice import library


def read_many(paths: Sequence[str], spans: Sequence[tuple[int, int]] | None = None) -> list[bytes]:
    kernel = None if not paths or any(map(files.is_url, paths)) else library()
    found = [None] * len(paths) if kernel is None else kernel.read(paths, spans)
    # A read that failed is made again here, for its error or its short result.
    return [
        files.read(paths[n], *(spans[n] if spans else ())) if data is None else data for n, data in enumerate(found)
    ]
