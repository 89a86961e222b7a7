"""``Loader``: DataLoader's arguments, with exact order, seeding and resume."""

from collections.abc import Callable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import Dataset, default_collate, default_convert

from lit_prefetch._adapters import libraries, lightning_internals
from lit_prefetch._loader.dataset_source import DatasetSource
from lit_prefetch._loader.epochs import EpochLoader
from lit_prefetch._loader.position import SeedAndRanks
from lit_prefetch._loader.settings import Settings
from lit_prefetch._rng.sample import draw_seed
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import check_bool, check_int, check_timeout
from lit_prefetch._utils.traits import Forwarded
from lit_prefetch.samplers import LengthBuckets, Sequential, Shuffle
from lit_prefetch.samplers.user_sampler import AnySampler, EpochWatch, as_sampler

_PROTOCOLS = ("getitem", "getitems", "iter")
_SETTINGS = "_source.settings"


class _BatchSamplerView:
    """What Lightning and DeepSpeed read from ``loader.batch_sampler``."""

    def __init__(self, loader: "Loader", source: DatasetSource) -> None:
        self.batch_size = loader.batch_size
        self.drop_last = loader.drop_last
        self.sampler = loader.sampler
        self._loader = loader
        self._source = source

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        return self._source.batches_of_indices()


def check_workers(num_workers: int | str, worker_type: str, persistent_workers: bool | str = "auto") -> None:
    if persistent_workers not in (True, False, "auto"):
        raise ValueError(f"persistent_workers must be True, False or 'auto', not {persistent_workers!r}")
    if num_workers != "auto":
        check_int("num_workers (or 'auto')", num_workers, 0)
    if worker_type not in ("auto", "thread", "process"):
        raise ValueError(f"worker_type must be 'thread', 'process' or 'auto', not {worker_type!r}")


