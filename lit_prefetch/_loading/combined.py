"""``CombinedSources``: several loaders that advance together into one dict."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lit_prefetch._core.nesting import count_samples
from lit_prefetch._core.traits import Forwarded
from lit_prefetch._loading.combined_source import CombinedSource
from lit_prefetch._loading.epochs import EpochLoader
from lit_prefetch._loading.pipeline import Depths


class Field(NamedTuple):
    """The shape and dtype of a field. One that is no array has its length and its type."""

    shape: tuple[int, ...]
    dtype: Any


class CombinedSources(EpochLoader):
    """Takes a batch from each source, each read ahead on its own thread, and merges them into one dict.

    A dict batch keeps its keys, a tuple's fields are its positions, and any other batch is one field with
    the source's name. A pass ends with the shortest source.

    Args:
        sources: Loaders, in a dict by name or in a list.
        rename: For each source, by name or position, a map from its fields to new names.
        depth: The most batches held of each source.
        seed: The seed from which each source's own is derived, unless it has one.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
    """

    _source: CombinedSource
    sources = Forwarded[dict[Any, Iterable[Any]]]("_source")

    def __init__(
        self,
        sources: Mapping[Any, Any] | list[Any] | tuple[Any, ...],
        *,
        rename: Mapping[Any, Mapping[Any, str]] | list[Mapping[Any, str]] | None = None,
        depth: int = 2,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> None:
        loaders = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
        renames = dict(enumerate(rename) if isinstance(rename, list) else rename or {})
        if not loaders:
            raise ValueError("CombinedSources needs at least one source")
        if unknown := [name for name in renames if name not in loaders]:
            raise ValueError(f"rename has the sources {unknown}, but they are {list(loaders)}")
        super().__init__(CombinedSource(loaders, renames, Depths(depth, 1, timeout), seed))
        self._resets = 0

    @property
    def fields(self) -> dict[Any, Field]:
        """Each field's shape and dtype, from a first batch that is still served afterwards."""
        return {
            name: Field(tuple(value.shape), value.dtype)
            if hasattr(value, "dtype")
            else Field((len(value),) if isinstance(value, list | tuple) else (), type(value))
            for name, value in self._source.first_batch().items()
        }

    @property
    def batch_size(self) -> int:
        return count_samples(self._source.first_batch())

    def reset(self) -> None:
        """Abandon the pass under way. Its iterator, or a new one, starts the same epoch again."""
        self._source.reset()
        self._resets += 1

    def _batches(self) -> Iterator[dict[Any, Any]]:
        while True:
            resets = self._resets
            for batch in super()._batches():
                yield batch
                if resets != self._resets:
                    break
            else:
                return
