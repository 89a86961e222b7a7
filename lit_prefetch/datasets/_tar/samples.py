"""Read the members of samples from a set of tar shards."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError, parse_bytes
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import digest
from lit_prefetch.datasets._patterns import Files, Format
from lit_prefetch.datasets._reading import read_many
from lit_prefetch.datasets._shards import ShardSet, too_large
from lit_prefetch.datasets._tar.shard import Member, TarShard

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
