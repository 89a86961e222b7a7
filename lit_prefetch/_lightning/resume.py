"""Take the train loaders' states out of a checkpoint, and hand each to its loader at the right time."""

import warnings
from typing import Any

from lit_prefetch._lightning import progress
from lit_prefetch._loading.cursor_source import STATE_VERSION, check_version
from lit_prefetch._loading.source import Cursor, ResumePoint

KEY = "lit_prefetch"


def fit_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    state: dict[str, Any] | None = (checkpoint.get("loops") or {}).get("fit_loop")
    return state


def store(checkpoint: dict[str, Any], states: list[Any], managed: bool) -> None:
    """A DataModule's states get a key of their own, so that plain loaders can resume the checkpoint too."""
    slot = checkpoint["loops"]["fit_loop"]["state_dict"]
    if managed:
        slot.pop("combined_loader", None)
        checkpoint[KEY] = {"version": STATE_VERSION, "train": states}
    else:
        slot["combined_loader"] = states


class Resume:
    """Lightning would load these states too early or not at all, so they are taken from it."""

    def __init__(self, checkpoint: dict[str, Any], state: dict[str, Any], managed: bool) -> None:
        self._states: list[Any] = state["state_dict"].pop("combined_loader", [])
        if KEY in checkpoint:
            check_version(checkpoint[KEY])
            self._states = checkpoint[KEY]["train"]
        self.progress = progress.read(state)
        self.aligned = bool(self._states) or managed
        epoch, step, over = self.progress
        after_a_pass = not step and progress.batches_done(state) > 0
        self.point = ResumePoint(Cursor(epoch, 0, step if self.aligned else 0), bool(step) and not over, after_a_pass)
        if self.aligned:
            progress.align(state, self.progress)

    def state_of(self, number: int, count: int) -> Any:
        """The state of one of ``count`` stateful loaders, or ``None`` if the checkpoint has none."""
        if len(self._states) == count:
            return self._states[number]
        if self._states:
            raise ValueError(
                f"the checkpoint has the states of {len(self._states)} train loaders, but there are now {count} "
                "with a state; resume with the same loaders, or load the weights alone"
            )
        if self.progress.step and not self.progress.over:
            warnings.warn(
                "The checkpoint holds no loader state, so the interrupted epoch may repeat or miss samples.",
                stacklevel=2,
            )
        return None
