"""Every use of a private part of torch, and a check at import that those parts are still there."""

import inspect
import math
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing import get_sharing_strategy
from torch.multiprocessing.spawn import ProcessRaisedException
from torch.utils.data import DataLoader, get_worker_info

from lit_prefetch._adapters import torchdata

_ITERATOR = "utils.data.dataloader._MultiProcessingDataLoaderIter"
_NEEDED = (
    "_sample_dirichlet _standard_gamma Tensor._version random.default_generator "
    "utils.data._utils.collate.collate utils.data._utils.collate.collate_tensor_fn "
    "utils.data._utils.collate.default_collate_fn_map utils.data._utils.signal_handling._remove_worker_pids "
    "utils.data._utils.fetch._MapDatasetFetcher.fetch utils.data._utils.fetch._IterableDatasetFetcher.fetch "
    "utils.data.DataLoader._get_iterator utils.data.DataLoader._index_sampler utils.data._utils.worker._worker_loop "
    "UntypedStorage._new_shared UntypedStorage._get_shared_fd utils.data._utils.collate.collate_numpy_array_fn "
    f"{_ITERATOR}._shutdown_workers {_ITERATOR}._next_data"
)
_ITERATOR_FIELDS = "_data_queue _persistent_workers _worker_pids_set _workers _workers_done_event _workers_status"
# Attributes of instances, which the methods of each class must name.
_NEEDED_FIELDS = {
    _ITERATOR: f"{_ITERATOR_FIELDS} _index_queues _pin_memory_thread _pin_memory_thread_done_event _rcvd_idx _send_idx",
    "utils.data.dataloader._BaseDataLoaderIter": "_index_sampler _sampler_iter",
    "utils.data.dataloader._SingleProcessDataLoaderIter": "_dataset_fetcher",
    "utils.data.DataLoader": "_iterator",
    "nn.Module": "_forward_hooks _forward_pre_hooks",
}
_NEEDED_FOR_RANKS = "distributed.distributed_c10d._get_default_store"


def _names_in_methods(kind: type) -> set[str]:
    methods = [inspect.unwrap(member) for member in vars(kind).values() if inspect.isfunction(member)]
    return {name for method in methods for name in method.__code__.co_names}


def check() -> None:
    paths = [*_NEEDED.split(), *_NEEDED_FIELDS]
    if torch.distributed.is_available():
        paths.append(_NEEDED_FOR_RANKS)
    missing = []
    for path in paths:
        try:
            operator.attrgetter(path)(torch)
        except AttributeError:
            missing.append(f"torch.{path}")
    if not missing:
        for path, fields in _NEEDED_FIELDS.items():
            used = _names_in_methods(operator.attrgetter(path)(torch))
            missing += [f"torch.{path}.{name}" for name in fields.split() if name not in used]
    if missing:
        raise ImportError(
            f"lit_prefetch needs {', '.join(missing)}, which torch {torch.__version__} does not have. "
            "Upgrade lit_prefetch, or install a torch from 2.6 to 2.14."
        )


check()
_utils: Any = torch.utils.data._utils
DISTRIBUTION_SAMPLERS = [torch._standard_gamma, torch._sample_dirichlet]
stack_for_collate: Callable[[Sequence[torch.Tensor]], torch.Tensor] = _utils.collate.collate_tensor_fn
collate_arrays: Callable[..., object] = _utils.collate.collate_numpy_array_fn
STREAM_FETCHER: Any = _utils.fetch._IterableDatasetFetcher
# Every DataLoader, and torchdata's, loads and collates a batch in the `fetch` of one of these.
FETCHERS: tuple[Any, ...] = (_utils.fetch._MapDatasetFetcher, STREAM_FETCHER)
# The function that a worker process runs, and the modules that have one.
_WORKER_LOOP = "_worker_loop"
_WORKER_MODULES = ("torch.utils.data._utils.worker", torchdata.WORKER_MODULE)


def collate_with(samples: Sequence[Any], functions: Mapping[type, Callable[..., object]]) -> Any:
    """Default collation, with other functions for some types. Each gets a field's values, and ``collate_fn_map``."""
    return _utils.collate.collate(samples, collate_fn_map={**_utils.collate.default_collate_fn_map, **functions})


def has_stock_array_collation() -> bool:
    """Whether nobody has registered another way to collate numpy arrays."""
    return _utils.collate.default_collate_fn_map[np.ndarray] is collate_arrays


def register_collate(kind: type, function: Callable[..., object]) -> None:
    """Teach torch's ``default_collate`` a class of ours."""
    _utils.collate.default_collate_fn_map[kind] = function


