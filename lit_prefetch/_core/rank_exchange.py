"""Gather values from the ranks, with a collective or through the job's store."""

import math
import pickle
import sys
import time
import uuid
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lit_prefetch._adapters.torch_internals import job_store
from lit_prefetch._core.errors import log

_PATIENCE = 30.0
# After an error the other ranks most likely never come, and the job may be killed soon.
_SHORT_PATIENCE = 5.0
_POLL_SECONDS = 0.005
# Torch's store refuses a value of over 8 MB.
_CHUNK_BYTES = 4 << 20


def has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather(value: object) -> list[Any]:
    """Return each rank's value, in rank order. Unlike a ``RankExchange``, this is a collective."""
    if not has_several_ranks():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_through_store(topic: str, value: object) -> list[Any]:
    """Return each rank's value on rank 0, which waits for them all, and elsewhere only the rank's own."""
    if dist.get_rank():
        _send(f"{topic}/{dist.get_rank()}", value)
        return [value]
    return [value, *(_take(f"{topic}/{rank}") for rank in range(1, dist.get_world_size()))]


class RankExchange:
    """Brings each rank's state to rank 0 for a checkpoint, and never waits long for a rank. Making one is a collective.

    A collective would hang where only some ranks save, as after an error. So the states go through the job's store.
    """

    def __init__(self) -> None:
        self._prefix = gather(f"lit_prefetch/{uuid.uuid4()}")[0]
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
