"""The random state of a fit at the points that a checkpoint may resume from.

A checkpoint is often saved later than its point: after a step has failed, or after the last hooks of a stopped run.
"""

from dataclasses import dataclass
from typing import NamedTuple

from lit_prefetch._adapters import lightning_internals, torch_internals
from lit_prefetch._core.generators import Generators, States
from lit_prefetch._lightning.checkpoints.progress import FitProgress
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.trainer_view import TrainerView
from lit_prefetch._sources.replaying.replay import Place, Replay
from lit_prefetch._sources.replaying.run_state import RankState


@dataclass
class Snapshot:
    generators: States
    # One for each train loader. It is `None` for a loader that is not replayed.
    places: list[tuple[Replay, Place] | None]
    # These two are the same on all ranks.
    reload_epochs: tuple[float, float]
    # For each validation loader that has been made, whether its persistent workers are running.
    validation_workers: list[bool]
    _state: RankState | None = None

    def rank_state(self, is_between_passes: bool) -> RankState:
        """The first call must come before the loaders' next passes begin."""
        if self._state is None:
            self._state = RankState(self.generators, [])
            for entry in self.places:
                if entry is None:
                    self._state.loaders.append(None)
                else:
                    replay, place = entry
                    self._state.loaders.append(replay.state_dict(place, is_between_passes))
        return self._state


class _Point(NamedTuple):
    epoch: int
    step: int
    is_validation_due: bool = False


class Snapshots:
    def __init__(self, view: TrainerView, feeds: Feeds) -> None:
        self._view = view
        self._trainer = view.trainer
        self._feeds = feeds
        self._of_epoch: dict[_Point, Snapshot] = {}
        self._of_step: dict[_Point, Snapshot] = {}
        self._at_close: Snapshot | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._of_epoch or self._of_step)

    def note_epoch_start(self) -> None:
        """Only the first call for an epoch counts."""
        point = _Point(lightning_internals.epoch(self._trainer), 0)
        if point not in self._of_epoch:
            snapshot = self._take()
            snapshot.rank_state(FitProgress(point.epoch, 0).is_between_passes)
            self._of_epoch = {point: snapshot}

    def note_step(self, is_validation_due: bool) -> None:
        trainer = self._trainer
        step = lightning_internals.batches_in_epoch(trainer)
        # No checkpoint resumes from the middle of an accumulation.
        if step % trainer.accumulate_grad_batches == 0 or lightning_internals.is_last_batch(trainer):
            point = _Point(lightning_internals.epoch(trainer), step, is_validation_due)
            self._of_step = {point: self._take()}

    def end_with_latest_step(self) -> None:
        """If that step was the last of its epoch, the next epoch is to start from its snapshot."""
        if lightning_internals.is_last_batch(self._trainer):
            self._of_epoch = {_Point(point.epoch + 1, 0): snapshot for point, snapshot in self._of_step.items()}

    def note_close(self) -> None:
        self._at_close = self._take()

    def at(self, position: FitProgress, is_validation_due: bool) -> Snapshot:
        """If there is none for that point, the loop is at it now."""
        point = _Point(position.epoch, position.step, is_validation_due and position.step > 0)
        return self._of_step.get(point) or self._of_epoch.get(point) or self._at_close or self._take()

    def _take(self) -> Snapshot:
        generators = Generators.of_process(self._trainer.strategy.root_device).capture()
        untrained = self._view.untrained_batches()
        replays = [wrapped.replay for wrapped in self._feeds.of("train")]
        places = [None if replay is None else (replay, replay.place(untrained)) for replay in replays]
        workers = [torch_internals.has_running_workers(wrapped.loader) for wrapped in self._feeds.of("val")]
        return Snapshot(generators, places, lightning_internals.reload_epochs(self._trainer), workers)
