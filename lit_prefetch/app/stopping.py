"""SIGTERM and Ctrl-C: a fit writes a checkpoint where it stops. The exit status names the signal."""

from __future__ import annotations

import os
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from lightning.pytorch import Callback
from torch.multiprocessing.spawn import ProcessExitedException
from torch.utils.data import get_worker_info

from lit_prefetch._adapters import lightning_internals, lightning_signals
from lit_prefetch._lightning.stopping import STOP_SIGNALS, exit_status, stop_status
from lit_prefetch._utils.errors import log

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


@contextmanager
def exiting_on_signals(trainer: Trainer) -> Iterator[None]:
    """Wrap the call of the trainer. A fit holds a signal, and calls this handler once its step has ended."""
    pid = os.getpid()
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if get_worker_info() is not None:
            return
        received.append(number)
        is_parent = os.getpid() == pid
        if is_parent and trainer.strategy.launcher is not None and not stop_status(trainer).is_clean:
            trainer.strategy.launcher.kill(number)
        if not is_parent or not lightning_signals.spawns_ranks(trainer):
            raise SystemExit(exit_status(number))

    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if is_main_thread}
    try:
        yield
    except ProcessExitedException as error:
        if received:
            raise SystemExit(exit_status(received[0])) from None
        if error.exit_code in map(exit_status, STOP_SIGNALS):
            raise SystemExit(error.exit_code) from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class SaveOnStop(Callback):
    def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:  # type: ignore[override]
        if stage != "fit" and lightning_internals.has(trainer, lightning_signals.SIGNALS):
            lightning_signals.silence_sigterm_handler(trainer)

    def on_exception(self, trainer: Trainer, pl_module: object, exception: BaseException) -> None:  # type: ignore[override]
        status = stop_status(trainer)
        if status.is_clean:
            _save(trainer, on_all_ranks=True)
            # Lightning kills a node's first process as soon as another fails, so only that one gives the status.
            if isinstance(exception, SystemExit) and trainer.local_rank:
                exception.code = 0
        elif status.signal is not None and isinstance(exception, Exception):
            # The signal has ended another process, before this one could end its step.
            _save(trainer, on_all_ranks=False)
            log.warning("This error followed the signal: %r", exception)
            raise SystemExit(exit_status(status.signal)) from exception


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
