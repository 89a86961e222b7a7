"""Bring a resumed fit to the checkpoint's point, and run whatever the interrupted one still owed there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_results import LoggedValues
from lit_prefetch._lightning.checkpoints import epoch_start
from lit_prefetch._lightning.checkpoints.resume import Resume
from lit_prefetch._lightning.checkpoints.rewinding import Rewinding
from lit_prefetch._lightning.checkpoints.snapshots import Snapshots
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import Wrapped
from lit_prefetch._lightning.run import Run
from lit_prefetch._prefetch.reader import Pass
from lit_prefetch._rng.generators import Generators
from lit_prefetch._user_loader.replay import run_state
from lit_prefetch._user_loader.replay.replay import StateDict
from lit_prefetch._user_loader.replay.run_state import RankState
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.iterators import length_of


def report_losses(losses: list[str], feeds: Feeds) -> None:
    """Only ``resume=True`` promises a warning. A DataModule's batches do not depend on any of this."""
    if feeds.options.resume:
        run_state.warn_of_losses(losses)
    elif losses:
        log.warning("lit_prefetch: %s", run_state.describe_losses(losses))


def _has_draws_outside_its_state(wrapped: Wrapped, resume: Resume) -> bool:
    """Whether a user's loader with a state of its own may draw where the process's generators do not reach."""
    loader = wrapped.loader
    if wrapped.capabilities.has_cursor or not wrapped.capabilities.stateful:
        return False
    if not resume.point.mid_epoch:
        return bool(getattr(loader, "persistent_workers", False))
    # Lightning had already taken the next batch of an unsized loader.
    return bool(getattr(loader, "num_workers", 0)) or length_of(loader) is None


def _has_cudnns_dropout(module: torch.nn.Module) -> bool:
    recurrent = [part for part in module.modules() if isinstance(part, torch.nn.RNNBase)]
    drops = [part for part in recurrent if part.dropout and part.num_layers > 1]
    return any(torch.backends.cudnn.is_acceptable(weight) for part in drops for weight in part.parameters())


