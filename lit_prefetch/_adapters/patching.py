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
``on_advance_end``, the epoch's           DataModule
``reset``
``batch_to_device``                       A ``device_transform``
``all_gather``, ``epoch_end_reached``,    Several ranks
the epoch's ``advance``
SLURM's signal handler                    Requeueing is on
``_auto_select_batch_size``               DeepSpeed
``forward_context``                       It changes the default dtype
``dump_checkpoint``, also after the fit   A checkpoint has state of ours  ``_lightning/checkpoints/checkpointing.py``
The SIGTERM handler, ``_run_stage``       The command                     ``app/stopping.py``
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
``BaseProcess.start``                     A user's loader starts workers  ``_user_loader/workers.py``
**In a user's worker process**
The ``fetch`` of torch's fetchers         ``fuse``, or a cache            ``_user_loader/workers.py``
Eight more functions of Pillow, six of    ``decode="gpu"``                ``images/_fusing/recording/start.py``
torchvision, and torch's collation
Eighteen members of ``torch.Tensor``,                                     ``_adapters/lazy_tensors.py``
and the entry to compiled code
The stream fetcher's ``__init__``         A state was loaded              ``_user_loader/resume.py``
**On the iterator of a DataLoader**
Its queue, sampler and ``_next_data``     It has workers                  ``_adapters/torch_internals.py``
The loader's ``_get_iterator``            A wrapper passes files on
========================================  ==============================  ========================================
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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
