"""One run of a trainer with prefetching: how it gets into the loop, and how it gets out again."""

from __future__ import annotations

import signal
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from lit_prefetch._adapters import lightning_callbacks, lightning_internals, lightning_signals
from lit_prefetch._adapters.patching import Patch, StandIn
from lit_prefetch._lightning.checkpoints.checkpointing import Checkpointing
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import behind, feed_behind, unwrap
from lit_prefetch._lightning.hooks import new_hooks
from lit_prefetch._lightning.options import Owner, Owners
from lit_prefetch._lightning.run import Run
from lit_prefetch._lightning.stopping import STOP_SIGNALS, HeldSignals, can_hold_signals
from lit_prefetch._lightning.transforms_only import TransformsOnly
from lit_prefetch._prefetch.fork_barrier import paused
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import explain, log
from lit_prefetch._utils.ranks import check_shapes_for_all_gather
from lit_prefetch._utils.trace import Trace

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from lit_prefetch._adapters.lightning_internals import Trainer

# One of Lightning's own methods.
Stock = Callable[..., Any]

_LONE_SAMPLE = (
    "this rank's last batch has a single sample, as the data does not divide evenly among the ranks; "
    "pass drop_last=True to leave that step out, or pad_ranks=True to repeat samples as DistributedSampler does"
)


# By the id of the trainer, which keeps its session alive.
_sessions: WeakValueDictionary[int, Session] = WeakValueDictionary()


def _has_pending_transform(loader: object) -> bool:
    feed = feed_behind(loader)
    return feed is not None and feed.placement.has_pending_transform


def _finish_transforms(loaders: Any, batch: Any) -> Any:
    """Run each loader's pending transform on its part of the batch. Both are nested alike."""
    if behind(loaders) is not None:
        feed = feed_behind(loaders)
        return batch if feed is None else feed.placement.finish(batch)
    if isinstance(loaders, Mapping):
        return {key: _finish_transforms(loader, batch[key]) for key, loader in loaders.items()}
    return type(batch)([_finish_transforms(loader, batch[number]) for number, loader in enumerate(loaders)])


