"""Every use of a private part of torch, and the feature that goes off if that part has changed."""

import functools
import inspect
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
from torch.multiprocessing import get_sharing_strategy
from torch.multiprocessing.spawn import ProcessRaisedException
from torch.utils.data import DataLoader, get_worker_info

from lit_prefetch._adapters import features, libraries
from lit_prefetch._adapters.features import Feature
from lit_prefetch._adapters.patching import Patch

_COLLATE = "utils.data._utils.collate"
_FETCH = "utils.data._utils.fetch"
_ITERATORS = "utils.data.dataloader"
_WORKER_ITERATOR = f"{_ITERATORS}._MultiProcessingDataLoaderIter"
_REMOVE_WORKER_PIDS = "utils.data._utils.signal_handling._remove_worker_pids"
_ITERATOR_FIELDS = "_data_queue _persistent_workers _workers _workers_done_event _workers_status"

# Each path starts at `torch`.
COLLATION = Feature(
    "our faster collation",
    f"{_COLLATE}.collate {_COLLATE}.collate_tensor_fn {_COLLATE}.collate_numpy_array_fn "
    f"{_COLLATE}.default_collate_fn_map",
)
SHARED_MEMORY = Feature("writing straight to shared memory", "UntypedStorage._new_shared UntypedStorage._get_shared_fd")
WORKER_LOOP = Feature(
    "fusing and the cache in a DataLoader's workers, and skipping their batches on resume,",
    f"utils.data._utils.worker._worker_loop {_FETCH}._MapDatasetFetcher.fetch {_FETCH}._IterableDatasetFetcher.fetch",
)
WORKER_ITERATOR = Feature(
    "noticing a dead worker at once, and the exact resume of persistent workers,",
    f"{_WORKER_ITERATOR}._shutdown_workers {_WORKER_ITERATOR}._next_data",
    (
        (_WORKER_ITERATOR, f"{_ITERATOR_FIELDS} _index_queues _rcvd_idx _send_idx"),
        (_WORKER_ITERATOR, "_pin_memory_thread _pin_memory_thread_done_event"),
        (f"{_ITERATORS}._BaseDataLoaderIter", "_index_sampler"),
    ),
)
SIGCHLD = Feature(
    "keeping a dead worker's error out of the step",
    _REMOVE_WORKER_PIDS,
    ((_WORKER_ITERATOR, "_worker_pids_set"),),
)
WORKER_SIGNALS = Feature(
    "keeping workers alive through a signal", "utils.data._utils.signal_handling._set_worker_signal_handlers"
)
FETCHER = Feature(
    "sending images to the GPU as bytes without workers",
    fields=((f"{_ITERATORS}._SingleProcessDataLoaderIter", "_dataset_fetcher"),),
)
EDIT_COUNT = Feature("loading the next epoch early for data with tensors", "Tensor._version")
MODULE_HOOKS = Feature("fusing the steps of a Compose", fields=(("nn.Module", "_forward_hooks _forward_pre_hooks"),))
SEEDING = Feature("keeping a dataset's torch.manual_seed to its own thread", "random.default_generator")
MODE_STACK = Feature("skipping our torch function mode", "overrides._get_current_function_mode")
JOB_STORE = Feature(
    "sharing the cache, random states and waits among ranks", "distributed.distributed_c10d._get_default_store"
)


def _names_in_methods(path: str) -> set[str]:
    if features.missing_from(torch, [path]):
        return set()
    members = vars(_part(path)).values()
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return {name for method in methods for name in method.__code__.co_names}


@functools.cache
def has(feature: Feature) -> bool:
    missing = features.missing_from(torch, feature.paths.split())
    for path, fields in feature.fields:
        used = _names_in_methods(path)
        missing += [f"{path}.{name}" for name in fields.split() if name not in used]
    return features.is_on(feature.name, f"torch {torch.__version__}", missing)


def _part(path: str) -> Any:
    return operator.attrgetter(path)(torch)


DISTRIBUTION_SAMPLERS = [
    getattr(torch, name) for name in ("_standard_gamma", "_sample_dirichlet") if hasattr(torch, name)
]
# The function that a worker process runs, and the modules that have one.
_WORKER_LOOP = "_worker_loop"
_WORKER_MODULES = ("torch.utils.data._utils.worker", libraries.TORCHDATA_WORKER_MODULE)


def _collation() -> Any:
    return torch.utils.data._utils.collate