class Loader(EpochLoader):
    """Loads batches in order, on threads or processes. Worker count and type never change a batch.

    Each pass takes the next epoch, unless ``set_epoch`` chose one. After each batch, ``batch_indices``
    holds its sample indices and ``batch_padding`` how many of them only repeat another rank's.

    ``state_dict`` and ``load_state_dict`` resume it. After a batch's error you may go on to the next batch. ``close()``
    or the end of a ``with`` block ends its workers.

    Args:
        dataset: A dataset, an iterable dataset, or a dict of datasets for ``Mixture``.
        batch_size: For each rank. ``None`` gives single samples.
        shuffle: Whether each epoch has a new order.
        sampler: One of ``lit_prefetch.samplers``, a torch sampler or batch sampler, or a function that makes one from
            the dataset.
        batch_sampler: Its batches stay whole, and go to the ranks in turn.
        num_workers: A number, or ``"auto"`` for this rank's share of the CPUs.
        collate_fn: The default is the dataset's own ``collate_fn``, or else torch's.
        pin_memory: Whether to pin batches, where there is a GPU.
        drop_last: Whether to drop a short last step.
        timeout: Seconds to wait for workers. 0 sets no limit.
        worker_init_fn: Called in each worker with its number.
        multiprocessing_context: How worker processes are started.
        generator: What the seed is drawn from, without a ``seed``.
        prefetch_factor: Batches that are loaded ahead for each worker.
        persistent_workers: ``"auto"`` keeps workers between epochs only if all their code is built in. ``True``
            promises that the dataset does not change, as in ``DataLoader``.
        pin_memory_device: Accepted and ignored, as in recent versions of torch.
        in_order: Accepted and ignored: batches always come in order.
        worker_type: ``"auto"`` is threads for built-in datasets and transforms, and else processes.
        seed: The default is ``generator``'s, or ``seed_everything``'s, or a draw from torch's generator. Several
            ranks must agree, so they take 0 in place of that draw.
        rank: The default is the trainer's, or else ``torch.distributed``'s.
        world_size: The number of ranks. Give it together with ``rank``.
        max_bad_samples: How many different samples may fail and be replaced before that is an error.
        device: Where to stack samples that are already on some device.
        shard_stream: Whether ranks take turns at the batches of an iterable dataset. ``False`` says that the dataset
            shards itself. By default a trainer compares the ranks' first batches.
        fuse: Whether to wrap Pillow's and torchvision's functions while batches load. No byte changes.
        pad_ranks: Whether to repeat samples as ``DistributedSampler`` does, so that all ranks get equally many.
    """

    _source: DatasetSource
    dataset = Forwarded[Any](_SETTINGS)
    batch_size = Forwarded[int | None](_SETTINGS)
    prefetch_factor = Forwarded[int](_SETTINGS)
    persistent_workers = Forwarded[bool | str](_SETTINGS)
    multiprocessing_context = Forwarded[BaseContext | str | None](_SETTINGS)
    drop_last = Forwarded[bool](_SETTINGS)
    pin_memory = Forwarded[bool](_SETTINGS)
    max_bad_samples = Forwarded[int](_SETTINGS)
    replaced_samples = Forwarded[int]("_source")

    def __init__(
        self,
        dataset: Dataset | dict[str, Dataset] | Any,  # type: ignore[type-arg]
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: AnySampler = None,
        batch_sampler: AnySampler = None,
        num_workers: int | str = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | str = "auto",
        pin_memory_device: str = "",
        in_order: bool = True,
        worker_type: str = "auto",
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        max_bad_samples: int = 0,
        device: torch.device | str | None = None,
        shard_stream: bool | None = None,
        fuse: bool = True,
        pad_ranks: bool = False,
    ) -> None:
        seed_and_ranks = SeedAndRanks(draw_seed(generator) if seed is None and generator else seed, rank, world_size)
        check_workers(num_workers, worker_type, persistent_workers)
        libraries.refuse_unapplied_override("dataset", dataset)
        if isinstance(dataset, str | bytes) or not any(hasattr(dataset, f"__{n}__") for n in _PROTOCOLS):
            raise TypeError(f"dataset must have __getitem__ or __iter__, but it is {dataset!r:.80}")
        orders_given = [bool(shuffle), sampler is not None, batch_sampler is not None]
        if orders_given.count(True) > 1:
            raise ValueError("pass only one of shuffle, sampler and batch_sampler")
        if batch_sampler is not None and batch_size != 1:
            raise ValueError("a batch_sampler sets the batch size, so pass no batch_size beside it")
        if dataset_parts.is_stream(dataset) and any(orders_given):
            raise ValueError(f"{type(dataset).__name__} is iterable and sets its own order: pass no sampler or shuffle")
        if batch_sampler is not None:
            order = as_sampler(batch_sampler, batches=True)
        elif sampler is not None:
            order = as_sampler(sampler, batches=False if batch_size is None else None)
        else:
            order = Shuffle() if shuffle else Sequential()
        if batch_size is None and isinstance(order, LengthBuckets):
            batch_size = 1  # As beside a batch_sampler.
        settings = Settings(
            num_workers=num_workers,
            worker_type=worker_type,
            worker_init_fn=worker_init_fn,
            prefetch_factor=2 if prefetch_factor is None else check_int("prefetch_factor", prefetch_factor),
            persistent_workers="auto" if persistent_workers == "auto" else bool(persistent_workers),
            multiprocessing_context=multiprocessing_context,
            timeout=check_timeout("timeout", timeout or None),
            dataset=dataset,
            batch_size=None if batch_size is None else check_int("batch_size", batch_size),
            sampler=order,
            drop_last=drop_last,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            max_bad_samples=check_int("max_bad_samples", max_bad_samples, 0),
            device=None if device is None else torch.device(device),
            shard_stream=shard_stream,
            fuse=fuse,
            pad_ranks=check_bool("pad_ranks", pad_ranks),
        )
        super().__init__(DatasetSource(settings, seed_and_ranks))
        self.generator = generator
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order
        self._sampler = sampler
        self._batch_sampler = batch_sampler

    @property
    def sampler(self) -> Any:
        """The torch sampler that was given, or else an object with the length, indices and ``set_epoch`` of one."""
        given = self._sampler
        return given if isinstance(getattr(given, "set_epoch", None), EpochWatch) else super().sampler

    @property
    def batch_sampler(self) -> Any:
        if self._batch_sampler is not None or self.batch_size is None:
            return self._batch_sampler
        return _BatchSamplerView(self, self._source)

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return self._source.settings.collate_fn or (default_convert if self.batch_size is None else default_collate)

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any] | None) -> None:
        self._source.settings.collate_fn = None if function is default_collate and self.batch_size else function

    @property
    def timeout(self) -> float:
        return self._source.settings.timeout or 0

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._source.settings.timeout = check_timeout("timeout", seconds or None)

    @property
    def worker_init_fn(self) -> Callable[[int], None] | None:
        return self._source.settings.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Callable[[int], None] | None) -> None:
        # Lightning sets its own to seed the workers, and here every sample is seeded.
        if not lightning_internals.is_seeding_worker_init(function):
            self._source.settings.worker_init_fn = function

    @property
    def num_workers(self) -> int:
        """The number of workers, with ``"auto"`` resolved."""
        return self._source.pool().count

    @num_workers.setter
    def num_workers(self, count: int | str) -> None:
        check_workers(count, "auto")
        self._source.settings.num_workers = count

    @property
    def worker_type(self) -> str:
        """``"thread"`` or ``"process"``, with ``"auto"`` resolved."""
        return self._source.pool().worker_type

    @worker_type.setter
    def worker_type(self, kind: str) -> None:
        check_workers("auto", kind)
        self._source.settings.worker_type = kind

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
