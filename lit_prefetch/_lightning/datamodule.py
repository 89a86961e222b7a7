"""``PrefetchDataModule``, apart from its base class."""

import os
from collections.abc import Callable, Sized
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, Dataset

from lit_prefetch._adapters import libraries, lightning_internals
from lit_prefetch._lightning import splits
from lit_prefetch._lightning.callback import DeviceTransform
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.run import binding_of
from lit_prefetch._lightning.session import Session
from lit_prefetch._loader.cursor_source import STATE_VERSION, check_version
from lit_prefetch._loader.epochs import EpochLoader, source_of
from lit_prefetch._loader.loader import Loader, check_workers
from lit_prefetch._loader.position import global_seed
from lit_prefetch._prefetch.source import Binding
from lit_prefetch._prefetch.transfer import STAGES
from lit_prefetch._prefetcher import Prefetcher
from lit_prefetch._report.stats import StageStats
from lit_prefetch._rng.sample import draw_seed
from lit_prefetch._utils.dataset_parts import check_classes, is_stream
from lit_prefetch._utils.errors import FROM_DATALOADER, DataError, check_bool, check_int, warn, with_hints
from lit_prefetch._utils.keys import derive
from lit_prefetch.images._cache.cache import cache_from
from lit_prefetch.images._datasets import check_decode
from lit_prefetch.samplers import Mixture, Sequential, Shuffle
from lit_prefetch.samplers.user_sampler import AnySampler, as_sampler

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

_SAVED = ("batch_size", "eval_batch_size", "drop_last", "seed", "num_workers", "worker_type", "max_bad_samples")

# With these classes named, LightningCLI can override one argument of a dataset.
_Source = Dataset | EpochLoader | Prefetcher  # type: ignore[type-arg]
Split = _Source | dict[str, _Source] | list[_Source] | Any


def refuse_multirun_with_subprocesses(trainer: "Trainer") -> None:
    """Raise for a Hydra sweep under DDP, whose subprocesses would each rerun the whole sweep."""
    if lightning_internals.launches_subprocesses(trainer) and libraries.is_hydra_multirun():
        raise ValueError(
            "--multirun cannot be used with strategy=ddp, whose subprocesses would each rerun the whole "
            "sweep. Use ddp_spawn (trainer=ddp_spawn), or start one command for each run."
        )


class _AbsentWithoutData:
    """Makes ``val_dataloader`` Lightning's own during a fit that has no validation data.

    Lightning tells from that method whether there is any, and warns if it is of no use.
    """

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self._method = method

    def __get__(self, module: "DataModuleBase | None", owner: Any) -> Any:
        if module is None:
            return self._method
        is_ours = owner.setup is DataModuleBase.setup and owner.val_dataloader is self._method
        if is_ours and module.val is None and module._fitting():
            return super(DataModuleBase, module).val_dataloader  # type: ignore[misc]
        return MethodType(self._method, module)


