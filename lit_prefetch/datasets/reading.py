"""Read a run of files, or of parts of files, in one go."""

from collections.abc import Sequence

from lit_prefetch._storage import files
from lit_prefetch._storage.store import Span, Store
from lit_prefetch.images._kernel.choice import library


def read_many(store: Store, spans: Sequence[Span]) -> list[bytes]:
    found: Sequence[bytes | None] = [None] * len(spans)
    if any(files.is_url(span[0]) for span in spans):
        store.read_ahead(spans if len(spans) > 1 else ())
    elif spans and (kernel := library()) is not None:
        ranges = [(start, stop) for _, start, stop in spans if stop is not None]
        found = kernel.read([span[0] for span in spans], ranges or None)
    # A read that failed in the kernel is made again here, for its error or its short result.
    return [store.read(*span) if data is None else data for span, data in zip(spans, found, strict=True)]
