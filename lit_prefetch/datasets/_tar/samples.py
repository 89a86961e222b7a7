"""Read the samples of a set of tar shards: as members, or as ``Records`` of images."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import DataError, parse_bytes
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import digest
from lit_prefetch.datasets._patterns import Files, Format
from lit_prefetch.datasets._shards import ShardSet, too_large
from lit_prefetch.datasets._tar.shard import Member, TarShard
from lit_prefetch.datasets.image_folder import EXTENSIONS
from lit_prefetch.datasets.records import Place, Record, ShardRecords, read_many

_TAR = Format("tar", (".tar", ".tar.gz", ".tgz"))
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id"), int),
    **dict.fromkeys(("txt", "text", "caption", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), json.loads),
}
# Chooses, from a sample's index and the endings of its members, those to read.
Choice = Callable[[int, Sequence[str]], Sequence[str]]


class _MemberReads(NamedTuple):
    shard: TarShard
    number: int
    members: dict[str, Member]
    spans: list[Span]


class TarShards(ShardSet[TarShard]):
    def __init__(
        self, store: Store, files: Files, max_inflated: int | str, max_sample: int | str, max_shards: int
    ) -> None:
        inflated_limit = parse_bytes("max_inflated", max_inflated)
        self._max_sample = parse_bytes("max_sample", max_sample)
        super().__init__(store, files, _TAR, max_shards, lambda path: TarShard(store, path, inflated_limit))
        self._is_remote = any(is_url(shard.plain) for shard in self.all)

    def _plans(self, indices: Sequence[int], choose: Choice) -> list[_MemberReads]:
        plans = []
        for index, (shard, number) in zip(indices, self.locate(indices), strict=True):
            members = shard.members(number)
            chosen = {ending: members[ending] for ending in choose(index, list(members))}
            for ending, (_, size, _, _) in chosen.items():
                if size > self._max_sample:
                    raise too_large(f"{shard.where(number)}: the member {ending!r}", size, self._max_sample)
            plans.append(_MemberReads(shard, number, chosen, shard.spans(list(chosen.values()))))
        return plans

    def spans(self, indices: Sequence[int], choose: Choice) -> list[Span]:
        return [span for plan in self._plans(indices, choose) for span in plan.spans] if self._is_remote else []

    def read(self, indices: Sequence[int], choose: Choice) -> list[dict[str, Any]]:
        plans = self._plans(indices, choose)
        samples = []
        blocks = iter(read_many(self.store, [span for plan in plans for span in plan.spans]))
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