class DataModuleBase:
    """Builds a ``Loader`` for each split, sharded by the trainer's strategy, and prefetches from it.

    It needs no callback beside it, and a run resumes from any checkpoint at the next batch.

    A function for a split is called once, in ``setup``. A list or dict of datasets means what it means to Lightning, or
    with ``Mixture`` holds the sources. Wrap a dict of tensors in a ``StackDataset``.
    """

    trainer: "Trainer | None"
    hparams: Any
    # The default is the class's, so that `__init__` leaves a subclass's own attribute alone.
    eval_batch_sampler: AnySampler = None

    @with_hints("PrefetchDataModule", FROM_DATALOADER)
    def __init__(
        self,
        train: Split = None,
        val: Split = None,
        test: Split = None,
        predict: Split = None,
        *,
        batch_size: int | None = 32,
        eval_batch_size: int | None = None,
        sampler: AnySampler = None,
        drop_last: bool = False,
        seed: int | None = None,
        num_workers: int | str = "auto",
        worker_type: str = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        max_bad_samples: int = 0,
        overlap_epochs: bool = True,
        depth: int | None = 4,
        device_depth: int = 2,
        transfer: bool = True,
        device_transform: DeviceTransform = None,
        timeout: float | None = None,
        report: bool = True,
        trace: str | os.PathLike[str] | None = None,
        fuse: bool = True,
        cache: int | str | None = None,
        log: bool = True,
        shard_stream: bool | None = None,
        multiprocessing_context: str | None = None,
        persistent_workers: bool | str = "auto",
        batch_sampler: AnySampler = None,
        pad_ranks: bool = False,
        eval_batch_sampler: AnySampler = None,
        decode: str = "cpu",
    ) -> None:
        """
        Args:
            train: A dataset, an iterable dataset, a ready loader, a function that builds one, or a list or dict of
                these.
            val: As ``train``.
            test: As ``train``.
            predict: As ``train``.
            batch_size: For each rank. ``None`` gives single samples.
            eval_batch_size: The default is ``batch_size``.
            sampler: The order of ``train``. The default is ``Shuffle``.
            drop_last: Whether training drops a short last step. Evaluation never does.
            seed: The default is ``seed_everything``'s, or else one that rank 0 draws.
            num_workers: A number, or ``"auto"`` for this rank's share of the CPUs.
            worker_type: ``"thread"``, ``"process"``, or ``"auto"``: threads where all code is known to be
                thread-safe.
            collate_fn: The default is the dataset's own ``collate_fn``, or else torch's.
            max_bad_samples: How many training samples may fail and be replaced, on each rank.
            overlap_epochs: Whether to load the first batches of validation and of the next epoch early. It takes a
                built-in dataset or ``persistent_workers=True``. It is off for streams, torch samplers, a dataset with
                ``set_epoch``, remote image files, reloaded loaders and a ``device_transform`` of your own.
            depth: As in ``PrefetchCallback``.
            device_depth: As in ``PrefetchCallback``.
            transfer: As in ``PrefetchCallback``.
            device_transform: As in ``PrefetchCallback``.
            timeout: As in ``PrefetchCallback``.
            report: As in ``PrefetchCallback``.
            trace: As in ``PrefetchCallback``.
            fuse: As in ``PrefetchCallback``.
            cache: As in ``PrefetchCallback``.
            log: As in ``PrefetchCallback``.
            shard_stream: Whether ranks take turns at the batches of an iterable dataset. ``False`` says that it
                shards itself.
            multiprocessing_context: How worker processes are started.
            persistent_workers: As in ``Loader``.
            batch_sampler: In place of ``sampler`` and ``batch_size``, for ``train``.
            pad_ranks: Whether to repeat samples as ``DistributedSampler`` does, so that all ranks get equally many.
                Prediction, streams and samplers that make whole batches never do.
            eval_batch_sampler: In place of ``eval_batch_size``, for all splits but ``train``. If they differ in
                length, give a function that makes one from a dataset.
            decode: As in ``PrefetchCallback``.
        """
        super().__init__()
        for name, split in {"train": train, "val": val, "test": test, "predict": predict}.items():
            libraries.refuse_unapplied_override(name, split)
        self.train = train
        self.val = val
        self.test = test
        self.predict = predict
        self.batch_size = None if batch_size is None else check_int("batch_size", batch_size)
        self.eval_batch_size = None if eval_batch_size is None else check_int("eval_batch_size", eval_batch_size)
        self.seed = None if seed is None else check_int("seed", seed, 0)
        self.max_bad_samples = check_int("max_bad_samples", max_bad_samples, 0)
        check_workers(num_workers, worker_type, persistent_workers)
        if sampler is not None and batch_sampler is not None:
            raise ValueError("pass only one of sampler and batch_sampler")
        if sampler is not None or batch_sampler is not None:
            as_sampler(batch_sampler if sampler is None else sampler)
        if eval_batch_sampler is not None:
            if eval_batch_size is not None:
                raise ValueError("pass only one of eval_batch_size and eval_batch_sampler")
            as_sampler(eval_batch_sampler)
            self.eval_batch_sampler = eval_batch_sampler
        self.persistent_workers = persistent_workers
        self.batch_sampler = batch_sampler
        self.pad_ranks = check_bool("pad_ranks", pad_ranks)
        self.sampler = sampler
        self.drop_last = drop_last
        self.collate_fn = collate_fn
        self.num_workers = num_workers
        self.worker_type = worker_type
        self.overlap_epochs = overlap_epochs
        self.shard_stream = shard_stream
        self.multiprocessing_context = multiprocessing_context
        self.depth = depth
        self.device_depth = device_depth
        self.transfer = transfer
        self.device_transform = device_transform
        self.timeout = timeout
        self.report = report
        self.trace = trace
        self.fuse = fuse
        self._prefetch_cache = cache_from(cache)
        self._prefetch_decode = check_decode(decode)
        self.logs_waits = log
        Options.of(self)  # Raises on a wrong value.
        self.stats: dict[str, StageStats] = {}
        # The seed that all ranks use, and the value of `seed` that it was chosen for.
        self._agreed_seed: int | None = None
        self._agreed_for = self.seed
        self._built: dict[str, tuple[Any, Any]] = {}
        if type(self).__init__ is DataModuleBase.__init__:  # A subclass has arguments of its own to save.
            self.hparams.update({name: getattr(self, name) for name in _SAVED})

    def __getstate__(self) -> dict[str, Any]:
        # What a function built is built again, and may well not pickle.
        return {**vars(self), "trainer": None, "_built": {}}

    def _fitting(self) -> bool:
        trainer = self._running()
        return trainer is not None and trainer.state.fn == "fit"

    def setup(self, stage: str | None = None) -> None:
        self._join()
        for name in splits.SPLITS_OF.get(stage or "", STAGES):
            self._split(name)

    def train_dataloader(self) -> Any:
        return self._loaders("train")

    @_AbsentWithoutData
    def val_dataloader(self) -> Any:
        # In fit, an empty list is how Lightning is told that there is no validation.
        return [] if self._fitting() and self.val is None else self._loaders("val")

    def test_dataloader(self) -> Any:
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "seed": self._agreed_seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        self._join()
        if (seed := state_dict["seed"]) is not None:
            if self.seed not in (None, seed):
                warn(f"resuming with the checkpoint's seed {seed}, not {self.seed}")
            self._agreed_seed = seed
            self._agreed_for = self.seed

    def _running(self) -> "Trainer | None":
        trainer = self.trainer
        return trainer if trainer is not None and trainer.state.status == "running" else None

    def _join(self) -> None:
        # From every hook that needs it, because a subclass's setup may not call ours.
        if (trainer := self._running()) is not None:
            refuse_multirun_with_subprocesses(trainer)
            session = Session.join(trainer, self, is_datamodule=True)
            if session is not None:
                session.use_datamodule(self.overlap_epochs)

    def _seed(self) -> int:
        if self._agreed_seed is None or self._agreed_for != self.seed:
            seed = global_seed() if self.seed is None else self.seed
            seed = draw_seed() if seed is None else seed
            # Even a given seed, as scripts often add the rank to theirs, and ranks must shuffle alike.
            trainer = self._running()
            self._agreed_seed = seed if trainer is None else trainer.strategy.broadcast(seed)
            self._agreed_for = self.seed
        assert self._agreed_seed is not None
        return self._agreed_seed

    def _split(self, name: str) -> Any:
        given = getattr(self, name)
        if name not in self._built or self._built[name][0] is not given:
            self._built[name] = (given, splits.built(given))
        return self._built[name][1]

    def _loaders(self, name: str) -> Any:
        if getattr(self, name) is None:
            raise ValueError(f"{type(self).__name__} has no {name} data; pass {name}=")
        self._join()
        split = self._split(name)
        seed = self._seed()
        trainer = self._running()
        mixed = name == "train" and isinstance(self.sampler, Mixture)

        def bound_loader(source: object, path: tuple[Any, ...]) -> Any:
            is_dataset = mixed or splits.is_dataset(source)
            loader = self._loader(name, source, mixed) if is_dataset else self._ready(name, source)
            own_seed = derive(seed, *path) if path else seed
            source_of(loader).bind(Binding(seed=own_seed) if trainer is None else binding_of(trainer, seed=own_seed))
            return loader

        if mixed:
            return bound_loader(split, ())
        splits.check(name, split)
        if name != "train" and not isinstance(self.sampler, Mixture):
            check_classes(built for key, (_, built) in self._built.items() if key in ("train", name))
        return splits.map_split(bound_loader, split)

    def _loader(self, name: str, dataset: object, mixed: bool) -> Loader:
        training = name == "train"
        trainer = self._running()
        sampler = self.sampler if training else None
        if is_stream(dataset) and not mixed:
            sampler = None if isinstance(sampler, Shuffle | Sequential) else sampler
        elif isinstance(dataset, Sized) and not isinstance(dataset, str | bytes) and not len(dataset):
            raise DataError(f"the {name} dataset is empty")
        elif training and not mixed and trainer is not None and trainer.overfit_batches:
            sampler = Sequential()
        elif training and sampler is None and self.batch_sampler is None:
            sampler = Shuffle()
        if training:
            batch_sampler = self.batch_sampler if sampler is None else None
        else:
            batch_sampler = self._eval_batch_sampler_for(name, dataset)
        batch_size = self.batch_size if training else self.eval_batch_size or self.batch_size
        loader = Loader(
            dataset,
            batch_size if batch_sampler is None else 1,
            sampler=sampler,
            batch_sampler=batch_sampler,
            persistent_workers=self.persistent_workers,
            num_workers=self.num_workers,
            collate_fn=self.collate_fn,
            drop_last=self.drop_last and training,
            multiprocessing_context=self.multiprocessing_context,
            worker_type=self.worker_type,
            max_bad_samples=self.max_bad_samples if training else 0,
            shard_stream=self.shard_stream,
            fuse=self.fuse,
            pad_ranks=self.pad_ranks and name != "predict",
        )
        # A trainer does this too. It is for a loader that is iterated without one.
        source_of(loader).set_image_options(self.fuse, Options.of(self).cache)
        return loader

    def _eval_batch_sampler_for(self, name: str, dataset: object) -> AnySampler:
        sampler = self.eval_batch_sampler
        if sampler is not None and is_stream(dataset):
            raise ValueError(f"{name} is an iterable dataset, which has no indices for eval_batch_sampler to give")
        if hasattr(sampler, "__iter__") and not isinstance(sampler, type):
            given = [self._built.get(split, (None, getattr(self, split)))[1] for split in ("val", "test", "predict")]
            lengths = sorted({length for split in given for length in splits.dataset_lengths(split)})
            if len(lengths) > 1:
                raise ValueError(
                    f"eval_batch_sampler gives one set of indices, but the evaluation datasets have {lengths} samples; "
                    "pass a function that makes a batch sampler from a dataset"
                )
        return sampler

    def _ready(self, name: str, loader: Any) -> Any:
        if not hasattr(loader, "__iter__"):
            raise TypeError(f"{name} must be a dataset, a loader or a function that builds one, not {loader!r:.80}")
        if name == "train" and not (self.batch_sampler is None and isinstance(self.sampler, Shuffle | None)):
            raise ValueError("train is a ready loader with an order of its own; pass its dataset, or no sampler")
        trainer = self._running()
        if name != "train" and isinstance(loader, DataLoader) and trainer is not None and trainer.world_size > 1:
            _, world_size = lightning_internals.data_ranks(trainer)
            uneven = isinstance(loader.dataset, Sized) and len(loader.dataset) % world_size
            if uneven and name != "predict" and not self.pad_ranks:
                warn(
                    f"{name} is a DataLoader, which Lightning pads with repeated samples; pass its dataset to "
                    "count each sample once"
                )
        return loader
