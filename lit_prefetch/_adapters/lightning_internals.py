"""Every use of a private part of Lightning, and the feature that goes off if that part has changed."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from lit_prefetch._adapters import features
from lit_prefetch._adapters.features import Feature
from lit_prefetch._adapters.libraries import has_base_named

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.utilities import CombinedLoader

    class Trainer(pl.Trainer):
        """A trainer, with the attributes that Lightning sets from outside the class and so hides from mypy."""

        barebones: bool
        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        fast_dev_run: int | bool
        fit_loop: Any
        log_every_n_steps: int
        check_val_every_n_epoch: int | None
        overfit_batches: float
        reload_dataloaders_every_n_epochs: int


# Each path starts at the trainer, or at one of the samples in `_parts`.
FEEDING = Feature(
    "prefetching",
    """trainer.fit_loop._combined_loader trainer.fit_loop._data_fetcher
    trainer.fit_loop.epoch_progress.current.processed
    trainer.fit_loop.epoch_loop.batch_progress.current.processed
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
    trainer.fit_loop.epoch_loop.val_loop._combined_loader trainer.fit_loop.epoch_loop.val_loop._max_batches
    trainer.validate_loop._combined_loader trainer.test_loop._combined_loader
    trainer.predict_loop._combined_loader trainer.fit_loop.on_advance_start trainer.fit_loop.on_advance_end
    trainer.fit_loop.epoch_loop.on_advance_end trainer.lightning_module._call_batch_hook
    combined._mode combined._iterator._idx combined._iterator.iterators
    fetcher.fetched fetcher.batches fetcher.length""",
)
RESUME = Feature(
    "resuming at the next batch",
    """trainer._checkpoint_connector.dump_checkpoint trainer._checkpoint_connector.restore_callbacks
    trainer._checkpoint_connector._loaded_checkpoint trainer._checkpoint_connector.restore_model
    trainer.fit_loop.epoch_loop._skip_next_val trainer.fit_loop.epoch_loop.update_lr_schedulers
    trainer.fit_loop._should_accumulate trainer.fit_loop._can_stop_early trainer.lightning_module._current_fx_name
    call._call_callback_hooks call._call_lightning_module_hook
    trainer.fit_loop.epoch_loop._should_check_val_fx trainer.fit_loop.epoch_loop.restarting
    trainer.fit_loop._last_train_dl_reload_epoch trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch""",
)
EXACT_METRICS = Feature(
    "counting each sample once in the metrics of several ranks",
    """trainer._logger_connector.epoch_end_reached trainer._results metric._defaults
    trainer.predict_loop._predictions trainer.predict_loop.epoch_batch_indices""",
)
PREDICTION_INDICES = Feature("giving indices to prediction writers", "distributed._IndexBatchSamplerWrapper")
CHANGING_LENGTHS = Feature("following a loader whose length changes", "data_connector._parse_num_batches")
_DATA_CONNECTOR = ".trainer.connectors.data_connector"
_FETCHER = "_PrefetchDataFetcher"
_OURS_AND_LIGHTNINGS = ("lit_prefetch.", "lightning.", "pytorch_lightning.")
_known: dict[tuple[type, Feature], bool] = {}
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


def package(trainer: Trainer, module: str = "") -> Any:
    """``lightning.pytorch`` or ``pytorch_lightning``, whichever made the trainer, or a module of it."""
    home = next(kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
    return import_module(home.removesuffix(".trainer.trainer") + module)


def _started_combined_loader(trainer: Trainer) -> object:
    combined = package(trainer, ".utilities").CombinedLoader([[]])
    iter(combined)
    return combined


def _parts(trainer: Trainer, wanted: set[str]) -> SimpleNamespace:
    """Return the trainer, and the wanted modules and sample objects. One that cannot be made is left out."""
    makers: dict[str, Callable[[], object]] = {
        "trainer": lambda: trainer,
        "call": lambda: hook_caller(trainer),
        "data_connector": lambda: package(trainer, _DATA_CONNECTOR),
        "distributed": lambda: package(trainer, ".overrides.distributed"),
        "result": lambda: package(trainer, ".trainer.connectors.logger_connector.result"),
        "combined": lambda: _started_combined_loader(trainer),
        "fetcher": lambda: getattr(package(trainer, ".loops.fetchers"), _FETCHER)(),
        "metric": lambda: import_module("torchmetrics").SumMetric(),
    }
    parts = SimpleNamespace()
    for name in wanted:
        with suppress(AttributeError, ImportError):
            setattr(parts, name, makers[name]())
    return parts


def has(trainer: Trainer, feature: Feature) -> bool:
    if (type(trainer), feature) not in _known:
        paths = feature.paths.split()
        missing = features.missing_from(_parts(trainer, {path.partition(".")[0] for path in paths}), paths)
        library = f"Lightning {package(trainer).__version__}"
        _known[type(trainer), feature] = features.is_on(feature.name, library, missing)
    return _known[type(trainer), feature]


def hook_caller(trainer: Trainer) -> Any:
    return package(trainer, ".trainer.call")


def checkpoint_maker(trainer: Trainer) -> tuple[Any, str]:
    return trainer._checkpoint_connector, "dump_checkpoint"


def callback_restorer(trainer: Trainer) -> tuple[Any, str]:
    return trainer._checkpoint_connector, "restore_callbacks"


def model_restorer(trainer: Trainer) -> tuple[Any, str]:
    return trainer._checkpoint_connector, "restore_model"


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint


class LoopSlot(NamedTuple):
    """Where a loader sits in the trainer."""

    stage: str
    loop: Any
    combined: CombinedLoader
    number: int

    @property
    def sequential(self) -> bool:
        return bool(self.combined._mode == "sequential")

    @property
    def alone(self) -> bool:
        """Whether each step's batch comes from this loader only."""
        return self.sequential or len(self.combined.flattened) == 1

    @property
    def round(self) -> Any:
        """An object that is new each time the loop starts over its loaders."""
        return self.combined._iterator

    def owns(self, iterator: object) -> bool:
        """Whether the loop made this iterator, and not a user's peek."""
        return self.round is not None and any(iterator is own for own in self.round.iterators)

    @property
    def fetched(self) -> int:
        return int(self.round._idx)

    @property
    def limit(self) -> float:
        """The most batches that the loop takes from this loader in a round."""
        return float((self.combined.limits or [])[self.number] if self.sequential else self.round.__len__())

    @property
    def epoch_limit(self) -> float:
        """The most batches that the loop means to take from this loader in an epoch, even during the sanity check."""
        limits = self.combined.limits if self.stage == "train" else self.loop._max_batches
        return float((limits or [])[self.number])


