"""One run of a trainer with prefetching: how it gets into the loop, and how it gets out again."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from lit_prefetch._core import files
from lit_prefetch._core.gate import paused
from lit_prefetch._core.trace import Trace
from lit_prefetch._core.transfer import apply_transform
from lit_prefetch._lightning import internals
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.feed import Feed, StatefulFeed, unwrap, wrap
from lit_prefetch._lightning.hooks import hooks_class
from lit_prefetch._lightning.options import Options
from lit_prefetch._loading.epochs import Binding, EpochLoader


def binding(trainer: Any, seed: int | None) -> Binding:
    # Not global_rank, which differs between tensor-parallel ranks that must get the same data.
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return Binding(ranks["rank"], ranks["num_replicas"], seed, trainer.strategy.root_device, trainer.num_devices)


class Session:
    """There is one for each run, however many callbacks and DataModules ask for it."""

    def __init__(self, trainer: Any) -> None:
        internals.check(trainer)
        self._trainer, self.context = trainer, Context(trainer)
        self._owners: set[int] = set()
        self._hooks = hooks_class(internals.package(trainer).Callback)(self.context, self.close)
        self._undo = ExitStack()
        # Every loader passes here, after Lightning has sharded it and before it seeds the workers.
        self._lightnings_process = self._patch(trainer.strategy, "process_dataloader", self._process_dataloader)
        self._lightnings_transfer = self._patch(trainer.strategy, "batch_to_device", self._batch_to_device)
        self._lightnings_epoch_end = self._patch(*internals.before_epoch_results(trainer), self._before_results)
        if str(trainer.precision).endswith("-true") and trainer.precision != "32-true":
            self._lightnings_forward = self._patch(trainer.precision_plugin, "forward_context", self._forward_context)

    @contextmanager
    def _forward_context(self) -> Iterator[None]:
        """These precisions change the process's default dtype, and with it any tensor that a thread makes."""
        exposed = any(feed._runs_users_code_on_threads() for feed in self.context.feeds)
        with paused() if exposed else nullcontext(), self._lightnings_forward():
            yield

    def _patch(self, owner: Any, name: str, method: Any) -> Any:
        """Replace a method on one instance until the session closes, and return the one it had."""
        original = getattr(owner, name)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, original)
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, method)
        return original

    @classmethod
    def join(cls, trainer: Any, owner: Any) -> "Session":
        """The trainer's session, with ``owner``'s options merged in and its ``stats`` connected."""
        session = getattr(vars(trainer.strategy).get("process_dataloader"), "__self__", None)
        if not isinstance(session, cls):
            session = cls(trainer)
        session._add(owner)
        return session

    def _add(self, owner: Any) -> None:
        trainer, context = self._trainer, self.context
        if not any(callback is self._hooks for callback in trainer.callbacks):
            # A new list, as Lightning may be going through the old one. The Tuner needs its own to be first.
            others = [callback for callback in trainer.callbacks if type(callback) is not type(self._hooks)]
            at = sum(".tuner." in type(callback).__module__ for callback in others[:1])
            trainer.callbacks = [*others[:at], self._hooks, *others[at:]]
        if id(owner) not in self._owners:
            context.configure(context.options.merged(Options.of(owner)))
            self._owners.add(id(owner))
            context.meter.share(owner.stats)
            if context.options.trace is not None and context.meter.trace is None:
                context.meter.trace = Trace()

    def _process_dataloader(self, loader: Any) -> Feed:
        loader = self._lightnings_process(unwrap(loader))
        if isinstance(loader, EpochLoader):
            loader._bind(binding(self._trainer, loader._bound_seed))
        self.context.feeds.append(feed := wrap(loader, self.context))
        return feed

    def _batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        """Run the device transform of a batch that could not be moved early, where an early one has it."""
        trainer, place = self._trainer, self.context.meter.place
        if place is None or not any(feed._late for feed in place.combined.flattened if type(feed) in _FEEDS):
            return self._lightnings_transfer(batch, device, dataloader_idx)
        transform = self.context.transforms[place.stage]
        assert transform is not None

        def finish(feeds: Any, part: Any) -> Any:
            if type(feeds) in _FEEDS:
                return apply_transform(transform, part, feeds._late.popleft()) if feeds._late else part
            keys = list(feeds) if isinstance(feeds, Mapping) else range(len(feeds))
            done = [finish(feeds[key], part[key]) for key in keys]
            return dict(zip(keys, done, strict=True)) if isinstance(feeds, Mapping) else type(part)(done)

        device = device or trainer.strategy.root_device
        batch = internals.call_batch_hook(trainer, "transfer_batch_to_device", batch, device, dataloader_idx)
        feeds = place.combined.flattened[dataloader_idx] if place.sequential else place.combined.iterables
        batch = trainer.precision_plugin.convert_input(finish(feeds, batch))
        return internals.call_batch_hook(trainer, "on_after_batch_transfer", batch, dataloader_idx)

    def _before_results(self) -> None:
        self._hooks.settle_results(self._trainer)
        self._lightnings_epoch_end()

    def close(self, failed: bool = False) -> None:
        trainer, context = self._trainer, self.context
        if context.closed:
            return
        context.untrained_when_stopped, context.closed = context.untrained(), True
        context.meter.pause()
        self._undo.close()
        if not failed:  # After an error, a callback that comes later may still save a checkpoint.
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self._hooks]
        with ExitStack() as releases:  # All of them, even if a signal handler raises during one.
            for feed in reversed(context.feeds):
                releases.callback(feed._release)
        for _, place in internals.places(trainer):
            if not place.number:
                held = list(place.combined.flattened)
                # A later save_checkpoint must still find the state of the last batch that was trained on.
                kept = [f if type(f) is StatefulFeed and place.stage == "train" else unwrap(f) for f in held]
                internals.give_back(place, list(map(unwrap, held)), kept)
        if context.meter.trace is not None and context.options.trace is not None:
            context.meter.trace.write(files.for_rank(context.options.trace, trainer.global_rank), trainer.global_rank)


_FEEDS = (Feed, StatefulFeed)
