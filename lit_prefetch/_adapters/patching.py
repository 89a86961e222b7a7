"""Replace attributes of other libraries for as long as anyone needs that, and then put them back.

These are all our patches. Most go through ``Patch``.

========================================  ==============================  ========================================
What                                      When                            Where
========================================  ==============================  ========================================
**On a trainer's own objects**
``process_dataloader``                    Every run                       ``_lightning/session.py``
The fit loop's ``advance``, the           Every fit
validation loop's ``reset``, and
``restore_callbacks``
``on_advance_start``, two                 ``resume=True``, or the
``on_advance_end``, ``restore_model``     DataModule
Some hooks of checkpoint callbacks,       The same, with a hook of the
``WeightAveraging``'s swap, and the       module's, or those callbacks
finders' search
``register_signal_handlers``, the fit     Signals are held
loop's ``run``, and the SIGTERM poll
The epoch's ``reset``, ``on_run_start``   A resume in mid-epoch
``batch_to_device``                       A ``device_transform``
``all_gather``, ``epoch_end_reached``,    Several ranks
the epoch's ``advance``
``_auto_select_batch_size``               DeepSpeed
``forward_context``                       It changes the default dtype
``dump_checkpoint``, also after the fit   A checkpoint has state of ours  ``_lightning/checkpoints/checkpointing.py``
``update_metrics``                        A resume in mid-epoch           ``_adapters/lightning_results.py``
The SIGTERM handler                       The command                     ``app/stopping.py``
**In the whole process**
Ten methods of Pillow's images,           A pass with ``fuse``            ``images/_fusing/wrappers.py``
its pixels, five functions of
torchvision and one of albumentations
Pillow's ``load`` and decoder factory     A pass with a cache             ``images/_cache/pillow_loads.py``
The decoders and encoders of OpenCV and   A batch loads with a cache      ``images/_cache/decoders.py``
torchvision, and Pillow's ``save``
The generator behind                      A batch loads under our mode    ``_rng/torch_modes.py``
``torch.manual_seed``, and the devices'
``manual_seed``
``BaseProcess.start``                     A user's loader starts          ``_user_loader/workers.py``
                                          workers, or signals are held
The handlers of SIGTERM, Ctrl-C and       Signals are held                ``_lightning/stopping.py``
SLURM's signal
**In a user's worker process**
The ``fetch`` of torch's fetchers         ``fuse``, or a cache            ``_user_loader/workers.py``
Eight more functions of Pillow, six of    ``decode="gpu"``                ``images/_fusing/recording/start.py``
torchvision, and torch's collation
Eighteen members of ``torch.Tensor``,                                     ``_adapters/lazy_tensors.py``
and the entry to compiled code
Torch's signal handlers                   Signals are held                ``_user_loader/worker_signals.py``
The stream fetcher's ``__init__``         A state was loaded              ``_user_loader/resume.py``
**On the iterator of a DataLoader**
Its queue, sampler and ``_next_data``     It has workers                  ``_adapters/torch_internals.py``
The loader's ``_get_iterator``            A wrapper passes files on
**On a loader of Accelerate's**
``base_dataloader``                       It gives a batch                ``_adapters/accelerate.py``
========================================  ==============================  ========================================
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_ABSENT = object()


class Patch:
    """One attribute of a class or a module, or one item of a dict."""

    def __init__(self, owner: object, key: Any, replacement: object) -> None:
        self._owner = owner
        self._key = key
        self._replacement = replacement
        self._original: object = _ABSENT

    def _read(self) -> object:
        members = self._owner if isinstance(self._owner, dict) else vars(self._owner)
        return members.get(self._key, _ABSENT)

    def _write(self, value: object) -> None:
        if isinstance(self._owner, dict):
            self._owner[self._key] = value
        elif value is _ABSENT:
            delattr(self._owner, self._key)
        else:
            setattr(self._owner, self._key, value)

    def apply(self) -> None:
        self._original = self._read()
        self._write(self._replacement)

    def undo(self) -> None:
        """Put the original back, unless someone else has patched over our replacement."""
        if self._read() is self._replacement:
            self._write(self._original)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.apply()
        try:
            yield
        finally:
            self.undo()


class StandIn(partial[Any]):
    """For a method of one object. Its first argument is the stock method, which a copy of the object gets instead."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.args[0],)


class SharedPatches:
    """Applied by the first ``acquire`` and undone by the last ``release``, on whichever threads those are."""

    def __init__(self, make: Callable[[], Iterable[Patch]]) -> None:
        self._make = make
        self._applied: list[Patch] = []
        self._users = 0
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        # Reentrant, because a garbage collection during `acquire` may run a finalizer that calls `release`.
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            if self._users == 0:
                self._applied = list(self._make())
                for patch in self._applied:
                    patch.apply()
            self._users += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._users == 0 and self._applied:
                self._applied.pop().undo()