def slots(trainer: Trainer) -> list[tuple[Any, LoopSlot]]:
    """Return every loader that the trainer holds, with its place."""
    loops = (
        ("train", trainer.fit_loop),
        ("val", trainer.fit_loop.epoch_loop.val_loop),
        ("val", trainer.validate_loop),
        ("test", trainer.test_loop),
        ("predict", trainer.predict_loop),
    )
    return [
        (loader, LoopSlot(stage, loop, loop._combined_loader, number))
        for stage, loop in loops
        if loop._combined_loader is not None
        for number, loader in enumerate(loop._combined_loader.flattened)
    ]


def give_back(slot: LoopSlot, loaders: list[Any], kept: list[Any]) -> None:
    """Put ``loaders`` in the ``CombinedLoader``, which may be the user's. The loop keeps a copy with ``kept``."""
    if any(a is not b for a, b in zip(loaders, kept, strict=True)):
        slot.loop._combined_loader = copy.copy(slot.combined)
        slot.loop._combined_loader.flattened = kept
    slot.combined.flattened = loaders


def epoch(trainer: Trainer) -> int:
    return int(trainer.fit_loop.epoch_progress.current.processed)


def data_ranks(trainer: Trainer) -> tuple[int, int]:
    """Return the rank and the world size by which data is sharded.

    Not ``global_rank``, which differs between tensor-parallel ranks that must get the same data.
    """
    return ranks_from(trainer.distributed_sampler_kwargs)


def ranks_from(distributed_sampler_kwargs: dict[str, int] | None) -> tuple[int, int]:
    ranks = distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return ranks["rank"], ranks["num_replicas"]


