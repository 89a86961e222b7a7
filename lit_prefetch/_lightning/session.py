"""One run of a trainer with prefetching: how it gets into the loop, and how it gets out again."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.errors import explain, log
from lit_prefetch._core.gate import paused
from lit_prefetch._lightning.checkpoints.checkpointing import Checkpointing
from lit_prefetch._lightning.checkpoints.requeue import Requeue
from lit_prefetch._lightning.collectives import check_shapes_for_all_gather
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import behind, feed_behind, unwrap
from lit_prefetch._lightning.hooks import Hooks
from lit_prefetch._lightning.interception import Interception, SaveHook
from lit_prefetch._lightning.options import Owner, Owners
from lit_prefetch._lightning.services import Services
from lit_prefetch._lightning.transforms_only import TransformsOnly
from lit_prefetch._storage import files

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from lit_prefetch._adapters.lightning_internals import Trainer

_LONE_SAMPLE = (
    "this rank's last batch has a single sample, as the data does not divide evenly among the ranks; "
    "pass drop_last=True to leave that step out, or pad_ranks=True to repeat samples as DistributedSampler does"
)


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
    """There is one for each run, however many callbacks and DataModules ask for it."""

    def __init__(self, trainer: Trainer) -> None:
        services = Services.of(trainer)
        self._trainer = trainer
        self._view = services.view
        self._meter = services.meter
        self._ranks = services.ranks
        self._feeds = Feeds(services)
        self._owners = Owners()
        self._has_checked_precision = False

        requeue = Requeue(services.view, services.ranks)
        self._checkpointing = Checkpointing(services, self._feeds)
        self._hooks = Hooks(services, self._feeds, self._checkpointing, requeue, self.close)
        self._interception = Interception(services.view, self._hooks)
        replace = self._interception.replace
        if lightning_internals.has(trainer, lightning_internals.REQUEUE):
            requeue.save_and_requeue = replace(*lightning_internals.requeue_handler(trainer), requeue.on_signal)
        if trainer.state.fn == "fit":
            self._enter_fit_loop()

        strategy = trainer.strategy
        # Every loader passes here, after Lightning has sharded it and before it seeds the workers.
        self._stock_process_dataloader = replace(strategy, "process_dataloader", self._process_dataloader)
        self._stock_batch_to_device = replace(strategy, "batch_to_device", self._batch_to_device)
        self._stock_all_gather = replace(strategy, "all_gather", self._all_gather)
        if trainer.world_size > 1 and lightning_internals.has(trainer, lightning_internals.EXACT_METRICS):
            logger_connector, method = lightning_internals.before_epoch_results(trainer)
            self._stock_before_results = replace(logger_connector, method, self._before_results)
        if hasattr(strategy, lightning_internals.BATCH_SIZE_PROBE):
            self._stock_batch_size = replace(strategy, lightning_internals.BATCH_SIZE_PROBE, self._batch_size)

    def _enter_fit_loop(self) -> None:
        """Add the hooks that Lightning has no callback hook for."""
        fit_loop = self._trainer.fit_loop
        hooks = self._hooks
        surround = self._interception.surround
        surround(fit_loop, "on_advance_start", before=hooks.before_epoch)
        surround(fit_loop, "advance", before=hooks.before_first_step)
        surround(fit_loop, "on_advance_end", after=hooks.after_epoch)
        surround(fit_loop.epoch_loop, "on_advance_end", before=hooks.after_step, after=hooks.after_step_and_validation)
        surround(fit_loop.epoch_loop.val_loop, "reset", before=hooks.before_validation)
        self._stock_reset = self._interception.replace(fit_loop.epoch_loop, "reset", self._reset_epoch_loop)
        if self._trainer.world_size > 1:
            self._stock_advance = self._interception.replace(fit_loop.epoch_loop, "advance", self._advance)
        if lightning_internals.has(self._trainer, lightning_internals.RESUME):
            SaveHook.install(self._trainer, self._checkpointing.save)

    @classmethod
    def join(cls, trainer: Trainer, owner: Owner, is_datamodule: bool = False) -> Session | None:
        """Return the trainer's session, with ``owner``'s options merged in and its ``stats`` connected.

        There is none if this version of Lightning has changed its loops.
        """
        if not lightning_internals.has(trainer, lightning_internals.FEEDING):
            TransformsOnly.join(trainer, owner, is_datamodule)
            return None
        session = getattr(vars(trainer.strategy).get("process_dataloader"), "__self__", None)
        if not isinstance(session, cls):
            session = cls(trainer)
        session._add(owner, is_datamodule)
        return session

    def use_datamodule(self, overlap_epochs: bool) -> None:
        """Note that a PrefetchDataModule serves the data."""
        overlaps = overlap_epochs and not self._trainer.reload_dataloaders_every_n_epochs
        self._owners.use_datamodule(overlaps)
        self._update_options()

    def close(self, failed: bool = False) -> None:
        """After an error it raises none. CUDA may be unusable then, and Lightning has yet to finalise its loggers."""
        if self._view.is_closed:
            return
        steps = (
            self._interception.close,
            partial(self._checkpointing.note_close, failed),
            self._view.note_close,
            self._meter.pause,
            self._feeds.close,
            self._meter.close,
            self._write_trace,
        )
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
        if self._meter.trace is not None and trace_file is not None:
            self._meter.trace.write(files.for_rank(trace_file, trainer.global_rank), trainer.global_rank)

    def _add(self, owner: Owner, is_datamodule: bool) -> None:
        if self._owners.add(owner, is_datamodule):
            self._meter.share(owner.stats)
            self._update_options()

    def _update_options(self) -> None:
        self._feeds.options = self._owners.options()
        if self._feeds.options.trace is not None:
            self._meter.start_trace()

    def _check_precision(self) -> None:
        """Wrap the precision's ``forward_context`` if it changes the process's default dtype."""
        plugin = self._trainer.precision_plugin
        usual_dtype = torch.get_default_dtype()
        with plugin.forward_context():
            changes_dtype = torch.get_default_dtype() != usual_dtype
        if changes_dtype:
            self._stock_forward_context = self._interception.replace(plugin, "forward_context", self._forward_context)

    # The rest stand in for Lightning's own methods.

    def _process_dataloader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not self._has_checked_precision:  # The plugin is set up by now, and no thread of ours runs yet.
            self._has_checked_precision = True
            self._check_precision()
        return self._feeds.wrap(self._stock_process_dataloader(unwrap(loader)))

    def _batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Run the device transform of a batch that could not be moved early, at the same point as for one that was."""
        trainer = self._trainer
        slot = self._meter.slot
        if slot is None or not any(map(_has_pending_transform, slot.combined.flattened)):
            return self._stock_batch_to_device(batch, device, dataloader_idx)
        device = device or trainer.strategy.root_device
        batch = lightning_internals.call_batch_hook(trainer, "transfer_batch_to_device", batch, device, dataloader_idx)
        loaders = slot.combined.flattened[dataloader_idx] if slot.sequential else slot.combined.iterables
        batch = trainer.precision_plugin.convert_input(_finish_transforms(loaders, batch))
        return lightning_internals.call_batch_hook(trainer, "on_after_batch_transfer", batch, dataloader_idx)

    def _all_gather(self, tensor: torch.Tensor, group: ProcessGroup | None = None, sync_grads: bool = False) -> Any:
        if self._ranks.available and self._feeds.may_be_uneven():
            check_shapes_for_all_gather(tensor, group)
        return self._stock_all_gather(tensor, group=group, sync_grads=sync_grads)

    def _before_results(self) -> None:
        self._hooks.before_results()
        self._stock_before_results()

    def _reset_epoch_loop(self) -> None:
        resume = self._view.resume
        if resume is None or not resume.has_replays:
            self._stock_reset()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", lightning_internals.NOT_RESUMABLE)
            self._stock_reset()

    def _advance(self, *args: object, **kwargs: object) -> None:
        """Batch norm refuses a batch of one sample, which ``DistributedSampler``'s repeats would have filled."""
        try:
            self._stock_advance(*args, **kwargs)
        except ValueError as error:
            if any(feed.has_lone_sample for feed in self._feeds.running("train")) and self._trainer.training:
                explained = explain(error, _LONE_SAMPLE)
                raise explained from explained.__cause__
            raise

    def _batch_size(self) -> int:
        """DeepSpeed only logs with it. Lightning reads it from a batch sampler, which not every loader has."""
        size = 1
        with suppress(AttributeError):
            size = self._stock_batch_size() or 1
        if size > 1:
            return size
        return getattr(self._trainer.datamodule, "batch_size", None) or 1

    @contextmanager
    def _forward_context(self) -> Iterator[None]:
        """The changed default dtype would apply to any tensor that a loading thread makes meanwhile."""
        with paused() if self._feeds.run_user_code_on_threads() else nullcontext(), self._stock_forward_context():
            yield
