"""Read and fix the fit loop's progress in a checkpoint.

Lightning resumes well from some points only. A run that ``max_steps`` stopped has its epoch counted as
done, a failed step leaves counters apart, and a checkpoint on an epoch's last batch can give an empty
next epoch. Each is rewritten here to "k batches into epoch e" or "at the start of epoch e".
"""

from typing import Any, NamedTuple

_BATCHES = "epoch_loop.batch_progress"
_VALIDATION = "epoch_loop.val_loop.batch_progress"
# Ours, among the fit loop's own state: the validation after the latest batch has not run to its end.
_DUE = "lit_prefetch_validation_due"
# Ours too: whether the latest batch's step has run to its end, with its validation and its plateau schedulers.
_FINISHED = "lit_prefetch_step_finished"


class FitProgress(NamedTuple):
    epoch: int
    # Batches of that epoch that were trained on.
    step: int
    # Whether they were all its batches, so that only its validation and closing hooks are left.
    is_over: bool = False

    @property
    def is_between_passes(self) -> bool:
        """Lightning starts the loaders' passes for epoch 0 before its hooks, and for any later epoch after them."""
        return self.is_over if self.step else self.epoch > 0


def _set(counters: dict[str, int], value: int) -> None:
    counters.update(dict.fromkeys(counters, value))


def _settle_batches(state: dict[str, Any], back: int = 0) -> None:
    """Make the counters say that no step is under way, ``back`` batches before the last that was processed."""
    for counters in (state[_BATCHES]["total"], state[_BATCHES]["current"]):
        _set(counters, counters["processed"] - back)
    state[_BATCHES]["is_last_batch"] = False


def _in_batch_end_hook(state: dict[str, Any]) -> bool:
    counters = state[_BATCHES]["current"]
    return bool(counters["ready"] == counters["processed"] > counters["completed"])


def _is_over(state: dict[str, Any]) -> bool:
    counters = state[_BATCHES]["current"]
    return bool(state[_BATCHES]["is_last_batch"] and counters["ready"] == counters["processed"])


def batches_done(state: dict[str, Any]) -> int:
    return int(state[_BATCHES]["current"]["processed"])


def is_validation_due(state: dict[str, Any]) -> bool:
    return bool(state["state_dict"].get(_DUE))


def is_before_validation(state: dict[str, Any]) -> bool:
    """Whether a validation is still to run, if the trainer has one after the latest batch."""
    return is_validation_due(state) or _in_batch_end_hook(state)


def is_step_finished(state: dict[str, Any]) -> bool | None:
    """Return ``None`` if the checkpoint does not say."""
    return False if is_before_validation(state) else state["state_dict"].get(_FINISHED)


def is_in_epoch_end_hook(state: dict[str, Any]) -> bool:
    """Whether an epoch has had all its batches, and its plateau schedulers have yet to step."""
    epochs = state["epoch_progress"]["current"]
    return bool(epochs["processed"] > epochs["completed"] and state[_BATCHES]["is_last_batch"])


def read(state: dict[str, Any]) -> FitProgress:
    epochs = state["epoch_progress"]["current"]
    epoch = epochs["processed"]
    step = batches_done(state)
    is_over = _is_over(state)
    is_counted_as_done = epoch >= epochs["started"]
    next_epoch_is_ready = epochs["ready"] > epochs["started"]
    if not step or (is_counted_as_done and (is_over or next_epoch_is_ready)):
        return FitProgress(epoch, 0)
    if is_counted_as_done:  # `max_steps` stopped it.
        return FitProgress(epoch - 1, step, is_over)
    return FitProgress(epoch, step, is_over)


def align(state: dict[str, Any], position: FitProgress) -> None:
    """Make Lightning go on from ``position``, which ``read`` found in ``state``."""
    _align_epochs(state, position)
    _settle_batches(state)
    state[_BATCHES]["is_last_batch"] = position.is_over
    if not position.step:
        _set(state[_BATCHES]["current"], 0)
    # A validation that was interrupted starts over, so none of its batches count as done.
    _set(state[_VALIDATION]["current"], 0)
    _set(state[_VALIDATION]["total"], state[_VALIDATION]["total"]["completed"])


def _align_epochs(state: dict[str, Any], position: FitProgress) -> None:
    epochs = state["epoch_progress"]
    change = position.epoch - epochs["current"]["processed"]
    for counters in (epochs["total"], epochs["current"]):
        _set(counters, counters["processed"] + change)
        if position.step:
            counters["ready"] += 1
            counters["started"] += 1


def set_step_finished(state: dict[str, Any], is_finished: bool) -> None:
    state["state_dict"][_FINISHED] = is_finished


def set_validation_due(state: dict[str, Any]) -> None:
    state["state_dict"][_DUE] = True


def rewind_to_optimizer_step(state: dict[str, Any], accumulate: int) -> int:
    """Take back the batches whose gradients were only accumulated, as no checkpoint holds those."""
    position = read(state)
    back = 0 if position.is_over else position.step % accumulate
    if back:
        _settle_batches(state, back)
        set_step_finished(state, True)
        if position.step == back:
            align(state, FitProgress(position.epoch, 0))
    return back


def validated_after(state: dict[str, Any]) -> int | None:
    return None if is_before_validation(state) else int(state[_BATCHES]["total"]["processed"])
