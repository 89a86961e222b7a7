"""SIGTERM and Ctrl-C: a fit ends its step on all ranks and writes a checkpoint. The exit status names the signal."""

from __future__ import annotations

import os
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from lightning.pytorch import Callback
from torch.multiprocessing.spawn import ProcessExitedException

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.ranks import Collectives

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A wrapper such as `timeout` passes on a signal that the process also gets from its group.
_ECHO_SECONDS = 1.0


def exit_status(number: int) -> int:
    """As a shell reports a process that the signal ended."""
    return 128 + number


class StopOnSignal(Callback):
    """A signal is held until the step has ended, because inside one the weights may be half updated."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._received_at = 0.0
        self._ranks: Collectives | None = None

    @contextmanager
    def handling(self, trainer: Trainer) -> Iterator[None]:
        """Wrap the call of the trainer. Under ddp_spawn this process is no rank, and only passes a signal on."""
        before = {number: signal.getsignal(number) for number in _SIGNALS}
        self._install(trainer)
        try:
            yield
        except ProcessExitedException as error:
            if self._signal is not None:
                raise SystemExit(exit_status(self._signal)) from None
            if error.exit_code in map(exit_status, _SIGNALS):
                raise SystemExit(error.exit_code) from None
            raise
        finally:
            if threading.current_thread() is threading.main_thread():
                for number, handler in before.items():
                    signal.signal(number, handler)

    def _install(self, trainer: Trainer) -> None:
        pid = os.getpid()

        def handle(number: int, frame: FrameType | None) -> None:
            if os.getpid() == pid:  # A forked worker inherits the handler, and is still needed for the step.
                self._record(trainer, number)

        can_stop = lightning_internals.has(trainer, lightning_internals.STOPPING)
        if can_stop and threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, handle)

    def _record(self, trainer: Trainer, number: int) -> None:
        if self._signal is not None:
            if number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
                raise KeyboardInterrupt
            return
        self._signal = number
        self._received_at = time.monotonic()
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        if trainer.state.fn != "fit":
            raise SystemExit(exit_status(number))
        if self._ranks is not None and trainer.is_global_zero:
            # `print` must not be called while another `print` is interrupted.
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once, with no new checkpoint.\n")

    def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:  # type: ignore[override]
        if not lightning_internals.has(trainer, lightning_internals.STOPPING):
            return
        self._ranks = Collectives(trainer.strategy.root_device, is_alone=trainer.world_size == 1)
        lightning_internals.take_over_sigterm(trainer)
        lightning_internals.call_exception_hooks_when_spawned(trainer, self._is_stop)
        self._install(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:  # type: ignore[override]
        self._stop_if_asked(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:  # type: ignore[override]
        # With several loaders, the ranks may take different numbers of steps.
        steps_together = trainer.world_size == 1 or len(trainer.num_val_batches) == 1
        if trainer.state.fn == "fit" and not trainer.sanity_checking and steps_together:
            self._stop_if_asked(trainer)

    def _stop_if_asked(self, trainer: Trainer) -> None:
        if self._ranks is None:
            return
        # The accumulated batches would be served again, and change batch norm's statistics twice.
        if lightning_internals.is_accumulating(trainer):
            return
        is_asked = self._signal is not None
        if self._ranks.available:
            is_asked, _ = self._ranks.vote(is_asked)
        if is_asked:
            lightning_internals.stop_as_for_sigterm(trainer)

    def _is_stop(self, exception: BaseException) -> bool:
        # An error follows if the signal has ended a worker or another rank, before this one could end its step.
        follows_signal = self._signal is not None and isinstance(exception, Exception)
        return follows_signal or lightning_internals.is_sigterm_exception(exception)

    def on_exception(self, trainer: Trainer, pl_module: object, exception: BaseException) -> None:  # type: ignore[override]
        is_rank = self._ranks is not None
        if not is_rank or trainer.state.fn != "fit" or not self._is_stop(exception):
            return
        _save(trainer, on_all_ranks=lightning_internals.is_sigterm_exception(exception))
        status = exit_status(self._signal or signal.SIGTERM)
        if not isinstance(exception, SystemExit):
            log.warning("This error followed the signal: %r", exception)
            raise SystemExit(status) from exception
        # Lightning kills a node's first process as soon as another fails, so only that one gives the status.
        if trainer.local_rank == 0:
            exception.code = status


def _save(trainer: Trainer, on_all_ranks: bool) -> None:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    if folder is None or trainer.fast_dev_run:
        trainer.print("Stopped with no checkpoint, as the trainer's checkpointing is off.")
        return
    path = os.path.join(folder, "stopped.ckpt")
    if on_all_ranks:
        trainer.save_checkpoint(path, weights_only=False)
    else:  # The same, without the barrier at its end.
        owner, name = lightning_internals.checkpoint_maker(trainer)
        trainer.strategy.save_checkpoint(getattr(owner, name)(False), path)
    if trainer.is_global_zero:
        print(f"\nStopped after step {trainer.global_step}. To go on, repeat the command with ckpt_path=last")
        print(f"Checkpoint: {shlex.quote(path)}", flush=True)