def shards_users_loaders(trainer: Trainer) -> bool:
    return bool(getattr(getattr(trainer, "_accelerator_connector", None), "use_distributed_sampler", True))


def end_fetching_here(trainer: Trainer) -> int:
    fetcher = trainer.fit_loop._data_fetcher
    fetcher.length = fetcher.fetched + 1
    return int(fetcher.length)


def limit_for(trainer: Trainer, stage: str, length: int) -> float:
    """Return how many of a loader's batches ``limit_train_batches`` or ``limit_val_batches`` leaves."""
    parse = package(trainer, _DATA_CONNECTOR)._parse_num_batches
    running_stage = package(trainer, ".trainer.states").RunningStage("train" if stage == "train" else "validate")
    limit: float = parse(running_stage, length, getattr(trainer, f"limit_{stage}_batches"))
    return limit


def set_limit(trainer: Trainer, slot: LoopSlot, limit: float) -> None:
    """Make a fit's loop take so many batches from a loader, and validate after the same share of the epoch."""
    if slot.stage == "val":
        slot.loop._max_batches[slot.number] = limit
        return
    limits: Any = slot.combined.limits  # The running iterator has the same list.
    limits[slot.number] = limit
    steps = min(limits) if slot.combined._mode == "min_size" else max(limits)
    if slot.loop._data_fetcher.length is None or math.isinf(steps):  # Another loader has no length.
        return
    slot.loop.max_batches = steps
    slot.loop._data_fetcher.length = steps
    is_by_time = trainer.val_check_batch is None
    if not is_by_time and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))


def batches_processed(trainer: Trainer) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def validation_follows(trainer: Trainer) -> bool:
    """Whether the latest train batch is done, and is one that a run which does not stop validates after."""
    loop = trainer.fit_loop.epoch_loop
    fetcher = trainer.fit_loop._data_fetcher
    done = loop.batch_progress.current.ready == loop.batch_progress.current.processed > 0
    if not done or fetcher is None or not has(trainer, RESUME):
        return False
    should_stop = trainer.should_stop
    trainer.should_stop = False
    try:
        return bool(loop._should_check_val_fx(fetcher))
    finally:
        trainer.should_stop = should_stop


def validates_by_time(trainer: Trainer) -> bool:
    return trainer.enable_validation and not hasattr(trainer, "val_check_interval")


def validates_in_mid_epoch(trainer: Trainer) -> bool:
    interval = getattr(trainer, "val_check_interval", None)
    return trainer.enable_validation and not (isinstance(interval, float) and interval == 1)


def batches_until_validation(trainer: Trainer) -> float:
    """Call as a train batch is fetched. Return how many more are fetched before the next validation."""
    interval = getattr(trainer, "val_check_batch", None)  # It is set only after an unsized loader's first batch.
    if interval is None or math.isinf(interval) or not trainer.enable_validation:
        return math.inf
    progress = trainer.fit_loop.epoch_loop.batch_progress
    begun = progress.total.ready if trainer.check_val_every_n_epoch is None else progress.current.ready
    return float(interval - begun % interval - 1)


def is_in_train_step(trainer: Trainer) -> bool:
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(trainer.training and progress.ready > progress.completed)


def epoch_and_step(trainer: Trainer) -> tuple[int, int]:
    """Return the epoch, and how many of its batches were trained on."""
    loop = trainer.fit_loop
    return loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress.current.processed


def is_last_batch(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.is_last_batch)


