"""Call a session's hooks from Lightning's loop, with no entry in ``trainer.callbacks`` for a user to trip over."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.patching import Patch, SharedPatches

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer
    from lit_prefetch._lightning.hooks import Hooks
    from lit_prefetch._lightning.trainer_view import TrainerView

# By the id of the trainer, while it runs.
_running: dict[int, Interception] = {}


class Interception:
    """Our hooks run before those of the user's callbacks, and not during the Tuner's trials."""

    def __init__(self, view: TrainerView, hooks: Hooks) -> None:
        trainer = view.trainer
        self._view = view
        self._hooks = hooks
        self._undo = ExitStack()

        _running[id(trainer)] = self
        self._undo.callback(_running.pop, id(trainer), None)
        self._undo.enter_context(_patches(lightning_internals.hook_caller(trainer)).applied())

    def close(self) -> None:
        self._undo.close()

    def replace(self, owner: object, name: str, method: object) -> Any:
        """Replace a method on one instance until ``close``, and return the one it had."""
        original = getattr(owner, name)
        patch = Patch(owner, name, method)
        patch.apply()
        self._undo.callback(patch.undo)
        return original

    def surround(
        self,
        owner: object,
        name: str,
        before: Callable[[], None] | None = None,
        after: Callable[[], None] | None = None,
    ) -> None:
        """Run hooks around a method of one of the loops. ``after`` is left out if the method raises."""

        def method(*args: object, **kwargs: object) -> object:
            if before is not None and not self._view.is_in_trial:
                before()
            result = original(*args, **kwargs)
            if after is not None and not self._view.is_in_trial:
                after()
            return result

        original = self.replace(owner, name, method)

    def call_hook(self, stock: Callable[[], None], name: str, arguments: tuple[object, ...], is_ours_due: bool) -> None:
        hook = getattr(self._hooks, name, None)
        if hook is not None and is_ours_due and not self._view.is_in_trial:
            hook(*arguments)
        outer = self._view.outer_callbacks
        if outer is None:
            self._view.outer_callbacks = self._view.trainer.callbacks
        try:
            stock()
        finally:
            self._view.outer_callbacks = outer

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._hooks.load_checkpoint(checkpoint, is_from_tuner=self._view.outer_callbacks is not None)


@cache
def _patches(caller: ModuleType) -> SharedPatches:
    """``lightning`` and ``pytorch_lightning`` each have such a module."""

    def patch(name: str, function: Callable[..., None]) -> Patch:
        return Patch(caller, name, partial(function, getattr(caller, name)))

    def make() -> list[Patch]:
        functions: dict[str, Callable[..., None]] = {
            lightning_internals.CALL_HOOKS: _call_hooks,
            lightning_internals.CALL_LOAD_HOOKS: _call_load_hooks,
        }
        return [patch(name, function) for name, function in functions.items() if hasattr(caller, name)]

    return SharedPatches(make)


def _call_hooks(stock: Callable[..., None], trainer: Trainer, name: str, *args: object, **kwargs: object) -> None:
    call_stock = partial(stock, trainer, name, *args, **kwargs)
    interception = _running.get(id(trainer))
    if interception is None:
        call_stock()
        return
    # Lightning calls `on_train_epoch_end` a second time, for checkpoints and early stopping.
    is_second_call = kwargs.get("monitoring_callbacks") is True
    positional = (*args, *(value for key, value in kwargs.items() if key != "monitoring_callbacks"))
    interception.call_hook(call_stock, name, positional, is_ours_due=not is_second_call)


def _call_load_hooks(stock: Callable[..., None], trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    interception = _running.get(id(trainer))
    if interception is not None:
        interception.load_checkpoint(checkpoint)
    stock(trainer, checkpoint)


class SaveHook:
    """Stands for the method that makes a checkpoint. It stays after ``fit``, for a later ``save_checkpoint``."""

    def __init__(self, stock: Callable[..., dict[str, Any]], save: Callable[[dict[str, Any]], None]) -> None:
        self.stock = stock
        self._save = save

    @classmethod
    def install(cls, trainer: Trainer, save: Callable[[dict[str, Any]], None]) -> None:
        """This replaces the hook of an earlier ``fit``."""
        owner, name = lightning_internals.checkpoint_maker(trainer)
        present = getattr(owner, name)
        setattr(owner, name, cls(present.stock if isinstance(present, cls) else present, save))

    def __call__(self, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = self.stock(weights_only)
        if not weights_only:
            self._save(checkpoint)
        return checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the trainer gets Lightning's own method.
        return partial, (self.stock,)
