"""Follow a fit, so that each of its checkpoints holds all that it takes to go on from that point."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lit_prefetch._adapters import lightning_callbacks, lightning_internals, torch_internals
from lit_prefetch._adapters.lightning_results import LOGGED_VALUES, LoggedValues
from lit_prefetch._adapters.patching import StandIn
from lit_prefetch._lightning.checkpoints import progress, resume
from lit_prefetch._lightning.checkpoints.progress import FitProgress
from lit_prefetch._lightning.checkpoints.restoring import Restoring, report_losses
from lit_prefetch._lightning.checkpoints.rewinding import running_statistics
from lit_prefetch._lightning.checkpoints.snapshots import Snapshot, Snapshots
from lit_prefetch._lightning.checkpoints.trained_state import TrainedState
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.run import Run
from lit_prefetch._prefetch.source import Cursor
from lit_prefetch._user_loader.replay import run_state
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.ranks import RankExchange


def _on_host(values: Any) -> Any:
    return apply_to_collection(values, torch.Tensor, lambda tensor: tensor.detach().cpu())


class Checkpointing:
    def __init__(self, run: Run, feeds: Feeds) -> None:
        self._run = run
        self._trainer = run.trainer
        self._feeds = feeds
        can_log = run.trainer.state.fn == "fit" and lightning_internals.has(run.trainer, LOGGED_VALUES)
        self._logged = LoggedValues(run.trainer) if can_log else None
        self._snapshots = Snapshots(run, feeds, self._logged)
        self.averaged_weights = lightning_callbacks.AveragedWeights()
        self._exchange: RankExchange | None = None
        # The hooks of checkpoint callbacks that wait for the module's own.
        self._postponed: list[Callable[[], None]] = []
        # The latest epoch whose `on_train_epoch_start` has run.
        self._begun_epoch: int | None = None
        # How many train batches there had been at the end of the latest validation, and of the latest whole step.
        self._validated_after: int | None = None
        self._finished_after: int | None = None
        # Whether the latest validation was one that an unbroken run makes too.
        self._was_validation_scheduled = False
        # Whether a validation was still to follow the last step, at the end of the run.
        self._was_validation_due = False
        # Whether Lightning iterated the train loaders before it loaded the checkpoint.
        self._loaders_came_first = False
        # The module's attributes that its `on_load_checkpoint` has set.
        self._loaded_attributes: set[str] = set()
        self._has_restored_logged_values = False
        # How many train batches there had been at the end of the run.
        self._closed_after: int | None = None
        # After a run that ended well, Lightning's own record of the loop and the loaders is right.
        self._needs_correcting = True

    @property
    def keeps_random_state(self) -> bool:
        is_wanted = self._feeds.options.resume or self._feeds.options.has_datamodule
        return is_wanted and lightning_internals.has(self._trainer, lightning_internals.RESUME)

    @property
    def resumes_inside_epoch(self) -> bool:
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

    def start_epoch(self, stock: Callable[[], None]) -> None:
        if self._exchange is None and self._run.ranks.available and torch_internals.has(torch_internals.JOB_STORE):
            self._exchange = RankExchange()
        resumed = self._run.resume
        epoch = lightning_internals.epoch(self._trainer)
        self._snapshots.record_first_flags()
        if resumed is None or resumed.is_from_tuner:
            self._snapshots.record_epoch_start()
            self._snapshots.record_before_hooks(epoch)
            stock()
        else:
            restoring = Restoring(self._run, self._feeds, self._snapshots, self._logged)
            self._has_restored_logged_values = restoring.has_logged_values
            restoring.start_epoch(stock, self._loaded_attributes)
        self._begun_epoch = epoch

    def before_first_step(self) -> None:
        if not self.keeps_random_state:
            return
        self._snapshots.find_loaders()
        epoch, step = lightning_internals.epoch_and_step(self._trainer)
        self._snapshots.record_first_step(FitProgress(epoch, step if self.resumes_inside_epoch else 0))
        if self.resumes_inside_epoch:
            self.after_step()

    def postpone(self, name: str, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Stands for a checkpoint callback's hook. Lightning calls it before the module's, whose work it would miss."""
        hook = partial(stock, *args, **kwargs)
        if self._trainer.sanity_checking:
            hook()
        else:
            self._postponed.append(partial(lightning_internals.call_as_hook, self._trainer, name, hook))

    def after_step(self) -> None:
        self._was_validation_scheduled = False
        self._run_postponed()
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
        self._finished_after = lightning_internals.batches_processed(trainer)
        self._run_postponed()
        if self._was_validation_scheduled:
            self._snapshots.find_loaders()
            self.after_step()
        elif trainer.should_stop and self._validated_after == self._finished_after:
            # A run validates when it stops early. An unbroken one would not, so those draws are left out.
            self._snapshots.end_with_latest_step()

    def _run_postponed(self) -> None:
        while self._postponed:
            self._postponed.pop(0)()

    def end_epoch(self, stock: Callable[[], None]) -> None:
        if self._logged is not None:
            self._logged.before_epoch_end()
        stock()
        if self._logged is not None:
            self._logged.after_epoch_end()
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
        """Unlike a callback, this hook stays for a save after ``fit``."""
        if lightning_internals.has(self._trainer, lightning_internals.RESUME):
            self.forget_earlier_fit()
            owner, name = lightning_internals.checkpoint_maker(self._trainer)
            setattr(owner, name, StandIn(self._make_checkpoint, getattr(owner, name)))

    def forget_earlier_fit(self) -> None:
        owner, name = lightning_internals.checkpoint_maker(self._trainer)
        present = getattr(owner, name, None)
        if isinstance(present, StandIn):
            setattr(owner, name, present.args[0])

    def _make_checkpoint(self, stock: Callable[..., dict[str, Any]], weights_only: bool | None = None) -> Any:
        checkpoint = stock(weights_only)
        fit_loop = resume.fit_state(checkpoint)
        has_trained_since = self._closed_after not in (None, lightning_internals.batches_processed(self._trainer))
        if fit_loop and not weights_only and not has_trained_since:
            self._add_to(checkpoint, fit_loop)
        return checkpoint

    def _add_to(self, checkpoint: dict[str, Any], fit_loop: dict[str, Any]) -> None:
        self.averaged_weights.correct(checkpoint)
        if self.keeps_random_state:
            is_finished = self._finished_after == lightning_internals.batches_processed(self._trainer)
            progress.set_step_finished(fit_loop, is_finished)
        batches_back = self._correct_progress(fit_loop) if self._needs_correcting else 0
        state_dicts = self._state_dicts(fit_loop, batches_back)
        if state_dicts and self._needs_correcting:
            resume.store(checkpoint, state_dicts, self._feeds.options.has_datamodule)
        resumed = self._run.resume
        if resumed is not None and resumed.random_state is not None:  # It has not been restored yet.
            checkpoint[resume.RANDOM_KEY] = resumed.random_state
        elif self._snapshots.has_begun:
            checkpoint[resume.RANDOM_KEY] = self._random_state(fit_loop, batches_back, state_dicts)

    def _state_dicts(self, fit_loop: dict[str, Any], batches_back: int) -> list[Any]:
        saved = [state for state in self._trained_states() if state.is_saved]
        position = progress.read(fit_loop)
        next_epoch = position.epoch + position.is_over
        ends = [state.end_of_pass_before(next_epoch) if position.is_between_passes else None for state in saved]
        if any(ends):
            resume.mark_end_of_passes(fit_loop, [number for number, end in enumerate(ends) if end and end.ran_out])
        return [end.state if end else state.state_dict(batches_back) for state, end in zip(saved, ends, strict=True)]

    def _correct_progress(self, fit_loop: dict[str, Any]) -> int:
        """Return how many batches were taken back."""
        if not self.keeps_random_state and not any(state.is_saved for state in self._trained_states()):
            return 0
        batches_back = progress.rewind_to_optimizer_step(fit_loop, self._trainer.accumulate_grad_batches)
        if self._is_validation_due() and not batches_back:
            progress.set_validation_due(fit_loop)
        return batches_back

    def _random_state(self, fit_loop: dict[str, Any], batches_back: int, state_dicts: list[Any]) -> dict[str, Any]:
        trainer = self._trainer
        position = progress.read(fit_loop)
        snapshot = self._snapshots.at(position)
        own = snapshot.rank_state(position.is_between_passes)._replace(
            trainer=self._trainer_state(fit_loop, snapshot, batches_back),
            state_dicts=state_dicts if trainer.global_rank else None,
        )
        states = {trainer.global_rank: own._asdict()}
        if self._exchange is not None:
            point = (position.epoch, position.step, progress.is_validation_due(fit_loop))
            states = self._exchange.collect(point, trainer.global_rank, own._asdict())
        return {
            **run_state.to_store(states, trainer.world_size),
            "reload_epochs": snapshot.reload_epochs,
            "validation_workers": snapshot.validation_workers,
            "stopped_early": lightning_callbacks.keys_of_early_stops(trainer),
            "found": lightning_callbacks.found_settings(trainer),
        }

    def _trainer_state(self, fit_loop: dict[str, Any], snapshot: Snapshot, batches_back: int) -> dict[str, Any]:
        trainer = self._trainer
        position = progress.read(fit_loop)
        repeats_batches = batches_back > 0 or lightning_internals.has_unfinished_forward(trainer)
        before_accumulation = self._snapshots.before_accumulation(position) if repeats_batches else None
        lost = lightning_callbacks.lost_by_callbacks(trainer, position.epoch)
        if repeats_batches and before_accumulation is None and running_statistics(trainer.lightning_module):
            lost.append("batch norm's statistics, which count the batch of the interrupted step twice")
        logged = snapshot.logged
        if logged is not None:  # A script may have put anything there.
            latest = {name: value for name, value in logged["latest"].items() if isinstance(value, torch.Tensor)}
            logged = {**logged, "latest": latest}
        return {
            "logged": _on_host(logged),
            "before_hooks": self._snapshots.before_hooks(position.epoch),
            "has_begun_epoch": self._begun_epoch == position.epoch,
            "is_in_epoch_end_hook": progress.is_in_epoch_end_hook(fit_loop),
            "before_accumulation": _on_host(before_accumulation),
            "lost": lost,
        }

    # Resuming

    def load_module(self, stock: Callable[[], None]) -> None:
        attributes = vars(self._trainer.lightning_module)
        before = dict(attributes)
        stock()
        self._loaded_attributes = {name for name, value in attributes.items() if value is not before.get(name)}

    def load(self, checkpoint: dict[str, Any], is_from_tuner: bool) -> None:
        trainer = self._trainer
        fit_loop = resume.fit_state(checkpoint)
        if not fit_loop:
            return
        lightning_callbacks.prepare_for_loading(trainer)
        self._validated_after = progress.validated_after(fit_loop)
        resumed = self._run.resume = resume.Resume(checkpoint, fit_loop, self._feeds.options, is_from_tuner)
        resumed.use_own_state_dicts(trainer.global_rank, trainer.world_size)
        self._finished_after = self._validated_after if resumed.is_step_finished else None
        self._loaders_came_first = bool(self._feeds.of("train"))
        stopped_early = (resumed.random_state or {}).get("stopped_early", ())
        if any(callback.state_key in stopped_early for callback in trainer.callbacks):
            trainer.should_stop = True
            if trainer.is_global_zero:
                log.warning("lit_prefetch: EarlyStopping had ended this run. To train further, remove that callback.")

    def search_unless_done(self, key: str, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Stands for a finder's search. The interrupted run has made it, and another would find something else."""
        resumed = self._run.resume
        is_repeated = resumed is not None and (not resumed.has_started or self.resumes_inside_epoch)
        if resumed is not None and is_repeated and key in resumed.found:
            lightning_callbacks.restore_found_settings(self._trainer, resumed.found[key])
        else:
            stock(*args, **kwargs)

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
        if not resumed.awaits_restore and (self._loaders_came_first or resumed.step != stored_step):
            lightning_internals.restart_train_iterator(trainer)

    def finish_interrupted_step(self) -> None:
        """Call as each epoch's loop is about to take its first batch."""
        trainer = self._trainer
        resumed = self._run.resume
        if resumed is None or not self.resumes_inside_epoch:
            return
        # Without the logged values, a plateau scheduler may find none, and raise.
        lightning_internals.go_on_in_epoch(trainer, steps_plateau_schedulers=self._has_restored_logged_values)
        is_finished = resumed.is_step_finished
        if is_finished is None:  # Lightning's callbacks save between steps only at the end of a validation.
            is_finished = not lightning_internals.validation_follows(trainer)
        if not is_finished:
            lightning_internals.finish_step(trainer, may_validate=resumed.is_before_validation and resumed.step > 0)

    def finish_skipped_fit(self) -> None:
        resumed = self._run.resume
        if resumed is not None and not resumed.has_started and self.keeps_random_state:
            lightning_callbacks.finish_averaging(self._trainer)

    def _say_what_is_missing(self, resumed: resume.Resume) -> None:
        stateless = [wrapped.source.name for wrapped in self._feeds.of("train") if not wrapped.capabilities.stateful]
        if stateless and resumed.point.mid_epoch and not self._feeds.options.resume:
            self._run.notices.resume_option(stateless[0])
        if self.keeps_random_state and resumed.random_state is None:
            lost = "the random generators"
            if stateless:
                lost += f", and the order and draws of {', '.join(stateless)}"
            report_losses([f"{lost}, as the checkpoint was saved without them"], self._feeds)