def collates_as_stock() -> bool:
    """Whether nobody has registered another way to collate tensors, or a subclass of them."""
    functions = _utils.collate.default_collate_fn_map
    kinds = [kind for kind in functions if isinstance(kind, type) and issubclass(kind, torch.Tensor)]
    return kinds == [torch.Tensor] and functions[torch.Tensor] is stack_for_collate


def shared_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in shared memory, with the strides that ``clone`` would give it."""
    like = torch.empty_like(tensor, device="meta")
    storage = torch.UntypedStorage._new_shared(tensor.nbytes)
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, like.shape, like.stride()).copy_(tensor)


def bytes_for_collate(rows: Mapping[int, NDArray[np.uint8]], shape: tuple[int, ...]) -> torch.Tensor:
    """A uint8 tensor with these rows. In a worker it is in shared memory, so that sending it copies nothing."""
    in_worker = get_worker_info() is not None
    size = math.prod(shape)
    storage: Any = torch.UntypedStorage._new_shared(size) if in_worker else torch.UntypedStorage(size, device="cpu")
    stacked = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).view(shape)
    has_file = in_worker and sys.platform == "linux" and get_sharing_strategy() == "file_descriptor"
    for number, row in rows.items():
        # Writing to the file behind the memory saves a page fault, and the clearing of each page.
        if not has_file or os.pwrite(storage._get_shared_fd(), row.data, number * row.nbytes) < row.nbytes:
            stacked.numpy()[number] = row
    return stacked


def fetcher_of(iterator: Any) -> object:
    """Return the fetcher of the iterator of a DataLoader without workers."""
    return iterator._dataset_fetcher


def wrap_worker_loop(process: Any, wrappers: Iterable[Callable[[Callable[..., None]], object]]) -> None:
    """If this process, which has not started, is a DataLoader's worker, wrap its loop in each of ``wrappers``."""
    target = getattr(process, "_target", None)
    if getattr(target, "__name__", None) == _WORKER_LOOP:
        for wrap in wrappers:
            process._target = wrap(process._target)


class WorkerArguments:
    """The arguments that a DataLoader gives to the loop of a worker."""

    def __init__(self, arguments: tuple[object, ...]) -> None:
        self._named = inspect.signature(_utils.worker._worker_loop).bind(*arguments).arguments
        self.id: int = self._named["worker_id"]
        self.collate_fn = self._named["collate_fn"]
        self.tasks = self._named["index_queue"]
        self.replies = self._named["data_queue"]

    def with_queues(self, both: object) -> list[object]:
        return list({**self._named, "index_queue": both, "data_queue": both}.values())


def is_called_by_worker_loop(frame: FrameType | None) -> bool:
    caller = None if frame is None else frame.f_back
    if caller is None or caller.f_code.co_name != _WORKER_LOOP:
        return False
    return caller.f_globals.get("__name__") in _WORKER_MODULES


def edit_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_compiled(value: object) -> bool:
    """Whether ``torch.compile`` made this function or module, or the module's ``compile`` was called."""
    attributes = vars(value) if isinstance(value, torch.nn.Module | FunctionType) else {}
    marks = ("_torchdynamo_orig_callable", "_compiled_call_impl", "dynamo_ctx")
    return any(attributes.get(mark) is not None for mark in marks)


def has_hooks(step: object) -> bool:
    return isinstance(step, torch.nn.Module) and bool(step._forward_hooks or step._forward_pre_hooks)


class _RandomModule(ModuleType):
    """The class of ``torch.random`` while a private generator is in use.

    Torch's own functions find our stand-in among their globals. Any other code still gets the real generator.
    """

    @property
    def default_generator(self) -> torch.Generator:
        return torch.default_generator


def route_seeding(generator: object) -> None:
    """Choose what ``torch.manual_seed`` and ``torch.set_rng_state`` act on."""
    torch.random.__class__ = ModuleType if generator is torch.default_generator else _RandomModule
    vars(torch.random)["default_generator"] = generator


def job_store() -> Any:
    """Return the key-value store that the process group was set up through."""
    return torch.distributed.distributed_c10d._get_default_store()


def set_worker_info(**fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(get_worker_info(), name, value)


def on_worker_info_read(names: tuple[str, ...], callback: Callable[[], None]) -> None:
    """In a worker: call back whenever any code reads one of these attributes from ``get_worker_info()``."""
    original = get_worker_info()

    class WatchedInfo(type(original)):  # type: ignore[misc]
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            if name in names:
                callback()
            return super().__getattribute__(name)

    # Change the object in place: a library may already hold it.
    set_worker_info(__class__=WatchedInfo)


def persistent_iterator(loader: DataLoader[Any], *, detach: bool = False) -> Iterator[Any] | None:
    iterator = loader._iterator
    if detach:
        loader._iterator = None
    return iterator


def iterates_as_data_loader(loader: object) -> bool:
    """Whether this is a DataLoader, or a subclass that leaves the iterator to it."""
    kind = type(loader)
    return all(getattr(kind, name, None) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))


