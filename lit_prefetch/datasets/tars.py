"""``TarRecords`` and ``TarImages``: WebDataset shards, read by sample number."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError, parse_bytes
from lit_prefetch._core.keys import digest
from lit_prefetch._core.traits import TraitOf
from lit_prefetch._storage.files import is_url
from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Span, Store, in_parallel
from lit_prefetch.datasets._attributes import current_records
from lit_prefetch.datasets._base import BuiltIn, Parts, Transform
from lit_prefetch.datasets._patterns import Files, shard_paths
from lit_prefetch.datasets._reading import read_many
from lit_prefetch.datasets._tar.shard import Member, TarShard
from lit_prefetch.datasets.image_folder import EXTENSIONS
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.records import Place, Record, ShardRecords

_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id"), int),
    **dict.fromkeys(("txt", "text", "caption", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), json.loads),
}
# Chooses, from a sample's index and the endings of its members, those to read.
Choice = Callable[[int, Sequence[str]], Sequence[str]]


class _Shards:
    def __init__(self, store: Store, files: Files, max_inflated: int | str) -> None:
        self.store = store
        limit = parse_bytes("max_inflated", max_inflated)
        self.files = shard_paths(store, files, "tar", (".tar", ".tar.gz", ".tgz"))
        self.all = in_parallel(lambda path: TarShard(store, path, limit), self.files, "Indexing")
        self.records_per_file = np.array(list(map(len, self.all)), np.int64)
        self.parts = Parts(self.records_per_file)
        self._remote = any(is_url(shard.plain) for shard in self.all)

    def locate(self, index: int) -> tuple[TarShard, int]:
        ((part, number),) = self.parts.locate([index])
        return self.all[part], number

    def where(self, index: int) -> str:
        shard, number = self.locate(index)
        return shard.where(number)

    def _plan(self, index: int, choose: Choice) -> tuple[TarShard, int, dict[str, Member], list[Span]]:
        shard, number = self.locate(index)
        members = shard.members(number)
        chosen = {ending: members[ending] for ending in choose(index, list(members))}
        return shard, number, chosen, shard.spans(list(chosen.values()))

    def spans(self, indices: Sequence[int], choose: Choice) -> list[Span]:
        return [span for index in indices for span in self._plan(index, choose)[3]] if self._remote else []

    def read(self, indices: Sequence[int], choose: Choice) -> list[dict[str, Any]]:
        plans = [self._plan(index, choose) for index in indices]
        samples = []
        blocks = iter(read_many(self.store, [span for plan in plans for span in plan[3]]))
        for shard, number, chosen, spans in plans:
            contents = shard.contents(number, list(chosen.values()), spans, list(itertools.islice(blocks, len(spans))))
            try:
                pairs = zip(chosen, contents, strict=True)
                samples.append({name: _DECODERS.get(name.rpartition(".")[2], bytes)(data) for name, data in pairs})
            except ValueError as error:
                raise DataError(
                    f"{shard.where(number)} has a member that does not hold what its name says ({error})"
                ) from None
        return samples

    def fingerprint(self) -> str:
        return digest(*(array.tobytes() for shard in self.all for array in shard.index_arrays()))


def _all(index: int, endings: Sequence[str]) -> Sequence[str]:
    return endings


class TarRecords(BuiltIn):
    """A dict for each sample of WebDataset shards, by the members' endings, with ``__key__`` and ``__url__``.

    ``cls`` members become numbers, ``txt`` text and ``json`` its value. All others stay bytes: nothing is unpickled.

    Args:
        files: A path, a folder, a glob, a brace pattern such as ``train-{000..127}.tar``, a list of these, or a
            ``.txt`` file that names them. Local or fsspec; plain or gzip.
        transform: A function of the dict.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    thread_safe = TraitOf("transform")
    known_code = TraitOf("transform")

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        max_inflated: int | str = "16GiB",
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        shards = _Shards(Store(storage_options, retries, read_timeout, disk_cache), files, max_inflated)
        self._builtin_shards = shards
        self.files = shards.files
        self.records_per_file = shards.records_per_file
        self.transform = transform

    def __len__(self) -> int:
        return self._builtin_shards.parts.total

    def __getitem__(self, index: int) -> Any:
        shard, number = self._builtin_shards.locate(index)
        record = {"__key__": shard.key(number), "__url__": shard.path, **self._builtin_shards.read([index], _all)[0]}
        return record if self.transform is None else self.transform(record)

    def read_ahead(self, indices: Sequence[int]) -> None:
        self._builtin_shards.store.read_ahead(self._builtin_shards.spans(indices, _all))

    def write_indexes(self) -> list[str]:
        return [shard.write_index() for shard in self._builtin_shards.all]

    def sample_path(self, index: int) -> str:
        return self._builtin_shards.where(index)

    def fingerprint(self) -> str:
        return self._builtin_shards.fingerprint()


class _Images(ShardRecords):
    thread_safe = True
    known_code = True

    def __init__(self, shards: _Shards, image: str | None, label: str | None) -> None:
        self._shards = shards
        self.store = shards.store
        self._image = image
        self._label = label
        # The numbers read so far, so that a cached image costs no read.
        self._numbers = np.full(len(self), -1, np.int64)

    def __len__(self) -> int:
        return self._shards.parts.total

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
        if len(images) != 1:
            raise DataError(f"{self.where(index)} has {len(images)} images; set image to one of {list(endings)}")
        return images + self._label_member(index, endings)

    def _label_in(self, index: int, sample: dict[str, Any]) -> Any:
        if self._label is None:
            return -1
        if (value := sample.get(self._label.lower(), sample)) is sample:
            about = sample["json"]
            key = self._label.removeprefix("json.")
            if not isinstance(about, dict) or about.get(key) is None:
                raise DataError(
                    f"{self.where(index)} has no {key!r}, as a member or in its JSON {about!r:.200}; set label"
                )
            value = about[key]
        if type(value) is int and 0 <= value < 1 << 63:
            self._numbers[index] = value
        return value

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
        located = map(self._shards.locate, indices)
        return [(shard.path, f"{shard.version} {number} {self._image!r}") for shard, number in located]

    def where(self, index: int) -> str:
        return self._shards.where(index)

    def fingerprint(self) -> str:
        return self._shards.fingerprint()


class TarImages(ImageRecords):
    """``(image, label)`` for each sample of WebDataset shards.

    Args:
        files: As in ``TarRecords``.
        transform: As in ``ImageFolder``.
        image: The ending of the image's member, such as ``"jpg"``. By default it is the one member that is an image.
        label: A member's ending, such as ``"cls"`` or ``"txt"``, or a key of the ``json`` member. ``None`` gives -1.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        image: str | None = None,
        label: str | None = "cls",
        cache: int | str | None = None,
        max_inflated: int | str = "16GiB",
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        shards = _Shards(Store(storage_options, retries, read_timeout, disk_cache), files, max_inflated)
        self._builtin_shards = shards
        super().__init__(_Images(shards, image, label), transform, cache=cache)
        self.files = shards.files
        self.records_per_file = shards.records_per_file

    def write_indexes(self) -> list[str]:
        return [shard.write_index() for shard in self._builtin_shards.all]

    @cached_property
    def targets(self) -> NDArray[Any]:
        """Every label. The first use reads each sample's label member."""
        runs = (range(first, min(len(self), first + 1024)) for first in range(0, len(self), 1024))
        return np.array([label for run in runs for label in current_records(self).labels(run)])