def stack_for_collate(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    stacked: torch.Tensor = _collation().collate_tensor_fn(tensors)
    return stacked


def collate_arrays(arrays: Sequence[Any], **options: object) -> object:
    return _collation().collate_numpy_array_fn(arrays, **options)


def stream_fetcher() -> Any:
    return _part(_FETCH)._IterableDatasetFetcher


def fetchers() -> tuple[Any, ...]:
    """Every DataLoader, and torchdata's, loads and collates a batch in the ``fetch`` of one of these."""
    return _part(_FETCH)._MapDatasetFetcher, stream_fetcher()


def collate_with(samples: Sequence[Any], functions: Mapping[type, Callable[..., object]]) -> Any:
    """Default collation, with other functions for some types. Each gets a field's values, and ``collate_fn_map``."""
    return _collation().collate(samples, collate_fn_map={**_collation().default_collate_fn_map, **functions})


def has_stock_array_collation() -> bool:
    """Whether nobody has registered another way to collate numpy arrays."""
    return _collation().default_collate_fn_map[np.ndarray] is _collation().collate_numpy_array_fn


def register_collate(kind: type, function: Callable[..., object]) -> None:
    """Teach torch's ``default_collate`` a class of ours."""
    if has(COLLATION):
        _collation().default_collate_fn_map[kind] = function


def collates_as_stock() -> bool:
    """Whether nobody has registered another way to collate tensors, or a subclass of them."""
    if not has(COLLATION):
        return False
    functions = _collation().default_collate_fn_map
    kinds = [kind for kind in functions if isinstance(kind, type) and issubclass(kind, torch.Tensor)]
    return kinds == [torch.Tensor] and functions[torch.Tensor] is _collation().collate_tensor_fn


def tensor_collation_patches(wrap: Callable[[Any], object]) -> list[Patch]:
    """Return the patches with which default collation, and ``stack_for_collate``, stack through a wrapper."""
    wrapper = wrap(_collation().collate_tensor_fn)
    functions = _collation().default_collate_fn_map
    return [Patch(_collation(), "collate_tensor_fn", wrapper), Patch(functions, torch.Tensor, wrapper)]


def _shared_storage(size: int) -> Any:
    if has(SHARED_MEMORY):
        return torch.UntypedStorage._new_shared(size)
    return torch.UntypedStorage(size, device="cpu").share_memory_()


def shared_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in shared memory, with the strides that ``clone`` would give it."""
    like = torch.empty_like(tensor, device="meta")
    storage = _shared_storage(tensor.nbytes)
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, like.shape, like.stride()).copy_(tensor)


def bytes_for_collate(parts: Iterable[tuple[int, memoryview]], size: int) -> torch.Tensor:
    """A uint8 tensor with each part at its offset. In a worker it is in shared memory, so sending it copies nothing."""
    in_worker = get_worker_info() is not None
    storage: Any = _shared_storage(size) if in_worker else torch.UntypedStorage(size, device="cpu")
    joined = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    has_file = (
        in_worker and has(SHARED_MEMORY) and sys.platform == "linux" and get_sharing_strategy() == "file_descriptor"
    )
    for offset, part in parts:
        # Writing to the file behind the memory saves a page fault, and the clearing of each page.
        if not has_file or os.pwrite(storage._get_shared_fd(), part, offset) < part.nbytes:
            joined.numpy()[offset : offset + part.nbytes] = np.asarray(part).reshape(-1)
    return joined


def fetcher_of(iterator: Any) -> object:
    """Return the fetcher of the iterator of a DataLoader without workers."""
    return iterator._dataset_fetcher


def is_worker(process: BaseProcess) -> bool:
    """Whether this process, which has not started, is a DataLoader's worker."""
    return getattr(getattr(process, "_target", None), "__name__", None) == _WORKER_LOOP


def start_method(process: BaseProcess) -> str | None:
    return getattr(process, "_start_method", None) or torch.multiprocessing.get_start_method()


def wrap_worker_loop(worker: Any, wrappers: Iterable[Callable[[Callable[..., None]], object]]) -> None:
    for wrap in wrappers:
        worker._target = wrap(worker._target)


def after_worker_sets_handlers(callback: Callable[[], None]) -> None:
    """In a worker whose loop has not begun: call back once the loop has set torch's signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    stock = handling._set_worker_signal_handlers

    def set_handlers() -> None:
        stock()
        callback()

    handling._set_worker_signal_handlers = set_handlers


class WorkerArguments:
    """The arguments that a DataLoader gives to the loop of a worker."""

    def __init__(self, arguments: tuple[object, ...]) -> None:
        self._named = inspect.signature(torch.utils.data._utils.worker._worker_loop).bind(*arguments).arguments
        self.id: int = self._named["worker_id"]
        self.collate_fn = self._named["collate_fn"]
        self.tasks = self._named["index_queue"]
        self.replies = self._named["data_queue"]

    def with_queues(self, both: object) -> list[object]:
        return list({**self._named, "index_queue": both, "data_queue": both}.values())


def is_end_of_stream(reply: object) -> bool:
    """Whether a worker sends this in place of a batch, as its stream has ended."""
    return type(reply).__name__ == "_IterableDatasetStopIteration"


def is_called_by_worker_loop(frame: FrameType | None) -> bool:
    caller = None if frame is None else frame.f_back
    if caller is None or caller.f_code.co_name != _WORKER_LOOP:
        return False
    return caller.f_globals.get("__name__") in _WORKER_MODULES


def edit_count(tensor: torch.Tensor) -> object:
    """Return what changes when the tensor is edited."""
    if not has(EDIT_COUNT):
        return object()
    return 0 if tensor.is_inference() else tensor._version


def is_compiled(value: object) -> bool:
    """Whether ``torch.compile`` made this function or module, or the module's ``compile`` was called."""
    attributes = vars(value) if isinstance(value, torch.nn.Module | FunctionType) else {}
    marks = ("_torchdynamo_orig_callable", "_compiled_call_impl", "dynamo_ctx")
    return any(attributes.get(mark) is not None for mark in marks)


def has_hooks(step: object) -> bool:
    if not isinstance(step, torch.nn.Module):
        return False
    return not has(MODULE_HOOKS) or bool(step._forward_hooks or step._forward_pre_hooks)


class _RandomModule(ModuleType):
    """The class of ``torch.random`` while a private generator is in use.

    Torch's own functions find our stand-in among their globals. Any other code still gets the real generator.
    """

    @property
    def default_generator(self) -> torch.Generator:
        return torch.default_generator


class _ClassPatch(Patch):
    def _read(self) -> object:
        return type(self._owner)


def seeding_patches(generator: object) -> list[Patch]:
    """With these, ``torch.manual_seed`` and ``torch.set_rng_state`` act on ``generator``."""
    if not has(SEEDING):
        return []
    return [
        _ClassPatch(torch.random, "__class__", _RandomModule),
        Patch(vars(torch.random), "default_generator", generator),
    ]


def is_innermost_mode(mode: object) -> bool:
    return has(MODE_STACK) and torch.overrides._get_current_function_mode() is mode


def job_store() -> Any:
    """Return the key-value store that the process group was set up through. It needs ``JOB_STORE``."""
    return torch.distributed.distributed_c10d._get_default_store()


def new_store_connection() -> Any:
    """Return a client of that store which shares no socket with the process group's."""
    dist: Any = torch.distributed
    store = job_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return dist.TCPStore(store.host, store.port) if isinstance(store, dist.TCPStore) else store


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


def persistent_iterator(loader: DataLoader[Any], *, detach: bool = False) -> Any:
    """Return the iterator in which a DataLoader keeps its workers, or ``None``."""
    for name, value in vars(loader).items():
        if isinstance(value, Iterator) and type(value).__module__ == DataLoader.__module__:
            if detach:
                vars(loader)[name] = None
            return value
    return None


def iterates_as_data_loader(loader: object) -> bool:
    """Whether this is a DataLoader, or a subclass that leaves the iterator to it."""
    kind = type(loader)
    names = ("__iter__", "_get_iterator")
    return all(getattr(kind, name, None) is getattr(DataLoader, name, None) for name in names)


@contextmanager
def mapping_new_iterators(loader: DataLoader[Any], function: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, each iterator that this DataLoader makes passes through ``function``."""
    new_iterator = loader._get_iterator
    patch = Patch(loader, "_get_iterator", lambda: function(new_iterator()))
    patch.apply()
    try:
        yield
    finally:
        patch.undo()


def can_skip_batches(loader: Any) -> bool:
    """Whether this is a DataLoader whose sampler and workers we can take to the middle of a pass."""
    if not iterates_as_data_loader(loader):
        return False
    return not loader.num_workers or (has(WORKER_LOOP) and (not loader.persistent_workers or has(WORKER_ITERATOR)))


def uses_persistent_workers(loader: Any) -> bool:
    return can_skip_batches(loader) and bool(loader.persistent_workers and loader.num_workers)


def has_running_workers(loader: Any) -> bool:
    """Whether the next ``iter`` reuses running workers, and so draws no seed for them."""
    return uses_persistent_workers(loader) and persistent_iterator(loader) is not None


def holds_workers(loader: DataLoader[Any]) -> bool:
    """Whether a DataLoader, or any subclass, keeps workers from pass to pass."""
    return any(WorkerIterator.is_one(value) for value in vars(loader).values()) or bool(loader.persistent_workers)


def stop_persistent_workers(loader: Any) -> None:
    if has_running_workers(loader):
        WorkerIterator(persistent_iterator(loader, detach=True)).shut_down()


def index_sampler(loader: DataLoader[Any]) -> object:
    """Return the batch sampler, or without batching the sampler."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


@contextmanager
def index_sampler_replaced(loader: DataLoader[Any], replacement: object) -> Iterator[None]:
    """A pass that begins inside takes its indices from ``replacement``."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    original = vars(loader)[name]

    def use(sampler: Any) -> None:
        vars(loader)[name] = sampler
        iterator = persistent_iterator(loader)
        if iterator is not None:
            iterator._index_sampler = sampler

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
        return getattr(iterator, "__dict__", {}).keys() >= set(_ITERATOR_FIELDS.split()) and has(WORKER_ITERATOR)

    def pids(self) -> list[int]:
        return [worker.pid for worker in self._inner._workers]

    def needed_workers(self) -> list[BaseProcess]:
        if not has(WORKER_ITERATOR):
            return []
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
        if has(SIGCHLD) and self._inner._worker_pids_set:
            _part(_REMOVE_WORKER_PIDS)(id(self._inner))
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
        if not has(WORKER_ITERATOR):
            return  # The iterator ends its workers when it is dropped.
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