def uses_persistent_workers(loader: Any) -> bool:
    return iterates_as_data_loader(loader) and bool(loader.persistent_workers and loader.num_workers)


def has_running_workers(loader: Any) -> bool:
    """Whether the next ``iter`` reuses running workers, and so draws no seed for them."""
    return uses_persistent_workers(loader) and loader._iterator is not None


def holds_workers(loader: DataLoader[Any]) -> bool:
    """Whether a DataLoader, or any subclass, keeps workers from pass to pass."""
    return any(WorkerIterator.is_one(value) for value in vars(loader).values()) or bool(loader.persistent_workers)


def stop_persistent_workers(loader: Any) -> None:
    if has_running_workers(loader):
        WorkerIterator(persistent_iterator(loader, detach=True)).shut_down()


def index_sampler(loader: DataLoader[Any]) -> object:
    """Return the batch sampler, or without batching the sampler."""
    return loader._index_sampler


@contextmanager
def index_sampler_replaced(loader: DataLoader[Any], replacement: object) -> Iterator[None]:
    """A pass that begins inside takes its indices from ``replacement``."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    original = vars(loader)[name]

    def use(sampler: Any) -> None:
        vars(loader)[name] = sampler
        if loader._iterator is not None:
            loader._iterator._index_sampler = sampler

    use(replacement)
    try:
        yield
    finally:
        use(original)


class WorkerIterator:
    """Access to the private parts of a DataLoader's multi-process iterator."""

    def __init__(self, iterator: Any) -> None:
        self._inner = iterator

    @staticmethod
    def is_one(iterator: object) -> bool:
        return getattr(iterator, "__dict__", {}).keys() >= set(_ITERATOR_FIELDS.split())

    def needed_workers(self) -> list[BaseProcess]:
        pairs = zip(self._inner._workers, self._inner._workers_status, strict=True)
        return [worker for worker, needed in pairs if needed or self._inner._persistent_workers]

    def open_task_queues(self) -> None:
        """Start the queues' threads. If a garbage collection starts one, to end the worker, a pipe is closed twice."""
        for queue in self._inner._index_queues:
            if queue._thread is None:
                queue._start_thread()

    @property
    def tasks_left(self) -> int:
        """How many tasks were sent whose batches have not been returned."""
        return int(self._inner._send_idx - self._inner._rcvd_idx)

    @property
    def results(self) -> Any:
        return self._inner._data_queue

    def replace_results(self, queue: object) -> None:
        self._inner._data_queue = queue

    def map_batches(self, function: Callable[[Any], Any]) -> None:
        """Pass every batch through ``function`` on its way to any reader. A second call replaces the first."""
        next_data = type(self._inner)._next_data
        iterator = weakref.ref(self._inner)  # It must still shut down as soon as it is dropped.
        self._inner._next_data = lambda: function(next_data(iterator()))

    def silence_sigchld(self) -> None:
        """Stop torch's SIGCHLD handler from raising for these workers.

        It raises once for each set of workers, so a second error could interrupt the clean-up after the first.
        """
        if self._inner._worker_pids_set:
            _utils.signal_handling._remove_worker_pids(id(self._inner))
            self._inner._worker_pids_set = False

    def abandon_pin_thread(self) -> None:
        """Make shutdown skip the pin thread, which may wait for ever for the rest of a dead worker's message."""
        if hasattr(self._inner, "_pin_memory_thread"):
            self._inner._pin_memory_thread_done_event.set()
            # A thread with nothing to do, which can be joined at once.
            stand_in = threading.Thread()
            stand_in.start()
            self._inner._pin_memory_thread = stand_in

    def shut_down(self, at_once: bool = False) -> None:
        if at_once or any(worker.exitcode for worker in self._inner._workers):
            self.abandon_pin_thread()
            # One may have died holding the lock of the result queue, or that of the event which ends the others.
            for worker in self._inner._workers:
                worker.kill()
            self._inner._workers_done_event = threading.Event()
        self._inner._shutdown_workers()


def error_of_spawned_process(error: BaseException) -> tuple[str, str] | None:
    """Return the class name and the message of an error that ``torch.multiprocessing.spawn`` passed on as text."""
    if not isinstance(error, ProcessRaisedException):
        return None
    kind, _, message = str(error).strip().splitlines()[-1].partition(": ")
    return kind, message