class Session:
    """There is one for each run, however many callbacks and DataModules ask for it.

    Its hooks are a callback at the front of ``trainer.callbacks``. What no hook offers, it gets by replacing methods on
    the trainer's own objects, each only in a run that needs it. ``close`` undoes both.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._function = trainer.state.fn
        self._run = Run(trainer)
        self._feeds = Feeds(self._run, self._follow_callbacks)
        self._checkpointing = Checkpointing(self._run, self._feeds)
        self._owners = Owners()
        self._patches: dict[tuple[int, str], Patch] = {}
        self._has_checked_precision = False
        self._signals: HeldSignals | None = None
        self._keeps_random_state = False
        # Whether the Tuner has made trials since the last checkpoint was loaded.
        self._has_had_trials = False

        self._hooks = new_hooks(self._run, self._feeds, self._checkpointing, self.close)
        self._finders = list(filter(lightning_internals.is_finder, trainer.callbacks))
        # A new list, as Lightning may be looping over the old one.
        trainer.callbacks = [self._hooks, *trainer.callbacks]

        strategy = trainer.strategy
        # Every loader passes here, after Lightning has sharded it and before it seeds the workers.
        self._wrap(strategy, "process_dataloader", self._process_dataloader)
        if hasattr(strategy, lightning_internals.BATCH_SIZE_PROBE):
            self._wrap(strategy, lightning_internals.BATCH_SIZE_PROBE, self._batch_size)
        if trainer.state.fn == "fit":
            self._enter_fit_loop()
        if trainer.world_size > 1:
            self._wrap(strategy, "all_gather", self._all_gather)
            if lightning_internals.has(trainer, lightning_internals.EXACT_METRICS):
                self._surround(*lightning_internals.before_epoch_results(trainer), before=self._hooks.before_results)

    @classmethod
    def join(cls, trainer: Trainer, owner: Owner, is_datamodule: bool = False) -> Session | None:
        """Return the trainer's session, with ``owner``'s options merged in and its ``stats`` connected.

        There is none if this version of Lightning has changed its loops.
        """
        if not lightning_internals.has(trainer, lightning_internals.FEEDING):
            TransformsOnly.join(trainer, owner, is_datamodule)
            return None
        session = _sessions.get(id(trainer))
        if session is not None and session._function != trainer.state.fn:  # A user's code took our hooks away.
            session.close()
        if session is None or session._run.is_closed:
            session = _sessions[id(trainer)] = cls(trainer)
        session._add(owner, is_datamodule)
        return session

    def use_datamodule(self, overlap_epochs: bool) -> None:
        """Note that a PrefetchDataModule serves the data."""
        overlaps = overlap_epochs and not self._trainer.reload_dataloaders_every_n_epochs
        self._owners.use_datamodule(overlaps)
        self._update_options()

    def close(self, failed: bool = False) -> None:
        """After an error it raises none. CUDA may be unusable then, and Lightning has yet to finalise its loggers."""
        if self._run.is_closed:
            return
        steps: tuple[Callable[[], object], ...] = (
            self._leave_trainer,
            partial(self._checkpointing.record_close, failed),
            self._run.record_close,
            self._run.meter.pause,
            self._feeds.close,
            self._run.meter.close,
            self._write_trace,
        )
        if self._signals is not None:
            # Workers must be free to end before they are waited for. A late signal comes after all else.
            steps = (self._signals.close, *steps, *([] if failed else [self._signals.pass_on]))
        for step in steps:
            try:
                step()
            except Exception:
                if not failed:
                    raise
                log.debug("lit_prefetch: a part of the clean-up failed after the run's own error", exc_info=True)

    def _write_trace(self) -> None:
        trainer = self._trainer
        trace_file = self._feeds.options.trace
        if self._run.meter.trace is not None and trace_file is not None:
            self._run.meter.trace.write(files.for_rank(trace_file, trainer.global_rank), trainer.global_rank)

    def _add(self, owner: Owner, is_datamodule: bool) -> None:
        if self._owners.add(owner, is_datamodule):
            self._run.meter.share(owner.stats)
            self._update_options()

    def _update_options(self) -> None:
        trainer = self._trainer
        options = self._owners.options()
        self._feeds.options = options
        self._hooks.choose_step_hooks()
        if options.trace is not None and self._run.meter.trace is None:
            self._run.meter.trace = Trace()
        if options.device_transform is not None:
            self._wrap(trainer.strategy, "batch_to_device", self._batch_to_device)
        if trainer.state.fn == "fit" and self._checkpointing.keeps_random_state and not self._keeps_random_state:
            self._keeps_random_state = True
            self._follow_for_checkpoints()
            self._hold_signals(STOP_SIGNALS)

    # Getting into the trainer, and out again

    def _enter_fit_loop(self) -> None:
        trainer = self._trainer
        fit_loop = trainer.fit_loop
        self._checkpointing.forget_earlier_fit()
        self._surround(fit_loop, "advance", before=self._hooks.before_first_step, after=self._follow_callbacks)
        self._surround(fit_loop.epoch_loop.val_loop, "reset", before=partial(self._feeds.update_lengths, "val"))
        if lightning_internals.has(trainer, lightning_internals.RESUME):
            self._wrap(*lightning_internals.callback_restorer(trainer), self._restore_callbacks)
        if trainer.world_size > 1:
            self._wrap(fit_loop.epoch_loop, "advance", self._advance)
        requeue_signal = lightning_signals.requeue_signal(trainer)
        if requeue_signal is not None:
            self._hold_signals([requeue_signal])

    def _follow_steps_and_epochs(self) -> None:
        fit_loop = self._trainer.fit_loop
        self._wrap(fit_loop.epoch_loop, "on_advance_end", self._end_step)
        self._wrap(fit_loop, "on_advance_end", self._end_epoch)

    def _follow_for_checkpoints(self) -> None:
        trainer = self._trainer
        checkpointing = self._checkpointing
        self._follow_steps_and_epochs()
        self._wrap(trainer.fit_loop, "on_advance_start", self._start_epoch)
        if lightning_internals.overrides(trainer, trainer.lightning_module, "on_load_checkpoint"):
            self._wrap(*lightning_internals.model_restorer(trainer), checkpointing.load_module)
        for hook in ("on_train_batch_end", "on_validation_end"):
            if lightning_internals.overrides(trainer, trainer.lightning_module, hook):
                for callback in trainer.checkpoint_callbacks:
                    self._wrap(callback, hook, partial(checkpointing.postpone, hook))
        for callback in lightning_callbacks.of_class(trainer, "WeightAveraging"):
            if hasattr(callback, lightning_callbacks.SWAP):
                self._wrap(callback, lightning_callbacks.SWAP, checkpointing.averaged_weights.swap)
        for finder, search in lightning_callbacks.finders(trainer):
            self._wrap(finder, search, partial(checkpointing.search_unless_done, finder.state_key))
        checkpointing.start_saving()

    def _hold_signals(self, numbers: Collection[int]) -> None:
        trainer = self._trainer
        if not can_hold_signals(self._run):
            return
        if self._signals is None:
            self._signals = HeldSignals(self._run)
            self._follow_steps_and_epochs()
            self._wrap(*lightning_signals.handler_setter(trainer), self._signals.let_lightning_set_handlers)
            self._wrap(trainer.fit_loop, "run", self._signals.run_training)
        self._signals.hold(numbers)
        if signal.SIGTERM in numbers and hasattr(trainer.fit_loop.epoch_loop, lightning_signals.SIGTERM_POLL):
            self._wrap(trainer.fit_loop.epoch_loop, lightning_signals.SIGTERM_POLL, lambda stock: None)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Until ``close``, this object's method is ``wrapper``, with the stock method as its first argument."""
        if (id(owner), name) not in self._patches:
            patch = Patch(owner, name, StandIn(wrapper, getattr(owner, name)))
            self._patches[id(owner), name] = patch
            patch.apply()

    def _surround(
        self,
        owner: object,
        name: str,
        before: Callable[[], object] | None = None,
        after: Callable[[], object] | None = None,
    ) -> None:
        """Run hooks around a method of one of the loops. ``after`` is left out if the method raises."""

        def method(stock: Stock, *args: object, **kwargs: object) -> object:
            is_ours = self._follow_callbacks()
            if is_ours and before is not None:
                before()
            result = stock(*args, **kwargs)
            if is_ours and after is not None:
                after()
            return result

        self._wrap(owner, name, method)

    def _follow_callbacks(self) -> bool:
        """Put our hooks back if a user's code has dropped them. Return ``False`` in one of the Tuner's trials.

        The Tuner replaces the list of callbacks for its trials, and counts on finding only its own there.
        """
        trainer = self._trainer
        run = self._run
        run.is_tuning_batch_size = False
        if run.is_closed or id(self._hooks) in map(id, trainer.callbacks):
            return True
        if not self._finders:
            trainer.callbacks = [self._hooks, *trainer.callbacks]
            return True
        self._has_had_trials = True
        run.is_tuning_batch_size = any(map(lightning_internals.is_batch_size_finder, self._finders))
        return False

    def _leave_trainer(self) -> None:
        trainer = self._trainer
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self._hooks]
        while self._patches:
            self._patches.popitem()[1].undo()

    def _check_precision(self) -> None:
        """Wrap the precision's ``forward_context`` if it changes the process's default dtype."""
        plugin = self._trainer.precision_plugin
        usual_dtype = torch.get_default_dtype()
        with plugin.forward_context():
            changes_dtype = torch.get_default_dtype() != usual_dtype
        if changes_dtype:
            self._wrap(plugin, "forward_context", self._forward_context)

    # The rest stand in for Lightning's own methods.

    def _process_dataloader(self, stock: Stock, loader: Iterable[Any]) -> Iterable[Any]:
        if not self._has_checked_precision:  # The plugin is set up by now, and no thread of ours runs yet.
            self._has_checked_precision = True
            self._check_precision()
        proxy = self._feeds.wrap(stock(unwrap(loader)))
        if self._trainer.state.fn == "fit" and self._feeds.wrapped[-1].capabilities.stateful:
            self._checkpointing.start_saving()
        return proxy

    def _restore_callbacks(self, stock: Stock) -> None:
        """Not ``on_load_checkpoint``, which Lightning skips for a checkpoint that has no callbacks' states."""
        checkpoint = lightning_internals.loaded_checkpoint(self._trainer)
        if checkpoint:
            self._checkpointing.load(checkpoint, is_from_tuner=self._has_had_trials)
            self._has_had_trials = False
        if self._checkpointing.resumes_inside_epoch:
            epoch_loop = self._trainer.fit_loop.epoch_loop
            self._wrap(epoch_loop, "reset", self._reset_epoch_loop)
            self._surround(epoch_loop, "on_run_start", after=self._checkpointing.finish_interrupted_step)
        stock()

    def _follows_checkpoints_now(self) -> bool:
        return self._keeps_random_state and self._follow_callbacks()

    def _start_epoch(self, stock: Stock) -> None:
        if self._follows_checkpoints_now():
            self._checkpointing.start_epoch(stock)
        else:
            stock()

    def _end_step(self, stock: Stock, *args: object) -> None:
        """``stock`` runs the validation, if one is due."""
        follows_checkpoints = self._follows_checkpoints_now()
        if follows_checkpoints:
            self._checkpointing.after_step()
        if self._signals is not None:
            self._signals.after_step()
        stock(*args)
        if follows_checkpoints:
            self._checkpointing.after_validation()
        if self._signals is not None:
            self._signals.after_step()

    def _end_epoch(self, stock: Stock) -> None:
        if self._follows_checkpoints_now():
            self._checkpointing.end_epoch(stock)
        else:
            stock()
        if self._signals is not None:
            self._signals.after_epoch()

    def _batch_to_device(
        self, stock: Stock, batch: object, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        """Run the device transform of a batch that could not be moved early, at the same point as for one that was."""
        trainer = self._trainer
        slot = self._run.meter.slot
        if slot is None or not any(map(_has_pending_transform, slot.combined.flattened)):
            return stock(batch, device, dataloader_idx)
        device = device or trainer.strategy.root_device
        batch = lightning_internals.call_batch_hook(trainer, "transfer_batch_to_device", batch, device, dataloader_idx)
        loaders = slot.combined.flattened[dataloader_idx] if slot.sequential else slot.combined.iterables
        batch = trainer.precision_plugin.convert_input(_finish_transforms(loaders, batch))
        return lightning_internals.call_batch_hook(trainer, "on_after_batch_transfer", batch, dataloader_idx)

    def _all_gather(
        self, stock: Stock, tensor: torch.Tensor, group: ProcessGroup | None = None, sync_grads: bool = False
    ) -> Any:
        if self._run.ranks.available and self._feeds.may_be_uneven():
            check_shapes_for_all_gather(tensor, group)
        return stock(tensor, group=group, sync_grads=sync_grads)

    def _reset_epoch_loop(self, stock: Stock) -> None:
        resume = self._run.resume
        if resume is None or not resume.has_replays:
            stock()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", lightning_internals.NOT_RESUMABLE)
            stock()

    def _advance(self, stock: Stock, *args: object, **kwargs: object) -> None:
        """Batch norm refuses a batch of one sample, which ``DistributedSampler``'s repeats would have filled."""
        try:
            stock(*args, **kwargs)
        except ValueError as error:
            if any(feed.has_lone_sample for feed in self._feeds.running("train")) and self._trainer.training:
                explained = explain(error, _LONE_SAMPLE)
                raise explained from explained.__cause__
            raise

    def _batch_size(self, stock: Stock) -> int:
        """DeepSpeed only logs with it. Lightning reads it from a batch sampler, which not every loader has."""
        size = 1
        with suppress(AttributeError):
            size = stock() or 1
        if size > 1:
            return size
        return getattr(self._trainer.datamodule, "batch_size", None) or 1

    @contextmanager
    def _forward_context(self, stock: Stock) -> Iterator[None]:
        """The changed default dtype would apply to any tensor that a loading thread makes meanwhile."""
        with paused() if self._feeds.run_user_code_on_threads() else nullcontext(), stock():
            yield
