"""The private parts of Lightning that deal with signals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters.features import Feature
from lit_prefetch._adapters.libraries import has_base_named
from lit_prefetch._adapters.lightning_internals import hook_caller, package

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

SIGNALS = Feature(
    "holding a signal until the step ends",
    """trainer._signal_connector.register_signal_handlers trainer._signal_connector._original_handlers
    trainer._signal_connector.received_sigterm trainer._signal_connector._sigterm_notifier_fn
    trainer.fit_loop._should_accumulate trainer.fit_loop._can_stop_early call._interrupt""",
)
# Before each step, Lightning 2.6 broadcasts whether rank 0 has had a SIGTERM, and waits for the device to read that.
SIGTERM_POLL = "_broadcast_sigterm_tensor"


def requeue_signal(trainer: Trainer) -> int | None:
    """Return the signal on which Lightning saves a checkpoint and asks SLURM to requeue the job, if that is on."""
    environment: Any = getattr(getattr(trainer, "_accelerator_connector", None), "cluster_environment", None)
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def handler_setter(trainer: Trainer) -> tuple[Any, str]:
    return trainer._signal_connector, "register_signal_handlers"


def will_restore_handlers(trainer: Trainer) -> bool:
    """Whether Lightning has set its handlers. Its teardown then puts back those that all signals had before."""
    return bool(trainer._signal_connector._original_handlers)


def record_sigterm(trainer: Trainer) -> None:
    """After this, Lightning's handler no longer sends the signal on to the other ranks."""
    trainer._signal_connector.received_sigterm = True


def silence_sigterm_handler(trainer: Trainer) -> None:
    """Leave SIGTERM to the handler that is installed. Lightning's own starts a collective wherever the rank is."""
    trainer._signal_connector._sigterm_notifier_fn = lambda *_: None  # type: ignore[method-assign]


def sigterm_exception(trainer: Trainer) -> BaseException:
    exception: BaseException = package(trainer, ".utilities.exceptions").SIGTERMException()
    return exception


def spawns_ranks(trainer: Trainer) -> bool:
    """Whether the script's process is no rank, as under ddp_spawn. Lightning calls ``on_exception`` only there."""
    return has_base_named(trainer.strategy.launcher, "_MultiProcessingLauncher")


def call_exception_hooks(trainer: Trainer, exception: BaseException) -> None:
    hook_caller(trainer)._interrupt(trainer, exception)
