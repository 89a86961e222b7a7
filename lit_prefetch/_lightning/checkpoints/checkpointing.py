"""What the trainer's checkpoints hold of the train loaders and of the random generators, and when it is restored."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lit_prefetch._adapters import lightning_internals, torch_internals
from lit_prefetch._lightning.checkpoints import progress, resume
from lit_prefetch._lightning.checkpoints.resume import Resume
from lit_prefetch._lightning.checkpoints.snapshots import Snapshots
from lit_prefetch._lightning.checkpoints.trained_state import TrainedState
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import Wrapped
from lit_prefetch._lightning.run import Run
from lit_prefetch._prefetch.source import Cursor
from lit_prefetch._rng.generators import Generators
from lit_prefetch._user_loader.replay import run_state
from lit_prefetch._user_loader.replay.replay import StateDict
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.iterators import length_of
from lit_prefetch._utils.ranks import RankExchange


def _restore_random_state(resume: Resume, feeds: Feeds, run: Run) -> None:
    """Call where the loop is at the checkpoint's point. A collective."""
    trainer = run.trainer
    stored = resume.random_state
    assert stored is not None
    resume.random_state = None
    state, losses = run_state.own_state(stored, trainer.global_rank, trainer.world_size, run.ranks.gather)

    if stored["validation_workers"]:
        lightning_internals.set_up_validation(trainer)
        feeds.start_validation_workers(stored["validation_workers"])
    if feeds.options.resume:
        losses += _resume_loaders(resume, feeds.of("train"), state.loaders)
    if resume.has_replays:
        lightning_internals.set_reload_epochs(trainer, *stored["reload_epochs"])
        if not resume.progress.is_between_passes:
            lightning_internals.restart_train_iterator(trainer)
        elif not resume.progress.step:
            lightning_internals.start_iterator_as_usual(trainer)
    losses += run_state.restore_generators(Generators.of_process(trainer.strategy.root_device), state.generators)
    if trainer.is_global_zero:
        _report_losses(losses, feeds)


def _report_losses(losses: list[str], feeds: Feeds) -> None:
    """Only ``resume=True`` promises a warning. A DataModule's batches do not depend on any of this."""
    if feeds.options.resume:
        run_state.warn_of_losses(losses)
    elif losses:
        log.warning("lit_prefetch: %s", run_state.describe_losses(losses))


def _resume_loaders(resume: Resume, loaders: list[Wrapped], states: list[StateDict | None]) -> list[str]:
    """Return what is lost, other than what each replay reports itself."""
    if len(states) != len(loaders):
        return [f"the train loaders' order and draws, as there were {len(states)} and are now {len(loaders)}"]
    losses = []
    for wrapped, state in zip(loaders, states, strict=True):
        name = wrapped.source.name
        if wrapped.replay is None:
            if _has_draws_outside_its_state(wrapped, resume):
                losses.append(f"{name}: the random draws that its own state_dict leaves out, if it makes any")
        elif state is None:
            losses.append(f"{name}: its order and draws, as the checkpoint was saved without resume=True")
        else:
            wrapped.replay.resume_from(state)
            wrapped.replay.start_persistent_workers()
    return losses


def _has_draws_outside_its_state(wrapped: Wrapped, resume: Resume) -> bool:
    """Whether a user's loader with a state of its own may draw where the process's generators do not reach."""
    loader = wrapped.loader
    if wrapped.capabilities.has_cursor:
        return False
    if not resume.point.mid_epoch:
        return bool(getattr(loader, "persistent_workers", False))
    # Lightning had already taken the next batch of an unsized loader.
    return bool(getattr(loader, "num_workers", 0)) or length_of(loader) is None


