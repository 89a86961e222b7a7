"""The random state of a whole job: each rank's generators, and its replays. See ``docs/formats.md``."""

from typing import NamedTuple

from lit_prefetch._rng.generators import Generators, States
from lit_prefetch._user_loader.replay.replay import StateDict, position_only
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.ranks import Gather

VERSION = 1


class RankState(NamedTuple):
    """The names of the fields are keys of the stored state."""

    generators: States
    # One for each loader. It is `None` for a loader that is not replayed.
    loaders: list[StateDict | None]
    # The rest are for a trainer. The first is what its checkpoints leave out of its own state.
    trainer: StateDict | None = None
    # Those of the train loaders that have a state. Rank 0's are elsewhere in the checkpoint.
    state_dicts: list[object] | None = None


def to_store(states: dict[int, StateDict], world_size: int) -> StateDict:
    # A tuple, because torch.distributed.checkpoint would load only those keys of a dict that a new run has too.
    return {"version": VERSION, "world_size": world_size, "ranks": tuple(states.items())}


def check_version(stored: StateDict) -> None:
    if stored.get("version") != VERSION:
        raise ValueError(
            f"this resume state has version {stored.get('version')!r}, and this lit_prefetch reads version {VERSION}; "
            "upgrade lit_prefetch"
        )


def any_rank(stored: StateDict) -> RankState:
    _, state = stored["ranks"][0]
    return RankState(**state)


def own_state(stored: StateDict, rank: int, world_size: int, gather: Gather) -> tuple[RankState, list[str]]:
    """Return this rank's state, and what it lacks. A collective.

    If any rank's state is missing, none is used. Ranks often draw one order and divide it, so they must stay alike.
    """
    states = dict(stored["ranks"])
    missing = [other for other in gather(None if rank in states else rank) if other is not None]
    if stored["world_size"] != world_size:
        cause = f"the checkpoint is from {stored['world_size']} ranks, and there are now {world_size}"
    elif missing:
        cause = f"the checkpoint lacks the state of rank {missing[0]}"
    else:
        return RankState(**states[rank]), []
    positions = [None if loader is None else position_only(loader) for loader in any_rank(stored).loaders]
    lost = "the random generators"
    if any(positions):
        lost += ", and the loaders' draws and any order that follows from them"
    return RankState({}, positions, any_rank(stored).trainer), [f"{lost}, as {cause}"]


def restore_generators(generators: Generators, states: States) -> list[str]:
    """Return what could not be restored."""
    generators.restore(states)
    others = sorted(generators.names ^ states.keys()) if states else []
    return [f"the {name} generator, as the run has moved to another kind of device" for name in others]


def describe_losses(losses: list[str]) -> str:
    return f"The resumed run may differ from an unbroken one. These could not be restored: {'; '.join(losses)}."


def warn_of_losses(losses: list[str]) -> None:
    if losses:
        warn(describe_losses(losses))
