"""The random state and the logged values of a fit, at the points that a checkpoint may resume from.

A checkpoint is often saved later than its point: after a step has failed, or after the last hooks of a stopped run.
"""

from dataclasses import dataclass
from typing import Any

from lit_prefetch._adapters import lightning_internals, torch_internals
from lit_prefetch._adapters.lightning_results import LoggedValues
from lit_prefetch._lightning.checkpoints.epoch_start import Flags, read_flags
from lit_prefetch._lightning.checkpoints.progress import FitProgress
from lit_prefetch._lightning.checkpoints.rewinding import Rewinding
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.run import Run
from lit_prefetch._rng.generators import Generators, as_states
from lit_prefetch._user_loader.replay.own_state import AnyReplay
from lit_prefetch._user_loader.replay.run_state import RankState


@dataclass
class Snapshot:
    raw_states: dict[str, object]
    # One for each train loader. It is `None` for a loader that is not replayed.
    places: list[tuple[AnyReplay, Any] | None]
    # These two are the same on all ranks.
    reload_epochs: tuple[float, float]
    # For each validation loader that has been made, whether its persistent workers are running.
    validation_workers: list[bool]
    logged: dict[str, Any] | None
    _state: RankState | None = None

    def rank_state(self, is_between_passes: bool) -> RankState:
        """The first call must come before the loaders' next passes begin."""
        if self._state is None:
            self._state = RankState(as_states(self.raw_states), [])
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
    def __init__(self, run: Run, feeds: Feeds, logged: LoggedValues | None) -> None:
        self._logged = logged
        self._run = run
        self._trainer = run.trainer
        self._feeds = feeds
        self._of_epoch: dict[_Point, Snapshot] = {}
        self._of_step: dict[_Point, Snapshot] = {}
        self._at_close: Snapshot | None = None
        self._generators = Generators({})
        self._replays: list[AnyReplay | None] = []
        self._validation_loaders: list[object] = []
        # As the script had them before the first epoch.
        self._first_flags: Flags | None = None
        # The latest epoch, and how things stood before its hooks.
        self._epoch_start: tuple[int, dict[str, Any]] | None = None
        self._rewinding: Rewinding | None = None
        self._before_accumulation: tuple[_Point, dict[str, Any]] | None = None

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

    def record_first_flags(self) -> None:
        if self._first_flags is None:
            self._first_flags = read_flags(self._trainer.lightning_module)

    def record_before_hooks(self, epoch: int) -> None:
        self._epoch_start = (epoch, self._start_of_epoch_now())

    def before_hooks(self, epoch: int) -> dict[str, Any]:
        """Return what the epoch's ``on_train_epoch_start`` began with. If it has not begun, the loop is there now."""
        if self._epoch_start is not None and self._epoch_start[0] == epoch:
            return self._epoch_start[1]
        return self._start_of_epoch_now()

    def _start_of_epoch_now(self) -> dict[str, Any]:
        """It has only the flags that have changed, so the others follow the resuming script."""
        first = self._first_flags or {}
        flags = read_flags(self._trainer.lightning_module)
        return {
            "generators": Generators.of_process(self._trainer.strategy.root_device).capture(),
            "flags": {key: value for key, value in flags.items() if first.get(key) != value},
        }

    def record_first_step(self, position: FitProgress) -> None:
        """Call after the epoch's hooks, which may change the accumulation and the module's buffers."""
        self._rewinding = Rewinding(self._trainer)
        self._before_accumulation = None
        self._record_before_accumulation((position.epoch, position.step))

    def before_accumulation(self, position: FitProgress) -> dict[str, Any] | None:
        recorded = self._before_accumulation
        return recorded[1] if recorded is not None and recorded[0] == (position.epoch, position.step) else None

    def record_step(self) -> None:
        trainer = self._trainer
        epoch, step = lightning_internals.epoch_and_step(trainer)
        # No checkpoint resumes from the middle of an accumulation.
        if step % trainer.accumulate_grad_batches == 0 or lightning_internals.is_last_batch(trainer):
            self._of_step = {(epoch, step): self._take()}
            self._record_before_accumulation((epoch, step))

    def _record_before_accumulation(self, point: _Point) -> None:
        if self._trainer.accumulate_grad_batches > 1 and self._rewinding is not None:
            self._before_accumulation = (point, self._rewinding.capture())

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
        if self._logged is not None:
            self._logged.read_this_step()
        return self._take()

    def _take(self) -> Snapshot:
        places: list[tuple[AnyReplay, Any] | None] = []
        for replay in self._replays:
            places.append(None if replay is None else (replay, replay.place(self._run.untrained_batches())))
        workers = list(map(torch_internals.has_running_workers, self._validation_loaders))
        logged = None if self._logged is None else self._logged.capture()
        reload_epochs = lightning_internals.reload_epochs(self._trainer)
        return Snapshot(self._generators.capture_raw(), places, reload_epochs, workers, logged)
