"""The base of our own sources, in which a cursor names any point of any epoch.

Its state dict is a stored format: see ``docs/formats.md``.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from lit_prefetch._loader.position import EpochProgress, SeedAndRanks
from lit_prefetch._prefetch.source import Binding, Cursor, Item, OwnIterator, ResumePoint
from lit_prefetch._utils.errors import warn
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._fusing.loader_fusing import FusingSource

STATE_VERSION = 1
_FORMAT = "lit_prefetch"


class SourceIdentity(NamedTuple):
    """What a resumed run should still have. The names of the fields are keys of the state dict."""

    dataset: str
    sampler: str
    global_batch_size: int


def check_version(state_dict: dict[str, Any]) -> None:
    if state_dict.get("version") != STATE_VERSION:
        raise ValueError(
            f"this loader state has version {state_dict.get('version')!r}, and this lit_prefetch reads version "
            f"{STATE_VERSION}; upgrade lit_prefetch"
        )


class CursorResume:
    """The ``Resumable`` of a ``CursorSource``. It keeps nothing of its own."""

    def __init__(self, source: "CursorSource") -> None:
        self._source = source

    def set_epoch(self, epoch: int) -> None:
        self._source.progress.set_epoch(epoch)

    def begin_pass(self) -> Cursor:
        return self._source.progress.begin_pass(self._source.length)

    def state_dict(self) -> dict[str, Any]:
        return self.state_dict_at(self._source.progress.cursor_to_save(self._source.length), 0)

    def load_state_dict(self, state_dict: object) -> None:
        self._source.progress.resume_from(self._read(state_dict, mid_epoch=True))

    def restore(self, state_dict: object, point: ResumePoint) -> Cursor:
        if state_dict is None:
            return point.cursor
        cursor = self._read(state_dict, point.mid_epoch)
        return cursor if point.cursor.step else point.cursor

    def seek(self, state: object, cursor: Cursor, iterator: OwnIterator | None) -> tuple[Cursor, object]:
        if isinstance(state, Cursor):
            cursor = state._replace(epoch=cursor.epoch)
        return cursor, cursor

    def state_dict_at(self, state: object, epoch: int) -> dict[str, Any]:
        source = self._source
        cursor = state if isinstance(state, Cursor) else Cursor(epoch)
        point = cursor._asdict()
        for optional in ("stream", "draws"):
            if point[optional] is None:
                del point[optional]
        return {
            "format": _FORMAT,
            "version": STATE_VERSION,
            "seed": source.seed_and_ranks.seed,
            **point,
            **source.identity()._asdict(),
            "order": source.order_hash(cursor),
        }

    def _read(self, stored: object, mid_epoch: bool) -> Cursor:
        """Take over the seed of a state dict, and return its cursor. Warn of whatever has changed since."""
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ValueError(f"this is not the state of a lit_prefetch loader: {stored!r:.200}")
        check_version(stored)
        self._take_seeds(stored)
        cursor = Cursor(stored["epoch"], stored["lap"], stored["step"], stored["position"])
        cursor = cursor._replace(stream=stored.get("stream"), draws=stored.get("draws"))
        now = self._source.identity()
        is_interrupted = mid_epoch and cursor.step > 0
        changes = []
        if stored["dataset"] != now.dataset:
            changes.append(f"the dataset has changed from {stored['dataset']} to {now.dataset}")
        if not self._take_sampler(stored, now):
            changes.append(f"the sampler has changed from {stored['sampler']} to {now.sampler}")
        if changes:
            effect = ", so the interrupted epoch may repeat or miss samples" if is_interrupted else ""
            warn(f"Since the checkpoint, {' and '.join(changes)}. Training goes on in the new order{effect}.")
            return cursor._replace(position=None, stream=None, draws=None)
        if is_interrupted:
            self._check_order(stored.get("order"), cursor, now)
        step = self._source.step_at(cursor)
        if step is not None:
            return cursor._replace(step=step)
        if is_interrupted and stored["global_batch_size"] != now.global_batch_size:
            raise ValueError(
                f"cannot resume in mid-epoch with a global batch size of {now.global_batch_size} in place of "
                f"{stored['global_batch_size']}: {now.sampler} makes its batches whole, so their size is part "
                "of the order. Keep batch_size x world size, or resume from the end of an epoch."
            )
        return cursor._replace(position=None)

    def _take_seeds(self, stored: dict[str, Any]) -> None:
        seed_and_ranks = self._source.seed_and_ranks
        if seed_and_ranks.given_seed not in (None, stored["seed"]):
            message = f"resuming with the checkpoint's seed {stored['seed']}, not {seed_and_ranks.given_seed}"
            warn(message)
        seed_and_ranks.fix_seed(stored["seed"])

    def _take_sampler(self, stored: dict[str, Any], now: SourceIdentity) -> bool:
        """Return whether the present sampler can go on from where the stored one was."""
        return bool(stored["sampler"] == now.sampler)

    def _check_order(self, stored_hash: int | None, cursor: Cursor, now: SourceIdentity) -> None:
        hashes = {stored_hash, self._source.order_hash(cursor)}
        if None not in hashes and len(hashes) > 1:
            warn(
                f"The sampler has changed: {now.sampler} gives epoch {cursor.epoch} another order than before, so "
                "the interrupted epoch may repeat or miss samples. Its order should follow from set_epoch, or from "
                "the generators of torch, numpy or random."
            )


class CursorSource(FusingSource):
    """A source whose every batch is a function of a seed and a cursor. Its states are cursors.

    A subclass defines ``capabilities``, ``length``, ``open``, ``close`` and ``identity``. It can then be resumed.
    """

    def __init__(self, seed_and_ranks: SeedAndRanks, progress: EpochProgress | None = None) -> None:
        self.seed_and_ranks = seed_and_ranks
        self.progress = progress or EpochProgress()
        self.fuse = True
        self.cache: ImageCache | None = None
        # Of the last batch that was delivered.
        self.batch_indices: list[Any] | None = None
        self.batch_padding = 0

    def __getstate__(self) -> dict[str, Any]:
        # A shallow copy of a loader must not share these with the original.
        return {**vars(self), "seed_and_ranks": copy.copy(self.seed_and_ranks), "progress": copy.copy(self.progress)}

    @abstractmethod
    def identity(self) -> SourceIdentity: ...

    def step_at(self, cursor: Cursor) -> int | None:
        """Return the step that goes with ``cursor.position`` at the present batch size, if there is one."""
        return None

    def order_hash(self, cursor: Cursor) -> int | None:
        """Return a hash of how an epoch begins, if its order may not come out the same a second time."""
        return None

    def only_gathers(self) -> bool:
        """Whether each batch is one indexing operation on memory."""
        return False

    def batches_of_indices(self) -> Iterator[list[Any]]:
        """Return this rank's batches in the next pass."""
        raise TypeError(f"{self.name} has no indices")

    def bind(self, binding: Binding) -> None:
        self.seed_and_ranks.bind(binding)

    def set_image_options(self, fuse: bool, cache: ImageCache | None) -> None:
        self.fuse = fuse
        self.cache = cache

    def deliver(self, item: Item | None) -> None:
        if item is None:
            self.progress.end_pass()
            return
        self.progress.advance(item.state)
        self.batch_indices = item.indices
        self.batch_padding = item.padding

    def resumable(self) -> CursorResume:
        return CursorResume(self)
