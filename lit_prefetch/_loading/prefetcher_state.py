"""Where a ``Prefetcher`` is in its passes, and its state dict. That is a stored format: see ``docs/formats.md``."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lit_prefetch._adapters.fabric_internals import Fabric
from lit_prefetch._core import rank_exchange
from lit_prefetch._core.generators import Generators, States
from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.item import Item
from lit_prefetch._sources.own_iterator import OwnIterator
from lit_prefetch._sources.replaying import run_state
from lit_prefetch._sources.replaying.replay import Replay, StateDict
from lit_prefetch._sources.replaying.run_state import RankState

_FORMAT = "lit_prefetch.Prefetcher"


class PrefetcherState:
    """Without Fabric's epochs or ``resume`` to add, the state dict is the loader's own."""

    def __init__(self, reader: Reader, device: torch.device, fabric: Fabric | None, resume: bool) -> None:
        # The epoch of the next pass.
        self.next_epoch = 0
        self.resume = resume
        self._reader = reader
        self._source = reader.source
        self._device = device
        self._fabric = fabric
        self._is_stateful = reader.capabilities.stateful
        # Our own loaders count their epochs themselves.
        self._sets_epochs = fabric is not None and not reader.capabilities.has_cursor
        self._is_in_pass = False
        # How many batches of the latest pass were handed over.
        self._batches = 0
        # From a state dict that was saved during a pass, until the next pass begins.
        self._interrupted: StateDict | None = None
        self._generators_for_pass: States = {}
        self._exchange: rank_exchange.RankExchange | None = None
        if resume and fabric is not None and fabric.world_size > 1:
            self._exchange = rank_exchange.RankExchange()
        self._replay: Replay | None = None
        iterators = self._source.own_iterators()
        if resume and iterators is not None and not self._is_stateful:
            self._replay = Replay(device, run_state.warn_of_losses)
            iterators.record_with(self._replay)

    @property
    def exists(self) -> bool:
        return self._is_stateful or self._sets_epochs or self.resume

    @property
    def _ranks(self) -> tuple[int, int]:
        if self._fabric is not None:
            return self._fabric.global_rank, self._fabric.world_size
        return (dist.get_rank(), dist.get_world_size()) if rank_exchange.has_several_ranks() else (0, 1)

    # Passes

    @property
    def goes_on_from_last_batch(self) -> bool:
        """Whether the next pass is a replayed one that has no batch left."""
        stored = self._interrupted
        return stored is not None and self._replay is not None and stored["batches"] == self._source.length(0)

    @contextmanager
    def starting_pass(self) -> Iterator[None]:
        """Call ``iter(loader)`` inside."""
        if self._sets_epochs:
            self._source.resumable().set_epoch(self.next_epoch)
        yield
        stored = self._interrupted
        self._interrupted = None
        self.next_epoch += 1
        self._is_in_pass = True
        self._batches = 0 if stored is None else stored["batches"]
        if stored is not None:  # Nothing that the script has drawn since it loaded the state counts.
            self._process().restore(self._generators_for_pass)

    def follow(self, iterator: OwnIterator | None) -> None:
        if self._replay is not None and iterator is not None and iterator.recording is not None:
            self._replay.follow(iterator.recording)

    def count(self, item: Item) -> Item:
        self._batches += 1
        return item

    def note_end(self) -> None:
        self._is_in_pass = False

    # The state dict

    def state_dict(self) -> Any:
        """The point after the last batch that was handed over."""
        of_loader = self._source.resumable().state_dict() if self._is_stateful else None
        if not self._sets_epochs and not self.resume:
            return of_loader
        if self._interrupted is not None:
            return self._interrupted
        return {
            "format": _FORMAT,
            "version": run_state.VERSION,
            "epoch": self.next_epoch - 1 if self._is_in_pass else self.next_epoch,
            "is_in_pass": self._is_in_pass,
            "batches": self._batches if self._is_in_pass else 0,
            "loader": of_loader,
            "random": self._random_state() if self.resume else None,
        }

    def _process(self) -> Generators:
        return Generators.of_process(self._device)

    def _random_state(self) -> StateDict:
        replay = self._replay
        replayed = None if replay is None else replay.state_dict(replay.place(), is_over=not self._is_in_pass)
        own = RankState(self._process().capture(), [replayed])._asdict()
        rank, world_size = self._ranks
        states = {rank: own}
        if self._exchange is not None:
            # The ranks may end a pass after different numbers of batches.
            batches = self._batches if self._is_in_pass else None
            states = self._exchange.collect((self.next_epoch, batches), rank, own)
        return run_state.to_store(states, world_size)

    def load_state_dict(self, state_dict: Any) -> None:
        """Make the next pass go on from ``state_dict``. With ``resume`` and Fabric, all ranks must call it."""
        self._reader.close()
        self._is_in_pass = False
        self._interrupted = None
        self._generators_for_pass = {}
        if not isinstance(state_dict, dict) or state_dict.get("format") != _FORMAT:
            self._load_loaders_state(state_dict)
            self._report_missing_random_state()
            return
        run_state.check_version(state_dict)
        if state_dict["loader"] is not None:
            self._load_loaders_state(state_dict["loader"])
        self.next_epoch = state_dict["epoch"]
        goes_on = state_dict["loader"] is not None
        if self.resume and state_dict["random"] is not None:
            goes_on |= self._load_random_state(state_dict["random"])
        else:
            self._report_missing_random_state()
        if state_dict["is_in_pass"] and goes_on:
            self._interrupted = state_dict
        elif state_dict["is_in_pass"]:
            self._leave_epoch(state_dict["batches"])

    def _load_loaders_state(self, state_dict: object) -> None:
        if not self._is_stateful:
            raise ValueError(f"this state is from a loader with a state of its own, and {self._source.name} has none")
        self._source.resumable().load_state_dict(state_dict)

    def _load_random_state(self, stored: StateDict) -> bool:
        """Return whether the loader is replayed."""
        rank, world_size = self._ranks
        gather = rank_exchange.gather if self._exchange is not None else lambda value: [value]
        state, losses = run_state.own_state(stored, rank, world_size, gather)
        (replayed,) = state.loaders
        if self._replay is not None and replayed is not None:
            self._replay.resume_from(replayed)
            self._replay.start_persistent_workers()
        losses += run_state.restore_generators(self._process(), state.generators)
        self._generators_for_pass = state.generators
        if self._fabric is None or not rank:
            run_state.warn_of_losses(losses)
        return self._replay is not None and replayed is not None

    def _report_missing_random_state(self) -> None:
        if self.resume:
            run_state.warn_of_losses(["the random generators, as the state was saved without resume=True"])

    def _leave_epoch(self, batches: int) -> None:
        """For a loader that cannot go on from the middle of a pass."""
        if batches == self._source.length(0):
            self.next_epoch += 1
        elif batches:
            warnings.warn(
                f"{self._source.name} has no state, so the interrupted epoch starts over. With "
                "Prefetcher(resume=True), later checkpoints go on from the next batch.",
                stacklevel=3,
            )
