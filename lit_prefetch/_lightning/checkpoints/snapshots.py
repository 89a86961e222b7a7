"""The random state of a fit at the points that a checkpoint may resume from.

A checkpoint is often saved later than its point: after a step has failed, or after the last hooks of a stopped run.
"""

from dataclasses import dataclass

from lit_prefetch._adapters import lightning_internals, torch_internals
from lit_prefetch._lightning.checkpoints.progress import FitProgress
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.run import Run
from lit_prefetch._rng.generators import Generators, States
from lit_prefetch._user_loader.replay.replay import Replay, ReplayMark
from lit_prefetch._user_loader.replay.run_state import RankState


@dataclass
class Snapshot:
    generators: States
    # One for each train loader. It is `None` for a loader that is not replayed.
    places: list[tuple[Replay, ReplayMark] | None]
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


# An epoch, and a step in it.
_Point = tuple[int, int]


class Snapshots:
    def __init__(self, run: Run, feeds: Feeds) -> None:
        self._run = run
        self._trainer = run.trainer
        self._feeds = feeds
        self._of_epoch: dict[_Point, Snapshot] = {}
        self._of_step: dict[_Point, Snapshot] = {}
        self._at_close: Snapshot | None = None
        self._generators = Generators({})
        self._replays: list[Replay | None] = []
        self._validation_loaders: list[object] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._generators.names)

    def find_loaders(self) -> None:
        """Call whenever the trainer may have made new ones."""
        self._generators = Generators.of_process(self._trainer.strategy.root_device)
        self._replays = [wrapped.replay for wrapped in self._feeds.of("train")]
        self._validation_loaders = [wrapped.loader for wrapped in self._feeds.of("val")]

    def record_epoch_start(self) -> None:
        """Only the first call for an epoch counts."""
        epoch = lightning_internals.epoch(self._trainer)
        if (epoch, 0) not in self._of_epoch:
            self.find_loaders()
            snapshot = self._take()
            snapshot.rank_state(FitProgress(epoch, 0).is_between_passes)
            self._of_epoch = {(epoch, 0): snapshot}

    def record_step(self) -> None:
        trainer = self._trainer
        epoch, step = lightning_internals.epoch_and_step(trainer)
        # No checkpoint resumes from the middle of an accumulation.
        if step % trainer.accumulate_grad_batches == 0 or lightning_internals.is_last_batch(trainer):
            self._of_step = {(epoch, step): self._take()}

    def forget_step(self) -> None:
        """Call after a validation. A checkpoint at this step now resumes after that."""
        self._of_step.pop(lightning_internals.epoch_and_step(self._trainer), None)

    def end_with_latest_step(self) -> None:
        """If that step was the last of its epoch, the next epoch is to start from its snapshot."""
        if lightning_internals.is_last_batch(self._trainer):
            self._of_epoch = {(epoch + 1, 0): snapshot for (epoch, _), snapshot in self._of_step.items()}

    def record_close(self) -> None:
        self.find_loaders()
        self._at_close = self._take()

    def at(self, position: FitProgress) -> Snapshot:
        """If there is none for that point, the loop is at it now."""
        point = (position.epoch, position.step)
        snapshot = self._of_step.get(point) or self._of_epoch.get(point) or self._at_close
        if snapshot is not None:
            return snapshot
        self.find_loaders()
        return self._take()

    def _take(self) -> Snapshot:
        places: list[tuple[Replay, ReplayMark] | None] = []
        for replay in self._replays:
            places.append(None if replay is None else (replay, replay.place(self._run.untrained_batches())))
        workers = list(map(torch_internals.has_running_workers, self._validation_loaders))
        return Snapshot(self._generators.capture(), places, lightning_internals.reload_epochs(self._trainer), workers)
