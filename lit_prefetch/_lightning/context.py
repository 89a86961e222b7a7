"""What the feeds of one run share."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lit_prefetch._lightning import internals
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._lightning.internals import Place
from lit_prefetch._lightning.meter import Meter
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.resume import Resume
from lit_prefetch._loading import inspection
from lit_prefetch._loading.pipeline import Depths
from lit_prefetch._loading.prefetcher import transforms_by_stage


def _datasets(loader: Any) -> Iterator[Any]:
    for _ in range(8):
        if (loader := getattr(loader, "dataset", None)) is None:
            return
        yield from inspection.parts(loader)


class Context:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.meter, self.ranks = Meter(trainer), Collectives(trainer.strategy.root_device)
        self.feeds: list[Any] = []
        self.configure(Options())
        # Whether a PrefetchDataModule serves the data, and whether it wants boundaries overlapped.
        self.managed = self.overlaps = False
        self.resume: Resume | None = None
        self.resume_step = 0
        self.before_first_epoch = True
        self.closed = False
        # Kept for checkpoints that are saved after the loop is torn down.
        self.untrained_when_stopped: int | None = None
        self._said: set[str] = set()
        self._locks: dict[int, threading.RLock] = {}

    def configure(self, options: Options) -> None:
        self.options = options
        self.depths = Depths(options.depth, options.device_depth, options.timeout)
        self.transforms = transforms_by_stage(options.device_transform)

    def locate(self, feed: Any) -> Place | None:
        """Where the trainer holds ``feed``. Feeds that it has replaced meanwhile are released."""
        held = internals.places(self.trainer)
        gone = [old for old in self.feeds if not any(old is loader for loader, _ in held)]
        self.feeds = [old for old in self.feeds if not any(old is other for other in gone)]
        for old in gone:
            old._release(keep_workers=any(old._loader is kept._loader for kept in self.feeds))
        return next((place for loader, place in held if loader is feed), None)

    def feeds_of(self, stage: str) -> list[Any]:
        own = set(map(id, self.feeds))
        return [
            loader for loader, place in internals.places(self.trainer) if place.stage == stage and id(loader) in own
        ]

    def turns_at(self, loader: Any) -> AbstractContextManager[Any]:
        """Loaders without workers that share a dataset take turns at it, as they would on one thread."""
        keys = [] if getattr(loader, "num_workers", 0) else [id(dataset) for dataset in _datasets(loader)]
        if not keys:
            return nullcontext()
        lock = next((self._locks[key] for key in keys if key in self._locks), None) or threading.RLock()
        self._locks.update(dict.fromkeys(keys, lock))
        return lock

    def epoch(self) -> int:
        # estimated_stepping_batches sets the loaders up before the loop's progress is restored.
        if self.resume is not None and self.resume.aligned and self.before_first_epoch:
            return self.resume.position.epoch
        return internals.epoch(self.trainer)

    def batches_left(self) -> float:
        """How many train batches ``max_steps`` leaves."""
        trainer = self.trainer
        if trainer.max_steps == -1:
            return math.inf
        return float(max(0, trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)

    def batches_after_this_epoch(self, left_in_epoch: float) -> float:
        """As seen from just before a step, which ``left_in_epoch`` does not count."""
        epochs = self.trainer.max_epochs
        if self.trainer.should_stop or (epochs not in (None, -1) and self.epoch() + 1 >= epochs):
            return 0
        return self.batches_left() - 1 - (0 if math.isinf(left_in_epoch) else left_in_epoch)

    def untrained(self) -> int:
        """How many of the batches that Lightning took it has not trained on."""
        if self.untrained_when_stopped is not None:
            return self.untrained_when_stopped
        return internals.fetched_but_not_trained(self.trainer)

    def first_time(self, what: str) -> bool:
        new = what not in self._said
        self._said.add(what)
        return new

    def warn_of_padding(self, place: Place, name: str) -> None:
        if self.first_time(f"padding {place.stage} {place.number}"):
            if place.stage != "train" and place.alone:
                effect = "self.log, the module's torchmetrics and predictions leave it out, other code does not"
            else:
                effect = "it counts twice" + ", unless drop_last is set" * (place.stage == "train")
            warnings.warn(
                f"The last {place.stage} step of {name} has too few samples for every rank, so rank "
                f"{self.trainer.global_rank} repeats a batch as padding; {effect}.",
                stacklevel=2,
            )
