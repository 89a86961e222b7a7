"""Put the train loaders' states into a checkpoint, and take them out again."""

from typing import Any

from lit_prefetch._lightning.checkpoints import progress
from lit_prefetch._lightning.options import Options
from lit_prefetch._loader.cursor_source import STATE_VERSION, check_version
from lit_prefetch._prefetch.source import Cursor, ResumePoint
from lit_prefetch._user_loader.replay import run_state
from lit_prefetch._utils.errors import warn

KEY = "lit_prefetch"
RANDOM_KEY = "lit_prefetch_resume"
# Among the fit loop's own state, if the loaders' states are from the end of a pass: the numbers of those that ran out.
_RAN_OUT = "lit_prefetch_loaders_that_ran_out"


def fit_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    state: dict[str, Any] | None = (checkpoint.get("loops") or {}).get("fit_loop")
    return state


def store(checkpoint: dict[str, Any], state_dicts: list[Any], has_datamodule: bool) -> None:
    """A DataModule's states get a key of their own, so that plain loaders can resume the checkpoint too."""
    lightnings_slot = checkpoint["loops"]["fit_loop"]["state_dict"]
    if has_datamodule:
        lightnings_slot.pop("combined_loader", None)
        checkpoint[KEY] = {"version": STATE_VERSION, "train": state_dicts}
    else:
        lightnings_slot["combined_loader"] = state_dicts


def mark_end_of_passes(fit_loop: dict[str, Any], ran_out: list[int]) -> None:
    fit_loop["state_dict"][_RAN_OUT] = ran_out


class Resume:
    """What a checkpoint says of the train loaders.

    Lightning would load their states too early or not at all, so making this takes them out of ``fit_loop``.
    """

    def __init__(
        self, checkpoint: dict[str, Any], fit_loop: dict[str, Any], options: Options, is_from_tuner: bool
    ) -> None:
        # The Tuner goes back to a checkpoint of its own after its trials.
        self.is_from_tuner = is_from_tuner
        # The generators and the replays, until they are restored.
        self.random_state: dict[str, Any] | None = None
        # Whether any train loader is resumed by replaying it.
        self.has_replays = False
        if RANDOM_KEY in checkpoint and (options.resume or options.has_datamodule) and not is_from_tuner:
            self.random_state = checkpoint[RANDOM_KEY]
            run_state.check_version(checkpoint[RANDOM_KEY])
            self.has_replays = options.resume and any(run_state.any_rank(checkpoint[RANDOM_KEY]).loaders)
        # By the state key of each of Lightning's finders: the settings that it had found.
        self.found: dict[str, dict[str, float]] = (self.random_state or {}).get("found", {})
        self.has_random_state = self.random_state is not None
        self._state_dicts: list[Any] = fit_loop["state_dict"].pop("combined_loader", [])
        if KEY in checkpoint:
            check_version(checkpoint[KEY])
            self._state_dicts = checkpoint[KEY]["train"]
        self.weight_names = set(checkpoint.get("state_dict", ()))
        self.is_step_finished = progress.is_step_finished(fit_loop)
        self.is_before_validation = progress.is_before_validation(fit_loop)
        self.progress = progress.read(fit_loop)
        # The step that the first epoch goes on from. The hooks correct it if the global batch size has changed.
        self.step = self.progress.step
        # Whether `on_train_start` has run. Before that, Lightning's counters may not be restored.
        self.has_started = False
        # Whether Lightning's progress is rewritten to fit the loaders. If none has a state, it stays as in stock.
        self.is_aligned = bool(self._state_dicts) or options.has_datamodule or self.has_replays
        self.loaders_that_ran_out: list[int] = fit_loop["state_dict"].get(_RAN_OUT, [])
        is_at_end = self.progress.is_over or (self.step == 0 and progress.batches_done(fit_loop) > 0)
        self.point = ResumePoint(
            Cursor(self.progress.epoch, step=self.step if self.is_aligned else 0),
            mid_epoch=self.step > 0 and not self.progress.is_over,
            after_a_pass=is_at_end or _RAN_OUT in fit_loop["state_dict"],
        )
        if self.is_aligned:
            progress.align(fit_loop, self.progress)

    @property
    def awaits_restore(self) -> bool:
        """Whether the train loaders must not begin yet."""
        return self.is_aligned and self.random_state is not None

    def use_own_state_dicts(self, rank: int, world_size: int) -> None:
        """Lightning gives all ranks the states of rank 0's loaders. The random state has each rank's."""
        stored = self.random_state
        if stored is not None and stored["world_size"] == world_size == len(stored["ranks"]):
            self._state_dicts = run_state.RankState(**dict(stored["ranks"])[rank]).state_dicts or self._state_dicts

    def state_dict_of(self, number: int, total: int) -> Any:
        """Return the state dict of one of ``total`` stateful loaders, or ``None`` if the checkpoint has none."""
        if len(self._state_dicts) == total:
            return self._state_dicts[number]
        if self._state_dicts:
            raise ValueError(
                f"the checkpoint has the states of {len(self._state_dicts)} train loaders, but there are now {total} "
                "with a state; resume with the same loaders, or load the weights alone"
            )
        if self.point.mid_epoch:
            warn("The checkpoint holds no loader state, so the interrupted epoch may repeat or miss samples.")
        return None
