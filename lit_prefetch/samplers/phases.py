"""The weights that a ``Mixture`` has had in a run. How far each source has run follows from them."""

from typing import NamedTuple


class Blend(NamedTuple):
    """The arguments of a ``Mixture`` that decide which source a step takes."""

    weights: dict[str, float]
    keep_order: bool
    steps_per_epoch: int | None


class Phase(NamedTuple):
    blend: Blend
    # The epoch and the step before which it ended. It began where the phase before it ended.
    end: tuple[int, int]


class Phases(NamedTuple):
    ended: tuple[Phase, ...] = ()
    # That of the latest batch.
    current: Blend | None = None

    def going_on(self, blend: Blend, epoch: int, step: int) -> "Phases":
        """Return the phases of a run that goes on from a point with ``blend``."""
        point = (epoch, step)
        ended = [Phase(phase.blend, min(phase.end, point)) for phase in self.ended]
        if self.current is not None and self.current != blend:
            ended.append(Phase(self.current, point))
        return Phases(tuple(ended), blend)


class PhaseLog:
    """It outlives a loader that the trainer reloads."""

    def __init__(self) -> None:
        self.phases = Phases()
