"""``PrefetchCallback``, apart from its base class."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.hooks import STEP_HOOKS
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.session import Session
from lit_prefetch._lightning.stopping import end_as_spawned_ranks_did
from lit_prefetch._report.stats import StageStats
from lit_prefetch._utils.errors import check_bool, with_hints
from lit_prefetch.images._cache.cache import cache_from
from lit_prefetch.images._datasets import check_decode

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

# Spelled out, and not an alias of aliases, so that LightningCLI can parse it.
DeviceTransform = Callable[[Any], Any] | dict[str, Callable[[Any], Any] | None] | None


class CallbackBase:
    """Reads every loader of a trainer ahead on a thread, and moves its batches on a side stream.

    ``stats`` holds the waits of each stage's latest run, as in ``stats["train"].wait_fraction``.
    """

    @with_hints("PrefetchCallback", {"num_workers": "set it on your DataLoader"})
    def __init__(
        self,
        depth: int | None = 4,
        *,
        device_depth: int = 2,
        transfer: bool = True,
        device_transform: DeviceTransform = None,
        timeout: float | None = None,
        report: bool = True,
        trace: str | os.PathLike[str] | None = None,
        fuse: bool = True,
        cache: int | str | None = None,
        log: bool = True,
        resume: bool = False,
        decode: str = "cpu",
    ) -> None:
        """
        Args:
            depth: The most batches that each loader holds on the host. ``None`` sets no bound, and 0 reads inline.
            device_depth: The most batches that each loader holds ready on the device. Up to three more are in use.
            transfer: Whether to move batches early. If not, Lightning moves them.
            device_transform: A function of a loader's batch, run once after the transfer; or a dict of
                them by stage (train, val, test, predict).
            timeout: Seconds to wait for a batch before raising ``TimeoutError``.
            report: Whether to say if data is the bottleneck: early in a run that waits, and at the end of each run.
            trace: Where to write a Chrome trace of load, copy, wait and step. Rank n writes ``NAME.rankn.json``.
            fuse: Whether to wrap Pillow's and torchvision's functions while batches load. No byte changes.
            cache: Keep decoded images and ``cached`` results in memory, up to a size for each node such as ``"8GB"``.
                ``"auto"`` is half of the available memory. No byte changes.
            log: Whether to send the ``prefetch/*`` values to the trainer's loggers.
            resume: Whether checkpoints hold all that it takes to go on with an unbroken run's batches and random
                draws, for any loader.
            decode: ``"gpu"`` decodes, resizes and augments JPEG files on the GPU. No byte changes.
        """
        super().__init__()
        self.depth = depth
        self.device_depth = device_depth
        self.transfer = transfer
        self.device_transform = device_transform
        self.timeout = timeout
        self.report = report
        self.trace = trace
        self.fuse = fuse
        self._prefetch_cache = cache_from(cache)
        self._prefetch_resume = check_bool("resume", resume)
        self._prefetch_decode = check_decode(decode)
        # Lightning sets `log` on every callback.
        self.logs_waits = log
        Options.of(self)  # Raises on a wrong value.
        self.stats: dict[str, StageStats] = {}

    def setup(self, trainer: "Trainer", pl_module: object, stage: str) -> None:
        Session.join(trainer, self)
        if any(callback is self for callback in trainer.callbacks):  # type: ignore[comparison-overlap]
            # Even an empty hook costs each step some microseconds. Lightning skips one that is `None`.
            base = lightning_internals.package(trainer).Callback
            for name in STEP_HOOKS:
                if getattr(type(self), name) is getattr(base, name):
                    vars(self).setdefault(name, None)

    def on_exception(self, trainer: "Trainer", pl_module: object, exception: BaseException) -> None:
        end_as_spawned_ranks_did(trainer, exception)
