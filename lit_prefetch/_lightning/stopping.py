"""Hold a signal until the optimizer step or the validation has ended, and then act on it on all ranks together."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch.multiprocessing.spawn import ProcessExitedException

from lit_prefetch._adapters import lightning_internals, lightning_signals, torch_internals
from lit_prefetch._lightning.run import Run
from lit_prefetch._user_loader.worker_signals import workers_holding_signals
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.ranks import StopAgreement

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A launcher, or a wrapper such as `timeout`, passes on a signal that the process also gets from its group.
_ECHO_SECONDS = 1.0


def exit_status(number: int) -> int:
    """As a shell reports a process that the signal ended."""
    return 128 + number


class StopStatus:
    """How far a fit has got with stopping on a signal."""

    def __init__(self) -> None:
        # The first of `STOP_SIGNALS` that this rank has had, or has heard of.
        self.signal: int | None = None
        # Whether all ranks are stopping at one point, from which a checkpoint resumes exactly.
        self.is_clean = False


_statuses: WeakKeyDictionary[object, StopStatus] = WeakKeyDictionary()


def stop_status(trainer: Trainer) -> StopStatus:
    return _statuses.get(trainer) or StopStatus()


def can_hold_signals(run: Run) -> bool:
    trainer = run.trainer
    if trainer.state.fn != "fit" or threading.current_thread() is not threading.main_thread():
        return False
    can_agree = trainer.world_size == 1 or (run.ranks.available and torch_internals.has(torch_internals.JOB_STORE))
    return can_agree and lightning_internals.has(trainer, lightning_signals.SIGNALS)


def end_as_spawned_ranks_did(trainer: Trainer, exception: BaseException) -> None:
    """For ``on_exception`` in the process that spawned the ranks. It has no weights, so no later hook may save."""
    status = exception.exit_code if isinstance(exception, ProcessExitedException) else None
    if status == exit_status(signal.SIGTERM):
        raise lightning_signals.sigterm_exception(trainer) from exception
    if status == exit_status(signal.SIGINT):
        raise KeyboardInterrupt from exception


def _act_in_forked_child(number: int) -> None:
    """A child inherits our handler, but its parent must still be able to end it, as a pool does."""
    if number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        signal.raise_signal(number)


class HeldSignals:
    """Stands in front of each signal's handler, and calls it later. Making one is a collective."""

    def __init__(self, run: Run) -> None:
        self._trainer = run.trainer
        self._ranks = run.ranks
        self._pid = os.getpid()
        self._status = _statuses[run.trainer] = StopStatus()
        # By signal: the handler that ours stands in front of.
        self._handlers: dict[int, Any] = {}
        # The signals that have come, and that the ranks have yet to agree on.
        self._waiting: set[int] = set()
        # Those that they have agreed on, and that wait for the end of the fit.
        self._agreed: set[int] = set()
        self._first_stop_at: float | None = None
        self._cleanup = ExitStack()
        self._agreement: StopAgreement | None = None
        if run.ranks.available:
            self._agreement = StopAgreement(run.ranks.key_prefix, self._waiting)
            self._cleanup.callback(self._agreement.close)

    def hold(self, numbers: Collection[int]) -> None:
        if signal.SIGTERM in numbers and signal.SIGTERM not in self._handlers:
            self._cleanup.enter_context(workers_holding_signals())
        for number in numbers:
            handler = signal.getsignal(number)
            if handler != self._on_signal:
                self._handlers[number] = handler
            if handler not in (signal.SIG_IGN, None):
                signal.signal(number, self._on_signal)

    def let_lightning_set_handlers(self, stock: Callable[[], None]) -> None:
        """Lightning builds its handlers on those that it finds, and restores those at its teardown."""
        self._put_handlers_back()
        stock()
        self.hold(list(self._handlers))

    def close(self) -> None:
        self._cleanup.close()
        if not lightning_signals.will_restore_handlers(self._trainer):
            self._put_handlers_back()

    def pass_on(self) -> None:
        """Give the script the signals that came after the last point."""
        for number in (self._waiting | self._agreed).intersection(STOP_SIGNALS):
            signal.raise_signal(number)

    def _put_handlers_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            _act_in_forked_child(number)
        elif number not in STOP_SIGNALS:
            self._waiting.add(number)
        elif self._first_stop_at is None:
            self._first_stop_at = time.monotonic()
            self._status.signal = self._status.signal or number
            self._waiting.add(number)
            if self._trainer.local_rank == 0:  # `print` must not be called while another `print` is interrupted.
                with suppress(OSError):  # Ctrl-C also ends the reader of a pipe, such as `tee`.
                    os.write(2, b"\nStopping after this step or validation. A second signal stops at once.\n")
        elif time.monotonic() - self._first_stop_at > _ECHO_SECONDS:
            self._stop_at_once(number)

    def _stop_at_once(self, number: int) -> None:
        if self._agreement is None:
            self._waiting.clear()
            self._call_handler(number)
            return
        # An exception would run hooks that wait for the other ranks.
        if self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(signal.SIGKILL)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # The points at which the loop may stop. All ranks pass the same ones.

    def after_step(self) -> None:
        """Call after each train batch, and again after its validation."""
        if (self._waiting or self._agreement is not None) and not lightning_internals.is_accumulating(self._trainer):
            self._pass_point()

    def after_epoch(self) -> None:
        self._pass_point()

    def run_training(self, stock: Callable[[], None]) -> None:
        """The last point comes after ``on_train_end``. A collective."""
        stock()
        for numbers in self._ranks.gather(set(self._waiting)):
            self._agreed |= numbers
        self._waiting -= self._agreed
        self._act()

    def _pass_point(self) -> None:
        if self._agreement is None:
            self._agreed.update(self._waiting)
            self._waiting -= self._agreed
        else:
            try:
                self._agreed.update(self._agreement.pass_point())
            except RuntimeError as error:
                log.warning("lit_prefetch: stopping without the other ranks: %s", error)
                raise lightning_signals.sigterm_exception(self._trainer) from error
        # Lightning skips a resumed fit that has nothing left to train, and with it `on_train_end`.
        if self._agreed and not self._is_about_to_end():
            self._act()

    def _is_about_to_end(self) -> bool:
        trainer = self._trainer
        is_stopping_early = trainer.should_stop and lightning_internals.may_stop_early(trainer)
        has_all_steps = 0 <= trainer.max_steps <= trainer.global_step
        has_all_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
        return is_stopping_early or has_all_steps or has_all_epochs

    def _act(self) -> None:
        numbers = self._agreed
        self._agreed = set()
        for number in numbers.difference(STOP_SIGNALS):  # SLURM's, after which training goes on.
            self._call_handler(number)
        for number in STOP_SIGNALS:
            if number in numbers:
                self._stop(number)

    def _stop(self, number: int) -> None:
        trainer = self._trainer
        self._status.signal = number
        self._status.is_clean = True
        try:
            self._call_handler(number)
        except BaseException as exception:
            if not lightning_signals.spawns_ranks(trainer):
                raise
            lightning_signals.call_exception_hooks(trainer, exception)
            # The parent ends all ranks as soon as one fails, and would wait for ever if none did.
            raise SystemExit(exit_status(number) if trainer.local_rank == 0 else 0) from None
        # A user's own handler has dealt with Ctrl-C, and training goes on.
        self._status.signal = None
        self._status.is_clean = False
        self._first_stop_at = None

    def _call_handler(self, number: int) -> None:
        handler = self._handlers.get(number)
        if number == signal.SIGTERM:
            lightning_signals.record_sigterm(self._trainer)
        if callable(handler):
            handler(number, None)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGTERM:
            raise lightning_signals.sigterm_exception(self._trainer)