class Restoring:
    """The start of a resumed fit's first epoch. Making one is a collective."""

    def __init__(self, run: Run, feeds: Feeds, snapshots: Snapshots, logged: LoggedValues | None) -> None:
        trainer = run.trainer
        assert run.resume is not None
        self._resume = run.resume
        self._trainer = trainer
        self._feeds = feeds
        self._snapshots = snapshots
        self._logged = logged
        self._generators = Generators.of_process(trainer.strategy.root_device)
        self._stored = self._resume.random_state
        self._state = RankState({}, [])
        self._losses: list[str] = []
        if self._stored is not None:
            self._state, self._losses = run_state.own_state(
                self._stored, trainer.global_rank, trainer.world_size, run.ranks.gather
            )
        # A checkpoint of an earlier release has none of this.
        self._of_trainer = self._state.trainer or {}
        self._values = None if logged is None else self._of_trainer.get("logged")
        self._values = apply_to_collection(self._values, torch.Tensor, torch.Tensor.to, trainer.strategy.root_device)

    @property
    def has_logged_values(self) -> bool:
        return self._values is not None

    def start_epoch(self, stock: Callable[[], None], loaded_attributes: set[str]) -> None:
        """``stock`` reloads the loaders and sets their epoch. It runs the hooks too, unless the epoch has begun."""
        resume = self._resume
        self._restore_before_hooks()
        if resume.is_aligned and resume.progress.step:
            stock()
            self._go_on_inside_epoch(loaded_attributes)
        else:
            self._restore_loaders()
            self._begin_passes()
            self._restore_generators()
            self._finish_previous_epoch()
            self._snapshots.record_epoch_start()
            self._snapshots.record_before_hooks(resume.progress.epoch)
            with ExitStack() as stack:
                if self._of_trainer.get("has_begun_epoch"):
                    stack.enter_context(self._loaded_state_kept(loaded_attributes))
                stock()
        if self._of_trainer.get("before_accumulation") is not None:
            Rewinding(self._trainer).restore(self._of_trainer["before_accumulation"])
        if self._trainer.is_global_zero:
            report_losses(self._losses + self._lost_in_trainer(), self._feeds)

    def _restore_before_hooks(self) -> None:
        if self._logged is not None and self._values is not None:
            self._logged.restore_latest(self._values)
        if "before_hooks" in self._of_trainer:
            epoch_start.set_flags(self._trainer.lightning_module, self._of_trainer["before_hooks"]["flags"])

    def _finish_previous_epoch(self) -> None:
        if self._logged is None or self._values is None or not self._of_trainer["is_in_epoch_end_hook"]:
            return
        self._logged.restore_sums(self._values)
        self._logged.before_epoch_end()
        _ = self._trainer.callback_metrics  # This turns the sums into the latest values.
        lightning_internals.finish_previous_epoch(self._trainer)
        self._logged.after_epoch_end()

    def _go_on_inside_epoch(self, loaded_attributes: set[str]) -> None:
        """Workers have a copy of the data as it was when they started, so they and the hooks keep their order."""
        loaders = self._feeds.of("train")
        has_workers = any(one.capabilities.has_processes and not one.capabilities.has_cursor for one in loaders)
        passes_come_first = has_workers and self._resume.progress.epoch == 0 and self._resume.point.mid_epoch
        self._restore_loaders()
        if passes_come_first:
            self._begin_passes()
            for iterator in lightning_internals.train_iterators(self._trainer):
                if isinstance(iterator, Pass):
                    iterator.begin()  # A loader with a state would wait for its first batch.
        with ExitStack() as stack:
            stack.enter_context(self._generators.kept())
            stack.enter_context(self._loaded_state_kept(loaded_attributes))
            for wrapped in loaders:
                if wrapped.replay is not None:
                    stack.enter_context(wrapped.replay.set_aside())  # A hook may peek at the loader.
            if self._state.generators and "before_hooks" in self._of_trainer:
                self._generators.restore(self._of_trainer["before_hooks"]["generators"])
            self._snapshots.record_before_hooks(self._resume.progress.epoch)
            lightning_internals.call_epoch_start_hooks(self._trainer)
        if not passes_come_first:
            self._begin_passes()
        self._restore_generators()
        if self._logged is not None and self._values is not None:
            self._logged.restore_sums(self._values)

    def _loaded_state_kept(self, loaded_attributes: set[str]) -> AbstractContextManager[None]:
        return epoch_start.loaded_state_kept(self._trainer, self._resume.weight_names, loaded_attributes)

    def _restore_loaders(self) -> None:
        stored = self._stored
        if stored is None:
            return
        if stored["validation_workers"]:
            lightning_internals.set_up_validation(self._trainer)
            self._feeds.start_validation_workers(stored["validation_workers"])
        if self._feeds.options.resume:
            self._resume_replays(self._feeds.of("train"), self._state.loaders)
        if self._resume.has_replays:
            lightning_internals.set_reload_epochs(self._trainer, *stored["reload_epochs"])

    def _resume_replays(self, loaders: list[Wrapped], states: list[StateDict | None]) -> None:
        if len(states) != len(loaders):
            self._losses.append(
                f"the train loaders' order and draws, as there were {len(states)} and are now {len(loaders)}"
            )
            return
        for wrapped, state in zip(loaders, states, strict=True):
            name = wrapped.source.name
            if _has_draws_outside_its_state(wrapped, self._resume):
                self._losses.append(f"{name}: the random draws that its own state_dict leaves out, if it makes any")
            if wrapped.replay is None:
                continue
            if state is not None and wrapped.replay.can_resume_from(state):
                wrapped.replay.resume_from(state)
                wrapped.replay.start_persistent_workers()
            elif not wrapped.capabilities.stateful:
                self._losses.append(f"{name}: its order and draws, as the checkpoint was saved without resume=True")

    def _begin_passes(self) -> None:
        resume = self._resume
        was_waiting = resume.awaits_restore
        resume.random_state = None
        if was_waiting and not resume.progress.is_between_passes:
            lightning_internals.restart_train_iterator(self._trainer)
        elif was_waiting and not resume.progress.step:
            lightning_internals.start_iterator_as_usual(self._trainer)

    def _restore_generators(self) -> None:
        self._losses += run_state.restore_generators(self._generators, self._state.generators)

    def _lost_in_trainer(self) -> list[str]:
        lost: list[str] = list(self._of_trainer.get("lost", ()))
        if _has_cudnns_dropout(self._trainer.lightning_module):
            lost.append("the dropout inside recurrent layers, whose state cuDNN keeps to itself")
        has_plateau = any(config.reduce_on_plateau for config in self._trainer.lr_scheduler_configs)
        if has_plateau and self._stored is not None and self._values is None:
            lost.append("a step of the plateau scheduler, as the checkpoint has no logged values")
        return lost
