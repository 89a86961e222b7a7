"""Every exchange between ranks, other than a ``broadcast`` of the strategy or of Fabric.

They use the job's own process group and store: a second group, over gloo, fails to connect on many NCCL clusters.
"""

import math
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lit_prefetch._adapters.torch_internals import JOB_STORE, has, job_store, new_store_connection
from lit_prefetch._utils.errors import log

# A collective: it returns each rank's value, in rank order.
Gather = Callable[[Any], list[Any]]

_PATIENCE = 30.0
# After an error the other ranks most likely never come, and the job may be killed soon.
_SHORT_PATIENCE = 5.0
_POLL_SECONDS = 0.005
# Torch's store refuses a value of over 8 MB.
_CHUNK_BYTES = 4 << 20
_YES = 1 << 24
_SIGNAL_POLL_SECONDS = 0.02
# A larger job polls less often, so that the store gets no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 16


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)


def has_several_ranks() -> bool:
    return has_process_group() and dist.get_world_size() > 1


def gather(value: object, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Return each rank's value, in rank order. Unlike a ``RankExchange``, this is a collective."""
    if not has_several_ranks():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _new_prefix(collective: Gather) -> str:
    return str(collective(f"lit_prefetch/{uuid.uuid4()}")[0])


def gather_through_store(topic: str, value: object) -> list[Any]:
    """Return each rank's value on rank 0, which waits for them all, and elsewhere only the rank's own."""
    if dist.get_rank():
        _send(f"{topic}/{dist.get_rank()}", value)
        return [value]
    return [value, *(_take(f"{topic}/{rank}") for rank in range(1, dist.get_world_size()))]


def has_store() -> bool:
    return has_process_group() and has(JOB_STORE)


def first_proposal(key: str, proposal: str, replaced: str = "") -> str:
    """Return what the first rank to come proposed in place of ``replaced``. It waits for no rank."""
    return str(job_store().compare_set(key, replaced, proposal).decode())


def count_arrival(key: str) -> int:
    """Return how many calls with this key there have been on all ranks, with this one. It waits for no rank."""
    return int(job_store().add(key, 1))


class RankExchange:
    """Brings each rank's state to rank 0 for a checkpoint, and never waits long for a rank. Making one is a collective.

    A collective would hang where only some ranks save, as after an error. So the states go through the job's store.
    """

    def __init__(self) -> None:
        self._prefix = _new_prefix(gather)
        # The point of the latest checkpoint, and how many have been saved there.
        self._point: object = None
        self._saves = 0
        self._has_waited_in_vain = False

    def collect(self, point: object, rank: int, state: object) -> dict[int, Any]:
        """Return the states by rank: on rank 0 all that arrive for the same ``point``, and elsewhere its own."""
        states = {rank: state}
        if not has_several_ranks():
            return states
        self._saves = self._saves + 1 if point == self._point else 1
        self._point = point
        topic = f"{self._prefix}/{point}/{self._saves}"
        with suppress(RuntimeError):  # The rank that held the store has ended.
            if rank:
                _send(f"{topic}/{rank}", state)
            else:
                states |= self._receive_all(topic)
        return states

    def _receive_all(self, topic: str) -> dict[int, object]:
        is_urgent = self._has_waited_in_vain or sys.exc_info()[1] is not None
        patience = _SHORT_PATIENCE if is_urgent else _PATIENCE
        deadline = time.monotonic() + patience
        states = {}
        missing = []
        for rank in range(1, dist.get_world_size()):
            if _arrives(f"{topic}/{rank}", deadline):
                states[rank] = _take(f"{topic}/{rank}")
            else:
                missing.append(rank)
        if missing:
            self._has_waited_in_vain = True
            log.warning(
                "lit_prefetch: this checkpoint lacks the random state of %d of the ranks, such as rank %d. They did "
                "not save at the same step within %g s.",
                len(missing),
                missing[0],
                patience,
            )
        return states


def _send(key: str, state: object) -> None:
    store = job_store()
    data = pickle.dumps(state)
    chunks = math.ceil(len(data) / _CHUNK_BYTES)
    for number in range(chunks):
        store.set(f"{key}/{number}", data[number * _CHUNK_BYTES : (number + 1) * _CHUNK_BYTES])
    store.set(key, str(chunks))


def _arrives(key: str, deadline: float) -> bool:
    while not job_store().check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _take(key: str) -> object:
    store = job_store()
    chunk_keys = [f"{key}/{number}" for number in range(int(store.get(key)))]
    data = b"".join(map(store.get, chunk_keys))
    for used in (key, *chunk_keys):
        store.delete_key(used)
    return pickle.loads(data)


def check_shapes_for_all_gather(tensor: torch.Tensor, group: "dist.ProcessGroup | None") -> None:
    """With unequal shapes, the backends return junk or abort the process. A collective."""
    shapes = gather(list(tensor.shape), group)
    sizes = [math.prod(shape) for shape in shapes]
    if len(set(sizes)) > 1:
        other = next(rank for rank, size in enumerate(sizes) if size != sizes[0])
        raise ValueError(
            f"all_gather needs tensors of one size, but rank 0 has {shapes[0]} and rank {other} has {shapes[other]}. "
            "lit_prefetch serves each sample once, so the ranks' shares of a dataset can differ. Pass pad_ranks=True "
            "to the PrefetchDataModule or the Loader to repeat samples as DistributedSampler does, or gather with "
            "torchmetrics' CatMetric or torch.distributed.all_gather_object."
        )


class Collectives:
    def __init__(self, device: torch.device, is_alone: bool = False) -> None:
        """``is_alone`` is for a trainer on one device, which may well run on one rank of a larger job."""
        self._is_alone = is_alone
        self._device = device
        self._votes = 0
        self._last_topic: str | None = None

    @property
    def available(self) -> bool:
        return not self._is_alone and has_several_ranks()

    def gather(self, value: Any) -> list[Any]:
        return gather(value) if self.available else [value]

    def prepare_last_gather(self) -> None:
        """A collective."""
        if self.available and has(JOB_STORE):
            self._last_topic = f"{self.key_prefix}/last"

    def last_gather(self, value: object) -> list[Any]:
        """Gather on rank 0 alone, through the store, so that no other rank waits."""
        return [value] if self._last_topic is None else gather_through_store(self._last_topic, value)

    def is_first(self) -> bool:
        """Whether no other rank has asked since ``prepare_last_gather``. It waits for none."""
        return self._last_topic is None or count_arrival(f"{self._last_topic}/first") == 1

    def vote(self, yes: bool) -> tuple[bool, bool]:
        """Whether any rank says yes, and whether all do."""
        if self._device.type == "cpu" or not has(JOB_STORE):
            count = torch.tensor([int(yes)], device=self._device)
            dist.all_reduce(count)
            total = int(count.item())
        else:
            total = self._count_on_hosts(yes)
        return total > 0, total == dist.get_world_size()

    def _count_on_hosts(self, yes: bool) -> int:
        """Count the votes in the job's store. Reading a sum from the device would wait for all its queued work."""
        self._votes += 1
        store = job_store()
        key = f"{self.key_prefix}/{self._votes}"
        # One counter holds two sums: the voters in its low bits, and the yes votes above them.
        yes_votes, voters = divmod(store.add(key, 1 + _YES if yes else 1), _YES)
        if voters == dist.get_world_size():
            store.set(f"{key}/sum", str(yes_votes))
            if self._votes > 1:  # Every rank has read the vote before this one.
                previous = f"{self.key_prefix}/{self._votes - 1}"
                store.delete_key(previous)
                store.delete_key(f"{previous}/sum")
        return int(store.get(f"{key}/sum"))

    @cached_property
    def key_prefix(self) -> str:
        """The start of our keys in the store, which is the same on all ranks. The first use is a collective."""
        return _new_prefix(self.gather)


class _Decision(NamedTuple):
    point: int
    signals: set[int]


class StopAgreement:
    """Ranks agree on one point at which to act on a signal. Until a signal comes, no rank waits for another.

    All ranks pass the same points, but not at the same time.
    When any rank has a signal, each proposes the first point that it is sure not to have passed. The latest one wins.
    A thread makes the proposal, as the training thread may be in a collective with a rank that waits for the decision.
    """

    def __init__(self, prefix: str, signals: set[int]) -> None:
        """``prefix`` is the same on all ranks. ``signals`` are this rank's, and its signal handler adds to them."""
        self._prefix = prefix
        self._signals = signals
        # A connection serves one request at a time, and the training thread may be waiting in one.
        self._store = new_store_connection()
        self._world_size = dist.get_world_size()
        self._poll_seconds = _SIGNAL_POLL_SECONDS * max(1, self._world_size / _RANKS_AT_FULL_RATE)
        self._point = 0
        # How many decisions have been acted on.
        self._round = 0
        self._has_proposed = False
        self._decision: _Decision | None = None
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lit_prefetch-signals", daemon=True)
        self._thread.start()

    @property
    def _key(self) -> str:
        return f"{self._prefix}/signals/{self._round}"

    def pass_point(self) -> Collection[int]:
        """Take out the signals that all ranks act on here. It raises ``RuntimeError`` if a rank is gone."""
        self._point += 1
        if not self._signals and not self._has_proposed:
            return ()
        with self._lock:
            self._propose(ahead=0)
            if self._decision is None:
                self._decision = self._wait_for_decision()
            decision = self._decision
            if self._point < decision.point:
                return ()
            self._round += 1
            self._has_proposed = False
            self._decision = None
            self._signals -= decision.signals
            return decision.signals

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(_PATIENCE)

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The rank that held the store has ended.
            while not self._is_closed.wait(self._poll_seconds):
                with self._lock:
                    if self._signals or self._store.check([self._key]):
                        self._propose(ahead=1)

    def _propose(self, ahead: int) -> None:
        if self._has_proposed:
            return
        # Set the flag before reading the point. The training thread then sees the flag at any later point.
        self._has_proposed = True
        numbers = (self._point + ahead, *self._signals)
        self._store.append(self._key, " ".join(f"{number:d}" for number in numbers) + "\n")

    def _wait_for_decision(self) -> _Decision:
        deadline = time.monotonic() + _PATIENCE
        while len(lines := self._store.get(self._key).splitlines()) < self._world_size:
            if time.monotonic() > deadline:
                raise RuntimeError(f"only {len(lines)} of {self._world_size} ranks answered within {_PATIENCE:g} s")
            time.sleep(self._poll_seconds)
        proposals = [list(map(int, line.split())) for line in lines]
        signals = {number for _, *numbers in proposals for number in numbers}
        return _Decision(max(point for point, *_ in proposals), signals)
