"""One run of a trainer with prefetching: how it gets into the loop, and how it gets out again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.gate import paused
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.feeds import Feeds
from lit_prefetch._lightning.hooks import hooks_class
from lit_prefetch._lightning.options import Options, Owner
from lit_prefetch._lightning.proxy import behind, unwrap
from lit_prefetch._lightning.requeue import Requeue
from lit_prefetch._storage import files

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class _Callbacks(list[Any]):
    """The user's callbacks, at their own indices. Going through them also gives ``hooks``, first or nearly so."""

    def __init__(self, callbacks: list[Any], hooks: object) -> None:
        super().__init__(callbacks)
        self._hooks = hooks

    def __iter__(self) -> Iterator[Any]:
        own = self[:]
        # The Tuner's callback needs to stay first.
        at = 1 if own and lightning_internals.is_tuner_callback(own[0]) else 0
        return iter([*own[:at], self._hooks, *own[at:]])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (self[:],)


class Session:
    """There is one for each run, however many callbacks and DataModules ask for it."""

    def __init__(self, trainer: Trainer) -> None:
        lightning_internals.check(trainer)
        self._trainer, self.context = trainer, Context(trainer)
        self._owners: set[int] = set()
        self._feeds = Feeds(self.context)
        self._undo, self._probed = ExitStack(), False
        requeue = Requeue(self.context, getattr(*lightning_internals.requeue_handler(trainer)))
        self._patch(*lightning_internals.requeue_handler(trainer), requeue.on_signal)
        self._hooks = hooks_class(lightning_internals.package(trainer).Callback)(
            self.context, self._feeds, requeue, self.close
        )
        # Every loader passes here, after Lightning has sharded it and before it seeds the workers.
        self._lightnings_process = self._patch(trainer.strategy, "process_dataloader", self._process_dataloader)
        self._lightnings_transfer = self._patch(trainer.strategy, "batch_to_device", self._batch_to_device)
        self._lightnings_epoch_end = self._patch(
            *lightning_internals.before_epoch_results(trainer), self._before_results
        )
        if hasattr(trainer.strategy, lightning_internals.BATCH_SIZE_PROBE):
            self._lightnings_batch_size = self._patch(
                trainer.strategy, lightning_internals.BATCH_SIZE_PROBE, self._batch_size
            )

    def _batch_size(self) -> int:
        """DeepSpeed only logs with it. Lightning reads it from a batch sampler, which not every loader has."""
        size = 1
        with suppress(AttributeError):
            size = self._lightnings_batch_size() or 1
        return size if size > 1 else getattr(self._trainer.datamodule, "batch_size", None) or 1

    def _probe_precision(self) -> None:
        plugin, outside, self._probed = self._trainer.precision_plugin, torch.get_default_dtype(), True
        with plugin.forward_context():
            changes = torch.get_default_dtype() != outside
        if changes:
            self._lightnings_forward = self._patch(plugin, "forward_context", self._forward_context)

    @contextmanager
    def _forward_context(self) -> Iterator[None]:
        """This precision changes the process's default dtype, and with it any tensor that a thread makes."""
        with paused() if self._feeds.run_user_code_on_threads() else nullcontext(), self._lightnings_forward():
            yield

    def _patch(self, owner: object, name: str, method: object) -> Any:
        """Replace a method on one instance until the session closes, and return the one it had."""
        original = getattr(owner, name)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, method)
        return original

    @classmethod
    def join(cls, trainer: Trainer, owner: Owner) -> Session:
        """The trainer's session, with ``owner``'s options merged in and its ``stats`` connected."""
        session = getattr(vars(trainer.strategy).get("process_dataloader"), "__self__", None)
        if not isinstance(session, cls):
            session = cls(trainer)
        session._add(owner)
        return session

    def _add(self, owner: Owner) -> None:
        trainer, context = self._trainer, self.context
        if not any(callback is self._hooks for callback in trainer.callbacks):
            # A new list, as Lightning may be going through the old one.
            others = [callback for callback in trainer.callbacks if type(callback) is not type(self._hooks)]
            trainer.callbacks = _Callbacks(others, self._hooks)
        if id(owner) not in self._owners:
            context.configure(context.options.merged(Options.of(owner)))
            self._owners.add(id(owner))
            context.meter.share(owner.stats)
            if context.options.trace is not None:
                context.meter.start_trace()

    def _process_dataloader(self, loader: Iterable[Any]) -> Iterable[Any]:
        if not self._probed:  # The plugin is set up by now, and no thread of ours runs yet.
            self._probe_precision()
        return self._feeds.wrap(self._lightnings_process(unwrap(loader)))

    def _batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Run the device transform of a batch that could not be moved early, where an early one has it."""
        trainer, slot = self._trainer, self.context.meter.slot
        if slot is None or not any(
            w and w.feed and w.feed.placement.late for w in map(behind, slot.combined.flattened)
        ):
            return self._lightnings_transfer(batch, device, dataloader_idx)

        def finish(feeds: Any, part: Any) -> Any:
            if (wrapped := behind(feeds)) is not None:
                return part if wrapped.feed is None else wrapped.feed.placement.finish(part)
            keys = list(feeds) if isinstance(feeds, Mapping) else range(len(feeds))
            done = [finish(feeds[key], part[key]) for key in keys]
            return dict(zip(keys, done, strict=True)) if isinstance(feeds, Mapping) else type(part)(done)

        device = device or trainer.strategy.root_device
        batch = lightning_internals.call_batch_hook(trainer, "transfer_batch_to_device", batch, device, dataloader_idx)
        feeds = slot.combined.flattened[dataloader_idx] if slot.sequential else slot.combined.iterables
        batch = trainer.precision_plugin.convert_input(finish(feeds, batch))
        return lightning_internals.call_batch_hook(trainer, "on_after_batch_transfer", batch, dataloader_idx)

    def _before_results(self) -> None:
        self._hooks.settle_results(self._trainer)
        self._lightnings_epoch_end()

    def close(self, failed: bool = False) -> None:
        trainer, context = self._trainer, self.context
        if context.closed:
            return
        context.stop(close=True)
        self._undo.close()
        # A checkpoint that is saved later must still be mended after an error, or in mid-accumulation.
        if not failed and not (trainer.should_stop and trainer.accumulate_grad_batches > 1):
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self._hooks]
        self._feeds.close()
        context.meter.close()
        if context.meter.trace is not None and context.options.trace is not None:
            context.meter.trace.write(files.for_rank(context.options.trace, trainer.global_rank), trainer.global_rank)
