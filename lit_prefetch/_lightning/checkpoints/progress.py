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


def read(state: dict[str, Any]) -> FitProgress:
    epochs = state["epoch_progress"]["current"]
    epoch = epochs["processed"]
    step = batches_done(state)
    is_over = _is_over(state)
    is_counted_as_done = epoch >= epochs["started"]
    next_epoch_is_ready = epochs["ready"] > epochs["started"]
    if not step or (is_counted_as_done and (is_over or next_epoch_is_ready)):
        return FitProgress(epoch, 0)
    if is_over and _in_batch_end_hook(state) and not is_validation_due(state):
        return FitProgress(epoch + 1, 0)
    if is_counted_as_done:  # `max_steps` stopped it.
        return FitProgress(epoch - 1, step, is_over)
    return FitProgress(epoch, step, is_over)


def align(state: dict[str, Any], position: FitProgress) -> None:
    """Make Lightning go on from ``position``, which ``read`` found in ``state``."""
    _align_epochs(state, position)
    if not position.step:
        _settle_batches(state)
        _set(state[_BATCHES]["current"], 0)
    elif not position.is_over and not _in_batch_end_hook(state):
        _settle_batches(state)
    # A validation that was interrupted starts over, so none of its batches count as done.
    _set(state[_VALIDATION]["current"], 0)
    if position.step and is_validation_due(state):
        _settle_batches(state)
        state[_BATCHES]["is_last_batch"] = position.is_over
        # Lightning runs the validation only if it seems to have stopped inside a step.
        total = state[_VALIDATION]["total"]
        _set(total, total["completed"])
        _start_one_more(total)


def _align_epochs(state: dict[str, Any], position: FitProgress) -> None:
    epochs = state["epoch_progress"]
    change = position.epoch - epochs["current"]["processed"]
    if change > 0:  # The checkpoint was saved before the last step was counted for loggers.
        state["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    for counters in (epochs["total"], epochs["current"]):
        _set(counters, counters["processed"] + change)
        if position.step:
            _start_one_more(counters)


def _start_one_more(counters: dict[str, int]) -> None:
    counters["ready"] += 1
    counters["started"] += 1


def set_validation_due(state: dict[str, Any]) -> None:
    state["state_dict"][_DUE] = True


def rewind_to_optimizer_step(state: dict[str, Any], accumulate: int) -> int:
    """Take back the batches whose gradients were only accumulated, as no checkpoint holds those."""
    position = read(state)
    back = 0 if position.is_over else position.step % accumulate
    if back:
        _settle_batches(state, back)
        if position.step == back:
            align(state, FitProgress(position.epoch, 0))
    return back


def validated_after(state: dict[str, Any]) -> int | None:
    return None if is_validation_due(state) else int(state[_BATCHES]["total"]["processed"])
