"""Read a run of files, or of parts of files, in one go."""

from collections.abc import Sequence

from lit_prefetch._storage.read_ahead import Span, holding_reads
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch.images._backends.cpu import cpu_backend


def read_many(store: Store, spans: Sequence[Span]) -> list[bytes]:
    store.record_use()
    paths = [path for path, _, _ in spans]
    if any(map(files.is_url, paths)):
        with holding_reads():
            store.read_ahead(spans)
            return [store.read(*span) for span in spans]
    ranges = [(start, stop) for _, start, stop in spans if stop is not None]
    found = cpu_backend().files.read(paths, ranges or None) if spans else []
    # A read that failed in the kernel is made again here, for its error or its short result.
    return [store.read(*span) if data is None else data for span, data in zip(spans, found, strict=True)]