class _SaveHook:
    """Stands for the method that makes a checkpoint. Unlike a callback, it stays for a save after ``fit``."""

    def __init__(self, stock: Callable[..., dict[str, Any]], save: Callable[[dict[str, Any]], None]) -> None:
        self.stock = stock
        self._save = save

    def __call__(self, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = self.stock(weights_only)
        if not weights_only:
            self._save(checkpoint)
        return checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the trainer gets Lightning's own method.
        return partial, (self.stock,)


class Checkpointing:
    def __init__(self, run: Run, feeds: Feeds) -> None:
        self._run = run
        self._trainer = run.trainer
        self._feeds = feeds
        self._snapshots = Snapshots(run, feeds)
        self._exchange: RankExchange | None = None
        # How many train batches there had been at the end of the latest validation.
        self._validated_after: int | None = None
        # Whether the latest validation was one that an unbroken run makes too.
        self._was_validation_scheduled = False
        # Whether a validation was still to follow the last step, at the end of the run.
        self._was_validation_due = False
        # Whether Lightning iterated the train loaders before it loaded the checkpoint.
        self._loaders_came_first = False
        # How many train batches there had been at the end of the run.
        self._closed_after: int | None = None
        # After a run that ended well, Lightning's own record of the loop and the loaders is right.
        self._needs_correcting = True

    @property
    def keeps_random_state(self) -> bool:
        is_wanted = self._feeds.options.resume or self._feeds.options.has_datamodule
        return is_wanted and lightning_internals.has(self._trainer, lightning_internals.RESUME)

    @property
    def _resumes_inside_epoch(self) -> bool:
        resumed = self._run.resume
        return resumed is not None and resumed.is_aligned and resumed.progress.step > 0

    def _trained_states(self) -> list[TrainedState]:
        return [feed.trained for feed in self._feeds.running("train") if feed.trained is not None]

    def _is_validation_due(self) -> bool:
        if self._validated_after == lightning_internals.batches_processed(self._trainer):
            return False
        if self._run.is_closed:
            return self._was_validation_due
        return lightning_internals.validation_follows(self._trainer)

    # Following the loop

    def before_epoch(self) -> None:
        if self._exchange is None and self._run.ranks.available and torch_internals.has(torch_internals.JOB_STORE):
            self._exchange = RankExchange()
        if not self._resumes_inside_epoch:
            self._restore()
            self._snapshots.record_epoch_start()

    def before_first_step(self) -> None:
        if self._resumes_inside_epoch:
            self._restore()
        if self.keeps_random_state:
            self._snapshots.find_loaders()
            if self._resumes_inside_epoch:
                self.after_step()

    def after_step(self) -> None:
        self._was_validation_scheduled = False
        self._snapshots.record_step()

    def record_validation_start(self) -> None:
        self._was_validation_scheduled = self._trainer.state.fn == "fit" and self._is_validation_due()

    def record_validation_end(self) -> None:
        self._validated_after = lightning_internals.batches_processed(self._trainer)
        if self._was_validation_scheduled:
            self._snapshots.forget_step()

    def after_validation(self) -> None:
        """Call after each step's validation, or where it would have been."""
        trainer = self._trainer
        if self._was_validation_scheduled:
            self._snapshots.find_loaders()
            self.after_step()
        elif trainer.should_stop and self._validated_after == lightning_internals.batches_processed(trainer):
            # A run validates when it stops early. An unbroken one would not, so those draws are left out.
            self._snapshots.end_with_latest_step()

    def after_epoch(self) -> None:
        self._snapshots.record_epoch_start()

    def record_close(self, failed: bool) -> None:
        """Call while the run is still open."""
        trainer = self._trainer
        self._was_validation_due = self._is_validation_due()
        self._closed_after = lightning_internals.batches_processed(trainer)
        self._needs_correcting = failed or (trainer.should_stop and trainer.accumulate_grad_batches > 1)
        if self._snapshots.has_begun:
            self._snapshots.record_close()

    # Saving

    def start_saving(self) -> None:
        if lightning_internals.has(self._trainer, lightning_internals.RESUME):
            self.forget_earlier_fit()
            owner, name = lightning_internals.checkpoint_maker(self._trainer)
            setattr(owner, name, _SaveHook(getattr(owner, name), self._save))

    def forget_earlier_fit(self) -> None:
        owner, name = lightning_internals.checkpoint_maker(self._trainer)
        present = getattr(owner, name, None)
        if isinstance(present, _SaveHook):
            setattr(owner, name, present.stock)

    def _save(self, checkpoint: dict[str, Any]) -> None:
        fit_loop = resume.fit_state(checkpoint)
        has_trained_since = self._closed_after not in (None, lightning_internals.batches_processed(self._trainer))
        if not fit_loop or has_trained_since:
            return
        if self._needs_correcting:
            self._save_loaders(checkpoint, fit_loop)
        resumed = self._run.resume
        if resumed is not None and resumed.random_state is not None:  # It has not been restored yet.
            checkpoint[resume.RANDOM_KEY] = resumed.random_state
        elif self._snapshots.has_begun:
            checkpoint[resume.RANDOM_KEY] = self._random_state(fit_loop)

    def _save_loaders(self, checkpoint: dict[str, Any], fit_loop: dict[str, Any]) -> None:
        saved = [state for state in self._trained_states() if state.is_saved]
        if not saved and not self.keeps_random_state:
            return
        batches_back = progress.rewind_to_optimizer_step(fit_loop, self._trainer.accumulate_grad_batches)
        if self._is_validation_due() and not batches_back:
            progress.set_validation_due(fit_loop)
        if saved:
            state_dicts = [state.state_dict(batches_back) for state in saved]
            resume.store(checkpoint, state_dicts, self._feeds.options.has_datamodule)

    def _random_state(self, fit_loop: dict[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        position = progress.read(fit_loop)
        is_validation_due = progress.is_validation_due(fit_loop)
        snapshot = self._snapshots.at(position)
        own = snapshot.rank_state(position.is_between_passes)._asdict()
        states = {trainer.global_rank: own}
        if self._exchange is not None:
            point = (position.epoch, position.step, is_validation_due)
            states = self._exchange.collect(point, trainer.global_rank, own)
        return {
            **run_state.to_store(states, trainer.world_size),
            "reload_epochs": snapshot.reload_epochs,
            "validation_workers": snapshot.validation_workers,
        }

    # Resuming

    def load(self, checkpoint: dict[str, Any], is_from_tuner: bool) -> None:
        fit_loop = resume.fit_state(checkpoint)
        if not fit_loop:
            return
        self._run.resume = resume.Resume(checkpoint, fit_loop, self._feeds.options, is_from_tuner)
        self._validated_after = progress.validated_after(fit_loop)
        self._loaders_came_first = bool(self._feeds.of("train"))

    def align_loop(self) -> None:
        """At the start of training: make the loop go on from where the loaders do."""
        trainer = self._trainer
        resumed = self._run.resume
        if resumed is None:
            return
        if trainer.is_global_zero and not resumed.is_from_tuner:
            self._say_what_is_missing(resumed)
        if not resumed.is_aligned:
            return
        stored_step = resumed.progress.step
        restored = [state.restored() for state in self._trained_states()]
        if not stored_step:
            lightning_internals.begin_epoch_afresh(trainer)
        elif len(restored) == 1 and isinstance(restored[0], Cursor) and not resumed.progress.is_over:
            # At another global batch size, the same sample has another step number.
            resumed.step = int(min(restored[0].step, trainer.num_training_batches))
            lightning_internals.shift_batch_index(trainer, resumed.step - stored_step)
        if self._loaders_came_first or resumed.step != stored_step:
            lightning_internals.restart_train_iterator(trainer)

    def _say_what_is_missing(self, resumed: resume.Resume) -> None:
        stateless = [wrapped.source.name for wrapped in self._feeds.of("train") if not wrapped.capabilities.stateful]
        if stateless and resumed.point.mid_epoch and not self._feeds.options.resume:
            self._run.notices.resume_option(stateless[0])
        if self.keeps_random_state and resumed.random_state is None:
            lost = "the random generators"
            if stateless:
                lost += f", and the order and draws of {', '.join(stateless)}"
            _report_losses([f"{lost}, as the checkpoint was saved without them"], self._feeds)

    def _restore(self) -> None:
        resumed = self._run.resume
        if resumed is not None and resumed.random_state is not None:
            _restore_random_state(resumed, self._feeds, self._run)