def reload_epochs(trainer: Trainer) -> tuple[float, float]:
    """Return the epochs in which the train and the validation loaders were last made."""
    return trainer.fit_loop._last_train_dl_reload_epoch, trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def set_reload_epochs(trainer: Trainer, train: float, validation: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = train
    trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch = validation


def set_up_validation(trainer: Trainer) -> None:
    """Make the validation loaders of a fit, unless there are some. A collective."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None and trainer.enable_validation:
        trainer.validating = True
        loop.setup_data()
        trainer.training = True


def logger_step(trainer: Trainer) -> int:
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def fetched_but_not_trained(trainer: Trainer) -> int:
    """Return how many batches Lightning has taken and not trained on.

    It holds one batch of an unsized loader in reserve, and a step may be under way or have failed.
    """
    fetcher = trainer.fit_loop._data_fetcher
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    if not hasattr(fetcher, "batches"):
        return 0
    return int(max(fetcher.fetched - progress.processed, len(fetcher.batches) + progress.ready - progress.processed))


def shift_batch_index(trainer: Trainer, change: int) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    for name in ("ready", "started", "processed", "completed"):
        setattr(progress, name, getattr(progress, name) + change)


def begin_epoch_afresh(trainer: Trainer) -> None:
    """Clear the flags of a restart. With ``max_steps``, Lightning sets them even at a clean epoch boundary."""
    trainer.fit_loop.restarting = False
    trainer.fit_loop._restarting = False
    trainer.fit_loop.epoch_loop.restarting = False


def start_iterator_as_usual(trainer: Trainer) -> None:
    """Make a resumed epoch start its loaders' iterators as every epoch after the first does."""
    trainer.fit_loop._resuming_from_checkpoint = False


def go_on_in_epoch(trainer: Trainer, steps_plateau_schedulers: bool) -> None:
    """Clear the flags of a restart in mid-epoch, under which Lightning guesses what is left to do."""
    trainer.fit_loop.epoch_loop.restarting = False
    if steps_plateau_schedulers:
        trainer.fit_loop._restarting = False


def finish_step(trainer: Trainer, may_validate: bool) -> None:
    """Run what follows a step's hooks: its validation, the plateau schedulers, and the count for loggers."""
    loop = trainer.fit_loop.epoch_loop
    loop._skip_next_val = not may_validate
    loop.on_advance_end(trainer.fit_loop._data_fetcher)


def finish_previous_epoch(trainer: Trainer) -> None:
    """Step the plateau schedulers, which Lightning does after the hook in which checkpoints are saved."""
    progress = trainer.fit_loop.epoch_progress.current
    progress.completed -= 1
    try:
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
    finally:
        progress.completed += 1


def call_epoch_start_hooks(trainer: Trainer) -> None:
    hook_caller(trainer)._call_callback_hooks(trainer, "on_train_epoch_start")
    hook_caller(trainer)._call_lightning_module_hook(trainer, "on_train_epoch_start")


def call_as_hook(trainer: Trainer, name: str, function: Callable[[], object]) -> None:
    """Call ``function`` so that ``self.log`` takes it for the hook of this name."""
    module = trainer.lightning_module
    outer = module._current_fx_name
    module._current_fx_name = name
    try:
        function()
    finally:
        module._current_fx_name = outer


def overrides(trainer: Trainer, owner: object, hook: str) -> bool:
    """Whether the module, or a callback, has code of its own for the hook."""
    home = package(trainer)
    base = home.LightningModule if owner is trainer.lightning_module else home.Callback
    method = getattr(owner, hook, None)
    return method is not None and getattr(method, "__func__", method) is not getattr(base, hook)


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the latest train batch's gradients still wait for an optimizer step."""
    return bool(trainer.fit_loop._should_accumulate())


def has_unfinished_forward(trainer: Trainer) -> bool:
    """Whether a ``training_step`` has begun, and its batch does not count as trained on."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(progress.started > progress.processed)


def may_stop_early(trainer: Trainer) -> bool:
    """Whether ``min_epochs`` and ``min_steps`` let ``should_stop`` end the fit now."""
    return bool(trainer.fit_loop._can_stop_early)


def restart_train_iterator(trainer: Trainer) -> None:
    iter(trainer.fit_loop._data_fetcher)


def train_iterators(trainer: Trainer) -> list[object]:
    return list(trainer.fit_loop._combined_loader._iterator.iterators)


def takes_dataloader_iter(trainer: Trainer, stage: str) -> bool:
    return "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, _STEPS[stage])).parameters


def expects_host_batches(trainer: Trainer) -> bool:
    """Whether some code wants to see a batch before it is moved, or to move it."""
    from lightning_utilities.core.overrides import is_overridden

    home = package(trainer)
    owners = ((trainer.lightning_module, home.LightningModule), (trainer.datamodule, home.LightningDataModule))
    return is_overridden("batch_to_device", type(trainer.strategy), home.strategies.Strategy) or any(
        owner is not None and is_overridden(hook, owner, base)
        for owner, base in owners
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device")
    )


def call_batch_hook(trainer: Trainer, name: str, *args: object) -> Any:
    return trainer.lightning_module._call_batch_hook(name, *args)


def launches_subprocesses(trainer: Trainer) -> bool:
    launcher = trainer.strategy.launcher
    return type(launcher).__name__ == "_SubprocessScriptLauncher" and trainer.num_devices > 1


def batch_index_record(trainer: Trainer) -> Any:
    """Return an empty record of indices, of the class that a prediction writer looks for."""
    record = object.__new__(package(trainer, ".overrides.distributed")._IndexBatchSamplerWrapper)
    record.seen_batch_indices = []
    return record


def drop_last_prediction(trainer: Trainer, dataloader_idx: int, keep: tuple[int, int]) -> None:
    del trainer.predict_loop._predictions[dataloader_idx][keep[0] :]
    del trainer.predict_loop.epoch_batch_indices[dataloader_idx][keep[1] :]


def prediction_counts(trainer: Trainer, dataloader_idx: int, of_this_step: int) -> tuple[int, int]:
    indices = len(trainer.predict_loop.epoch_batch_indices[dataloader_idx])
    return len(trainer.predict_loop._predictions[dataloader_idx]), max(0, indices - of_this_step)


def before_epoch_results(trainer: Trainer) -> tuple[Any, str]:
    """Return the owner and the name of the method that runs just before logged values are reduced."""
    return trainer._logger_connector, "epoch_end_reached"


# The start of Lightning's warning about a resume in mid-epoch, with a loader that has no state.
NOT_RESUMABLE = "You're resuming from a checkpoint that ended before the epoch ended"
# The method by which DeepSpeed's strategy learns the batch size.
BATCH_SIZE_PROBE = "_auto_select_batch_size"


def logged_values(trainer: Trainer) -> list[Any]:
    """Return the accumulators behind ``self.log`` of plain values in the running loop."""
    return [entry for entry in (trainer._results or {}).values() if entry.is_tensor]


def count_in_floats(trainer: Trainer) -> None:
    """Make the sample counts floats.

    Lightning averages the ranks' counts as integers: 5 and 4 make 4, and the logged mean is then wrong.
    """
    for entry in logged_values(trainer):
        count = getattr(entry, "cumulated_batch_size", None)
        if count is not None and not count.is_floating_point():
            entry.cumulated_batch_size = count.to(entry.value.dtype)


def is_fetching_to_overfit() -> bool:
    """Whether the calls that led here are those of a trainer's loop with ``overfit_batches``.

    Without our callback, nothing else tells a loader of that option.
    """
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_OURS_AND_LIGHTNINGS):
        if ".loops." in frame.f_globals["__name__"]:
            trainer = getattr(frame.f_locals.get("self"), "trainer", None)
            if trainer is not None:
                return bool(trainer.overfit_batches)
        frame = frame.f_back
    return False


def is_trainer(value: object) -> bool:
    return has_base_named(value, "Trainer")


def is_finder(callback: object) -> bool:
    """Whether this is one of the Tuner's callbacks."""
    return is_batch_size_finder(callback) or has_base_named(callback, "LearningRateFinder")


def is_batch_size_finder(callback: object) -> bool:
    return has_base_named(callback, "BatchSizeFinder")


def is_seeding_worker_init(function: object) -> bool:
    """Whether this is the ``worker_init_fn`` that ``seed_everything(workers=True)`` gives to loaders."""
    return getattr(getattr(function, "func", None), "__name__", None) == "pl_worker_init_function"


def is_placeholder_hook(hook: object) -> bool:
    """Whether this is Lightning's own ``train_dataloader`` or the like, which only raises."""
    return hook.__module__.endswith(".core.hooks")


def is_misconfiguration(error: BaseException) -> bool:
    return has_base_named(error, "MisconfigurationException")
